"""Rendering a stage's keys. What comes out is validated by the models that judged the file."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from loomfile.documents.locations import Map, Scalar, SpecError
from loomfile.documents.values import as_text, plain
from loomfile.model.digest import digest
from loomfile.model.errors import TemplateError
from loomfile.model.secrets import MASK
from loomfile.spec import models
from loomfile.spec.fields import flattened
from loomfile.spec.outputs import Outputs
from loomfile.spec.pipeline import Kind, Node, Permissions, Pipeline, Source
from loomfile.spec.runs_on import RunsOn
from loomfile.spec.validation import explain
from loomfile.templates.render import Context, Templates, failure
from loomfile.templates.shell import Code, Script, ScriptBuilder, Service, SetupCommand
from loomfile.templates.syntax import is_template, parse

M = TypeVar("M", bound=models.Model)

AGENT_TIMEOUT = 3600.0
AGENT_RETRIES = 2


class Retry(NamedTuple):
    times: int
    delay: float | None
    any_failure: bool  # else only rate limits, server errors and silence
    wait: float | None = None  # for a usage limit to reset


class Flow(NamedTuple):
    """What must be known before a stage's items are."""

    allow_failure: bool = False
    always: bool = False
    parallel: int | None = None
    sequential: bool = False


class Choice(NamedTuple):
    """A CLI, and the settings that mean something only to it."""

    cli: str
    model: str | None = None
    effort: str | None = None
    flags: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.cli} {self.model}" if self.model else self.cli


class Limits(NamedTuple):
    processes: Mapping[str, int | None]  # by CLI
    usd: float | None = None
    tokens: int | None = None


@dataclass(frozen=True)
class Settings:
    """One instance of a stage, rendered. A key that its kind lacks has its default."""

    env: dict[str, str | None] = field(default_factory=dict)
    cwd: str | None = None
    reads: tuple[str, ...] | None = None
    writes: tuple[str, ...] | None = None
    artifacts: tuple[str, ...] = ()
    merge: bool = True
    cache: bool | None = None
    runs_on: RunsOn | None = None
    timeout: float | None = None
    retry: Retry = Retry(0, None, False)  # noqa: RUF009
    sandbox: bool | None = None
    services: dict[str, Service] = field(default_factory=dict)
    outputs: Outputs | None = None
    run: Script | tuple[str, ...] | None = None
    prompt: str = ""
    cli: str = ""
    model: str | None = None
    effort: str | None = None
    system: str | None = None
    flags: tuple[str, ...] = ()
    permissions: Permissions = "edit"
    allow: tuple[str, ...] = ()
    verify: tuple[Script, ...] = ()
    idle_timeout: float | None = None
    recheck: bool = True
    rounds: int = 3
    question: str = ""
    choices: tuple[str, ...] = ()
    via: tuple[str, ...] = ()
    with_: dict[str, Any] = field(default_factory=dict)
    fallback: tuple[models.Fallback, ...] = ()
    rendered: models.Stage | None = None  # every key, those with no field here too; None for loom's own agents

    def key_parts(self, kind: Kind, keying: models.Keying) -> dict[str, object]:
        """Returns the values of the fields that are declared to have that part in the cache key."""
        parts = {}
        for declared in models.fields_keyed(models.STAGES[kind], keying):
            name = _RENAMED.get(declared, declared)
            parts[name] = _identity(getattr(self if name in _SETTING_NAMES else self.rendered, name, None))
        return parts

    @property
    def choices_of_cli(self) -> list[Choice]:
        """Its own CLI, then its fallbacks. Another model of the same CLI keeps the stage's effort and flags."""
        choices = [own := Choice(self.cli, self.model, self.effort, self.flags)]
        for other in self.fallback:
            like = own if other.cli == own.cli else Choice("")
            choices.append(Choice(other.cli or "", other.model, other.effort or like.effort, other.flags or like.flags))
        return choices


class WorkspaceSettings(NamedTuple):
    mode: str | None = None
    copy: tuple[str, ...] = ()
    setup_commands: tuple[SetupCommand, ...] = ()
    resolve: tuple[str, str | None] | None = None

    @property
    def setup(self) -> list[Script]:
        return [command.run for command in self.setup_commands]

    @property
    def setup_digest(self) -> str:
        return digest([script.identity for script in self.setup])


_RENDERED_ELSEWHERE = {"if", "for_each", "until", "require", "handoff", *models.FLOW_KEYS, *models.Stage.fixed}
_SETTING_NAMES = frozenset(each.name for each in fields(Settings))
_RENAMED = {"approve": "question", "schema_": "outputs"}


