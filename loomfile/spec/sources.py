"""Checks everything in a pipeline file but its stages, and the user's config file, which shares some of its keys."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from loomfile.documents.locations import (
    File,
    Map,
    Report,
    Scalar,
    SourceLocation,
    SpecError,
    choose_from,
    location_of,
    map_at,
)
from loomfile.documents.reader import read_document
from loomfile.documents.values import describe, plain
from loomfile.spec.fields import flattened, must_be
from loomfile.spec.models import (
    CALL_NAMES,
    DEFAULT_KEYS,
    STAGE_KEYS,
    AgentStage,
    CliDef,
    ConfigFile,
    PipelineFile,
    VarDef,
    Workspace,
)
from loomfile.spec.notify import read_channels
from loomfile.spec.pipeline import Source
from loomfile.spec.references import VisibleNames, check_template
from loomfile.spec.validation import checked, unknown_key
from loomfile.spec.variables import typed
from loomfile.templates.render import Templates
from loomfile.templates.syntax import is_literal, is_template, templates_in

VERSION = 1
EXAMPLE = "The least that a pipeline needs is `stages: {hello: {run: echo hello}}`."

_SHARED = ("clis", "limits", "notify")


def as_map(document: Any, path: Path) -> Map:
    """Returns a document's top-level map. Raises SpecError if it is not a map, or is of a later version."""
    start = SourceLocation(File(path, ""))
    if document is None:
        return map_at(start)
    if not isinstance(document, Map):
        raise SpecError(f"the file must be a map of keys, not {describe(document)}", at=location_of(document, start))
    version = plain(document.get("version"))
    if isinstance(version, int) and version > VERSION:  # its other keys would only add noise
        message = f"this file is version {version}, and this loom reads only version {VERSION}"
        raise SpecError(message, "Upgrade loom.", document.value_location("version"))
    return document


def read_source(path: Path, written: Map, builtin: Collection[str], report: Report) -> Source:
    """Checks everything in a pipeline file but its stages, and returns the file."""
    file = checked(PipelineFile, written, report)
    raw_workspace: Any = file.workspace
    parts = {
        "vars": {str(name): _var(name, each, report) for name, each in file.vars.items()},
        "clis": _read_clis(file.clis, builtin, report),
        "notify": read_channels(file.notify, report),
        "workspace": checked(Workspace, raw_workspace, report) if raw_workspace else None,
        "defaults": _defaults(file.defaults, report) if file.defaults else None,
    }
    source = Source(path, file.model_copy(update=parts), Templates(path), written)
    if written.get("stages") is None:
        report.add(written.key_location("stages"), "the pipeline has no `stages`", EXAMPLE)
    if is_template(written.get("workspace")):
        report.add(written.value_location("workspace"), "`workspace` must be a map; its values may be templates")
    for name in filter(is_template, flattened(written.get("env_file"))):
        report.add(name.location, "`env_file` cannot be a template", "Choose another file in an override file.")
    for name in flattened(written.get("secrets")):
        if is_template(name):
            report.add(name.location, "`secrets` holds names, not templates", "Write `secrets: [NAME]`.")
    _check_templates(source, report)
    return source


def _var(name: Any, written: Any, report: Report) -> VarDef:
    if not name or "=" in name:
        report.add(name.location, f"`{name}` cannot be a var's name", "Write each var as `name: default`.")
    if not isinstance(written, Map):
        written = map_at(name.location, {"default": written})
    definition = checked(VarDef, written, report)
    if is_literal(definition.default):
        try:
            typed(definition, definition.default)
        except SpecError as error:
            report.add(written.value_location("default"), f"the default {error.message}", error.hint)
    return definition


def _read_clis(written: Mapping[str, Any], builtin: Collection[str] | None, report: Report) -> dict[str, CliDef]:
    return {str(name): _cli(name, each, builtin, report) for name, each in written.items()}


def report_unknown_cli(name: str, location: SourceLocation, known: Iterable[str], report: Report) -> None:
    hint = choose_from(name, dict.fromkeys(known))
    hint += "" if hint.startswith("Did") else " Or define it under `clis`."
    report.add(location, f"there is no CLI `{name}`", hint.strip())


