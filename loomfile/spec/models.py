"""Every key of a pipeline file. The JSON Schema is generated from these.

To add a key of a stage, declare it here with its part in the cache key (`InKey[...]` and the like), and describe it
in docs/pipeline-file.md. It is then checked, rendered, keyed and open to `defaults`. The engine reads it from
`Settings.rendered`, or from a field of `Settings` with its name.

A loaded model holds what is known before running: a key whose template does not yet fit its type has its
default. `settings` renders the stage and validates the result with the same model.
"""

from collections.abc import Container
from enum import Enum
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from loomfile.documents.locations import SpecError
from loomfile.spec import fields as f
from loomfile.spec.runs_on import RUNS_ON
from loomfile.templates.syntax import parse

CALL_NAMES = frozenset({"prompt", "prompt_file", "model", "permissions"})
EVENTS = ("succeeded", "failed", "cancelled", "waiting")


class Keying(Enum):
    """A stage field's part in the cache key."""

    IN_KEY = "its value is in the key of the stage's reply, script or approval"
    IN_EVERY_KEY = "its value is in the key of every job of the stage, `verify` too"
    DERIVED = "it counts by what it leads to, such as the files that it names; see `engine.keying`"
    NOT_IN_KEY = "changing it runs nothing again"


T = TypeVar("T")
InKey = Annotated[T, Keying.IN_KEY]
InEveryKey = Annotated[T, Keying.IN_EVERY_KEY]
Derived = Annotated[T, Keying.DERIVED]
NotInKey = Annotated[T, Keying.NOT_IN_KEY]


def key(description: str, default: Any = None, name: str | None = None) -> Any:
    return Field(default, description=description, alias=name)


def meant(written: dict[str, Any], known: Container[str]) -> dict[str, Any]:
    """Returns the map without `x-` keys, and without known keys that are unset by null."""
    return {k: v for k, v in written.items() if k[:2] != "x-" and (v is not None or k not in known)}


