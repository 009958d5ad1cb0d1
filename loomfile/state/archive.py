"""The file that `loom export` writes: a zip of a folder, with a manifest that lists it."""

import json
import os
import re
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from loomfile.model.errors import UsageError
from loomfile.state.log import FORMAT, Record, check_format

MANIFEST = "manifest.json"
JOURNAL, RESULTS, PACK = "journal.jsonl", "results.jsonl", "snapshots.pack"
RUN = r"\d{8}-\d{6}-[0-9a-f]{4}"
JOB = rf"{RUN}/\d{{1,9}}"
DIGEST = r"[0-9a-f]{20}"
LOG = r"(service-[^/\0]{1,200}/)?(stdout|stderr|prompt\.md)"
ENTRY = re.compile(rf"{MANIFEST}|{JOURNAL}|{RESULTS}|{PACK}|(blobs|answers)/{DIGEST}|logs/{JOB}/{LOG}")
MOST_ENTRIES = 200_000
MOST_BYTES = 2 << 30
MOST_RECORD_BYTES = 256 << 20  # of a file that is parsed in memory


class Unfit(Exception):
    """Raised for an archive that cannot be used. The message is worded to follow the archive's name."""


def may_replace(path: Path) -> bool:
    """Whether the path is an empty file or an earlier export."""
    if not zipfile.is_zipfile(path):
        return path.is_file() and not path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return {MANIFEST, JOURNAL} <= set(archive.namelist())


def write_archive(folder: Path, streams: Mapping[str, Iterable[bytes]], manifest: Record, path: Path) -> None:
    """Zips the folder's files and the named streams. `path` is replaced whole, or not at all."""
    files = sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
    names = [*files, *streams]
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            archive.writestr(MANIFEST, json.dumps({"format": FORMAT, **manifest, "entries": names}, indent=2))
            for name in files:
                archive.write(folder / name, name)
            for name, chunks in streams.items():
                with archive.open(name, "w", force_zip64=True) as entry:  # its size is not known yet
                    entry.writelines(chunks)
            _check_sizes(archive.infolist())
        draft.replace(path)
    except Unfit as why:
        raise UsageError(f"the archive {why}", "Nothing was written.") from None
    finally:
        draft.unlink(missing_ok=True)


def read_archive(path: Path, folder: Path) -> Record:
    """Unpacks an archive into `folder`, and returns its manifest."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            _check_sizes(entries)
            manifest: Record = json.loads(archive.read(MANIFEST))
            check_format(path, manifest["format"])
            for entry in entries:
                if not ENTRY.fullmatch(entry.filename) or stat.S_IFMT(entry.external_attr >> 16) & ~stat.S_IFREG:
                    raise Unfit(f"holds {entry.filename!r}, which is no plain file of a run")
            if sorted(archive.namelist()) != sorted({MANIFEST, JOURNAL, RESULTS, PACK, *manifest["entries"]}):
                raise Unfit("is damaged: it does not hold the files that its manifest lists")
            for entry in entries:
                (folder / entry.filename).parent.mkdir(parents=True, exist_ok=True)
                # zipfile stops at the size that was checked, and compares the checksum there.
                with archive.open(entry) as source, (folder / entry.filename).open("wb") as copy:
                    shutil.copyfileobj(source, copy)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, LookupError, TypeError) as error:
        raise Unfit(f"is damaged, or not from `loom export`: {error}") from None
    return manifest


def _check_sizes(entries: list[zipfile.ZipInfo]) -> None:
    if len(entries) > MOST_ENTRIES:
        raise Unfit(f"holds {len(entries):,} files, over the limit of {MOST_ENTRIES:,}")
    if (size := sum(entry.file_size for entry in entries)) > MOST_BYTES:
        raise Unfit(f"unpacks to {size:,} bytes, over the limit of {MOST_BYTES >> 30} GiB")
    for entry in entries:
        # Only these two methods let zipfile bound what one read unpacks.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or entry.header_offset < 0:
            raise Unfit(f"is damaged: {entry.filename!r} cannot be unpacked")
        if not entry.filename.startswith(("blobs/", "logs/", PACK)) and entry.file_size > MOST_RECORD_BYTES:
            raise Unfit(f"holds a {entry.filename!r} over the limit of {MOST_RECORD_BYTES >> 20} MiB")
