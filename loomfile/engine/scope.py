"""What a stage inherits from the graph around it, and what its templates see of that.

Every field of a template is worked out only when the template asks for it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from loomfile.engine.limits import TimeBudget
from loomfile.model.digest import decode
from loomfile.model.errors import TemplateError
from loomfile.model.graphs import reachable
from loomfile.model.result import StageResult
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import Status
from loomfile.spec.pipeline import Graph
from loomfile.spec.runs_on import RunsOn
from loomfile.state.blobs import READ_LIMIT, Blobs
from loomfile.workspace.base import Workspace


class Inputs(NamedTuple):
    snapshot: Snapshot
    needs: tuple[StageResult, ...] = ()  # whose handoffs it is given: its groups' needs, then its own
    waited: tuple[StageResult, ...] = ()  # those, and the stages that its templates name
    cached_approvals: frozenset[str] = frozenset()
    assumed: frozenset[str] = frozenset()

    def following(self, result: StageResult) -> Inputs:
        """Returns the inputs of the next round, item or revision."""
        return self._replace(
            snapshot=result.snapshot,
            cached_approvals=self.cached_approvals | result.control.cached_approvals,
            assumed=self.assumed | result.control.assumed,
        )


class Scope(NamedTuple):
    """One pass through one graph, with the keys that the groups around it hand down."""

    graph: Graph
    inputs: Inputs
    names: Mapping[str, Any]  # for templates: vars, and perhaps item, round and previous
    env: Mapping[str, str | None]
    results: Mapping[str, StageResult] = {}
    group: str = ""  # the instance that this is the inside of
    instance_id: str = ""
    outer: tuple[Scope, str] | None = None  # the graph around it, and the group's name there
    cwd: str | None = None
    cache: bool | None = None
    writes: tuple[str, ...] = ()
    runs_on: RunsOn = "local"
    tolerated: bool = False
    always: bool = False
    budgets: tuple[TimeBudget, ...] = ()
    feedback: tuple[str, ...] = ()  # what people said in sending the group back

    def instance(self, name: str) -> str:
        return f"{self.group}.{name}" if self.group else name

    def find(self, name: str) -> StageResult:
        if name in self.graph.nodes or self.outer is None:
            return self.results[name]
        return self.outer[0].find(name)

    def ancestors(self, name: str) -> dict[str, None]:
        return reachable([name], lambda one: self.graph.nodes[one].waits)


class Lazy(Mapping[str, Any]):
    """Fields to compute, in front of other mappings."""

    def __init__(self, fields: Mapping[str, Callable[[], Any]], *behind: Mapping[str, Any]) -> None:
        self._fields = fields
        self._behind = behind

    def __getitem__(self, name: str) -> Any:
        if name in self._fields:
            return self._fields[name]()
        for names in self._behind:
            if name in names:
                return names[name]
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return any(name in names for names in (self._fields, *self._behind))

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name for names in (self._fields, *self._behind) for name in names))

    def __len__(self) -> int:
        return len(list(iter(self)))


class ResultReader(NamedTuple):
    """Gives stages' results as templates see them."""

    blobs: Blobs
    workspace: Workspace

    def diff(self, old: str, new: str) -> str:
        patch = self.workspace.repo.diff(old, new)
        if len(patch) > READ_LIMIT:
            raise TemplateError(f"the diff is {len(patch):,} bytes, over the limit of {READ_LIMIT >> 20} MiB")
        return decode(patch)

    def fields(self, result: StageResult, *behind: Mapping[str, Any]) -> Lazy:
        blobs, change, each, inner = self.blobs, result.change, result.parts.each, result.parts.stages
        fields: dict[str, Callable[[], Any]] = {
            "text": lambda: blobs.read(result.text, f"{result.stage}'s text"),
            "outputs": lambda: result.outputs if result.ok else result.outputs or None,
            "handoff": lambda: blobs.read(result.handoff, f"{result.stage}'s handoff"),
            "exit_code": lambda: result.exit_code,
            "stderr": lambda: blobs.read(result.stderr, f"{result.stage}'s stderr"),
            "files": lambda: [self.workspace.from_folder(path) for path in change.paths],
            "artifacts": lambda: [self.workspace.from_folder(path) for path in change.artifacts],
            "diff": lambda: self.diff(change.before.tree, change.after.tree),
            "each": lambda: None if each is None else [self.fields(one, {"item": one.item}) for one in each],
        }
        if result.status not in (Status.SUCCEEDED, Status.FAILED, Status.REJECTED):
            fields = dict.fromkeys(fields, lambda: None)
        if not any("stages" in names for names in behind):
            fields["stages"] = lambda: None if inner is None else self.all_fields(inner)
        fields["status"] = lambda: str(result.status)
        fields["ok"] = lambda: result.ok
        fields["reason"] = lambda: result.reason and str(result.reason)
        return Lazy(fields, *behind)

    def all_fields(self, results: Mapping[str, StageResult]) -> dict[str, Lazy]:
        return {name: self.fields(result) for name, result in results.items()}


class Stages(Mapping[str, Any]):
    """The stages that are sure to have ended, so that a template's value never depends on timing."""

    def __init__(self, reader: ResultReader, scope: Scope, viewer: str | None) -> None:
        self._reader = reader
        self._scope = scope
        self._viewer = viewer  # None sees the whole graph, as `until` does

    def __getitem__(self, name: str) -> Any:
        scope, viewer = self._scope, self._viewer
        while name not in scope.graph.nodes:
            if scope.outer is None:
                raise KeyError(name)
            scope, viewer = scope.outer
        if viewer and name not in scope.graph.nodes[viewer].waits and name not in scope.ancestors(viewer):
            raise TemplateError(f"`{name}` does not run before this stage", f"Add `{name}` to its `needs`.")
        return self._reader.fields(scope.results[name])

    def __iter__(self) -> Iterator[str]:
        scope = self._scope
        visible = scope.ancestors(self._viewer) if self._viewer else scope.graph.nodes
        own = [name for name in scope.graph.nodes if name in visible]
        outer = Stages(self._reader, *scope.outer) if scope.outer else ()
        return iter([*(name for name in outer if name not in scope.graph.nodes), *own])

    def __len__(self) -> int:
        return len(list(iter(self)))


def with_texts_changed(value: Any, change: Callable[[str], str], fields: Sequence[str] | None) -> Any:
    """Returns stages' results as templates see them, with `change` applied to these fields, or to every text."""

    def field(name: str) -> Any:
        inner = value[name]
        if fields and name in fields and isinstance(inner, str):
            return change(inner)
        return inner if fields and name in ("outputs", "item") else with_texts_changed(inner, change, fields)

    if isinstance(value, str):
        return value if fields else change(value)
    if isinstance(value, list):
        return [with_texts_changed(inner, change, fields) for inner in value]
    if isinstance(value, dict):
        return {name: field(name) for name in value}
    return Lazy({name: partial(field, name) for name in value}) if isinstance(value, Mapping) else value