def _identity(value: object) -> object:
    """Returns the value as JSON data, for a key."""
    if isinstance(value, Script):
        return value.identity
    if isinstance(value, dict):
        return {name: _identity(inner) for name, inner in value.items()}
    return [_identity(inner) for inner in value] if isinstance(value, tuple | list) else value


def flow(node: Node, context: Context) -> Flow:
    keys = [key for key in node.written if key in models.FLOW_KEYS]
    if not keys:
        return Flow()
    stage = rendered(type(node.stage), node.written, keys, node.source.templates, context)
    return Flow(**{key: getattr(stage, key) for key in keys})


def settings(node: Node, context: Context) -> Settings:
    keys = [key for key in node.written if key not in _RENDERED_ELSEWHERE]
    stage: Any = rendered(type(node.stage), node.written, keys, node.source.templates, context)
    given = {_RENAMED.get(name, name): getattr(stage, name) for name in stage.model_fields_set}
    if "retry" in given:
        times, delay, wait = stage.retry.times, stage.retry.delay, stage.retry.wait
        usual = AGENT_RETRIES if node.kind == "agent" else 0
        given["retry"] = Retry(usual if times is None else times, delay, times is not None, wait)
    if "services" in given:
        services = stage.services.items()
        given["services"] = {name: Service(each.run, each.ready) for name, each in services if each}
    if "with_" in given:
        given["with_"] = plain(stage.with_)
    if node.kind == "agent":
        given = _with_prompt(node, given, context)
    if node.kind == "shell" and "run" not in given:
        raise _keyed("run", failure(node.written["run"], "the command is empty"))
    build = agent_settings if node.kind == "agent" else Settings
    return build(rendered=stage, **{name: value for name, value in given.items() if name in _SETTING_NAMES})


def _with_prompt(node: Node, given: dict[str, Any], context: Context) -> dict[str, Any]:
    key = "prompt" if "prompt" in node.written else "prompt_file"
    if "prompt_file" in given:
        templates, written = node.source.templates, node.written[key]
        try:
            template = templates.read(templates.locate(given[key], templates.origin(written)))
            given["prompt"] = templates.text(template, context)
        except SpecError as problem:
            raise _keyed(key, failure(written, problem.message, problem.hint)) from problem
        except TemplateError as error:
            raise _keyed(key, error) from error
    for name, written_key in (("prompt", key), ("cli", "cli")):
        if not given.get(name, "").strip():
            raise _keyed(written_key, failure(node.written[written_key], "it is empty once rendered"))
    return given


def agent_settings(**given: Any) -> Settings:
    """Returns settings with an agent's defaults, for a stage or for an agent that loom calls by itself."""
    permissions = "read-only" if given.get("writes") == () else "edit"
    defaults: dict[str, Any] = {
        "timeout": AGENT_TIMEOUT,
        "retry": Retry(AGENT_RETRIES, None, False),
        "permissions": permissions,
    }
    return Settings(**(defaults | given))


def given_variables(env: Mapping[str, str | None]) -> dict[str, str]:
    """Returns the variables of an `env` that it does not withhold."""
    return {name: value for name, value in env.items() if value is not None}


def file_env(source: Source, context: Context) -> dict[str, str | None]:
    if source.written.get("env") is None:
        return {}
    return rendered(models.PipelineFile, source.written, ["env"], source.templates, context).env


def run_limits(pipeline: Pipeline, context: Context) -> Limits:
    source = pipeline.graph.source
    if not (keys := [key for key in ("limits", "budget") if source.written.get(key) is not None]):
        return Limits({})
    file = rendered(models.PipelineFile, source.written, keys, source.templates, context)
    return Limits(file.limits, *((file.budget.usd, file.budget.tokens) if "budget" in file.model_fields_set else ()))


def workspace_settings(pipeline: Pipeline, context: Context) -> WorkspaceSettings:
    source = pipeline.graph.source
    if not (written := source.written.get("workspace")):
        return WorkspaceSettings()
    keys = written.keys() & models.keys_of(models.Workspace)
    workspace = rendered(models.Workspace, written, keys, source.templates, context)
    resolve = (workspace.resolve.cli or "", workspace.resolve.model) if workspace.resolve else None
    setup = tuple(SetupCommand(each.run, each.reads) for each in workspace.setup)
    return WorkspaceSettings(workspace.mode, workspace.copy_ or (), setup, resolve)


