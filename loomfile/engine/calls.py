"""One call to an agent: which CLI takes it, whether the budget allows it, and its command line."""

import os
import uuid
from functools import partial
from typing import Any, NamedTuple

from loomfile.agents.adapter import Call
from loomfile.engine import handoffs, placing, prompts
from loomfile.engine.abandoned import abandoned
from loomfile.engine.clis import Cli
from loomfile.engine.handoffs import AUTOMATIC_LIMIT
from loomfile.engine.visit import Visit
from loomfile.engine.works import Spot, perform
from loomfile.model.digest import encode
from loomfile.model.errors import StageError, TemplateError
from loomfile.model.status import Reason
from loomfile.model.work import Work
from loomfile.reuse.recall import Wanted
from loomfile.sites.base import Command, Site
from loomfile.spec.settings import Choice
from loomfile.state.mailbox import Mailbox

REASONS_TO_FALL_BACK = (Reason.MISSING, Reason.AUTH, Reason.QUOTA)


class Request(NamedTuple):
    why: str
    earlier: Work | None = None  # the reply that it follows
    words: str = ""  # what there is to say about that one
    round: int = 1
    attempt: int = 0


class Caller:
    def __init__(self, visit: Visit) -> None:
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

    def stay_with(self, work: Work) -> None:
        """A conversation goes on with the CLI that began it."""
        names = [str(choice) for choice in self.choices]
        self.index = names.index(work.fallback, 1) if work.fallback in names[1:] else 0

    def fall_back(self, error: StageError) -> bool:
        if error.reason not in REASONS_TO_FALL_BACK or self.scripted or self.index + 1 == len(self.choices):
            return False
        self.index += 1
        self.visit.say(f"{error.headline} ({error.reason}); falling back to {self.choices[self.index]}")
        return True

    async def ask(self, wanted: Wanted, request: Request) -> Work:
        visit, run, earlier = self.visit, self.visit.run, request.earlier
        visit.require_go_ahead(request.why, paid=True)
        if run.dry or self.scripted:
            return await self._call(wanted, request, resume=False)
        site = await self._site_with_cli(earlier)
        if (which := (self.cli.name, *site.where)) not in run.versions:
            run.versions[which] = await self.cli.version(partial(site.ask, env=placing.variables(run, site, visit.env)))
        self._version = run.versions[which]
        resume = bool(earlier and earlier.conversation and earlier.cli == self.cli.name)
        if earlier and resume and not site.was_site_of(earlier):
            # Some CLIs would go on working in the folder where the conversation began.
            visit.say("its worktree is in use or out of reach, so a new conversation takes over from its last reply")
            resume = False
        work = await self._call(wanted, request, resume=resume)
        if work.conversation_lost:
            visit.say(f"{self.cli.name} no longer has the conversation, so a new one takes over from its last reply")
            run.store.mark("retired", [work])
            work = await self._call(wanted, request, resume=False)
        return work

    async def _site_with_cli(self, earlier: Work | None) -> Site:
        """What a node has is known only once the stage is there."""
        visit, run = self.visit, self.visit.run
        while True:
            executable, host = self.cli.adapter.executable, ""
            if visit.demands or self.cli.locate({**run.env, **visit.env}):
                self._mind_budget()
                site = await visit.site(earlier, self.cli.name)
                is_in_repository = os.sep in executable and not os.path.isabs(executable)
                if (
                    not visit.demands
                    or is_in_repository
                    or await site.has(executable, placing.variables(run, site, visit.env))
                ):
                    return site
                host = site.host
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

    def _note_blind_budget(self, work: Work) -> None:
        run, (_, usd, tokens) = self.visit.run, self.visit.run.limits
        for key, limit, reported in (("usd", usd, work.usage.usd), ("tokens", tokens, work.usage.input_tokens)):
            if limit is not None and reported is None and not work.reason:
                missing = "cost" if key == "usd" else key
                run.say_once(f"{work.cli} reports no {missing}, so budget.{key} does not count its calls")

    def _ticket_in_doubt(self, wanted: Wanted, request: Request) -> str | None:
        """A call that may be going on elsewhere is repeated under its own ticket, and so only found again."""
        run, parent = self.visit.run, request.earlier and request.earlier.id
        last = run.store.latest(wanted.slot)
        if (
            last
            and (last.in_doubt or last.reason is Reason.LOST)
            and (last.parent, last.cli) == (parent, self.cli.name)
        ):
            return None if run.memory.objection(last, wanted) else last.ticket
        return None

    async def _call(self, wanted: Wanted, request: Request, *, resume: bool) -> Work:
        visit, run, own = self.visit, self.visit.run, self.visit.settings
        choice, earlier = self.choices[self.index], request.earlier
        repeated = self._ticket_in_doubt(wanted, request)
        ticket = repeated or str(uuid.uuid4())
        schema = own.outputs.schema if own.outputs else None

        def command(spot: Spot) -> Command:
            prompt = self._prompt(request, resume)
            if run.rehearsal and self.scripted:
                played = run.rehearsal.command(visit, spot)
                return played._replace(files={**played.files, "prompt.md": encode(prompt)})
            self._mind_budget()  # again, since others have spent while it queued
            run.line.blobs.folder.mkdir(exist_ok=True)
            handoffs.inputs_folder(run, visit.inputs.needs)  # some CLIs refuse a folder that is not there yet
            # An agent may ask only if it has been told how, and only then is its sandbox opened for that.
            mailbox = Mailbox.of(spot.folder).folder if "loom ask" in f"{own.prompt} {own.system}" else None
            if mailbox and own.permissions == "read-only" and self.cli.reads_like:
                run.say_once(
                    "a read-only agent cannot run `loom ask`: add `permissions: edit`; `writes` still holds", visit.name
                )
            call = Call(
                prompt,
                spot.cwd,
                spot.folder,
                schema=schema,
                session=earlier.conversation if earlier and resume else None,
                commands=(*(script.shown.strip() for script in own.verify), *["loom ask *"] * bool(mailbox)),
                mailbox=mailbox,
                readable=(run.line.blobs.folder, run.line.runs / run.id / "inputs"),
                root=spot.site.root,
                homes={**spot.site.homes, **visit.env},
                artifacts=tuple(run.workspace.globs(own.artifacts).patterns),
                ticket=ticket,
                repeated=bool(repeated),
                abandoned=tuple(abandoned(visit, wanted.slot, self.cli.name, ticket)),
                own_files=tuple(sorted(run.workspace.own)),
                **self.asked_of(choice),
            )
            return self._launch(spot.site.here(call))

        work = await perform(
            visit,
            wanted,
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
            **({"totals": earlier.totals} if earlier and resume else {}),
        )
        if not self.scripted:
            self._note_blind_budget(work)
        return work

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
        last_reply = visit.run.line.blobs.cut(request.earlier.text, AUTOMATIC_LIMIT)
        return prompts.follow_up_anew(visit, request.words, last_reply, [one.message for one in visit.revisions])
