"""Reads stages, links them by what they wait for, checks the graph's shape and builds it.

Nothing here recurses along a chain of stages.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Any, cast

from loomfile.documents.locations import Map, Report, Scalar, SourceLocation, SpecError, choose_from, map_at
from loomfile.documents.reader import merged
from loomfile.documents.values import describe
from loomfile.model.graphs import reachable
from loomfile.spec.fields import flattened
from loomfile.spec.models import KIND_KEYS, STAGE_KEYS, STAGES, keys_of, meant
from loomfile.spec.pipeline import Graph, Kind, Node, Source
from loomfile.spec.validation import checked, unknown_key
from loomfile.templates.syntax import has_markup, is_literal

_KINDS = "Give it `prompt` (an agent), `run` (a command), `approve` (a question) or `stages` (a group)."
_MERGED_DEFAULTS = ("env", "flags", "services")
_EXCLUSIVE_KEYS = {"outputs": "schema", "schema": "outputs"}
_REQUIRED_KEYS = {"parallel": "for_each", "sequential": "for_each", "with": "uses"}


@dataclass(eq=False)
class ParsedStage:
    """A stage while its file is being checked. It may hold errors; once there are none, it becomes a Node."""

    name: Scalar
    source: Source
    siblings: dict[str, "ParsedStage"]
    group: "ParsedStage | None"  # None at the top of a file, even a used one: it cannot see out
    written: Map
    kind: Kind | None = None  # None if the stage is too wrong to tell
    model: Any = None  # the pydantic model of its kind
    refused: frozenset[str] = frozenset()  # keys already reported
    inner: dict[str, "ParsedStage"] = field(default_factory=dict)
    inner_source: Source | None = None
    waits: dict[str, Callable[[], SourceLocation]] = field(default_factory=dict)  # finding a location is slow
    quotes: set[str] = field(default_factory=set)
    asks_after_skipped_needs: bool = False

    @property
    def unreadable(self) -> bool:
        """Whether it is a group whose stages could not be read, so that names in it cannot be checked."""
        return self.kind == "group" and not self.inner

    def enclosing(self) -> Iterator["ParsedStage"]:
        """Yields the groups around it in its own file, the nearest first."""
        group = self.group
        while group:
            yield group
            group = group.group

    def dependencies(self) -> list["ParsedStage"]:
        """Returns the siblings that it waits for."""
        return [self.siblings[name] for name in self.waits]

    def find(self, name: str) -> "ParsedStage | None":
        """Returns the stage that a name means here: a sibling, or else one beside an enclosing group."""
        for stage in (self, *self.enclosing()):
            if name in stage.siblings:
                return stage.siblings[name]
        return None

    def wait_for(
        self, name: str, location: Callable[[], SourceLocation], also_known: Iterable[str] = ()
    ) -> "ParsedStage":
        """Records a dependency on the named stage, and returns that stage. Raises SpecError if it cannot.

        If that stage is outside a group around this one, the group does the waiting.
        """
        for stage in (self, *self.enclosing()):
            target = stage.siblings.get(name)
            if target is self:
                hint = (
                    "In `handoff` or `require`, write `text` or `outputs`. For the last round, write `previous.NAME`."
                )
                raise SpecError(f"`{name}` cannot wait for itself", hint)
            if target is stage:
                raise SpecError(f"`{self.name}` is inside `{name}`, so it cannot wait for it")
            if target:
                stage.waits.setdefault(name, location)
                return target
        raise SpecError(f"there is no stage `{name}`", self._stage_hint(name, also_known))

    def _stage_hint(self, name: str, also_known: Iterable[str]) -> str:
        visible = {key: each for stage in (self, *self.enclosing()) for key, each in stage.siblings.items()}
        if name.startswith("x-"):
            return "A key that starts with `x-` is ignored. Give the stage another name."
        if "," in name or " " in name:
            return "Write several names as a list: [a, b]."
        for key, stage in visible.items():
            if name.removeprefix(f"{key}.") in stage.inner:
                return f"It is inside the group `{key}`. Wait for that, and read `stages.{key}.stages.NAME`."
        return choose_from(name, [*also_known, *(key for key in visible if key != self.name)])

    def output_schema(self) -> dict[str, Any] | None:
        """Returns the JSON Schema of its outputs: None if it has none, and {} if they cannot be known yet."""
        if self.kind == "approval":
            return {"properties": {"choice": {}}, "additionalProperties": False}
        if "outputs" not in self.written and "schema" not in self.written:
            return None
        outputs = getattr(self.model, "outputs", None) or getattr(self.model, "schema_", None)
        return outputs.schema if outputs else {}


def read_stage(
    name: Scalar,
    written: Any,
    source: Source,
    siblings: dict[str, ParsedStage],
    group: ParsedStage | None,
    report: Report,
) -> ParsedStage:
    """Returns a stage with the file's defaults applied, and reports what is wrong in its keys."""
    stage = ParsedStage(name, source, siblings, group, map_at(name.location))
    if not name or re.search(r"[.\[\]/\s\0]", name) or has_markup(name):
        hint = "A name may not hold `.`, `[`, `]`, `/`, spaces or templates. Use `-` or `_`."
        report.add(name.location, f"`{name}` cannot be a stage's name", hint)
    if not isinstance(written, Map):
        what = "is empty" if written is None else f"must be a map, not {describe(written)}"
        report.add(name.location, f"the stage `{name}` {what}", _KINDS)
        return stage
    stage.kind = _kind(name, written, report)
    if stage.kind is None:
        return stage
    model = STAGES[stage.kind]
    own = written
    if stage.kind in ("agent", "shell") and source.file.defaults:
        written = _with_defaults(stage, written, source.file.defaults)
    # Null may unset a key of another kind, so that an override can change a stage's kind.
    stage.written = map_at(own.location, meant(written, STAGE_KEYS))
    stage.model = checked(model, stage.written, report)
    stage.refused = frozenset(stage.written.keys() - keys_of(model).keys())
    _check_combinations(stage, own, report)
    return stage


