"""After `loom apply`, a run tries the files that the applied run began with, to find its results still current.

That base serves only if every applied change is made again with no agent call. Until that is known nobody is paid,
and only the scripts that lead to those changes run.
"""

from collections.abc import Iterable

from loomfile.engine.selection import Selection
from loomfile.model.names import path_of
from loomfile.model.status import Mode
from loomfile.workspace.steps import Step


class Trial:
    def __init__(self, selection: Selection, expected: Iterable[Step] = ()) -> None:
        self._unconfirmed = set(expected)
        left_out = (Mode.OFF, Mode.PASSIVE)
        self._awaited = {step for step in self._unconfirmed if selection.mode(step.stage) not in left_out}
        stages = {step.stage for step in self._unconfirmed}
        self._before = selection.before(stages) if stages else set()
        self._leading_to_them = {path.partition(".")[0] for path in stages | self._before}
        self.deferred: list[str] = []  # stages that were kept from running
        self.refuted_by = ""  # a stage before an applied one that needs a new call

    @property
    def is_open(self) -> bool:
        return bool(self._unconfirmed)

    def confirm(self, step: Step) -> None:
        self._unconfirmed.discard(step)
        self._awaited.discard(step)

    def admits(self, stage: str, *, paid: bool) -> bool:
        """Whether the stage may run now. One that may not is noted."""
        path = path_of(stage)
        if paid and self._unconfirmed and path in self._before:
            self.refuted_by = self.refuted_by or stage
        elif not self._awaited or (not paid and path.partition(".")[0] in self._leading_to_them):
            return True
        self.deferred.append(stage)
        return False

    def why_refuted(self, *, waiting: bool) -> str:
        """Says why the old base does not serve, after a walk. `waiting` says that a person has to answer."""
        awaited = sorted({step.stage for step in self._awaited})
        called = self.refuted_by or next((stage for stage in self.deferred if path_of(stage) in awaited), "")
        if called:
            return f"{called} has to run again"
        return f"{awaited[0]} does not give the changes that were applied" if awaited and not waiting else ""

    @property
    def holds_stages_back(self) -> bool:
        return bool(self._awaited)
