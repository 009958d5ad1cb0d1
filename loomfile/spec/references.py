"""Checking the names in templates before anything runs, and noting which stages they wait for."""

import re
from collections.abc import Collection, Generator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from loomfile.documents import limits
from loomfile.documents.locations import Report, Scalar, SourceLocation, SpecError, choose_from, did_you_mean
from loomfile.spec.models import FLOW_KEYS, Stage
from loomfile.spec.stages import ParsedStage
from loomfile.templates.parsed import Reference, Step, TemplateParseError, dotted, name_hint
from loomfile.templates.render import Templates
from loomfile.templates.syntax import braced, has_markup, parse, templates_in

_CONTENT = ("text", "outputs", "stderr", "files", "diff", "artifacts")
_OWN_FIELDS = (*_CONTENT, "status", "ok", "reason", "exit_code")
_FIELDS = (*_OWN_FIELDS, "handoff")
_EXPRESSIONS = ("if", "until", "require", "for_each")
_IN_A_LOOP = "It exists only inside a group that has `until`."
_WHERE = {
    "item": "It exists only in a stage that has `for_each`.",
    "round": _IN_A_LOOP,
    "previous": _IN_A_LOOP,
}


class VisibleNames(NamedTuple):
    """What one key's templates can see."""

    names: Collection[str]
    vars: Collection[str]
    stage: ParsedStage | None = None
    inner: Mapping[str, ParsedStage] = {}  # a group's own stages, in its `until`, `require` and `handoff`
    previous: Mapping[str, ParsedStage] = {}


