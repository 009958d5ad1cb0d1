"""A stage while its file is being checked: its kind, its defaults, and what it waits for."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from loomfile.documents.locations import Map, Report, SourceLocation, SpecError, Text, choose_from, map_at
from loomfile.documents.reader import merged
from loomfile.documents.values import describe
from loomfile.spec.fields import flattened
from loomfile.spec.models import KIND_KEYS, STAGE_KEYS, STAGES, keys_of, meant
from loomfile.spec.pipeline import Kind, Source
from loomfile.spec.validation import checked, unknown_key
from loomfile.templates.syntax import has_markup

_KINDS = "Give it `prompt` (an agent), `run` (a command), `approve` (a question) or `stages` (a group)."
_MERGED_DEFAULTS = ("env", "flags", "services")
_RIVALS = {"outputs": "schema", "schema": "outputs"}
_COMPANIONS = {"parallel": "for_each", "sequential": "for_each", "with": "uses"}


@dataclass(eq=False)
class Draft:
    name: Text
    source: Source
    siblings: dict[str, "Draft"]
    group: "Draft | None"  # None at the top of a file, even a used one: it cannot see out
    written: Map
    kind: Kind | None = None  # None if the stage is too wrong to tell
    stage: Any = None
    refused: frozenset[str] = frozenset()  # keys already reported
    inner: dict[str, "Draft"] = field(default_factory=dict)
    inner_source: Source | None = None
    waits: dict[str, Callable[[], SourceLocation]] = field(default_factory=dict)  # finding a place is slow
    quotes: set[str] = field(default_factory=set)
    asks_after_skipped_needs: bool = False

    @property
    def unreadable(self) -> bool:
        """A group whose stages could not be read, so that names in it cannot be judged."""
        return self.kind == "group" and not self.inner

    def enclosing(self) -> Iterator["Draft"]:
        group = self.group
        while group:
            yield group
            group = group.group

    def find(self, name: str) -> "Draft | None":
        """The stage that a name means here: a sibling, or else one beside an enclosing group."""
        return next((draft.siblings[name] for draft in (self, *self.enclosing()) if name in draft.siblings), None)

    def wait_for(self, name: str, location: Callable[[], SourceLocation], also_known: Iterable[str] = ()) -> "Draft":
        """Find a stage by name. If it is outside a group, that group does the waiting."""
        for draft in (self, *self.enclosing()):
            target = draft.siblings.get(name)
            if target is self:
                hint = (
                    "In `handoff` or `require`, write `text` or `outputs`. For the last round, write `previous.NAME`."
                )
                raise SpecError(f"`{name}` cannot wait for itself", hint)
            if target is draft:
                raise SpecError(f"`{self.name}` is inside `{name}`, so it cannot wait for it")
            if target:
                draft.waits.setdefault(name, location)
                return target
        raise SpecError(f"there is no stage `{name}`", self._stage_hint(name, also_known))

    def _stage_hint(self, name: str, also_known: Iterable[str]) -> str:
        visible = {key: each for draft in (self, *self.enclosing()) for key, each in draft.siblings.items()}
        if name.startswith("x-"):
            return "A key that starts with `x-` is ignored. Give the stage another name."
        if "," in name or " " in name:
            return "Write several names as a list: [a, b]."
        for key, draft in visible.items():
            if name.removeprefix(f"{key}.") in draft.inner:
                return f"It is inside the group `{key}`. Wait for that, and read `stages.{key}.stages.NAME`."
        return choose_from(name, [*also_known, *(key for key in visible if key != self.name)])

    def output_schema(self) -> dict[str, Any] | None:
        """None if it has no outputs; {} if they cannot be known yet."""
        if self.kind == "approval":
            return {"properties": {"choice": {}}, "additionalProperties": False}
        if "outputs" not in self.written and "schema" not in self.written:
            return None
        outputs = getattr(self.stage, "outputs", None) or getattr(self.stage, "schema_", None)
        return outputs.schema if outputs else {}


def read_stage(
    name: Text, written: Any, source: Source, siblings: dict[str, Draft], group: Draft | None, report: Report
) -> Draft:
    draft = Draft(name, source, siblings, group, map_at(name.location))
    if not name or re.search(r"[.\[\]/\s\0]", name) or has_markup(name):
        hint = "A name may not hold `.`, `[`, `]`, `/`, spaces or templates. Use `-` or `_`."
        report.add(name.location, f"`{name}` cannot be a stage's name", hint)
    if not isinstance(written, Map):
        what = "is empty" if written is None else f"must be a map, not {describe(written)}"
        report.add(name.location, f"the stage `{name}` {what}", _KINDS)
        return draft
    draft.kind = _kind(name, written, report)
    if draft.kind is None:
        return draft
    model = STAGES[draft.kind]
    own = written
    if draft.kind in ("agent", "shell") and source.file.defaults:
        written = _with_defaults(draft, written, source.file.defaults)
    # Null may unset a key of another kind, so that an override can change a stage's kind.
    draft.written = map_at(own.location, meant(written, STAGE_KEYS))
    draft.stage = checked(model, draft.written, report)
    draft.refused = frozenset(draft.written.keys() - keys_of(model).keys())
    _check_combinations(draft, own, report)
    return draft


def _kind(name: Text, written: Map, report: Report) -> Kind | None:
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


def _with_defaults(draft: Draft, written: Map, defaults: Map) -> Map:
    """A group hands its env, cwd, cache and runs_on down, and those are nearer than the file's defaults."""
    takes = keys_of(STAGES[str(draft.kind)])
    groups = [group.written for group in draft.enclosing()]
    result = map_at(written.location, written)
    for key, value in defaults.items():
        if key not in takes or written.get(_RIVALS.get(key)) is not None:
            continue
        if key in _COMPANIONS and written.get(_COMPANIONS[key]) is None:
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


def _check_combinations(draft: Draft, own: Map, report: Report) -> None:
    written = draft.written
    companions = _COMPANIONS | {"rounds": "until"} if draft.kind == "group" else _COMPANIONS
    for key, companion in companions.items():
        if key in written and companion not in written and key not in draft.refused:
            hint = f"Add `{companion}`, or remove `{key}`."
            report.add(written.key_location(key), f"`{key}` does nothing without `{companion}`", hint)
    if "outputs" in written and "schema" in written:
        report.add(written.key_location("schema"), "a stage cannot have both `outputs` and `schema`", "Keep one.")
    if "parallel" in own and draft.stage.sequential and (draft.stage.parallel or 1) > 1:
        message = "`sequential` runs one item at a time, so `parallel` does nothing"
        report.add(written.key_location("parallel"), message, "Remove one of them.")
    if draft.kind == "agent" and "cli" not in written:
        hint = "Add `cli: claude`, say, to it or under `defaults`."
        report.add(draft.name.location, f"the stage `{draft.name}` does not say which `cli` runs it", hint)
    if isinstance(services := written.get("services"), Map):
        for name in services:
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
                hint = "It becomes a variable such as WEB_PORT: use ASCII letters, digits, `-` and `_`."
                report.add(name.location, f"`{name}` cannot be a service's name", hint)


def written_names(draft: Draft, key: str, report: Report) -> list[Text]:
    """The values of a key that shapes the graph, which is fixed before anything is rendered."""
    if key not in draft.written or key in draft.refused:
        return []
    names = [each for each in flattened(draft.written[key]) if isinstance(each, Text) and each.strip()]
    for name in filter(has_markup, names):
        report.add(name.location, f"`{key}` cannot be a template", "To choose between stages, give them an `if`.")
    return [name for name in names if not has_markup(name)]
