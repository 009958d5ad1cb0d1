"""The files that a stage sees, and what it did to them, as git object ids."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

OWN_REFS = ("refs/heads/", "refs/tags/")  # the others follow a remote
STASH = "refs/stash"  # in a snapshot, its entries are refs/stash/N, oldest first


def ref_in_words(name: str) -> str:
    """Returns "the branch NAME" or "the tag NAME", and nothing for any other ref."""
    if not name.startswith(OWN_REFS):
        return ""
    _, kind, short = name.split("/", 2)
    return f"the {'branch' if kind == 'heads' else 'tag'} {short}"


def from_folder(path: str, prefix: str) -> str:
    """Returns a path from the top of the workspace as it is written from the pipeline's folder."""
    return posixpath.relpath(f"/{path}", f"/{prefix}") if prefix else path


def some_of(names: Sequence[str], most: int = 3) -> str:
    """Lists the first few, and counts the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


class Artifact(NamedTuple):
    """A file that is passed between stages outside the tree, since git may ignore it."""

    mode: str
    blob: str
    generation: int  # how many stages have written it; at a join the later writer wins


class Snapshot(NamedTuple):
    """The files and the git state that a stage starts from or leaves."""

    tree: str  # every file that is not ignored
    commit: str  # a snapshot of that tree, whose parents are the snapshots it came from
    head: str | None = None  # what HEAD and the index hold in the stage's worktree
    staged: str | None = None
    artifacts: Mapping[str, Artifact] = {}
    history: str = ""  # a digest of the changes that stages made on the way here
    folders: tuple[str, ...] = ()  # empty ones that stages made, which no tree can hold
    refs: Mapping[str, str] = {}  # those that stages made or moved, to their ids; a deleted one has none
    branch: str = ""  # one of them that HEAD is on

    def without_stash(self) -> "Snapshot":
        """Returns it as other stages get it. A stash is only for the later turns of the agent that made it."""
        return self._replace(refs={name: commit for name, commit in self.refs.items() if not name.startswith(STASH)})

    def to_json(self) -> dict[str, Any]:
        stored = {
            "tree": self.tree,
            "commit": self.commit,
            "head": self.head,
            "staged": self.staged,
            "artifacts": self.artifacts,
            "history": self.history,
            "folders": self.folders,
            "refs": self.refs,
            "branch": self.branch,
        }
        return {name: value for name, value in stored.items() if value}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Snapshot":
        artifacts = {path: Artifact(*entry) for path, entry in data.get("artifacts", {}).items()}
        head, staged, history = data.get("head"), data.get("staged"), data.get("history", "")
        folders, refs, branch = tuple(data.get("folders", ())), data.get("refs", {}), data.get("branch", "")
        return cls(data["tree"], data["commit"], head, staged, artifacts, history, folders, refs, branch)


class Change(NamedTuple):
    """What one job did to its files."""

    before: Snapshot
    after: Snapshot
    paths: tuple[str, ...] = ()  # from the top of the workspace
    artifacts: tuple[str, ...] = ()
    digest: str = ""  # of the new contents; it stays as recorded when the change is rebased onto other files

    @classmethod
    def none(cls, snapshot: Snapshot) -> "Change":
        return cls(snapshot, snapshot)

    def to_json(self) -> dict[str, Any]:
        if self.after == self.before and not self.digest:
            return {"before": self.before.to_json()}
        snapshots = {"before": self.before.to_json(), "after": self.after.to_json()}
        return {**snapshots, "paths": self.paths, "artifacts": self.artifacts, "digest": self.digest}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Change":
        before = Snapshot.from_json(data["before"])
        if "after" not in data:
            return cls.none(before)
        after = Snapshot.from_json(data["after"])
        return cls(before, after, tuple(data["paths"]), tuple(data["artifacts"]), data["digest"])
