"""Long text lives in files named by their content, so that no record and no process holds it all."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from loomfile.model.digest import LENGTH, decode, digest_bytes, encode
from loomfile.model.errors import TemplateError
from loomfile.model.secrets import MASK
from loomfile.model.text import Blob, Text, normalize_paths

INLINE = 4096
CHUNK = 1 << 20
READ_LIMIT = 16 << 20


class Blobs:
    def __init__(self, folder: Path, shown_folder: Path | None = None) -> None:
        self.folder = folder
        self.shown_folder = shown_folder or folder  # the same one, by the path that recorded texts hold

    def put(self, text: str) -> Text:
        data = encode(text)
        if len(data) <= INLINE:
            return text
        return _blob(self._file(data).name, len(data), digest_bytes(normalize_paths(data)))

    def join(self, texts: Iterable[Text]) -> Text:
        texts = list(texts)
        if all(isinstance(text, str) for text in texts):
            return self.put("".join(map(str, texts)))
        return self._store(chunk for text in texts for chunk in self.chunks(text))

    def take(self, path: Path) -> Text:
        """Stores a process's output file, less its final newlines, and returns it as a text."""
        try:
            file = path.open("rb", buffering=0)
        except FileNotFoundError:
            return ""
        with file:
            fd = file.fileno()
            size, tail = os.fstat(fd).st_size, b""
            while size and not tail:
                start = max(0, size - CHUNK)
                tail = os.pread(fd, size - start, start).rstrip(b"\n")
                size = start + len(tail)
            if size <= INLINE:
                return decode(tail if len(tail) == size else os.pread(fd, size, 0))
            return self._store(os.pread(fd, min(CHUNK, size - at), at) for at in range(0, size, CHUNK))

    def path(self, text: Text) -> Path:
        return self._file(encode(text)) if isinstance(text, str) else self.folder / text["blob"]

    def shown_path(self, text: Text) -> Path:
        return self.shown_folder / self.path(text).name

    def read(self, text: Text, what: str = "the text") -> str:
        if isinstance(text, str):
            return text
        if text["size"] > READ_LIMIT:
            raise TemplateError(
                f"{what} is {text['size']:,} bytes, over the limit of {READ_LIMIT // CHUNK} MiB",
                "Have the stage write it to a file and pass that on with `artifacts`.",
            )
        return decode(self.path(text).read_bytes())

    def chunks(self, text: Text) -> Iterator[bytes]:
        if isinstance(text, str):
            yield encode(text)
            return
        with self.path(text).open("rb") as file:
            while chunk := file.read(CHUNK):
                yield chunk

    def cut(self, text: Text, limit: int) -> str:
        """Returns the head and tail of a long text, around a marker that says where the whole is.

        No cut falls inside a secret, whose halves the mask would miss.
        """
        if isinstance(text, str) or text["size"] <= limit:
            return self.read(text)
        with self.path(text).open("rb") as file:
            read = partial(os.pread, file.fileno())
            begin = MASK.clean_cut(read, limit // 2, forward=False)
            end = MASK.clean_cut(read, text["size"] - limit // 2, forward=True)
            head, tail = read(begin, 0), read(limit, end)
        marker = f"\n[... {end - begin} bytes cut; the whole text is in {self.shown_path(text)} ...]\n"
        return head.decode(errors="ignore") + marker + tail.decode(errors="ignore")

    def tail(self, text: Text, lines: int, limit: int = INLINE) -> str:
        if isinstance(text, str):
            data = encode(text)
        else:
            with self.path(text).open("rb") as file:
                read = partial(os.pread, file.fileno())
                data = read(limit, MASK.clean_cut(read, max(0, text["size"] - limit), forward=True))
        start = len(data) - len(b"\n".join(data.split(b"\n")[-lines:]))
        return decode(data[MASK.clean_cut(lambda size, at: data[at : at + size], start, forward=True) :])

    def _file(self, data: bytes) -> Path:
        path = self.folder / digest_bytes(data)
        if not path.exists():
            self._store([data])
        return path

    def _store(self, chunks: Iterable[bytes]) -> Text:
        self.folder.mkdir(exist_ok=True)
        draft, content = self.folder / f"{os.urandom(6).hex()}.tmp", hashlib.sha256()
        alike = content  # the same hash, until a path that varies by chance turns up
        try:
            with draft.open("wb") as file:
                for chunk in chunks:
                    if (plain := normalize_paths(chunk)) != chunk and alike is content:
                        alike = content.copy()
                    if alike is not content:
                        alike.update(plain)
                    content.update(chunk)
                    file.write(chunk)
                file.flush()
                os.fsync(file.fileno())
                size = file.tell()
            draft.chmod(0o400)
            name = content.hexdigest()[:LENGTH]
            draft.replace(self.folder / name)
        finally:
            draft.unlink(missing_ok=True)
        return _blob(name, size, alike.hexdigest()[:LENGTH])


def _blob(name: str, size: int, likeness: str) -> Blob:
    return Blob(blob=name, size=size) if likeness == name else Blob(blob=name, size=size, likeness=likeness)