def _one_or_more(value: Any) -> list[Any]:
    return [each for each in f.flattened(value) if each is not None]


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    shorthand: ClassVar[str | None] = None  # the key that a value other than a map stands for
    fixed: ClassVar[frozenset[str]] = frozenset()  # keys that are never templates

    @model_validator(mode="before")
    @classmethod
    def _written_keys(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return meant(value, keys_of(cls))
        return {cls.shorthand: value} if cls.shorthand else value


class Retry(Model):
    """How often to try again after a failure."""

    shorthand = "times"
    times: f.Count = key("How many more tries a failed stage gets.")
    delay: f.Delay = key("How long to wait before each, such as 30s.")
    wait: f.Delay = key("The longest that an agent waits for a usage limit to reset. Default: 6h, and 0 in CI.")

    @model_validator(mode="after")
    def _says_how_often(self) -> "Retry":
        if self.times is None and self.wait is None:
            raise SpecError("`retry` needs `times` or `wait`")
        return self


class Service(Model):
    """A process that runs beside the stage, in its worktree, on a free $PORT."""

    shorthand = "run"
    run: f.Script = key("The shell command that starts the service.", ...)
    ready: f.Script = key("A shell command that succeeds once the service is ready.")


class Fallback(Model):
    """Another CLI or model to try."""

    shorthand = "cli"
    cli: f.Name = key("The agent CLI.", ...)
    model: f.Name = key("The model, as that CLI names it.")
    effort: f.Name = key("The reasoning effort, as that CLI names it.")
    flags: f.Flags = key("More arguments for that CLI.", ())


class Stage(Model):
    fixed = frozenset({"needs", "uses", "revise", "continues", "stages", "description"})

    description: NotInKey[f.Prose] = key("What the stage is for, shown to people.")
    needs: Derived[f.Names] = key("The stage, or list of stages, that must end first.", ())
    if_: NotInKey[f.Expression] = key("An expression; the stage is skipped unless it is true.", name="if")
    for_each: Derived[f.Items] = key("A list, or an expression that gives one; the stage runs once per `item`.")
    parallel: NotInKey[f.Positive] = key("How many items of `for_each` run at once.")
    sequential: Derived[f.Boolean] = key("Start each item from the files that the last successful one left.", False)
    handoff: NotInKey[f.Template] = key("A template of what later stages are told. Default: the text and outputs.")
    timeout: NotInKey[f.Timeout] = key("How long the stage may take: 90, 90s, 1h30m. Agents default to 1h.")

    @property
    def until(self) -> Any:
        return getattr(self, "until_", None)


class ExecutableStage(Stage):
    """What agents, shell stages and groups share."""

    writes: Derived[f.Globs] = key("Globs of the files that it may change; [] for none. Default: all.")
    require: NotInKey[f.Expression] = key("An expression over its own result; the stage fails unless it is true.")
    merge: NotInKey[f.Boolean] = key("Set to false to keep its file changes from later stages.", True)
    allow_failure: NotInKey[f.Boolean] = key("Let later stages, and later items, go on if it fails.", False)
    always: NotInKey[f.Boolean] = key("Run however its needs ended, uncached, and pass their failure on.", False)
    cache: NotInKey[f.MaybeBoolean] = key("Whether a recorded result may be reused.")
    env: Derived[f.Variables] = key("Variables added to the environment; null withholds one.", {})
    cwd: Derived[f.Name] = key("The folder to run in, relative to the pipeline's folder.")
    runs_on: NotInKey[Annotated[Any, RUNS_ON]] = key("local, ray, or {ray: {cpus, memory, resources, wait}}.")


class Process(ExecutableStage):
    """What agents and shell stages share."""

    outputs: Derived[f.ShortOutputs] = key("Typed fields of the result, by name; a name ending in ? is optional.")
    schema_: Derived[f.SchemaOutputs] = key("A JSON Schema of the result, in place of `outputs`.", name="schema")
    reads: Derived[f.Globs] = key("Globs of the files that its result depends on. Default: all.")
    services: InEveryKey[dict[str, Service | None]] = key("Processes to run beside the stage, by name.", {})
    artifacts: InEveryKey[f.Globs] = key("Globs of files that reach later stages but never the final diff.", ())
    retry: NotInKey[Retry] = key("Tries after a failure: a number, or {times, delay, wait}.")
    sandbox: NotInKey[f.MaybeBoolean] = key(
        "Whether your checkout is read-only to it. Default: true for an agent, false for a shell stage."
    )


class AgentStage(Process):
    """A stage that gives a prompt to a coding agent's CLI."""

    prompt: InKey[f.Prose] = key("What the agent is asked to do.")
    prompt_file: Derived[f.Name] = key("A file that holds the prompt, relative to this file.")
    cli: Derived[f.Name] = key("The agent CLI: a built-in one, or one named under `clis`.")
    continues: Derived[f.Name] = key("An earlier agent stage of the same CLI, whose conversation it gets a fork of.")
    model: InKey[f.Name] = key("The model, as the CLI names it.")
    effort: InKey[f.Name] = key("The reasoning effort, as the CLI names it.")
    system: InKey[f.Prose] = key("Text added to the CLI's own system prompt.")
    permissions: InKey[Annotated[str | None, f.one_of("read-only", "edit", "full")]] = key(
        "What the agent may do. Default: edit, or read-only with `writes: []`."
    )
    allow: NotInKey[f.Names] = key("More commands that it may run under `edit`, such as `pnpm *`.", ())
    flags: InKey[f.Flags] = key("More arguments for the CLI: a list, or a map such as {max_turns: 10}.", ())
    verify: Derived[f.Scripts] = key("A shell command, or a list, that must pass after each reply.", ())
    fallback: NotInKey[Annotated[tuple[Fallback, ...], BeforeValidator(_one_or_more, Fallback | list[Fallback])]] = key(
        "What to try, in order, when the CLI is missing, logged out or out of quota: {cli, model}.", ()
    )
    idle_timeout: NotInKey[f.Delay] = key(
        "How long a call may be silent before it is stopped and resumed; 0 for ever. Default: 20m for a built-in CLI."
    )
    recheck: NotInKey[f.Boolean] = key("Set to false to keep `verify` from running again on merged files.", True)
    rounds: NotInKey[f.Positive] = key("The most replies that the agent gets to pass its checks.", 3)


class ShellStage(Process):
    """A stage that runs a command."""

    run: InKey[f.Run] = key("A bash script, run with -e -o pipefail, or a list of arguments.")


class ApprovalStage(Stage):
    """A stage that waits for a person's answer."""

    approve: InKey[f.Prose] = key("The question to ask.")
    choices: InKey[f.Choices] = key("The answers that pass; the one given is in `outputs.choice`.", ())
    revise: Derived[f.Name] = key("An earlier agent or group beside it, to which a rejection's message goes back.")
    via: NotInKey[f.Names] = key("The channel, or list of channels, in which to ask as well.", ())


class GroupStage(ExecutableStage):
    """A stage made of stages."""

    stages: Derived[f.AnyMap] = key("The group's stages, by name.")
    uses: Derived[f.Name] = key("Another pipeline file to run as this group, relative to this file.")
    with_: Derived[f.AnyMap] = key("Values for the vars of the file that `uses` names.", name="with")
    until_: NotInKey[f.Expression] = key("An expression; the group repeats until it is true.", name="until")
    rounds: NotInKey[f.Positive] = key("The most rounds that `until` gets.", 3)


class VarDef(Model):
    """A value that the user gives with --var, or another file with `with`."""

    shorthand = "default"
    fixed = frozenset({"description", "type", "choices"})

    description: f.Prose = key("What the var means, shown when it is missing.")
    default: Any = key("Its value when none is given. Without one the var is required.")
    type: Annotated[str | None, f.one_of("string", "integer", "number", "boolean", "list", "json")] = key(
        "What a given value is read as. Default: as the default is."
    )
    choices: f.AnyList = key("The only values that it may have.")


class CliDef(Model):
    """An agent CLI of your own."""

    fixed = frozenset({"like"})

    command: f.Command = key("Its arguments, which may use prompt, prompt_file, model and permissions.")
    like: f.Name = key("A built-in CLI that it behaves as; `command` then replaces only the executable.")

    @property
    def uses(self) -> frozenset[str]:
        """Which of prompt, prompt_file, model and permissions the command names."""
        return CALL_NAMES & {found.path[0] for word in self.command or () for found in parse(word).references}


class Resolver(Model):
    """The agent that settles merge conflicts."""

    shorthand = "cli"
    cli: f.Name = key("The agent CLI.", ...)
    model: f.Name = key("The model, as the CLI names it.")


class SetupCommand(Model):
    """A command that prepares a worktree."""

    shorthand = "run"
    run: f.Script = key("The shell command.", ...)
    reads: f.Globs = key("Globs of the files that it depends on. Default: manifests for an installer, else all.")


class Workspace(Model):
    """Where stages run."""

    mode: Annotated[str | None, f.one_of("worktree", "in-place")] = key(
        "Default: worktree in a git repository, else in-place."
    )
    copy_: f.Globs = key("Globs of ignored files, such as .env, to copy into each worktree.", (), "copy")
    setup: Annotated[tuple[SetupCommand, ...], BeforeValidator(_one_or_more, SetupCommand | list[SetupCommand])] = key(
        "A shell command or {run, reads}, or a list, that prepares each worktree.", ()
    )
    resolve: Resolver = key("The agent that settles merge conflicts: {cli, model}.")


class Budget(Model):
    """The most that one run may spend, however often it is continued."""

    usd: f.Amount = key("Dollars, as the CLIs report them.")
    tokens: f.Positive = key("Input and output tokens together.")


class ChannelDef(Model):
    """A chat or a webhook that is told about runs. With `chat` and `approvers` it can answer approvals."""

    fixed = frozenset({"type"})

    type: Annotated[str | None, f.one_of("lark", "feishu", "slack", "webhook")] = key("The service.")
    events: f.Names = key("Which of succeeded, failed, cancelled and waiting it is told. Default: all.", EVENTS)
    chat: f.Name = key("The id of the chat or Slack channel to post in as the app. Without it, a webhook is used.")
    approvers: f.Names = key("The ids of the people whose answers count.", ())
    poll: f.Timeout = key("How often to look for an answer. Default: 5s.", 5.0)
    base_url: f.Name = key("The service's address, if it is not the usual one.")
    url: f.Name = key("The webhook's URL, as {{ env.NAME }}.")
    secret: f.Name = key("What the webhook's requests are signed with, as {{ env.NAME }}.")
    app_id: f.Name = key("The Lark app's id.")
    app_secret: f.Name = key("The Lark app's secret, as {{ env.NAME }}.")
    token: f.Name = key("The Slack bot's token, as {{ env.NAME }}.")


class ConfigFile(Model):
    """A user's settings for all their pipelines."""

    fixed = frozenset({"cli", "models", "clis", "notify"})

    cli: f.Name = key("The CLI that `loom dispatch` uses unless told another.")
    models: dict[str, f.Name] = key("The model that `loom dispatch` uses for each CLI.", {})
    clis: Annotated[dict[str, CliDef], f.MAP] = key("Agent CLIs of your own, by name.", {})
    limits: dict[str, f.Positive] = key("The most processes of each CLI at once.", {})
    notify: Annotated[dict[str, ChannelDef], f.MAP] = key("Channels, by name.", {})


class PipelineFile(Model):
    """A loom pipeline: a graph of coding agents, shell commands and approvals."""

    fixed = frozenset(
        {"version", "name", "description", "vars", "defaults", "env_file", "secrets", "clis", "notify", "stages"}
    )

    version: f.Positive = key("The version of this format: 1.", 1)
    name: f.Prose = key("The pipeline's name, shown to people.")
    description: f.Prose = key("What the pipeline is for.")
    vars: Annotated[dict[str, VarDef], f.MAP] = key("Values set with --var: a default, or a definition.", {})
    defaults: f.AnyMap = key("Keys applied to every agent and shell stage that takes them.")
    env: f.Variables = key("Variables added to every stage's environment; null withholds one.", {})
    env_file: f.Paths = key("A .env file, or a list, whose variables are added to the environment.")
    secrets: f.Names = key("A variable, or a list, whose values are masked.", ())
    clis: Annotated[dict[str, CliDef], f.MAP] = key("Agent CLIs of your own, by name.", {})
    workspace: Annotated[Workspace | None, f.MAP] = key("Where stages run, and how a worktree is prepared.")
    limits: dict[str, f.Positive] = key("The most processes of each CLI at once, across all your runs.", {})
    budget: Budget = key("Once a run has spent this much, no further agent call starts: {usd, tokens}.")
    notify: Annotated[dict[str, ChannelDef], f.MAP] = key("Chats and webhooks that hear of runs, by name.", {})
    stages: f.AnyMap = key("The stages, by name.")


STAGES: dict[str, type[Stage]] = {
    "agent": AgentStage,
    "shell": ShellStage,
    "approval": ApprovalStage,
    "group": GroupStage,
}
KIND_KEYS = {
    "prompt": "agent",
    "prompt_file": "agent",
    "run": "shell",
    "approve": "approval",
    "stages": "group",
    "uses": "group",
}
# Rendered before the items of `for_each` are known.
FLOW_KEYS = frozenset({"allow_failure", "always", "parallel", "sequential"})


@cache
def keys_of(model: type[Model]) -> dict[str, str]:
    """Returns each key as it is written, with its attribute."""
    return {field.alias or name: name for name, field in model.model_fields.items()}


@cache
def fields_keyed(model: type[Stage], keying: Keying) -> list[str]:
    """Returns the attributes that are declared to have that part in the key."""
    return [name for name, field in model.model_fields.items() if keying in field.metadata]


STAGE_KEYS = frozenset(name for model in STAGES.values() for name in keys_of(model))
DEFAULT_KEYS = frozenset({*keys_of(AgentStage), *keys_of(ShellStage)} - {*KIND_KEYS, "needs", "for_each", "continues"})