def _kind(name: Scalar, written: Map, report: Report) -> Kind | None:
    """Returns the kind that a stage's keys give it, or reports why they give none."""
    keys = [key for key in written if key in KIND_KEYS and written[key] is not None]
    if len(keys) > 1:
        hint = "Keep one, or make two stages. A command that checks an agent's work goes in `verify`."
        report.add(keys[1].location, f"a stage cannot have both `{keys[0]}` and `{keys[1]}`", hint)
        return None
    if keys:
        return cast(Kind, KIND_KEYS[keys[0]])
    empty = [key for key in written if key in KIND_KEYS]
    explained = bool(empty)
    for key in written:
        if key in empty:
            report.add(key.location, f"`{key}` is empty", "Give it a value, indented if it is on the next line.")
        elif key not in STAGE_KEYS and key[:2] != "x-":
            hints = [unknown_key(key, model)[1] for model in STAGES.values()]
            hint = next((hint for hint in hints if hint.startswith("Did")), "")
            explained = explained or any(f"`{each}`" in hint for each in KIND_KEYS)
            report.add(key.location, f"unknown key `{key}`", hint)
    if not explained:
        report.add(name.location, f"the stage `{name}` has nothing to do", _KINDS)
    return None


def _with_defaults(stage: ParsedStage, written: Map, defaults: Map) -> Map:
    """Returns a stage's keys with the file's defaults added.

    A group hands its env, cwd, cache and runs_on down, and those take precedence over the file's defaults.
    """
    takes = keys_of(STAGES[str(stage.kind)])
    groups = [group.written for group in stage.enclosing()]
    result = map_at(written.location, written)
    for key, value in defaults.items():
        if key not in takes or written.get(_EXCLUSIVE_KEYS.get(key)) is not None:
            continue
        if key in _REQUIRED_KEYS and written.get(_REQUIRED_KEYS[key]) is None:
            continue
        if key in ("cwd", "cache", "runs_on") and any(key in group for group in groups):
            continue
        if key == "env" and isinstance(value, Map):
            handed = {name for group in groups if isinstance(group.get(key), Map) for name in group[key]}
            value = map_at(value.location, ((name, each) for name, each in value.items() if name not in handed))
        if key not in written:
            result[key] = value
        elif key in _MERGED_DEFAULTS:
            result[key] = merged(value, written[key])
    return result


