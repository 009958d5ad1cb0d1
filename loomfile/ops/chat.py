"""`loom chat`: opens a stage's conversation in its CLI's own terminal interface."""

import shlex

from loomfile.agents.adapter import Call, Terminal
from loomfile.engine.api_keys import key_notices
from loomfile.engine.clis import Cli
from loomfile.engine.context import JobPaths
from loomfile.engine.disks import LocalDisk
from loomfile.engine.stages import call_settings
from loomfile.executors.base import Command
from loomfile.model.errors import UsageError
from loomfile.model.job import JobRecord
from loomfile.ops.collecting import has_changes
from loomfile.ops.places import Place
from loomfile.ops.visits import visit
from loomfile.spec.settings import Choice
from loomfile.state.requests import RevisionRequest
from loomfile.state.visits import ChatStart


def chat(place: Place) -> tuple[RevisionRequest | None, int]:
    """Runs the CLI until the person leaves it. Returns the request that this has left, if any, and its exit code."""
    stage, job = place.stage, _last_turn(place)
    choice = _choice_of(place, job)
    cli = Cli(stage.config.pipeline, stage.node.source, choice.cli, stage.context)
    if (terminal := cli.adapter.terminal) is None:
        raise _refusal(place, f"loom cannot open {cli.name} at a terminal, only claude and codex")
    outline = call_settings.outline(stage, choice, stage.config.env, LocalDisk(), stage.workspace.repo.root)
    if not cli.locate(outline.env):
        raise UsageError(cli.missing().message, cli.missing().hint)
    start = _start(place, job, cli, terminal, outline)

    def command(paths: JobPaths) -> Command:
        launch = terminal.chat(call_settings.placed(stage, outline, paths)._replace(session=start.session))
        for notice in (*key_notices(cli, outline, stage.config, stage.env), *launch.notices):
            place.say(notice)
        if job.placement.workdir != str(paths.executor.root):
            place.say(
                f"Its files have moved since its last turn: the conversation has them in {job.placement.workdir}."
            )
        return call_settings.as_command(launch)

    def decide(request: RevisionRequest, code: int) -> RevisionRequest | None:
        return request if has_changes(request) else None

    return visit(place, "chat", command, decide, guarded=stage.settings.sandbox is not False, chat=start)


def _last_turn(place: Place) -> JobRecord:
    if place.stage.node.kind != "agent":
        raise UsageError(f"{place.stage.name} is no agent", f"Change its files with `{_command(place, 'edit')}`.")
    if place.why_not_kept or place.job is None:
        raise _refusal(place, place.why_not_kept)
    return place.job


def _choice_of(place: Place, job: JobRecord) -> Choice:
    """Returns the CLI that has the conversation, which may be a fallback or one that `loom revise` named."""
    choices = [one for one in place.stage.settings.choices_of_cli if one.cli == job.call.cli]
    fallback = next((one for one in choices if str(one) == job.call.fallback), None)
    return fallback or next(iter(choices), Choice(job.call.cli or ""))


def _start(place: Place, job: JobRecord, cli: Cli, terminal: Terminal, outline: Call) -> ChatStart:
    if not (session := job.outcome.conversation):
        raise _refusal(place, "its last call left no conversation")
    home = terminal.home(outline)
    if (transcript := terminal.transcript(outline.disk, home, session)) is None:
        where = "it ran on a cluster" if job.placement.remote else f"looked in {home}"
        raise _refusal(place, f"{cli.name} does not have its conversation here ({where})")
    assert cli.reads_like
    return ChatStart(cli.reads_like, str(home), session, transcript.message_count)


def _refusal(place: Place, why: str) -> UsageError:
    hint = f"Send it a message with `{_command(place, 'revise', '-m TEXT')}`."
    return UsageError(f"there can be no chat with {place.stage.name}: {why}", hint)


def _command(place: Place, name: str, *rest: str) -> str:
    return place.project.command(" ".join([name, shlex.quote(place.stage.name), *rest]))
