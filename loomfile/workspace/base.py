"""What the engine asks of a workspace, and the part of it that both kinds share."""

import hashlib
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from loomfile.model.digest import digest, digest_bytes, encode
from loomfile.model.files import Change, Files, from_folder
from loomfile.workspace.globs import Globs, globs
from loomfile.workspace.pins import Pins
from loomfile.workspace.repo import Repo
from loomfile.workspace.scan import is_looms_own

DEPENDENCY_LOCKS = re.compile(
    r"package-lock\.json|npm-shrinkwrap\.json|pnpm-lock\.yaml|bun\.lockb|go\.sum|requirements.*\.txt"
    r"|pylock.*\.toml|Package\.resolved|packages\.lock\.json|.*\.lock|.*\.lockfile"
)
Say = Callable[[str], None]


class Place(Protocol):
    """A folder that one stage has to itself, or in place the user's own."""

    root: Path
    hold: tuple[int, ...]  # locks that its processes must keep

    def enter(self, files: Files) -> Files:
        """Put these files there, if it is loom's to arrange. Returns what a stage will find."""

    def capture(self, before: Files, label: str, artifacts: Globs | None, say: Say) -> Change:
        """What has changed since `before`."""

    def disturb(self) -> None:
        """A process has run there whose changes are to be dropped."""

    def needs_setup(self, wanted: str) -> bool: ...

    def setup_done(self, wanted: str) -> None: ...

    def claim(self, owner: Path | None) -> None:
        """Keep every other stage out while the path `owner` exists, even if this engine dies."""

    def environment(self, python_path: str) -> dict[str, str]: ...

    def release(self) -> None: ...


class Workspace(ABC):
    mode: str

    def __init__(self, repo: Repo, state: Path, own_files: Iterable[Path] = ()) -> None:
        self.repo = repo
        self.state = state
        self.pins = Pins(repo, state)
        resolved = {form for path in own_files for form in (path.resolve(), path.parent.resolve() / path.name)}
        self.own = {str(path.relative_to(repo.root)) for path in resolved if path.is_relative_to(repo.root)}
        self._digests: dict[tuple[str, Sequence[str] | None], str] = {}

    @abstractmethod
    def checkout(self) -> Files:
        """The user's files as they are now."""

    @abstractmethod
    def current(self, files: Files, *, with_head: bool = False) -> Files:
        """What a stage would see that was handed these files."""

    @abstractmethod
    def lay(self, change: Change, files: Files, label: str) -> Change | None:
        """A recorded change on today's files, or None if it no longer applies."""

    @abstractmethod
    def chain(self, first: Change, then: Change, label: str) -> Change:
        """Two changes by one stage, as one."""

    @abstractmethod
    def take(self, files: Files, prefer: str = "") -> Place: ...

    @abstractmethod
    def resume(self, root: str) -> Place:
        """The place of a process that an earlier engine started."""

    @abstractmethod
    def ignored_digest(self, reads: tuple[str, ...] | None) -> str:
        """Of the ignored files that such a stage can read."""

    def repeat(self, earlier: Change, change: Change) -> Change:
        """The change of a stage that ran again with the same definition and needs."""
        return change

    def release_claims(self, keep: Iterable[Path] = ()) -> None:  # noqa: B027
        """Free every place that this line has claimed, but for these owners'."""

    def lacking(self) -> list[str]:
        """Ignored folders of the checkout that stages do not get."""
        return []

    def globs(self, patterns: Sequence[str]) -> Globs:
        return globs(tuple(patterns), self.repo.prefix)

    def from_folder(self, path: str) -> str:
        return from_folder(path, self.repo.prefix)

    def counts(self, path: str, reads: Sequence[str] | None = None) -> bool:
        """The pipeline's own files count through the definitions that they hold."""
        return path not in self.own and not is_looms_own(path) and (reads is None or path in self.globs(reads))

    def own_files_named(self, files: Files, texts: Sequence[str]) -> dict[str, str | None]:
        """A prompt file may be part of the project too; it is then read like any file by a stage that names it."""
        named = [path for path in self.own if any(self.from_folder(path) in text for text in texts)]
        return {path: self.repo.listing(files.tree).get(path) for path in named}

    def content_digest(self, tree: str, reads: tuple[str, ...] | None = None) -> str:
        if (tree, reads) not in self._digests:
            listing = self.repo.listing(tree) if reads != () else {}
            if reads is None:  # as `counts` has it, without a call for each file
                paths = sorted([p for p in listing if p not in self.own and not ("loom" in p and is_looms_own(p))])
            else:
                paths = sorted(path for path in listing if self.counts(path, reads))
            self._digests[tree, reads] = digest_bytes(encode("\0".join([*paths, *map(listing.__getitem__, paths)])))
        return self._digests[tree, reads]

    def read_digest(self, files: Files, reads: tuple[str, ...] | None) -> str:
        content = self.content_digest(files.tree, reads)
        artifacts = {path: entry[:2] for path, entry in files.artifacts.items() if self.counts(path, reads)}
        return digest(content, artifacts) if artifacts else content

    def changed(self, old: str, new: str, reads: Sequence[str] | None = None) -> list[str]:
        return [path for path in self.repo.differences(old, new) if self.counts(path, reads)]

    def reads_nothing(self, files: Files, reads: tuple[str, ...]) -> bool:
        return self.read_digest(files, reads) == digest_bytes(b"") and not self.ignored_digest(reads)

    def dependency_digest(self, tree: str) -> str:
        listing = self.repo.listing(tree).items()
        locks = [entry for entry in listing if DEPENDENCY_LOCKS.fullmatch(posixpath.basename(entry[0]))]
        return digest(sorted(entry for entry in locks if not is_looms_own(entry[0])))


def digest_files(root: Path, paths: Sequence[str]) -> str:
    """By content, or by size and time where there are too many to read on every run."""
    entries: list[object] = []
    for path in paths:
        with suppress(OSError):
            stat = (root / path).stat()
            if len(paths) > 1000 or stat.st_size > 16 << 20:
                entries.append((path, stat.st_size, stat.st_mtime_ns))
            else:
                entries.append((path, hashlib.sha256((root / path).read_bytes()).hexdigest()))
    return digest(entries) if entries else ""