def cli_command(source: Source, definition: models.CliDef, context: Context) -> tuple[tuple[str, ...], frozenset[str]]:
    """Returns the command's arguments, and which of prompt, prompt_file, model and permissions it uses."""
    try:
        words = _render(definition.command or [], source.templates, context)
    except TemplateError as error:
        raise _keyed("command", error) from error
    return tuple(str(as_text(word)) for word in flattened(words)), definition.uses


def rendered(model: type[M], written: Map, keys: Collection[str], templates: Templates, context: Context) -> M:
    values = {}
    for key in keys:
        try:
            values[key] = _RENDERERS.get(key, _render)(written[key], templates, context)
        except TemplateError as error:
            raise _keyed(key, error) from error
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = next(explain(model, error.errors()[0], written))
        raise TemplateError(f"{problem.at}: once rendered, {problem.message}", problem.hint) from error


def _keyed(key: str, error: TemplateError) -> TemplateError:
    return TemplateError(f"`{key}` at {error.message}", error.hint)


def _render(raw: Any, templates: Templates, context: Context) -> Any:
    """Renders the templates in a value. A literal stays as typed, for its key to interpret."""
    if isinstance(raw, dict):
        return {key: _render(value, templates, context) for key, value in raw.items()}
    if isinstance(raw, list):
        return [_render(value, templates, context) for value in raw]
    return templates.value(raw, context) if is_template(raw) else raw


def _optional_name(raw: Any, templates: Templates, context: Context) -> Any:
    value = _render(raw, templates, context)
    return None if value == "" else value


def _prose(raw: Any, templates: Templates, context: Context) -> Any:
    return templates.text(raw, context)


def _writes(raw: Any, templates: Templates, context: Context) -> Any:
    """Renders `writes` as a list, so that one which turns out null allows nothing, not everything."""
    return [_render(raw, templates, context)]


def _env(raw: Any, templates: Templates, context: Context) -> Any:
    if not isinstance(raw, dict):
        return _render(raw, templates, context)
    return {name: None if value is None else templates.text(value, context) for name, value in raw.items()}


def _scripts(raw: Any, templates: Templates, context: Context) -> Any:
    if isinstance(raw, list):
        return [each for one in flattened(raw) for each in _scripts(one, templates, context)]
    if raw is None:
        return []
    if not (is_template(raw) and parse(raw).lone):
        return [templates.script(raw, context)]
    return [_lone_script(raw, value) for value in flattened(templates.value(raw, context)) if as_text(value)]


def _setup(raw: Any, templates: Templates, context: Context) -> Any:
    commands = []
    for one in flattened(raw):
        written = one if isinstance(one, dict) else {"run": one}
        reads = _render(written.get("reads"), templates, context)
        commands += [{"run": script, "reads": reads} for script in _scripts(written["run"], templates, context)]
    return commands


def _run(raw: Any, templates: Templates, context: Context) -> Any:
    if isinstance(raw, list):
        return _render(raw, templates, context)
    if not (is_template(raw) and parse(raw).lone):
        return templates.script(raw, context)
    value = templates.value(raw, context)
    return value if isinstance(value, list) else _lone_script(raw, value) if as_text(value) else None


def _lone_script(raw: Scalar, value: Any) -> Script:
    """Returns the script of a command that is one value and nothing else. That is seldom meant as one word."""
    text = as_text(value)
    if not isinstance(text, Code) and len(text.split()) > 1 and not text.startswith(("/", "./")):
        hint = "A value is never code by itself. If you trust it as a command, add `| shell` to it."
        raise failure(raw, f"bash would look for one program named `{MASK(text)[:60]}`", hint)
    builder = ScriptBuilder()
    return builder.finish(builder.mark(text))


def _services(raw: Any, templates: Templates, context: Context) -> Any:
    def service(written: Any) -> Any:
        if not isinstance(written, dict):
            return _run(written, templates, context)
        return {key: service(each) for key, each in models.meant(written, ("ready",)).items()}

    if not isinstance(raw, dict):
        return _render(raw, templates, context)
    return {name: service(written) for name, written in raw.items() if written is not None}


_RENDERERS = {
    "approve": _prose,
    "cwd": _optional_name,
    "effort": _optional_name,
    "env": _env,
    "model": _optional_name,
    "prompt": _prose,
    "run": _run,
    "services": _services,
    "setup": _setup,
    "system": _prose,
    "verify": _scripts,
    "writes": _writes,
}
