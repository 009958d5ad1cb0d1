"""What `loom apply` has done, oldest first: the base for later runs, and the way back for `--undo`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from loomfile.model.snapshot import Snapshot
from loomfile.state.log import Log, read_log, rewrite_log
from loomfile.state.project import Project

_SNAPSHOTS = ("base", "result", "before", "after")


class Applied(NamedTuple):
    run: str
    tree: str  # of the run's result
    # These four are there if the run changed any file.
    base: Snapshot | None = None
    result: Snapshot | None = None
    digest: str = ""
    vars: str = ""

    before: Snapshot | None = None  # the checkout
    after: Snapshot | None = None
    modes: Mapping[str, int] = {}  # the permissions of the files that it deleted
    ignored: Sequence[str] = ()  # the files that this apply and earlier ones wrote although git ignores them
    branch: str = ""
    commit: str = ""  # the branch's tip
    replies: Sequence[str] | None = None  # those that no earlier apply had taken; version 1 did not record them
    time: float = 0.0
    forced: bool = False  # `before` may be the only copy of work of the user's
    started: bool = False  # written before the checkout is, in case loom is killed

    @property
    def snapshots(self) -> list[Snapshot]:
        return [files for name in _SNAPSHOTS if (files := getattr(self, name))]

    def to_json(self) -> dict[str, Any]:
        given = {name: value for name, value in self._asdict().items() if value != self._field_defaults.get(name)}
        return given | {name: given[name].to_json() for name in _SNAPSHOTS if name in given}


def read_applied(project: Project) -> list[Applied]:
    """Returns the project's applies, including those that were started and never ended."""
    return read_applied_log(project.applied)


def read_applied_log(path: Path) -> list[Applied]:
    found = []
    for record in read_log(path):
        known = {name: value for name, value in record.items() if name in Applied._fields}
        known.update({name: Snapshot.from_json(known[name]) for name in _SNAPSHOTS if name in known})
        found.append(Applied(**known))
    return found


def add_applied(project: Project, applied: Applied) -> None:
    with closing(Log(project.applied)) as log:
        log.append(applied.to_json())


def rewrite_applied(project: Project, kept: Iterable[Applied]) -> None:
    rewrite_log(project.applied, [applied.to_json() for applied in kept])
