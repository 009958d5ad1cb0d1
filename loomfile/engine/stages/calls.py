"""One call to an agent: which CLI takes it, whether the budget allows it, and its command line."""

import os
import uuid
from functools import partial
from typing import Any, NamedTuple

from loomfile.agents.adapter import Call
from loomfile.cache.job_cache import JobSpec
from loomfile.engine import handoffs, placing
from loomfile.engine.abandoned import abandoned
from loomfile.engine.clis import Cli
from loomfile.engine.handoffs import AUTOMATIC_LIMIT
from loomfile.engine.stage_run import StageRun
from loomfile.engine.stages import prompts
from loomfile.engine.works import JobPaths, perform
from loomfile.executors.base import Command, Executor
from loomfile.model.digest import encode
from loomfile.model.errors import StageError, TemplateError
from loomfile.model.job import JobRecord
from loomfile.model.status import Reason
from loomfile.spec.settings import Choice
from loomfile.state.mailbox import Mailbox

REASONS_TO_FALL_BACK = (Reason.MISSING, Reason.AUTH, Reason.QUOTA)


class Request(NamedTuple):
    why: str
    earlier: JobRecord | None = None  # the reply that it follows
    words: str = ""  # what there is to say about that one
    round: int = 1
    attempt: int = 0


class Caller:
    def __init__(self, visit: StageRun) -> None:
        self.visit = visit
        own, run = visit.settings, visit.run
        self.scripted = run.rehearsal and run.rehearsal.script_for(visit.name)
        self.choices = own.choices_of_cli
        self.clis = [Cli(run.pipeline, visit.node.source, choice.cli, visit.context) for choice in self.choices]
        self.index = 0
        self._version: str | None = None
        for cli, choice in zip(self.clis, self.choices, strict=True):
            for key, objection in cli.adapter.objections(self.asked_of(choice)):
                raise TemplateError(f"`{key}` with {cli.name}: {objection}")

    @property
    def cli(self) -> Cli:
        return self.clis[self.index]

    def asked_of(self, choice: Choice) -> dict[str, Any]:
        own = self.visit.settings
        asked = {"model": choice.model, "effort": choice.effort, "system": own.system, "permissions": own.permissions}
        return {name: value for name, value in {**asked, "flags": choice.flags}.items() if value}

    def stay_with(self, job: JobRecord) -> None:
        """A conversation goes on with the CLI that began it."""
        names = [str(choice) for choice in self.choices]
        self.index = names.index(job.call.fallback, 1) if job.call.fallback in names[1:] else 0

    def fall_back(self, error: StageError) -> bool:
        if error.reason not in REASONS_TO_FALL_BACK or self.scripted or self.index + 1 == len(self.choices):
            return False
        self.index += 1
        self.visit.say(f"{error.headline} ({error.reason}); falling back to {self.choices[self.index]}")
        return True

    async def ask(self, spec: JobSpec, request: Request) -> JobRecord:
        visit, run, earlier = self.visit, self.visit.run, request.earlier
        visit.require_go_ahead(request.why, paid=True)
        if run.dry or self.scripted:
            return await self._call(spec, request, resume=False)
        executor = await self._site_with_cli(earlier)
        if (which := (self.cli.name, *executor.where)) not in run.versions:
            run.versions[which] = await self.cli.version(
                partial(executor.ask, env=placing.variables(run, executor, visit.env))
            )
        self._version = run.versions[which]
        resume = bool(earlier and earlier.outcome.conversation and earlier.call.cli == self.cli.name)
        if earlier and resume and not executor.ran(earlier):
            # Some CLIs would go on working in the folder where the conversation began.
            visit.say("its worktree is in use or out of reach, so a new conversation takes over from its last reply")
            resume = False
        job = await self._call(spec, request, resume=resume)
        if job.outcome.conversation_lost:
            visit.say(f"{self.cli.name} no longer has the conversation, so a new one takes over from its last reply")
            run.store.mark("retired", [job])
            job = await self._call(spec, request, resume=False)
        return job

    async def _site_with_cli(self, earlier: JobRecord | None) -> Executor:
        """What a node has is known only once the stage is there."""
        visit, run = self.visit, self.visit.run
        while True:
            executable, host = self.cli.adapter.executable, ""
            if visit.demands or self.cli.locate({**run.env, **visit.env}):
                self._mind_budget()
                executor = await visit.executor(earlier, self.cli.name)
                is_in_repository = os.sep in executable and not os.path.isabs(executable)
                if (
                    not visit.demands
                    or is_in_repository
                    or await executor.has(executable, placing.variables(run, executor, visit.env))
                ):
                    return executor
                host = executor.host
            if not self.fall_back(self.cli.missing(host)):
                raise self.cli.missing(host)

    def _mind_budget(self) -> None:
        run = self.visit.run
        spent, (_, usd, tokens) = run.journal.state.usage, run.limits
        if usd is not None and (spent.usd or 0) >= usd:
            said = f"${spent.usd or 0:g} of ${usd:g}"
        elif tokens is not None and spent.tokens >= tokens:
            said = f"{spent.tokens:,} of {tokens:,} tokens"
        else:
            return
        hint = "Raise `budget` and continue the run; finished work is kept."
        raise StageError(Reason.BUDGET, f"the run has spent its budget ({said}), so no further agent call starts", hint)

    def _note_blind_budget(self, job: JobRecord) -> None:
        run, (_, usd, tokens) = self.visit.run, self.visit.run.limits
        for key, limit, reported in (
            ("usd", usd, job.outcome.usage.usd),
            ("tokens", tokens, job.outcome.usage.input_tokens),
        ):
            if limit is not None and reported is None and not job.outcome.reason:
                missing = "cost" if key == "usd" else key
                run.say_once(f"{job.call.cli} reports no {missing}, so budget.{key} does not count its calls")

    def _ticket_in_doubt(self, spec: JobSpec, request: Request) -> str | None:
        """A call that may be going on elsewhere is repeated under its own ticket, and so only found again."""
        run, parent = self.visit.run, request.earlier and request.earlier.id
        last = run.store.latest(spec.instance_id)
        if (
            last
            and (last.outcome.in_doubt or last.outcome.reason is Reason.LOST)
            and (last.call.parent, last.call.cli) == (parent, self.cli.name)
        ):
            return None if run.cache.stale_reason(last, spec) else last.call.ticket
        return None

    async def _call(self, spec: JobSpec, request: Request, *, resume: bool) -> JobRecord:
        visit, run, own = self.visit, self.visit.run, self.visit.settings
        choice, earlier = self.choices[self.index], request.earlier
        repeated = self._ticket_in_doubt(spec, request)
        ticket = repeated or str(uuid.uuid4())
        schema = own.outputs.schema if own.outputs else None

        def command(paths: JobPaths) -> Command:
            prompt = self._prompt(request, resume)
            if run.rehearsal and self.scripted:
                played = run.rehearsal.command(visit, paths)
                return played._replace(files={**played.files, "prompt.md": encode(prompt)})
            self._mind_budget()  # again, since others have spent while it queued
            run.project.blobs.folder.mkdir(exist_ok=True)
            handoffs.inputs_folder(run, visit.inputs.needs)  # some CLIs refuse a folder that is not there yet
            # An agent may ask only if it has been told how, and only then is its sandbox opened for that.
            mailbox = Mailbox.of(paths.folder).folder if "loom ask" in f"{own.prompt} {own.system}" else None
            if mailbox and own.permissions == "read-only" and self.cli.reads_like:
                run.say_once(
                    "a read-only agent cannot run `loom ask`: add `permissions: edit`; `writes` still holds", visit.name
                )
            call = Call(
                prompt,
                paths.cwd,
                paths.folder,
                schema=schema,
                session=earlier.outcome.conversation if earlier and resume else None,
                commands=(*(script.shown.strip() for script in own.verify), *["loom ask *"] * bool(mailbox)),
                mailbox=mailbox,
                readable=(run.project.blobs.folder, run.project.runs / run.id / "inputs"),
                root=paths.executor.root,
                homes={**paths.executor.homes, **visit.env},
                artifacts=tuple(run.workspace.globs(own.artifacts).patterns),
                ticket=ticket,
                repeated=bool(repeated),
                abandoned=tuple(abandoned(visit, spec.instance_id, self.cli.name, ticket)),
                own_files=tuple(sorted(run.workspace.own)),
                **self.asked_of(choice),
            )
            return self._launch(paths.executor.here(call))

        job = await perform(
            visit,
            spec,
            request.why,
            command,
            earlier.change if earlier else None,
            cli=self.cli.name,
            adapter=None if self.scripted else self.cli.reads_like,
            model=choice.model,
            fallback=str(choice) if self.index else None,
            version=self._version,
            ticket=ticket,
            writes=visit.writes,
            schema=schema,
            parent=earlier.id if earlier else None,
            round=request.round,
            attempt=request.attempt,
            **({"totals": earlier.call.totals} if earlier and resume else {}),
        )
        if not self.scripted:
            self._note_blind_budget(job)
        return job

    def _launch(self, call: Call) -> Command:
        launch = self.cli.adapter.launch(call)
        files = {name: encode(text) for name, text in {**launch.files, "prompt.md": call.prompt}.items()}
        stdin = "prompt.md" if launch.stdin == call.prompt else "stdin"
        files = {stdin: encode(launch.stdin)} | files
        return Command(launch.argv, files, stdin, launch.env, is_cli=True, has_mailbox=call.mailbox is not None)

    def _prompt(self, request: Request, resume: bool) -> str:
        visit = self.visit
        if request.earlier is None:
            return prompts.first(visit)
        if resume:
            return prompts.follow_up(visit, request.words)
        last_reply = visit.run.project.blobs.cut(request.earlier.outcome.text, AUTOMATIC_LIMIT)
        return prompts.follow_up_anew(visit, request.words, last_reply, [one.message for one in visit.revisions])
