"""Which stages a command is about, and how each of the others is treated."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

from loomfile.model.errors import UsageError
from loomfile.model.graphs import reachable
from loomfile.model.items import ItemNames
from loomfile.model.names import NamePart, containers_of, parse_name, path_of, path_of_parts, unknown_stage
from loomfile.model.status import Mode
from loomfile.spec.pipeline import Node, Pipeline
from loomfile.templates.syntax import is_template


class _Level(NamedTuple):
    """One stage in an instance's name. The second of `g[2].x[0]` is `x`, `g[2].x` and 0."""

    stage: str
    name: str
    item: int | None


class Selection:
    """The mode of each stage. `loom up X` stops at X; with `fresh`, as in `loom run --stage X`, X runs again.

    A target may name an item by its value. That is looked up in the list that this walk finds, since the item may
    have had another index in the last run.
    """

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
        self._parts = {target: self._parse(target) for target in targets}
        self._paths = {target: path_of_parts(parts) for target, parts in self._parts.items()}
        self._items = ItemNames()
        self._found: dict[str, dict[str, list[int]]] = defaultdict(dict)  # the indexes, by fan-out and typed item
        # For each item in a target, by its depth: whether each fan-out that might have it did.
        self._looked_up: dict[tuple[str, int], dict[str, bool]] = defaultdict(dict)
        chosen = set(self._paths.values())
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

    def declare_items(self, fan_out: str, items: Sequence[Any]) -> None:
        """Takes a fan-out's list, and looks up the items that targets name in it."""
        self._items.declare(fan_out, items)
        self._found.pop(fan_out, None)
        depth = fan_out.count(".")
        for target, parts in self._parts.items():
            typed = parts[depth].item if depth < len(parts) else None
            if typed is not None and self._covers([*parts[:depth], NamePart(parts[depth].stage)], fan_out):
                lists = self._looked_up[target, depth]
                lists[fan_out] = lists.get(fan_out) or self._index_of(fan_out, typed) is not None

    def require_named_items(self) -> None:
        """Raises, after a walk, if a target names an item that none of the lists had, or that is there twice."""
        for (target, depth), lists in self._looked_up.items():
            if not any(lists.values()):
                raise self._items.not_one_item(next(iter(lists)), self._parts[target][depth].item or "")

    def stored_name(self, target: str) -> str:
        """Returns a target with its items' indexes, as far as those are known."""
        try:
            return self._items.resolve(self._parts[target])
        except UsageError:
            return target

    def is_named_by(self, typed: str, instance: str) -> bool:
        """Whether the typed name is the instance's, or its path."""
        parts = parse_name(typed, self._nodes) or ()
        return len(parts) == instance.count(".") + 1 and self._covers(parts, instance)

    def mode(self, instance: str) -> Mode:
        if not self.targets:
            return Mode.NORMAL
        path = path_of(instance)
        if any(self._covers(parts, instance) for parts in self._parts.values()):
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
            self._needed[rest] = self.before(self._paths[target] for target in rest)
        is_around = any(self._is_around(instance, self._parts[target]) for target in rest)
        return not is_around and path_of(instance) not in self._needed[rest]

    def _runs_apart(self, target: str, instance: str) -> bool:
        """Whether the two are in different items. `x[1]` does not need `x[0]`, unless the items run one by one."""
        for wanted, level in zip(self._parts[target], _levels(instance), strict=False):
            if wanted.stage != level.stage:
                return False
            if wanted.item is None or level.item is None:
                continue
            if (index := self._index_of(level.name, wanted.item)) != level.item:
                node = self._nodes[path_of(level.name)]  # a template is not rendered yet, so it may come out true
                is_sequential = node.stage.sequential or is_template(node.written.get("sequential"))
                return not is_sequential or index is None or level.item > index
        return False

    def _covers(self, target: Sequence[NamePart], instance: str) -> bool:
        """Whether the instance is the target or inside it. `g.x` covers `g[2].x[0].y`; `g[1].x` does not."""
        levels = _levels(instance)
        return len(target) <= len(levels) and all(
            wanted.stage == level.stage and (wanted.item is None or self._is_item(wanted, level))
            for wanted, level in zip(target, levels, strict=False)
        )

    def _is_around(self, instance: str, target: Sequence[NamePart]) -> bool:
        """Whether the target is the instance or inside it."""
        levels = _levels(instance)
        return len(levels) <= len(target) and all(
            wanted.stage == level.stage and (level.item is None or self._is_item(wanted, level))
            for wanted, level in zip(target, levels, strict=False)
        )

    def _is_item(self, wanted: NamePart, level: _Level) -> bool:
        if wanted.item is None or level.item is None:
            return False
        return self._index_of(level.name, wanted.item) == level.item

    def _index_of(self, fan_out: str, typed: str) -> int | None:
        """Returns the index of the one item that the text names, if there is just one."""
        if fan_out not in self._items.lists:
            return int(typed[:10]) if typed.isdecimal() else None
        if typed not in (found := self._found[fan_out]):
            found[typed] = self._items.lists[fan_out].find(typed)
        return found[typed][0] if len(found[typed]) == 1 else None

    def _parse(self, typed: str) -> list[NamePart]:
        if (parts := parse_name(typed, self._nodes)) is None:
            raise unknown_stage(typed, self._nodes)
        for depth, part in enumerate(parts, 1):
            path = path_of_parts(parts[:depth])
            if part.item is not None and self._nodes[path].stage.for_each is None:
                raise UsageError(f"{path} has no items, since it has no `for_each`")
        return parts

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


def _levels(instance: str) -> list[_Level]:
    levels, around = [], ""
    for part in instance.split("."):
        stage, _, index = part.partition("[")
        levels.append(_Level(stage, around + stage, int(index[:-1]) if index else None))
        around += f"{part}."
    return levels
