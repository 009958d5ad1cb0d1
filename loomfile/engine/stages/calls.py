"""One call to an agent: which CLI takes it, whether the budget allows it, and its command line."""

import uuid
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from loomfile.agents.adapter import Call, Disk
from loomfile.cache.job_cache import JobSpec
from loomfile.cache.states import Move
from loomfile.engine.api_keys import key_notices
from loomfile.engine.clis import Cli
from loomfile.engine.context import JobPaths, Launch, StageRun
from loomfile.engine.disks import LocalDisk, NodeDisk
from loomfile.engine.execution import run_job
from loomfile.engine.stages import call_settings, forks, prompts
from loomfile.engine.usage_limits import UsageLimits
from loomfile.engine.watchdog import TO_GO_ON, overspent
from loomfile.executors.base import Command, Executor
from loomfile.model.errors import StageError, TemplateError
from loomfile.model.job import AgentCall, JobRecord, Revision
from loomfile.model.status import Reason
from loomfile.model.usage import Usage
from loomfile.spec.settings import Choice
from loomfile.state.mailbox import Mailbox

FALSE_STARTS = 4  # that are made good at once, whatever `retry` says
IDLE_TIMEOUT = 20 * 60.0
REASONS_TO_FALL_BACK = (Reason.MISSING, Reason.AUTH, Reason.QUOTA)


class Request(NamedTuple):
    why: str
    earlier: JobRecord | None = None  # the reply that it follows, or the interrupted call that it goes on from
    words: str = ""  # what there is to say about that one
    round: int = 1
    attempt: int = 0
    revision: Revision | None = None