def _check_combinations(stage: ParsedStage, own: Map, report: Report) -> None:
    """Reports keys that exclude each other, or that lack a key that they need."""
    written = stage.written
    required_keys = _REQUIRED_KEYS | {"rounds": "until"} if stage.kind == "group" else _REQUIRED_KEYS
    for key, required in required_keys.items():
        if key in written and required not in written and key not in stage.refused:
            hint = f"Add `{required}`, or remove `{key}`."
            report.add(written.key_location(key), f"`{key}` does nothing without `{required}`", hint)
    if "outputs" in written and "schema" in written:
        report.add(written.key_location("schema"), "a stage cannot have both `outputs` and `schema`", "Keep one.")
    if "parallel" in own and stage.model.sequential and (stage.model.parallel or 1) > 1:
        message = "`sequential` runs one item at a time, so `parallel` does nothing"
        report.add(written.key_location("parallel"), message, "Remove one of them.")
    if stage.kind == "agent" and "cli" not in written:
        hint = "Add `cli: claude`, say, to it or under `defaults`."
        report.add(stage.name.location, f"the stage `{stage.name}` does not say which `cli` runs it", hint)
    if isinstance(services := written.get("services"), Map):
        for name in services:
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
                hint = "It becomes a variable such as WEB_PORT: use ASCII letters, digits, `-` and `_`."
                report.add(name.location, f"`{name}` cannot be a service's name", hint)


def written_names(stage: ParsedStage, key: str, report: Report) -> list[Scalar]:
    """Returns the names under a key that shapes the graph, and reports any that is a template.

    The graph is fixed before anything is rendered.
    """
    if key not in stage.written or key in stage.refused:
        return []
    names = [each for each in flattened(stage.written[key]) if isinstance(each, Scalar) and each.strip()]
    for name in filter(has_markup, names):
        report.add(name.location, f"`{key}` cannot be a template", "To choose between stages, give them an `if`.")
    return [name for name in names if not has_markup(name)]


def link_needs(stage: ParsedStage, report: Report) -> None:
    """Makes a stage wait for each of its `needs`, and reports those that it cannot wait for."""
    for name in written_names(stage, "needs", report):
        try:
            stage.wait_for(name.strip(), lambda name=name: name.location)  # type: ignore[misc]
        except SpecError as error:
            report.add_error(error, name.location)


def link_continues(stage: ParsedStage, report: Report) -> None:
    """Makes an agent stage wait for the one that it `continues`, and reports that if it has no conversation for it."""
    for name in written_names(stage, "continues", report) if stage.model.continues else ():
        try:
            _require_conversation(stage, stage.wait_for(name.strip(), lambda name=name: name.location))  # type: ignore[misc]
        except SpecError as error:
            report.add_error(error, name.location)


def _require_conversation(stage: ParsedStage, earlier: ParsedStage) -> None:
    if earlier.kind is None:
        return
    if earlier.kind != "agent":
        raise SpecError(f"`{earlier.name}` is not an agent stage, so it has no conversation", "Use `needs`.")
    if "for_each" in earlier.written:
        hint = "Put both stages in a group, and move `for_each` to that."
        raise SpecError(f"`{earlier.name}` has `for_each`, so each item has its own conversation", hint)
    own, theirs = (one.model.cli if is_literal(one.written.get("cli")) else None for one in (stage, earlier))
    if own and theirs and own != theirs:
        hint = "Give both the same `cli`, or use `needs` to pass on the handoff alone."
        raise SpecError(f"{own} cannot continue the conversation of `{earlier.name}`, which uses {theirs}", hint)


