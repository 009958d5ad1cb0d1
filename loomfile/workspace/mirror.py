"""A repository's mirror on a node of a cluster, and the git packs that keep the two in step."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from loomfile.model.snapshot import Change, Snapshot
from loomfile.process import locks
from loomfile.workspace.bundles import rev_list_input
from loomfile.workspace.git import Git, GitError, line_joined, nul_joined
from loomfile.workspace.repo import SUBMODULE, Repo

# What decides how a stage commits, and how files turn into blobs.
SHARED_SETTINGS = r"^(user\.(name|email)|core\.(autocrlf|eol))$"
FILTERS = "loom.filters"
HELD = "refs/loom/held/"
RECENT_HEADS = 8
LOOSE_OBJECTS = 100  # as for a fetch: many small packs slow git down


class RepoConfig(NamedTuple):
    """All that a mirror shares with the repository, objects aside."""

    root: str
    object_format: str
    settings: tuple[tuple[str, str], ...]
    files: tuple[tuple[str, str], ...]  # in its git folder
    filters: tuple[str, ...]  # such as LFS, which work only beside the repository


def read_config(repo: Repo) -> RepoConfig:
    """Returns the settings and files of the repository that its mirrors need."""

    def text(path: Path) -> str:
        with suppress(OSError):
            return os.fsdecode(path.read_bytes())
        return ""

    def settings(pattern: str) -> list[tuple[str, str]]:
        found = repo.git.optional("config", "-z", "--get-regexp", pattern) or ""
        return [entry.partition("\n")[::2] for entry in found.split("\0") if entry]

    files = {"shallow": text(repo.store.shallow)}
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git")
    for name, key, default in (("exclude", "excludesFile", "ignore"), ("attributes", "attributesFile", "attributes")):
        users = repo.root / (repo.git.optional("config", "--type=path", f"core.{key}") or usual / default)
        files |= {f"info/{name}": text(repo.common_dir / "info" / name), key: text(users)}
    filters = {key.split(".", 1)[1].rpartition(".")[0] for key, _ in settings(r"^filter\..*\.(clean|smudge|process)$")}
    shared = tuple(settings(SHARED_SETTINGS))
    return RepoConfig(str(repo.root), repo.object_format, shared, tuple(files.items()), tuple(sorted(filters)))


def limitations(repo: Repo, tree: str, repo_config: RepoConfig) -> list[str]:
    """Returns notices of what a worktree here would have, and one on a node has not."""
    notes, listing = [], repo.listing(tree)
    if any(entry.startswith(SUBMODULE) for entry in listing.values()):
        notes.append("on a node, submodules are empty; `workspace.setup` can fetch them")
    if found := _filtered(repo.git, listing, repo_config.filters):
        notes.append(f"on a node, {found[0]} and other files under the git filter {found[1]} are as git stores them")
    return notes


def _filtered(git: Git, paths: Collection[str], filters: Collection[str]) -> tuple[str, str] | None:
    """Returns the first of these paths that is under one of these filters, with the filter."""
    fields = git.fields("check-attr", "-z", "--stdin", "filter", stdin=nul_joined(paths)) if filters and paths else []
    return next((pair for pair in zip(fields[::3], fields[2::3], strict=True) if pair[1] in filters), None)


def refuse_filtered(repo: Repo, worktree: Path, change: Change) -> None:
    """Raises GitError if the change writes a file that is under a git filter.

    Such a file would be taken as git stores it: committed in the clear, or garbled in the checkout.
    """
    before, after = change.before, change.after
    written = {path for path, entry in repo.differences(before.tree, after.tree).items() if not entry.endswith("D")}
    if after.head and after.head != before.head:
        written |= repo.touched(before.head, after.head) & repo.listing(after.head).keys()
    git = Git(worktree, {"GIT_DIR": str(repo.common_dir), "GIT_WORK_TREE": str(worktree)})  # its .git may be gone
    if found := _filtered(git, written, repo.git("config", FILTERS).splitlines()):
        message = f"it wrote {found[0]}, which is under the git filter {found[1]}, and filters do not run on a node"
        raise GitError(message, "Give this stage `runs_on: local`.")


def open_mirror(folder: Path, origin: str, prefix: str) -> Repo:
    """Returns the mirror in `folder` of the repository whose root is `origin`."""
    root = folder / "repository" / Path(origin).name
    return Repo(Git(root), root / prefix, root / ".git", root / ".git")


def create_mirror(folder: Path, repo_config: RepoConfig) -> None:
    """Creates the mirror in `folder`, unless it is there already."""
    repo = open_mirror(folder, repo_config.root, "")
    git, git_dir = repo.git, repo.common_dir
    repo.root.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("ab") as lock:
        locks.lock(lock)
        if (git_dir / "ready").exists():
            return
        git("init", "--quiet", "--template=", f"--object-format={repo_config.object_format}")
        (git_dir / "info").mkdir(exist_ok=True)
        for name, content in repo_config.files:
            if content:
                (git_dir / name).write_bytes(os.fsencode(content))
        settings = dict(repo_config.settings) | {FILTERS: "\n".join(repo_config.filters), "gc.auto": "0"}
        settings |= {f"core.{key}": str(git_dir / key) for key in ("excludesFile", "attributesFile")}
        for name in ("lfs", *repo_config.filters):  # the node may have them, but not their keys and stores
            settings |= {f"filter.{name}.{key}": "" for key in ("clean", "smudge", "process", "required")}
        for name, value in settings.items():
            git("config", name, value)
        (git_dir / "ready").touch()


def complete_heads(repo: Repo) -> list[str]:
    """Returns the latest commits whose whole history has arrived."""
    options = ("--sort=-committerdate", f"--count={RECENT_HEADS}", "--format=%(objectname)")
    return repo.git("for-each-ref", *options, HELD).split()


def mark_complete(repo: Repo, head: str) -> None:
    """Records that a commit's whole history has arrived."""
    repo.git.optional("update-ref", HELD + head, head)  # another run may be at it too


def missing(repo: Repo, objects: Sequence[str]) -> list[str]:
    """Returns those of the objects that the repository lacks."""
    found = repo.git("cat-file", "--batch-check=%(objectname)", stdin=line_joined(objects)) if objects else ""
    return [line.partition(" ")[0] for line in found.splitlines() if line.endswith(" missing")]


def objects_needed(repo: Repo, snapshot: Snapshot, known: Iterable[str], *trees: str) -> list[str]:
    """Returns the objects that a snapshot and `trees` need, less those behind the `known` commits and trees."""
    # A partial clone is not made to fetch its past.
    options = ("--objects", "--no-object-names", "--missing=allow-promisor", "--stdin")
    return repo.git("rev-list", *options, stdin=rev_list_input([snapshot], known, *trees)).split()


def receive(repo: Repo, pack: bytes) -> None:
    """Adds a pack's objects to the repository."""
    object_count = int.from_bytes(pack[8:12])
    if object_count < LOOSE_OBJECTS:
        repo.git("unpack-objects", "-q", stdin=pack)
    else:
        repo.git("index-pack", "--stdin", stdin=pack)
