"""What templates see. Every field is worked out only when a template asks for it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from loomfile.engine.run import Run, Scope
from loomfile.model.digest import decode
from loomfile.model.errors import TemplateError
from loomfile.model.result import StageResult
from loomfile.model.status import Status
from loomfile.state.blobs import READ_LIMIT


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


class Stages(Mapping[str, Any]):
    """The stages that are sure to have ended, so that a template's value never depends on timing."""

    def __init__(self, run: Run, scope: Scope, viewer: str | None) -> None:
        self._run = run
        self._scope = scope
        self._viewer = viewer  # None sees the whole graph, as `until` does

    def __getitem__(self, name: str) -> Any:
        scope, viewer = self._scope, self._viewer
        while name not in scope.graph.nodes:
            if scope.outer is None:
                raise KeyError(name)
            scope, viewer = scope.outer
        if viewer and name not in scope.graph.nodes[viewer].waits and name not in _ancestors(scope, viewer):
            raise TemplateError(f"`{name}` does not run before this stage", f"Add `{name}` to its `needs`.")
        return fields_of(self._run, scope.results[name])

    def __iter__(self) -> Iterator[str]:
        scope = self._scope
        visible = _ancestors(scope, self._viewer) if self._viewer else scope.graph.nodes
        own = [name for name in scope.graph.nodes if name in visible]
        outer = Stages(self._run, *scope.outer) if scope.outer else ()
        return iter([*(name for name in outer if name not in scope.graph.nodes), *own])

    def __len__(self) -> int:
        return len(list(iter(self)))


def _ancestors(scope: Scope, name: str) -> set[str]:
    found: set[str] = set()
    unvisited = [name]
    while unvisited:
        new = set(scope.graph.nodes[unvisited.pop()].waits) - found
        found |= new
        unvisited += new
    return found


def diff_text(run: Run, old: str, new: str) -> str:
    patch = run.workspace.repo.diff(old, new)
    if len(patch) > READ_LIMIT:
        raise TemplateError(f"the diff is {len(patch):,} bytes, over the limit of {READ_LIMIT >> 20} MiB")
    return decode(patch)


def fields_of(run: Run, result: StageResult, *behind: Mapping[str, Any]) -> Lazy:
    blobs, change = run.project.blobs, result.change
    had_a_turn = result.status in (Status.SUCCEEDED, Status.FAILED, Status.REJECTED)
    fields: dict[str, Callable[[], Any]] = {
        "text": lambda: blobs.read(result.text, f"{result.stage}'s text"),
        "outputs": lambda: result.outputs if result.ok else result.outputs or None,
        "handoff": lambda: blobs.read(result.handoff, f"{result.stage}'s handoff"),
        "exit_code": lambda: result.exit_code,
        "stderr": lambda: blobs.read(result.stderr, f"{result.stage}'s stderr"),
        "files": lambda: [run.workspace.from_folder(path) for path in change.paths],
        "artifacts": lambda: [run.workspace.from_folder(path) for path in change.artifacts],
        "diff": lambda: diff_text(run, change.before.tree, change.after.tree),
        "each": lambda: (
            None if result.each is None else [fields_of(run, one, {"item": one.item}) for one in result.each]
        ),
    }
    if not had_a_turn:
        fields = dict.fromkeys(fields, lambda: None)
    if not any("stages" in names for names in behind):
        fields["stages"] = lambda: None if result.stages is None else results_of(run, result.stages)
    fields["status"] = lambda: str(result.status)
    fields["ok"] = lambda: result.ok
    fields["reason"] = lambda: result.reason and str(result.reason)
    return Lazy(fields, *behind)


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


def results_of(run: Run, results: Mapping[str, StageResult]) -> dict[str, Lazy]:
    return {name: fields_of(run, result) for name, result in results.items()}
