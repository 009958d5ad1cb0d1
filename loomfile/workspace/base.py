"""What the engine asks of a workspace, and the part of it that both kinds share."""

import hashlib
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple, Protocol

from loomfile.model.digest import digest, digest_bytes, encode
from loomfile.model.snapshot import Change, Snapshot, from_folder
from loomfile.workspace.clutter import without_clutter
from loomfile.workspace.globs import Globs, ReadSet, globs
from loomfile.workspace.installers import builds_own_code, is_manifest, only_installs, tells_of_own_code
from loomfile.workspace.pins import Pins
from loomfile.workspace.repo import Repo
from loomfile.workspace.scan import is_looms_own

Say = Callable[[str], None]


class SetupInputs(NamedTuple):
    """Digests of what one command of `workspace.setup` depends on."""

    manifests: str  # with the command and its variables
    files: str


class OwnFolders(NamedTuple):
    """The folders that belong to a worktree and are outside it."""

    git_dir: Path
    build: Path


class WorkDir(Protocol):
    """The folder in which a stage runs: a worktree that it has to itself or, in place, the user's own."""

    root: Path
    hold: tuple[int, ...]  # locks that its processes must keep
    own_folders: OwnFolders | None  # None in place

    def enter(self, snapshot: Snapshot, branch: str) -> Snapshot:
        """Puts these files there, if it is a worktree, with HEAD on that branch. Returns what a stage will find."""

    def go_on(self, owner: Path) -> bool:
        """Whether it is just as the job with that folder left it. If so, it is ready for another."""

    def capture(self, before: Snapshot, label: str, artifacts: Globs | None, writes: Globs | None, say: Say) -> Change:
        """Returns what has changed since `before`. `writes` is given for an agent: the ignored files that travel."""

    def mark_dirty(self) -> None:
        """Notes that a process has run there whose changes are to be dropped."""

    def first_setup_due(self, inputs: Sequence[SetupInputs], forced_in: str, say: Say) -> int:
        """Returns the index from which the commands of `setup` have to run. `forced_in` is a run that redoes all."""

    def setup_done(self, inputs: Sequence[SetupInputs], say: Say) -> None:
        """Records that the commands with these inputs have run, the last of them just now."""

    def claim(self, owner: Path | None) -> None:
        """Keeps every other stage out while the path `owner` exists, even if this engine dies."""

    def is_claimed_by(self, owner: Path) -> bool:
        """Whether its files are still those of the job with that folder."""

    def exclude(self, patterns: Sequence[str]) -> None:
        """Has the next process's git ignore these files, if it has a git directory of its own."""

    def environment(self, checkout: Path, inherited: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables that a process there gets on top of the inherited ones, given the pipeline's."""

    def release(self) -> None: ...


class OwnFiles(NamedTuple):
    """The files that a pipeline is made of."""

    every: Collection[Path] = ()
    prompts: Collection[Path] = ()  # those that `prompt_file` names
    included: Collection[Path] = ()  # by a template; these are as a rule the project's files too


NO_FILES = OwnFiles()


class Workspace(ABC):
    mode: str  # its name in the pipeline file and the journal
    needs_apply = True  # whether a result reaches the user's folder only through `loom apply`
    has_resolver = True  # whether `workspace.resolve` applies
    # For files outside `writes`: whose doing they are, and what the agent is to do about them.
    strays_are, strays_cure = "it changed files", "Put them back as they were when you began:"

    def __init__(self, repo: Repo, state: Path, own_files: OwnFiles = NO_FILES) -> None:
        self.repo = repo
        self.state = state
        self.pins = Pins(repo, state)
        self.own, self._prompts, included = (_within(repo.root, paths) for paths in own_files)
        self._uncounted = self.own - included
        self._read_set = lru_cache(maxsize=16)(lambda tree, reads: ReadSet(self.globs(reads), repo.indirections(tree)))
        self._digests: dict[tuple[str, Sequence[str] | None], str] = {}
        self._setup_inputs: dict[tuple[str, str], SetupInputs] = {}

    @abstractmethod
    def checkout(self, ignored: Collection[str] = ()) -> Snapshot:
        """Returns the user's files. `ignored` names those that `loom apply` wrote, though git ignores them."""

    @abstractmethod
    def current(self, snapshot: Snapshot, *, with_head: bool = False) -> Snapshot:
        """Returns what a stage would see that was handed these files."""

    @abstractmethod
    def rebase(self, change: Change, snapshot: Snapshot, label: str) -> Change | None:
        """Returns a recorded change on today's files, or None if it no longer applies."""

    @abstractmethod
    def chain(self, first: Change, then: Change, label: str) -> Change:
        """Returns two changes by one stage, as one."""

    @abstractmethod
    def take(self, snapshot: Snapshot, prefer: str = "") -> WorkDir: ...

    @abstractmethod
    def resume(self, root: str) -> WorkDir:
        """Returns the folder of a process that an earlier engine started."""

    @abstractmethod
    def ignored_digest(self, reads: tuple[str, ...] | None) -> str:
        """Returns a digest of the ignored files that such a stage can read."""

    @abstractmethod
    def handed_on(self, change: Change, *, merge: bool) -> Snapshot:
        """Returns the files that later stages get. `merge` is the stage's key of that name."""

    @abstractmethod
    def shown_digest(self, snapshot: Snapshot, *, version_1: bool = False) -> str:
        """Returns a digest of the files that an approval shows."""

    @abstractmethod
    def committed_work(self, base: Snapshot, snapshot: Snapshot, first_head: str | None) -> list[str]:
        """Returns the user's uncommitted files that stages have committed. `first_head` is from the `run` event."""

    def keeps_changes(self, *, merge: bool) -> bool:
        """Whether a stage's changes reach later stages."""
        return merge

    def must_run_alone(self, *, may_write: bool) -> bool:
        return False

    def is_ambiguous(self, change: Change, *, beside_writer: bool) -> bool:
        """Whether the change may be that of another stage, which ran at the same time and may write."""
        return False

    def combined(self, before: Snapshot, parts: Sequence[Change], after: Snapshot) -> Change:
        """Returns the snapshots and paths of several stages' changes, taken as one."""
        return Change(before, after, tuple(self.repo.differences(before.tree, after.tree)))

    def start_merge(self, sides: Sequence[Snapshot], start: Snapshot) -> tuple[Snapshot, Sequence[Snapshot]]:
        """Returns the files to merge into, and the sides that git has still to merge into them."""
        return sides[0] if sides else start, sides[1:]

    def uncounted_changes(self, base: Snapshot, snapshot: Snapshot) -> dict[str, str]:
        """Returns the pipeline and prompt files that stages have changed, which no digest of the files holds."""
        changed = self.repo.differences(base.tree, snapshot.tree)
        return {path: entry for path, entry in changed.items() if not self.counts(path)}

    def edits_seen(self, edits: int) -> int:
        """Returns how many of the user's edits during a paused run its stages can see."""
        return 0

    def is_in_checkout(self, snapshot: Snapshot, origin: Snapshot) -> bool:
        """Whether the user's own folder holds these files."""
        return snapshot.tree == origin.tree and not snapshot.artifacts

    def final(self, merged: Snapshot | None) -> Snapshot | None:
        """Returns the files that the run ends with, given the merge of its last stages."""
        return merged

    def require_portable(self) -> None:  # noqa: B027
        """Raises if stages cannot run on another machine."""

    def repeat(self, earlier: Change, change: Change) -> Change:
        """Returns the change of a stage that ran again with the same definition and needs."""
        return change

    def start_from(self, base: Snapshot) -> None:  # noqa: B027
        """Tells it the files that the run begins with."""

    def release_claims(self, keep: Iterable[Path] = ()) -> None:  # noqa: B027
        """Frees every worktree that this project has claimed, but for these owners'."""

    def submodule_edits_digest(self, snapshot: Snapshot, reads: tuple[str, ...] | None) -> str:
        """Returns a digest of the uncommitted changes inside submodules that such a stage can read."""
        return ""

    def lacking(self) -> list[str]:
        """Returns the ignored folders of the checkout that stages do not get."""
        return []

    def spare(self, root: str) -> None:  # noqa: B027
        """Gives this worktree only to a stage that prefers it, since some CLIs can resume only where they began."""

    def guarded_folders(self) -> list[Path]:
        """Returns the folders that the guard makes read-only."""
        return []

    def disturbed(self) -> list[str] | None:
        """Names what has changed since `checkout` was called. Returns None if stages are meant to change it."""
        return None

    def uncopied_dependencies(self) -> list[str]:
        """Returns the checkout's ignored dependency folders and env files that are not copied for stages."""
        return []

    def globs(self, patterns: Sequence[str]) -> Globs:
        return globs(tuple(patterns), self.repo.prefix)

    def from_folder(self, path: str) -> str:
        return from_folder(path, self.repo.prefix)

    def counts(self, path: str, reads: Sequence[str] | None = None) -> bool:
        """Whether the path counts in a key. Pipeline and prompt files count through the definitions that they hold."""
        return path not in self._uncounted and not is_looms_own(path) and (reads is None or path in self.globs(reads))

    def own_files_named(self, snapshot: Snapshot, texts: Sequence[str]) -> dict[str, str | None]:
        """Returns the pipeline and prompt files that these texts name. They count like any file for such a stage."""
        named = [path for path in self.own if any(self.from_folder(path) in text for text in texts)]
        return {path: self.repo.listing(snapshot.tree).get(path) for path in named}

    def prompt_files_in(
        self, snapshot: Snapshot, reads: tuple[str, ...] | None, *, all_that_match: bool
    ) -> dict[str, str | None]:
        """Returns the prompt files that `reads` singles out or, with `all_that_match`, all that it allows."""
        if all_that_match:
            read = [path for path in self._prompts if reads is None or path in self.globs(reads)]
        else:
            read = [path for path in self._prompts if reads and self.globs(reads).singles_out(path)]
        return {path: self.repo.listing(snapshot.tree).get(path) for path in read}

    def outside_links_digest(self, snapshot: Snapshot, reads: tuple[str, ...] | None) -> str:
        """Returns a digest of the files that it reads through links and that no snapshot holds."""
        if reads == () or not self.repo.indirections(snapshot.tree).links:
            return ""
        reads = reads or ("*",)
        read, listing = self._read_set(snapshot.tree, reads), self.repo.listing(snapshot.tree)
        links = [link for link, target in read.targets.items() if target not in listing and link in self.globs(reads)]
        return digest_files(self.repo.root, sorted(links))

    def content_digest(self, tree: str, reads: tuple[str, ...] | None = None) -> str:
        if (tree, reads) not in self._digests:
            listing = self.repo.listing(tree) if reads != () else {}
            paths: Iterable[str] = listing
            if reads:
                paths = filter(self._read_set(tree, reads).__contains__, listing)
            self._digests[tree, reads] = _digest_entries(listing, paths, self._uncounted)
        return self._digests[tree, reads]

    def version_1_digest(self, tree: str) -> str:
        """Returns the digest that lock files held before included files counted."""
        return _digest_entries(self.repo.listing(tree), self.repo.listing(tree), self.own)

    def read_digest(self, snapshot: Snapshot, reads: tuple[str, ...] | None) -> str:
        return self.with_artifacts(self.content_digest(snapshot.tree, reads), snapshot, reads)

    def with_artifacts(self, content: str, snapshot: Snapshot, reads: tuple[str, ...] | None = None) -> str:
        artifacts = {path: entry[:2] for path, entry in snapshot.artifacts.items() if self.counts(path, reads)}
        return digest(content, artifacts) if artifacts else content

    def changed(self, old: str, new: str, reads: tuple[str, ...] | None = None) -> list[str]:
        paths = [path for path in without_clutter(self.repo.root, self.repo.differences(old, new)) if self.counts(path)]
        if reads is None or not paths:
            return paths
        before, after = self._read_set(old, reads), self._read_set(new, reads)
        return [path for path in paths if path in before or path in after]

    def reads_nothing(self, snapshot: Snapshot, reads: tuple[str, ...]) -> bool:
        return self.read_digest(snapshot, reads) == digest_bytes(b"") and not self.ignored_digest(reads)

    def setup_inputs(self, command: str, code: str, reads: tuple[str, ...] | None, tree: str) -> SetupInputs:
        """Returns what a command of `setup` depends on: its `reads`, an installer's manifests, or else every file."""
        if (tree, command) not in self._setup_inputs:
            listing = self.repo.listing(tree)
            manifests = digest(command, _digest_entries(listing, filter(is_manifest, listing), set()))
            words = {posixpath.normpath(self.repo.prefix + word) for word in re.split(r"[\s='\"]", code)}
            named = {path: listing[path] for path in sorted(words & listing.keys())}
            is_installer = reads is None and only_installs(code) and not self._builds_own_code(code, named, listing)
            files = digest(named, "" if is_installer else self.content_digest(tree, reads))
            self._setup_inputs[tree, command] = SetupInputs(manifests if reads is None else command, files)
        return self._setup_inputs[tree, command]

    def _builds_own_code(self, code: str, named: Iterable[str], listing: Mapping[str, str]) -> bool:
        manifests = [path for path in {*named, *filter(is_manifest, listing)} if tells_of_own_code(path)]
        blobs = {path: listing[path].split()[2] for path in manifests if " blob " in listing[path]}
        return builds_own_code(code, dict(zip(blobs, self.repo.contents(blobs.values()), strict=True)))


def _within(root: Path, paths: Iterable[Path]) -> set[str]:
    """Returns those under the root, from there. A link stands for itself and for its target."""
    resolved = {form for path in paths for form in (path.resolve(), path.parent.resolve() / path.name)}
    return {str(path.relative_to(root)) for path in resolved if path.is_relative_to(root)}


def _digest_entries(listing: dict[str, str], paths: Iterable[str], left_out: set[str]) -> str:
    # As `counts` has it, without a call for each file.
    counted = sorted([p for p in paths if p not in left_out and not ("loom" in p and is_looms_own(p))])
    return digest_bytes(encode("\0".join([*counted, *map(listing.__getitem__, counted)])))


def digest_files(root: Path, paths: Sequence[str], links_from: Path | None = None) -> str:
    """Returns a digest of the files: by content, or by size and time where there are too many to read.

    If `root` holds copies, `links_from` is the folder of the originals, from which links among them are followed.
    """
    entries: list[object] = []
    for path in paths:
        file = links_from / path if links_from and (root / path).is_symlink() else root / path
        with suppress(OSError):
            stat = file.stat()
            if len(paths) > 1000 or stat.st_size > 16 << 20:
                entries.append((path, stat.st_size, stat.st_mtime_ns))
            elif S_ISREG(stat.st_mode):
                entries.append((path, hashlib.sha256(file.read_bytes()).hexdigest()))
    return digest(entries) if entries else ""