class _BadReference(SpecError):
    """Raised when a reference is wrong. `depth` is the index of the wrong step in its path."""

    def __init__(self, depth: int, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.depth = depth


def check_stage(stage: ParsedStage, report: Report) -> None:
    """Checks the names in a stage's templates, and records which stages it waits for and quotes."""
    templates = stage.source.templates
    for key, raw in stage.written.items():
        if key in Stage.fixed or key in stage.refused:
            continue
        is_expression = key in _EXPRESSIONS and isinstance(raw, Scalar)
        texts = [raw] if is_expression else list(templates_in(raw))
        if key == "prompt_file" and isinstance(raw, Scalar) and not texts:
            texts = _read(str(stage.model.prompt_file), raw, raw.location, templates, report)
        if not texts:
            continue
        scope = _scope(stage, key)
        for text in texts:
            for reference in check_template(text, scope, templates, report, is_expression):
                path = reference.path
                if key.startswith("prompt") and path[0] == "stages" and path[2:3] in (("text",), ("handoff",)):
                    stage.quotes.update(str(name) for name in path[1:2] if name is not None)


def _scope(stage: ParsedStage, key: str) -> VisibleNames:
    """Returns the names that the templates under one of a stage's keys can see."""
    names = ["vars", "env", "stages", "diff"]
    around = list(stage.enclosing())
    per_item = around if key == "for_each" or key in FLOW_KEYS else [stage, *around]
    if any("for_each" in each.written for each in per_item):
        names.append("item")
    loop = next((each for each in ([stage] if key == "until" else around) if "until" in each.written), None)
    if loop:
        names += ["round", "previous"]
    if key in ("require", "handoff"):
        names += _OWN_FIELDS
    inner = stage.inner if key in ("until", "require", "handoff") else {}
    return VisibleNames(names, stage.source.file.vars, stage, inner, loop.inner if loop else {})


def check_template(
    text: Scalar, scope: VisibleNames, templates: Templates, report: Report, is_expression: bool = False
) -> list[Reference]:
    """Reports what is wrong in a template and the files that it includes, and returns the names that they use."""
    references = []
    for part, found in _with_includes(text, is_expression, templates, report, (), {}):
        for reference in found:
            references.append(reference)
            try:
                _check(reference, part, scope)
            except _BadReference as error:
                report.add(_location_of_step(part, reference, error.depth), error.message, error.hint)
    return references


def _with_includes(
    text: Scalar,
    is_expression: bool,
    templates: Templates,
    report: Report,
    chain: tuple[Path, ...],
    seen: dict[Path, int],
) -> Generator[tuple[Scalar, tuple[Reference, ...]], None, int]:
    """Yields the template and each file that it includes, once, with their references.

    Returns how many includes the text comes to, which `seen` keeps for each file.
    """
    if not (is_expression or has_markup(text)):
        return 0
    try:
        parsed = parse(braced(text) if is_expression else text)
    except TemplateParseError as error:
        report.add(error.location_in(text.location), error.message, error.hint)
        return 0
    yield text, parsed.references
    chain = (*chain, text.location.file.path)
    count = 0
    for name, line in parsed.includes:
        location = text.location.find(re.escape(name), line) or text.location
        for included in _read(name, text, location, templates, report):
            path = included.location.file.path
            if path in chain:
                circle = " → ".join(each.name for each in (*chain[chain.index(path) :], path))
                report.add(location, f"these files include each other: {circle}")
            elif len(chain) > limits.INCLUDE_DEPTH:
                report.add(location, f"includes are nested more than {limits.INCLUDE_DEPTH} deep")
            elif path not in seen:
                seen[path] = yield from _with_includes(included, False, templates, report, chain, seen)
            count += 1 + seen.get(path, 0)
        if count > limits.INCLUDES:
            hint = "A file's own includes count each time that it is included."
            report.stop(location, f"the template comes to more than {limits.INCLUDES:,} includes", hint)
    return count


def _read(name: str, named_in: Scalar, location: SourceLocation, templates: Templates, report: Report) -> list[Scalar]:
    """Returns the named file's text as a list of one, or reports why it cannot be read and returns none."""
    try:
        return [templates.read(templates.locate(name, templates.origin(named_in)))]
    except SpecError as error:
        hint = error.hint or f"The path is relative to {named_in.location.file.name}."
        report.add(error.at or location, error.message, hint)
        return []


def _location_of_step(text: Scalar, reference: Reference, depth: int) -> SourceLocation:
    """Returns where one step of a reference is written."""
    steps = [re.escape(str(step)) if step is not None else r"[^\]]*" for step in reference.path[: depth + 1]]
    pattern = r"(?<![\w.])" + "".join(rf"{step}[.\[\]'\"]+" for step in steps[:-1]) + rf"({steps[-1]})(?!\w)"
    in_braces = text.location.find(r"\{[{%][^}]*?" + pattern, reference.line)
    return in_braces or text.location.find(pattern, reference.line) or text.location


def _check(reference: Reference, text: Scalar, scope: VisibleNames) -> None:
    """Raises _BadReference if the reference is wrong. One to another stage makes this stage wait for that."""
    path = reference.path
    root = str(path[0])
    name = str(path[1]) if len(path) > 1 and path[1] is not None else None
    if root not in scope.names:
        raise _BadReference(0, f"`{root}` is not known here", _root_hint(root, text, scope))
    if root == "vars" and name is not None and name not in scope.vars:
        hint = name_hint(name, scope.vars) or "Declare it under `vars`, above its first use."
        raise _BadReference(1, f"there is no var `{name}`", hint)
    if scope.stage is None or name is None:
        return
    if root == "previous":
        _check_inner(scope.previous, path, 1)
    elif root == "stages" and name in scope.inner:
        _check_fields(scope.inner[name], path, 2)
    elif root == "stages" and not (scope.inner is scope.stage.inner and scope.stage.unreadable):
        try:
            target = scope.stage.wait_for(name, lambda: _location_of_step(text, reference, 1), scope.inner)
        except SpecError as error:
            raise _BadReference(1, error.message, error.hint) from None
        _check_fields(target, path, 2)
    elif root == "outputs":
        _check_outputs(scope.stage, path, 1)


def _root_hint(name: str, text: Scalar, scope: VisibleNames) -> str:
    if name in _WHERE and scope.stage:
        if name == "item" and "for_each" in scope.stage.written:
            return "This key is worked out before the items are."
        return _WHERE[name]
    if "outputs" in scope.names and scope.stage and name in (scope.stage.output_schema() or {}).get("properties", ()):
        return f"Did you mean `outputs.{name}`?"
    if name in scope.vars:
        return f"Did you mean `vars.{name}`?"
    if scope.stage and (name in scope.stage.siblings or name in scope.inner):
        return f"Did you mean `stages.{name}`?"
    if name.isupper():
        return f"Did you mean `env.{name}`?"
    if not has_markup(text):
        return did_you_mean(name, scope.names) or f"This is an expression, so text needs quotes: '{name}'."
    raw = "If the braces are meant as text, put them between {% raw %} and {% endraw %}."
    return did_you_mean(name, scope.names) or f"The names here are {', '.join(dict.fromkeys(scope.names))}. {raw}"


def _check_inner(stages: Mapping[str, ParsedStage], path: tuple[Step, ...], depth: int) -> None:
    if depth >= len(path) or path[depth] is None or not stages:
        return
    name = str(path[depth])
    if name not in stages:
        raise _BadReference(depth, f"the group has no stage `{name}`", choose_from(name, stages))
    _check_fields(stages[name], path, depth + 1)


def _check_fields(stage: ParsedStage, path: tuple[Step, ...], depth: int, in_each: bool = False) -> None:
    if depth >= len(path) or path[depth] is None or stage.kind is None:
        return
    name, owner = str(path[depth]), dotted(path[:depth])
    fans_out = "for_each" in stage.written and not in_each
    known = list(_FIELDS)
    if stage.kind == "group":
        known.append("stages")
    if fans_out:
        known.append("each")
    if in_each:
        known.append("item")
    if name not in known:
        schema = stage.output_schema() or {}
        if name == "each":
            hint = "Only a stage with `for_each` has it."
        elif name in stage.inner:
            hint = f"Did you mean `stages.{name}`?"
        elif name in schema.get("properties", ()):
            hint = f"Did you mean `outputs.{name}`?"
        else:
            hint = choose_from(name, known)
        raise _BadReference(depth, f"`{owner}` has no field `{name}`", hint)
    rest = path[depth + 1 :]
    if fans_out and rest and name in ("outputs", "stages"):
        hint = f"Take one, as in `{owner}.each[0].{name}`, or loop over `{owner}.each`."
        raise _BadReference(depth, f"`{stage.name}` has `for_each`, so each item has its own `{name}`", hint)
    if name == "each" and rest and isinstance(rest[0], str):
        hint = f"Loop over it, or write `{owner}.each | map(attribute='{rest[0]}')`."
        raise _BadReference(depth + 1, f"`{owner}.each` is a list, which has no field `{rest[0]}`", hint)
    if name == "each":
        _check_fields(stage, path, depth + 2, in_each=True)
    elif name == "stages":
        _check_inner(stage.inner, path, depth + 1)
    elif name == "outputs":
        _check_outputs(stage, path, depth + 1)


def _check_outputs(stage: ParsedStage, path: tuple[Step, ...], start: int) -> None:
    schema: Any = stage.output_schema()
    if schema is None and start < len(path) and path[start] is not None:
        inner = "A group's results are those of its stages: `stages.GROUP.stages.NAME.outputs`."
        hint = inner if stage.kind == "group" else "Declare them in that stage, with `outputs`."
        raise _BadReference(start, f"`{stage.name}` has no outputs", hint)
    for depth, step in enumerate(path[start:], start):
        if not isinstance(schema, dict):
            return
        fields = schema.get("properties", {})
        if "items" in schema and not isinstance(step, str):
            schema = schema["items"]
        elif step is None or str(step) in fields:
            schema = fields.get(str(step))
        elif schema.get("additionalProperties") is False and "patternProperties" not in schema:
            raise _BadReference(depth, f"`{dotted(path[:depth])}` has no field `{step}`", name_hint(str(step), fields))
        else:
            return
