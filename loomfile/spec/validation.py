"""Validating a map against a model, with pydantic's errors put in the user's terms."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from loomfile.documents.locations import Map, Report, SourceLocation, SpecError, choose_from, location_of
from loomfile.documents.values import either
from loomfile.spec.fields import must_be
from loomfile.spec.models import (
    STAGES,
    Budget,
    Fallback,
    Model,
    PipelineFile,
    Resolver,
    Retry,
    Service,
    SetupCommand,
    VarDef,
    keys_of,
)
from loomfile.templates.parsed import dotted
from loomfile.templates.syntax import is_template

M = TypeVar("M", bound=Model)

_INNER: dict[Any, type[Model]] = {
    "retry": Retry,
    "services": Service,
    "setup": SetupCommand,
    "resolve": Resolver,
    "fallback": Fallback,
    "budget": Budget,
}
_KIND_NAMES = {
    "agent": "an agent stage",
    "shell": "a shell stage",
    "approval": "an approval",
    "group": "a group",
}

# What other tools call loom's keys.
_SYNONYMS = {
    "needs": "depends_on depends-on dependsOn depends dependencies deps after requires",
    "if": "when condition",
    "continues": "continue resume session fork",
    "for_each": "matrix foreach loop items with_items",
    "run": "command cmd script shell bash",
    "cli": "agent provider tool",
    "env": "environment",
    "cwd": "dir workdir working_dir working-directory",
    "stages": "steps jobs tasks services nodes",
    "vars": "variables inputs params parameters",
    "retry": "retries",
    "rounds": "max_rounds max_iterations iterations",
    "allow_failure": "continue-on-error continue_on_error ignore_errors",
    "system": "system_prompt",
    "runs_on": "runs-on runsOn",
    "approve": "approval gate question",
    "flags": "args",
    "timeout": "timeout-minutes",
    "description": "name",
    "times": "attempts count max",
    "choices": "options enum",
    "notify": "channels notifications",
    "chat": "channel chat_id",
    "url": "webhook webhook_url",
}


def checked(model: type[M], written: Map, report: Report) -> M:
    """Reports what is wrong in a map, and returns the model built from the rest.

    Templates are checked when they are rendered.
    """
    try:
        return model.model_validate(written)
    except ValidationError as failure:
        errors = failure.errors(include_url=False)
    for error in errors:
        pending = is_template(error["input"]) and error["loc"][0] not in model.fixed
        if not pending or error["type"] == "extra_forbidden":
            for spec_error in explain(model, error, written):
                report.add_error(spec_error, written.location)
    unusable = {error["loc"][0] for error in errors}
    return model.model_validate({key: value for key, value in written.items() if key not in unusable})


def explain(model: type[Model], error: ErrorDetails, written: Map) -> Iterator[SpecError]:
    """Yields one of pydantic's errors in the user's terms, with its location."""
    path = error["loc"]
    parent, location = _walk(written, path)
    if error["type"] == "extra_forbidden":
        owner = model if len(path) == 1 else _INNER[path[0]]
        at = parent.key_location(str(path[-1])) if isinstance(parent, Map) else location
        yield SpecError(*unknown_key(str(path[-1]), owner), at)
        return
    if error["type"] == "missing":
        yield SpecError(f"`{dotted(path[:-1])}` needs `{path[-1]}`", at=location)
        return
    cause = error.get("ctx", {}).get("error")
    first = cause if isinstance(cause, SpecError) else must_be("a map", error["input"])
    subject = dotted(path if isinstance(parent, Map) or len(path) == 1 else path[:-1])
    for each in (first, *first.others):
        message = f"`{subject}` {each.message}" if each.message.startswith("must") else each.message
        yield SpecError(message, each.hint, each.at or location)


def _walk(written: Map, path: tuple[Any, ...]) -> tuple[Any, SourceLocation]:
    """Returns the value that holds the path's last step, and the nearest location to it that was written."""
    parent: Any = written
    value: Any = written
    location = written.location
    for step in path:
        parent = value
        if isinstance(step, int):  # where one value may stand for a list of one
            value = parent[step] if isinstance(parent, list) and step < len(parent) else parent
        else:
            value = parent.get(step) if isinstance(parent, Mapping) else None
        location = location_of(value, location)
    return parent, location


def unknown_key(key: str, model: type[Model]) -> tuple[str, str]:
    """Returns the message and hint for a key that the model does not take."""
    known = keys_of(model)
    kinds_with_key = [_KIND_NAMES[kind] for kind, stage in STAGES.items() if key in keys_of(stage)]
    kind = next((_KIND_NAMES[kind] for kind, stage in STAGES.items() if stage is model), None)
    if kind and kinds_with_key:
        return f"{kind} does not take `{key}`", f"Only {either(kinds_with_key)} does."
    synonym = next((ours for ours, theirs in _SYNONYMS.items() if key in theirs.split() and ours in known), None)
    if synonym:
        hint = f"Did you mean `{synonym}`?"
    elif model is PipelineFile and kinds_with_key:
        hint = "It is a key of a stage. Put it in one, or under `defaults`."
    elif kind and key in keys_of(PipelineFile):
        hint = "It belongs at the top of the file."
    elif model is VarDef and key == "required":
        hint = "A var with no `default` is required."
    elif " " in key and kind:
        hint = "Inside `{ }`, a value that holds a comma needs quotes."
    else:
        hint = choose_from(key, known)
        if model is VarDef and hint.startswith("Choose"):
            hint += " If the map is the var's value, put it under `default`."
    return f"unknown key `{key}`", hint
