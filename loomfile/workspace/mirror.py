"""A repository's stand-in on a node of a cluster, and the git packs that keep the two in step."""

import fcntl
import os
import posixpath
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from loomfile.model.files import Files
from loomfile.workspace.bundles import lines
from loomfile.workspace.git import Git
from loomfile.workspace.repo import SUBMODULE, Repo

# What decides how a stage commits, and how files turn into blobs.
SHARED_SETTINGS = r"^(user\.(name|email)|core\.(autocrlf|eol))$"
OWN_SETTINGS = {
    "gc.auto": "0",  # no ref keeps the snapshots there
    # With LFS at work, what a stage wrote would stay on the node, and only a pointer to it come back.
    **{f"filter.lfs.{name}": "" for name in ("clean", "smudge", "process")},
    "filter.lfs.required": "false",
}
HELD = "refs/loom/held/"
RECENT_HEADS = 8
LOOSE_OBJECTS = 100  # as for a fetch: many small packs slow git down


class Likeness(NamedTuple):
    """All that a stand-in shares with the repository, objects aside."""

    root: str
    object_format: str
    settings: tuple[tuple[str, str], ...]
    files: tuple[tuple[str, str], ...]  # in its git folder


def describe(repo: Repo) -> Likeness:
    def text(path: Path) -> str:
        with suppress(OSError):
            return os.fsdecode(path.read_bytes())
        return ""

    found = (repo.git.optional("config", "-z", "--get-regexp", SHARED_SETTINGS) or "").split("\0")
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git/ignore")
    ignores = repo.root / (repo.git.optional("config", "--type=path", "core.excludesFile") or usual)
    files = {name: text(repo.common_dir / name) for name in ("shallow", "info/attributes", "info/exclude")}
    files["info/exclude"] = f"{text(ignores)}\n{files['info/exclude']}"
    settings = tuple(entry.partition("\n")[::2] for entry in found if entry)
    return Likeness(str(repo.root), repo.git("rev-parse", "--show-object-format"), settings, tuple(files.items()))


def left_out(repo: Repo, tree: str) -> list[str]:
    """Notices of what a worktree here would have, and one on a node has not."""
    notes = []
    if any(entry.startswith(SUBMODULE) for entry in repo.listing(tree).values()):
        notes.append("on a node, submodules are empty; `workspace.setup` can fetch them")
    attributes = [path for path in repo.listing(tree) if posixpath.basename(path) == ".gitattributes"]
    if attributes and repo.git.optional("grep", "-qF", " filter=", tree, "--", *attributes) is not None:
        notes.append("on a node, files under LFS or another git filter are as git stores them, such as pointers")
    return notes


def open_stand_in(folder: Path, likeness: Likeness, prefix: str) -> Repo:
    root = folder / Path(likeness.root).name
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    git, git_dir = Git(root), root / ".git"
    with (root.parent / f"{root.name}.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (git_dir / "ready").exists():
            git("init", "--quiet", "--template=", f"--object-format={likeness.object_format}")
            (git_dir / "info").mkdir(exist_ok=True)
            for name, value in (*likeness.settings, *OWN_SETTINGS.items(), ("core.excludesFile", os.devnull)):
                git("config", name, value)
            for name, content in likeness.files:
                if content:
                    (git_dir / name).write_bytes(os.fsencode(content))
            (git_dir / "ready").touch()
    return Repo(git, root / prefix, git_dir, git_dir)


def held_heads(repo: Repo) -> list[str]:
    """Commits whose whole history has arrived."""
    options = ("--sort=-committerdate", f"--count={RECENT_HEADS}", "--format=%(objectname)")
    return repo.git("for-each-ref", *options, HELD).split()


def hold_head(repo: Repo, head: str) -> None:
    repo.git.optional("update-ref", HELD + head, head)  # another run may be at it too


def missing(repo: Repo, objects: Sequence[str]) -> list[str]:
    found = repo.git("cat-file", "--batch-check=%(objectname)", stdin=lines(objects)) if objects else ""
    return [line.partition(" ")[0] for line in found.splitlines() if line.endswith(" missing")]


def beyond(repo: Repo, files: Files, known: Iterable[str], *trees: str) -> list[str]:
    """The objects that a snapshot and `trees` need, less those behind these commits and trees."""
    wanted = [*tops(files), *trees, *(one.blob for one in files.artifacts.values())]
    unwanted = [f"^{name}{peel}" for name in known for peel in ("", "^{tree}")]
    # A partial clone is not made to fetch its past.
    options = ("--objects", "--no-object-names", "--missing=allow-promisor", "--stdin")
    return repo.git("rev-list", *options, stdin=lines([*wanted, *unwanted])).split()


def tops(files: Files) -> list[str]:
    return [name for name in (files.commit, files.tree, files.head, files.staged) if name]


def receive(repo: Repo, pack: bytes) -> None:
    few = int.from_bytes(pack[8:12]) < LOOSE_OBJECTS
    repo.git(*(("unpack-objects", "-q") if few else ("index-pack", "--stdin")), stdin=pack)
