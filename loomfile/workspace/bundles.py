"""Sends snapshots to another clone, as a git pack of what they add to one commit.

A `git bundle` would not do: snapshots have no ancestor in common with that commit, so it would hold every file.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from loomfile.model.snapshot import Snapshot
from loomfile.workspace.git import line_joined
from loomfile.workspace.repo import Repo

BATCH_BYTES = 32 << 20


def has_commit(repo: Repo, commit: str) -> bool:
    return repo.git.optional("cat-file", "-e", f"{commit}^{{commit}}") is not None


def rev_list_input(snapshots: Iterable[Snapshot], known: Iterable[str | None], *trees: str) -> bytes:
    """Returns the input for `rev-list --stdin` that lists what snapshots and `trees` need.

    What is behind the `known` commits and trees is left out.
    """
    wanted = set(trees)
    for snapshot in snapshots:
        wanted.update(object_ids(snapshot))
        wanted.update(artifact.blob for artifact in snapshot.artifacts.values())
    excluded = []
    for name in filter(None, known):
        excluded += [f"^{name}", f"^{name}^{{tree}}"]
    return line_joined([*sorted(wanted), *excluded])


def object_ids(snapshot: Snapshot) -> list[str]:
    """Returns the ids of the commits and trees that a snapshot names."""
    names = (snapshot.commit, snapshot.tree, snapshot.head, snapshot.staged, *snapshot.refs.values())
    return [name for name in names if name]


def objects_beyond(repo: Repo, snapshots: list[Snapshot], head: str | None) -> dict[str, str]:
    """Returns id to path, for all that a clone of `head` lacks, however shallow it is. A commit has no path."""
    listed = repo.git("rev-list", "--objects", "--stdin", stdin=rev_list_input(snapshots, [head]))
    paths = {one.blob: path for snapshot in snapshots for path, one in snapshot.artifacts.items()}
    entries = (line.partition(" ") for line in listed.split("\n") if line)
    return {name: path or paths.get(name, "") for name, _, path in entries}


def in_batches(repo: Repo, objects: Iterable[str]) -> list[dict[str, int]]:
    """Returns the objects with their sizes, in batches small enough to hold in memory."""
    sizes = repo.git("cat-file", "--batch-check=%(objectname) %(objectsize)", stdin=line_joined(objects))
    batches: list[dict[str, int]] = []
    room = 0
    for name, size in map(str.split, sizes.splitlines()):
        room -= int(size) + 1
        if room < 0:
            batches.append({})
            room = BATCH_BYTES - int(size)
        batches[-1][name] = int(size)
    return batches


def contents(repo: Repo, objects: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    """Yields each object's id and content."""
    for batch in in_batches(repo, objects):
        yield from zip(batch, repo.contents(batch), strict=True)


def pack(repo: Repo, objects: Iterable[str]) -> bytes:
    return repo.git.output("pack-objects", "--stdout", "--quiet", stdin=line_joined(objects))


def unpack(repo: Repo, data: bytes) -> None:
    """Adds a pack's objects. git checks each as it does a push's, so no tree holds `..` or `.git`."""
    repo.git("index-pack", "--stdin", "--fsck-objects", stdin=data)


def is_whole(repo: Repo, snapshots: list[Snapshot], head: str | None) -> bool:
    """Whether the repository has every object that the snapshots need beyond `head`."""
    return not repo.git.attempt(
        "rev-list", "--objects", "--quiet", "--stdin", stdin=rev_list_input(snapshots, [head])
    ).returncode


def quarantined(repo: Repo, folder: Path) -> Repo:
    """Returns the same repository, except that new objects go to `folder`, and are gone with it."""
    (folder / "info").mkdir(parents=True)
    (folder / "info" / "alternates").write_bytes(bytes(repo.store.objects) + b"\n")
    return Repo(
        repo.git.with_env(GIT_OBJECT_DIRECTORY=str(folder)), repo.folder, repo.git_dir, repo.common_dir, repo.store
    )