class Caller:
    """Makes a stage's calls, with its own CLI and then with each fallback."""

    def __init__(self, stage: StageRun, only: Choice | None = None) -> None:
        """`only` takes the calls in place of the stage's own CLIs."""
        self.stage = stage
        self.choices = [only] if only else stage.settings.choices_of_cli
        self._clis = [Cli(stage.config.pipeline, stage.node.source, one.cli, stage.context) for one in self.choices]
        self._index = 0
        self._limits = UsageLimits(stage, self.choices)
        self._disk = Disk()  # of the machine that takes the call
        self._is_sandboxed = False
        self._source = forks.source_of(stage)
        self._fork_of: JobRecord | None = None  # the turn of another stage that the last call started from
        self._is_real = not stage.invocation.strategy.scripted(stage.name)
        for cli, choice in zip(self._clis, self.choices, strict=True):
            for key, objection in cli.adapter.objections(call_settings.asked_of(stage, choice)):
                raise TemplateError(f"`{key}` with {cli.name}: {objection}")

    @property
    def cli(self) -> Cli:
        return self._clis[self._index]

    def stay_with(self, reply: JobRecord) -> None:
        """Goes on with the CLI that began the conversation."""
        names = [str(choice) for choice in self.choices]
        self._index = names.index(reply.call.fallback, 1) if reply.call.fallback in names[1:] else 0

    async def get_around(self, error: StageError) -> bool:
        """Moves on to the next fallback, or else waits for a usage limit to reset. Returns whether it did either."""
        if error.reason not in REASONS_TO_FALL_BACK or not self._is_real:
            return False
        if self._index + 1 < len(self.choices):
            self._index += 1
            self.stage.say(f"{error.headline} ({error.reason}); falling back to {self.choices[self._index]}")
            return True
        if (soonest := self._limits.first_to_reset()) is None:
            return False
        await self._limits.wait(soonest, error)
        self._index = soonest
        return True

    async def ask(self, spec: JobSpec, request: Request) -> JobRecord:
        """Returns the agent's reply."""
        reply = await self._call(spec, request, may_resume=True)
        for _ in range(FALSE_STARTS):
            if reply.outcome.false_start:
                self.stage.say(f"{self.cli.name} failed to start, before it called a model; starting it again")
                self.stage.cache.move(reply, Move.RETIRE)
                reply = await self._call(spec, request, may_resume=True)
        if reply.outcome.conversation_lost and not self._fork_of:
            lost = f"{self.cli.name} no longer has the conversation, so a new one takes over from its last reply"
            self.stage.say(lost)
            self.stage.cache.move(reply, Move.RETIRE)
            reply = await self._call(spec, request, may_resume=False)
        if reply.outcome.conversation_lost and self._fork_of and self._source:
            self._source = self._source._replace(obstacle=f"{self.cli.name} does not have it here")
            self.stage.cache.move(reply, Move.RETIRE)
            reply = await self._call(spec, request, may_resume=False)
        return reply

    async def _call(self, spec: JobSpec, request: Request, *, may_resume: bool) -> JobRecord:
        async def with_cli() -> Launch:
            executor = await self._executor_with_cli(request.earlier)
            version = await self._version(executor)
            resume = may_resume and self._can_resume(request.earlier, executor)
            self._fork_of = None if resume else self._turn_to_fork()
            return self._launch(spec, request, version, resume, self._fork_of)

        outline = self._launch(spec, request, None, False, self._source and self._source.turn_for(self.cli))
        launch = outline._replace(with_cli=with_cli)
        with self.stage.invocation.runner.watchdog.counting_call():
            reply = await run_job(self.stage, spec, launch)
        if self._is_real:
            self._note_blind_budget(reply)
            self._limits.note(self._index, reply)
        return reply

    async def _executor_with_cli(self, earlier: JobRecord | None) -> Executor:
        """Returns an executor that can run the CLI, getting around one that is missing or at its limit."""
        stage = self.stage
        while True:
            error = (
                self._limits.error(self._index) if stage.backend.may_have(self.cli, stage.env) else self.cli.missing()
            )
            if error is None:
                self._check_budget()
                executor = await stage.executor(earlier or self._turn_on_cluster(), self.cli.name)
                is_there = await stage.backend.has(executor, self.cli, stage.env)
                error = await self._examine(executor) if is_there else self.cli.missing(executor.host)
                error = error or self._limits.error(self._index)  # another stage may have met it while this one queued
            if error is None:
                return executor
            if not await self.get_around(error):
                raise error

    async def _examine(self, executor: Executor) -> StageError | None:
        """Looks at the CLI's settings before anything is paid for. Returns an error if its sandbox cannot start."""
        stage, repo, adapter = self.stage, self.stage.workspace.repo, self.cli.adapter
        ask = partial(executor.query, env=stage.backend.variables(stage.env))
        root = executor.root if executor.location else repo.root
        self._disk = NodeDisk(root, repo.root) if executor.location else LocalDisk()
        outline = self._outline(executor, root)
        if isinstance(self._disk, NodeDisk):
            await self._disk.fetch(partial(adapter.launch, outline), ask)
        sandbox = adapter.sandbox(outline)
        self._is_sandboxed = sandbox is not None
        if sandbox and (error := await self.cli.sandbox_error(sandbox, ask, executor.host)):
            return error
        for notice in key_notices(self.cli, outline, stage.config, stage.env):
            stage.invocation.journal.notice_once(notice)
        return None

    def _outline(self, executor: Executor, root: Path) -> Call:
        inherited = executor.homes if executor.location else self.stage.config.env
        return call_settings.outline(self.stage, self.choices[self._index], inherited, self._disk, root)

    async def _version(self, executor: Executor) -> str | None:
        stage, versions = self.stage, self.stage.invocation.memos.versions
        if (which := (self.cli.name, *executor.location)) not in versions:
            versions[which] = await self.cli.version(partial(executor.query, env=stage.backend.variables(stage.env)))
        return versions[which]

    def _can_resume(self, earlier: JobRecord | None, executor: Executor) -> bool:
        if not (earlier and earlier.outcome.conversation and earlier.call.cli == self.cli.name):
            return False
        # Some CLIs would go on working in the folder where the conversation began.
        is_same_machine = not (executor.location or earlier.placement.remote)
        if not (executor.ran(earlier) or (is_same_machine and self.cli.adapter.resumes_elsewhere)):
            self.stage.say(
                "its worktree is in use or out of reach, so a new conversation takes over from its last reply"
            )
            return False
        return True

    def _turn_on_cluster(self) -> JobRecord | None:
        """Returns the turn to fork if it ran on a cluster, where only its own node has the conversation."""
        turn = self._source and self._source.turn_for(self.cli)
        return turn if turn and turn.placement.remote else None

    def _turn_to_fork(self) -> JobRecord | None:
        """Returns the turn that a new conversation starts from. If it has to do without, a notice says why."""
        if self._source and (obstacle := self._source.obstacle_for(self.cli)):
            lacking = f"it cannot continue the conversation of {self._source.name} ({obstacle})"
            self.stage.say_once(f"{lacking}, so it starts from the handoff")
        return self._source and self._source.turn_for(self.cli)

    def _launch(
        self, spec: JobSpec, request: Request, version: str | None, resume: bool, fork_of: JobRecord | None
    ) -> Launch:
        stage, choice, earlier = self.stage, self.choices[self._index], request.earlier
        repeated = self._ticket_in_doubt(spec, request)
        remembered = earlier if resume else fork_of  # a fork's totals include its parent's
        call = AgentCall(
            cli=self.cli.name,
            adapter=self.cli.reads_like,
            model=choice.model,
            fallback=str(choice) if self._index else None,
            ticket=repeated or str(uuid.uuid4()),
            version=version,
            writes=stage.writes,
            schema=stage.settings.outputs.schema if stage.settings.outputs else None,
            parent=earlier.id if earlier else None,
            round=request.round,
            totals=remembered.call.totals if remembered else Usage(),
            session=earlier.outcome.conversation if earlier and resume else None,
            sandboxed=self._is_sandboxed,
            capped=stage.config.limits.usd is not None,
            idle_timeout=self._idle_timeout(),
        )
        prompt = partial(self._prompt, request, resume)

        def command(paths: JobPaths) -> Command:
            lead = prompts.forked if fork_of else prompts.moved
            words = lead(remembered.placement.workdir, str(paths.executor.root)) if remembered else ""
            parent = fork_of.outcome.conversation if fork_of else None
            return self._command(paths, f"{words}{prompt()}", call, parent, repeated=bool(repeated))

        so_far = earlier.change if earlier else None
        return Launch(request.why, command, request.attempt, so_far, call, prompt, request.revision)

    def _command(
        self, paths: JobPaths, prompt: str, facts: AgentCall, fork_of: str | None, *, repeated: bool
    ) -> Command:
        stage, settings, executor = self.stage, self.stage.settings, paths.executor
        self._check_budget()  # again, since others have spent while it queued
        # An agent may ask only if it has been told how, and only then is its sandbox opened for that.
        mailbox = Mailbox.of(paths.folder).folder if "loom ask" in f"{settings.prompt} {settings.system}" else None
        if mailbox and settings.permissions == "read-only" and self.cli.reads_like:
            stage.say_once("a read-only agent cannot run `loom ask`: add `permissions: edit`; `writes` still holds")
        assert facts.ticket
        call = call_settings.placed(stage, self._outline(executor, executor.root), paths)
        call = call._replace(
            prompt=prompt,
            schema=settings.outputs.schema if settings.outputs else None,
            session=facts.session,
            fork_of=fork_of,
            commands=(*call.commands, *["loom ask"] * bool(mailbox)),
            mailbox=mailbox,
            ticket=facts.ticket,
            repeated=repeated,
            abandoned=tuple(self._abandoned(facts.ticket)),
            usd_left=self._usd_left(),
        )
        call = executor.relocate(call)
        launch = self.cli.adapter.launch(call)
        for notice in launch.notices:
            stage.invocation.journal.notice_once(notice, stage.node.path)
        stdin = "prompt.md" if launch.stdin == call.prompt else "stdin"
        files = {stdin: launch.stdin, **launch.files, "prompt.md": call.prompt}
        return call_settings.as_command(launch._replace(files=files))._replace(stdin=stdin, has_mailbox=bool(mailbox))

    def _prompt(self, request: Request, resume: bool) -> str:
        stage = self.stage
        if request.earlier is None:
            return prompts.first(stage, request.words)
        if request.earlier.outcome.reason:
            return prompts.after_interruption(stage, request.earlier, request.words, remembers=resume)
        if resume:
            return prompts.follow_up(stage, request.words, request.earlier)
        return prompts.follow_up_anew(stage, request.words, request.earlier)

    def _idle_timeout(self) -> float | None:
        """Returns how long the call may be silent. A command of the user's own may print nothing until it ends."""
        given = self.stage.settings.idle_timeout
        return IDLE_TIMEOUT if given is None and self.cli.reads_like else given

    def _usd_left(self) -> float | None:
        """Returns this call's share of the budget. Cost is known only at a call's end, so none may count on it all."""
        limit, runner = self.stage.config.limits.usd, self.stage.invocation.runner
        at_once = max(1, min(runner.watchdog.calls, runner.limiter.most))
        return None if limit is None else (limit - (runner.watchdog.spent.usd or 0)) / at_once

    def has_budget(self) -> bool:
        return not overspent(self.stage.config.limits, self.stage.invocation.runner.watchdog.spent)

    def _check_budget(self) -> None:
        """Raises if the run has spent its `budget`."""
        if said := overspent(self.stage.config.limits, self.stage.invocation.runner.watchdog.spent):
            raise StageError(Reason.BUDGET, f"{said}, so no further agent call starts", TO_GO_ON)

    def _note_blind_budget(self, reply: JobRecord) -> None:
        """Says so if the CLI does not report what `budget` counts."""
        limits, usage = self.stage.config.limits, reply.outcome.usage
        for key, limit, reported in (("usd", limits.usd, usage.usd), ("tokens", limits.tokens, usage.input_tokens)):
            if limit is not None and reported is None and not reply.outcome.reason:
                missing = "cost" if key == "usd" else key
                notice = f"{reply.call.cli} reports no {missing}, so budget.{key} does not count its calls"
                self.stage.invocation.journal.notice_once(notice)
        if limits.usd is not None and usage.usd is None and usage.tokens and reply.outcome.reason:
            self.stage.invocation.journal.notice_once(
                f"{reply.call.cli} gives no cost for a call that is cut off, so budget.usd counts it only once it "
                "goes on; budget.tokens counts it at once"
            )

    def _ticket_in_doubt(self, spec: JobSpec, request: Request) -> str | None:
        """Returns the ticket of a call that may be going on elsewhere. Under it, the call is found again."""
        cache, parent = self.stage.cache, request.earlier and request.earlier.id
        last = cache.store.latest(spec.instance_id)
        if not last or not (last.outcome.in_doubt or last.outcome.reason is Reason.LOST):
            return None
        is_same_call = (last.call.parent, last.call.cli) == (parent, self.cli.name)
        return last.call.ticket if is_same_call and not cache.stale_reason(last, spec) else None

    def _abandoned(self, ticket: str) -> Iterator[tuple[str, str | None]]:
        """Names the calls in doubt that no call will repeat, and yields the ticket and session of those to cancel."""
        store, cli = self.stage.cache.store, self.cli.name
        failed = list(takewhile(lambda job: job.outcome.reason, store.of_instance(self.stage.instance_id)))
        for old, job in {job.call.ticket: job for job in reversed(failed)}.items():
            if old and old != ticket and job.outcome.in_doubt:
                cure = "cancelling it" if job.call.cli == cli else "cancel it there"
                self.stage.say_once(f"its earlier call {old} may still be running on {job.call.cli}: {cure}")
                if job.call.cli == cli:
                    parent = store.jobs.get(job.call.parent or "")
                    yield old, parent.outcome.conversation if parent else None