def _cli(name: Any, written: Any, builtin: Collection[str] | None, report: Report) -> CliDef:
    example = 'For example: `{command: [aider, --message-file, "{{ prompt_file }}"]}`.'
    if not isinstance(written, Map):
        report.add(location_of(written, name.location), f"`{name}` {must_be('a map', written).message}", example)
        return CliDef()
    definition = checked(CliDef, written, report)
    if written.get("command") is None and written.get("like") is None:
        report.add(name.location, f"the CLI `{name}` needs a `command`", example)
    if definition.like and builtin is not None and definition.like not in builtin:
        message = f"there is no built-in CLI `{definition.like}`"
        report.add(written.value_location("like"), message, choose_from(definition.like, builtin))
    return definition


def _defaults(written: Map, report: Report) -> Map:
    """Checks `defaults`, and returns the keys in it that may be defaults."""
    for key in written:
        if key in DEFAULT_KEYS or key.startswith("x-"):
            continue
        if key in STAGE_KEYS:
            report.add(key.location, f"`{key}` cannot be a default", "Write it in each stage that needs it.")
        else:
            report.add(key.location, *unknown_key(key, AgentStage))
    usable = map_at(written.location, ((key, value) for key, value in written.items() if key in DEFAULT_KEYS))
    checked(AgentStage, usable, report)
    return usable


def _check_templates(source: Source, report: Report) -> None:
    file, written, templates = source.file, source.written, source.templates
    earlier: set[str] = set()
    for name, definition in file.vars.items():
        _check(definition.default, (), earlier, templates, report)
        earlier.add(name)
    _check([*map(written.get, ("env", "workspace", "budget"))], (), file.vars, templates, report)
    _check_shared_templates(written, file.clis, file.vars, templates, report)


def _check_shared_templates(
    written: Map, clis: Mapping[str, CliDef], variables: Collection[str], templates: Templates, report: Report
) -> None:
    """Checks the templates under the keys that both a pipeline file and the user's config file have."""
    _check([written.get("limits"), written.get("notify")], (), variables, templates, report)
    for cli in clis.values():
        _check(cli.command, () if cli.like else sorted(CALL_NAMES), variables, templates, report)


def _check(raw: Any, names: Collection[str], variables: Collection[str], templates: Templates, report: Report) -> None:
    for text in templates_in(raw):
        check_template(text, VisibleNames(("vars", "env", *names), variables), templates, report)


class UserConfig(NamedTuple):
    """The user's config file: what holds for all of their pipelines, and for `loom dispatch`."""

    cli: str | None
    models: dict[str, str]  # by CLI
    written: Mapping[str, Any]

    def merged_into(self, pipeline: Map) -> Map:
        """Returns the pipeline's map with the user's CLIs, limits and channels added.

        An entry of the pipeline's replaces the user's whole: half of each would be neither's CLI or channel.
        """
        result = map_at(pipeline.location, pipeline)
        for key in _SHARED:
            users, own = self.written.get(key), pipeline.get(key)
            if isinstance(users, Map) and (own is None or isinstance(own, Map)):
                kept = {name: each for name, each in users.items() if name not in (own or ())}
                result[key] = map_at(users.location, {**kept, **(own or {})})
        return result


def read_user_config(path: Path, builtin: Collection[str] | None = None) -> UserConfig:
    """Returns the user's config, empty if there is no such file. Given `builtin`, it checks the names of CLIs too."""
    if not os.path.exists(path):
        return UserConfig(None, {}, {})
    report = Report()
    try:
        written = as_map(read_document(path, report), path)
    except SpecError as error:
        report.stop_at_error(error)
    file = checked(ConfigFile, written, report)
    clis = _read_clis(file.clis, builtin, report)
    read_channels(file.notify, report)
    _check_shared_templates(written, clis, (), Templates(path), report)
    if builtin is not None:
        for name in _named_clis(written):
            if name not in clis and name not in builtin:
                report_unknown_cli(name, name.location, [*builtin, *clis], report)
    report.raise_any()
    return UserConfig(file.cli, {str(cli): model for cli, model in file.models.items() if model}, written)


def _named_clis(written: Map) -> Iterable[Scalar]:
    if isinstance(written.get("cli"), Scalar):
        yield written["cli"]
    for key in ("models", "limits"):
        if isinstance(written.get(key), Map):
            yield from written[key]
