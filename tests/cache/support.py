"""Jobs, and a workspace that needs no git: a tree's id is its files, as in `a=1 b=2`."""

from types import SimpleNamespace

from loomfile.model.job import JobRecord, Outcome
from loomfile.model.snapshot import Change, Snapshot


def snapshot(tree="a=1"):
    return Snapshot(tree, f"commit of {tree}")


def job(job_id="old/1", kind="agent", key=None, tree="a=1", **outcome):
    change = Change.none(snapshot(tree))
    return JobRecord(job_id, kind, "s", "s", "s", key or {"prompt": "p"}, change, 2, outcome=Outcome(**outcome))


class FakeWorkspace:
    def __init__(self, mode="worktree", tree="a=1"):
        self.mode, self.tree = mode, tree
        self.own = set()
        self.pins = SimpleNamespace(holds=lambda snapshot: True, add=lambda snapshots: None)
        self.repo = SimpleNamespace(git_dir=None, head=lambda: None, differences=self._differences)

    def _differences(self, old, new):
        return {entry.partition("=")[0]: entry for entry in sorted({*old.split()} ^ {*new.split()})}

    def checkout(self, ignored=()):
        return snapshot(self.tree)

    def changed(self, old, new, reads=None):
        return [path for path in self._differences(old, new) if reads is None or path in reads]

    def content_digest(self, tree):
        return tree

    def read_digest(self, snapshot, reads):
        return " ".join(entry for entry in snapshot.tree.split() if reads is None or entry[0] in reads)

    def rebase(self, change, snapshot, label):
        return Change.none(snapshot)
