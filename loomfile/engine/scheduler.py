"""Which stage of one graph may start. Pure: it is told what ended, and answers with names."""

from collections.abc import Sequence

from loomfile.model.graphs import reachable
from loomfile.model.result import StageResult
from loomfile.spec.pipeline import Graph


class Scheduler:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        # One that is invalidated stays until it is replaced: a stage that is being stopped may still read it.
        self.results: dict[str, StageResult] = {}
        self.ended: set[str] = set()
        self._dependents: dict[str, list[str]] = {name: [] for name in graph.nodes}
        for name, node in graph.nodes.items():
            for waited in node.waits:
                self._dependents[waited].append(name)
        self._unmet = {name: len(node.waits) for name, node in graph.nodes.items()}

    def roots(self) -> list[str]:
        return [name for name, unmet in self._unmet.items() if not unmet]

    def finals(self) -> list[str]:
        return [name for name, dependents in self._dependents.items() if not dependents]

    def finish(self, name: str, result: StageResult) -> list[str]:
        """Returns the stages that this lets start."""
        self.results[name] = result
        self.ended.add(name)
        for dependent in self._dependents[name]:
            self._unmet[dependent] -= 1
        return [dependent for dependent in self._dependents[name] if not self._unmet[dependent]]

    def outdated_by(self, name: str, outer_approvals: frozenset[str]) -> list[str]:
        """Returns the stages to go through again: one that was sent back, or an approval that has to ask after all.

        `outer_approvals` are for a graph further out to ask again.
        """
        control = self.results[name].control
        if control.sends_back:
            return [control.sends_back]
        if approvals := control.reapprove - outer_approvals:
            return [name, *(other for other in self.ended if self.results[other].control.cached_approvals & approvals)]
        return []

    def invalidate(self, names: Sequence[str]) -> tuple[set[str], list[str]]:
        """Forgets these results and all that followed from them. Returns those, and the ones to start again."""
        undone = {*names, *reachable(names, self._dependents.__getitem__)}
        for name in undone & self.ended:
            self.ended.remove(name)
            for dependent in self._dependents[name]:
                self._unmet[dependent] += 1
        return undone, [name for name in self.graph.nodes if name in undone and not self._unmet[name]]