def in_order(stages: Mapping[str, ParsedStage]) -> list[ParsedStage]:
    """Returns each stage after those it waits for, else in file order. Those in or after a cycle are left out."""
    listed = list(stages.values())
    unmet = [len(stage.waits) for stage in listed]
    waiters: dict[str, list[int]] = {}
    for index, stage in enumerate(listed):
        for name in stage.waits:
            waiters.setdefault(name, []).append(index)
    ready = [index for index, count in enumerate(unmet) if not count]
    order = []
    while ready:
        order.append(listed[heappop(ready)])
        for index in waiters.get(order[-1].name, ()):
            unmet[index] -= 1
            if not unmet[index]:
                heappush(ready, index)
    return order


def check_cycles(stages: Mapping[str, ParsedStage], report: Report) -> None:
    """Reports the cycles among sibling stages."""
    ordered = {stage.name for stage in in_order(stages)}
    visited: set[str] = set()
    for name in stages:
        path = []
        while name not in ordered and name not in visited:
            visited.add(name)
            path.append(name)
            name = next(other for other in stages[name].waits if other not in ordered)
        if name in path:
            cycle = [*path[path.index(name) :], name]
            shown = cycle if len(cycle) <= 20 else [*cycle[:10], "…", *cycle[-9:]]
            hint = "Naming `stages.x` in a template waits for x too. To repeat stages, use a group with `until`."
            message = f"these stages wait for each other: {' → '.join(shown)}"
            report.add(stages[name].waits[cycle[1]](), message, hint)


def check_revise(approval: ParsedStage, report: Report) -> None:
    """Reports an approval's `revise` unless it names an earlier sibling that is an agent stage or a group."""
    for name in written_names(approval, "revise", report):
        target = approval.siblings.get(name.strip())
        if target is None:
            hint = choose_from(
                name, (key for key, each in approval.siblings.items() if each.kind in ("agent", "group"))
            )
            report.add(name.location, f"there is no stage `{name}` beside `{approval.name}`", hint)
        elif target.kind in ("shell", "approval"):
            hint = "Name an agent stage or a group."
            report.add(name.location, f"`{name}` cannot act on a rejection's message", hint)
        elif target not in reachable([approval], ParsedStage.dependencies):
            hint = f"Add `{name}` to its `needs`."
            report.add(name.location, f"`{approval.name}` does not come after `{name}`, so cannot send it back", hint)


def build_graph(stages: Mapping[str, ParsedStage], source: Source, prefix: str = "") -> Graph:
    """Returns the graph of stages in which no error was found."""
    nodes = {}
    for stage in in_order(stages):
        assert stage.kind
        name = str(stage.name)
        inner = build_graph(stage.inner, stage.inner_source, f"{prefix}{name}.") if stage.inner_source else None
        nodes[name] = Node(
            name=name,
            path=prefix + name,
            kind=stage.kind,
            stage=stage.model,
            source=source,
            needs=stage.model.needs,
            waits=tuple(stage.waits),
            quotes=frozenset(stage.quotes),
            written=stage.written,
            revise=stage.model.revise if stage.kind == "approval" else None,
            continues=stage.model.continues if stage.kind == "agent" else None,
            graph=inner,
            asks_after_skipped_needs=stage.asks_after_skipped_needs,
        )
    return Graph(source, nodes)


def all_nodes(graph: Graph) -> dict[str, Node]:
    """Returns the stages at every depth, by path."""
    nodes = {}
    for node in graph.nodes.values():
        nodes[node.path] = node
        if node.graph:
            nodes.update(all_nodes(node.graph))
    return nodes
