"""Which stages a command is about, and how each of the others is treated."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property

from loomfile.model.graphs import reachable
from loomfile.model.names import containers_of, path_of, unknown_stage
from loomfile.model.status import Mode
from loomfile.spec.pipeline import Node, Pipeline
from loomfile.templates.syntax import is_template


class Selection:
    """The mode of each stage. `loom up X` stops at X; with `fresh`, as in `loom run --stage X`, X runs again."""

    def __init__(
        self,
        pipeline: Pipeline,
        targets: Sequence[str] = (),
        *,
        fresh: bool = False,
        downstream: bool = False,
    ) -> None:
        self._nodes = pipeline.nodes
        self.targets = tuple(targets)
        self.fresh = fresh
        self.others = Mode.PASSIVE if fresh else Mode.OFF
        for target in targets:
            if path_of(target) not in pipeline.nodes:
                raise unknown_stage(target, pipeline.nodes)
        chosen = {path_of(target) for target in targets}
        self._groups = {group for path in chosen for group in containers_of(path)}
        self._after = (
            self._inside({*reachable(chosen | self._groups, self._dependents.__getitem__)}) if downstream else set()
        )
        self._needed: dict[frozenset[str], set[str]] = {}
        self._before = self.before(chosen | self._after) | chosen

    def continuing(self) -> "Selection":
        """Returns it for a run that goes on, in which the other stages' results and open approvals stand."""
        selection = copy(self)
        selection.others = Mode.PASSIVE
        return selection

    def mode(self, instance: str) -> Mode:
        if not self.targets:
            return Mode.NORMAL
        path = path_of(instance)
        if any(_covers(target, instance) for target in self.targets):
            return Mode.FRESH if self.fresh else Mode.NORMAL
        if self._is_other_item(instance):
            return Mode.PASSIVE
        if path in self._after or path in self._groups:
            return Mode.NORMAL
        if path in self._before or any(group in self._before for group in containers_of(path)):
            return Mode.RECORDED if self.fresh else Mode.NORMAL
        return self.others

    def _is_other_item(self, instance: str) -> bool:
        """Whether it belongs to another item than a target does, and no other target needs it."""
        rest = frozenset(target for target in self.targets if not self._runs_apart(target, instance))
        if len(rest) == len(set(self.targets)):
            return False
        if rest not in self._needed:
            self._needed[rest] = self.before(map(path_of, rest))
        is_around = any(_covers(instance, target) for target in rest)
        return not is_around and path_of(instance) not in self._needed[rest]

    def _runs_apart(self, target: str, instance: str) -> bool:
        """Whether the two are in different items. `x[1]` does not need `x[0]`, unless the items run one by one."""
        path = ""
        for wanted, part in zip(target.split("."), instance.split("."), strict=False):
            if path_of(wanted) != path_of(part):
                return False
            path = f"{path}.{path_of(part)}".lstrip(".")
            if wanted != part and "[" in wanted and "[" in part:
                node = self._nodes[path]  # a template is not rendered yet, so it may come out true
                is_sequential = node.stage.sequential or is_template(node.written.get("sequential"))
                return not is_sequential or _index(part) > _index(wanted)
        return False

    def is_leaf(self, instance: str) -> bool:
        node = self._nodes.get(path_of(instance))
        return node is not None and node.graph is None

    def before(self, paths: Iterable[str]) -> set[str]:
        """Returns every stage that has ended by the time that these start."""
        starts = {start for path in paths for start in (path, *containers_of(path))}
        return self._inside({*reachable(starts, lambda path: self._waits.get(path, ()))})

    @cached_property
    def _waits(self) -> dict[str, list[str]]:
        return {path: [_sibling(node, name) for name in node.waits] for path, node in self._nodes.items()}

    @cached_property
    def _dependents(self) -> dict[str, list[str]]:
        dependents = defaultdict(list)
        for path, waits in self._waits.items():
            for waited in waits:
                dependents[waited].append(path)
        return dependents

    def _inside(self, paths: set[str]) -> set[str]:
        if not paths:
            return paths
        return paths | {path for path in self._nodes if not paths.isdisjoint(containers_of(path))}


def _sibling(node: Node, name: str) -> str:
    return node.path.removesuffix(node.name) + name


def _index(part: str) -> int:
    return int(part[part.index("[") + 1 : -1])


def _covers(target: str, instance: str) -> bool:
    """Whether the instance is the target or inside it. `g.x` covers `g[2].x[0].y`; `g[1].x` does not."""
    wanted, parts = target.split("."), instance.split(".")
    return len(wanted) <= len(parts) and all(w in (p, path_of(p)) for w, p in zip(wanted, parts, strict=False))
