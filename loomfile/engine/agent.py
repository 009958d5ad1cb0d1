"""An agent stage: a reply, its checks, and further rounds while they miss.

Each reply is recorded before it is checked, under a key that leaves the checks out. Wherever a run
stops, the next one picks the conversation up at its last reply.
"""

import os
from functools import cached_property

from loomfile.agents.adapter import Call
from loomfile.engine import checks, prompts
from loomfile.engine.checks import Miss
from loomfile.engine.clis import Cli
from loomfile.engine.handoffs import AUTOMATIC_LIMIT
from loomfile.engine.retries import error_of, retry
from loomfile.engine.visit import Command, Spot, Visit
from loomfile.model.digest import encode
from loomfile.model.errors import StageError, TemplateError
from loomfile.model.result import Result
from loomfile.model.status import Status
from loomfile.model.work import Work
from loomfile.reuse import keys
from loomfile.reuse.recall import Wanted


async def run_agent(visit: Visit) -> Result:
    return await Conversation(visit).run()


class Conversation:
    def __init__(self, visit: Visit) -> None:
        self.visit = visit
        self.settings = own = visit.settings
        self.store = visit.run.store
        self.cli = Cli(visit.run.pipeline, visit.node.source, own.cli, visit.context)
        self.scripted = visit.run.rehearsal and visit.run.rehearsal.script_for(visit.name)
        self.round = 0  # replies so far, of the `rounds` granted
        self.attempt = 0
        self.why = ""
        asked = {name: getattr(own, name) for name in ("model", "effort", "system", "permissions", "flags")}
        for key, objection in self.cli.adapter.objections({name: value for name, value in asked.items() if value}):
            raise TemplateError(f"`{key}`: {objection}")
        if not own.prompt.strip():
            raise TemplateError("its prompt is empty")
        parts = {
            "prompt": own.prompt,
            "cli": [own.cli, self.cli.reads_like, self.cli.command],
            **asked,
            "outputs": own.outputs and own.outputs.schema,
            "feedback": [*visit.scope.feedback, *((r.message, r.of.id) for r in visit.revisions)],
            "rehearsal": self.scripted,
        }
        self.wanted: Wanted = visit.wanted("agent", parts)

    @cached_property
    def checks_key(self) -> str:
        own, run = self.settings, self.visit.run
        scripts = [[script[:2] for script in group] for group in (own.verify, run.provisions.setup)]
        return keys.make_key({"checks": [scripts, own.writes, own.rounds]}, run.stand_ins)["checks"]

    async def run(self) -> Result:
        visit = self.visit
        work, self.why = await visit.recall(self.wanted)
        if work and self.why:  # stale, and taken as it was recorded
            return self._success(work)
        if work:
            self.round, self.attempt = work.round, work.attempt
        else:
            work = await self._open()
        while True:
            try:
                return await self._checked(work)
            except StageError as error:
                following = await self._after(work, error)
                if following is None:
                    self.store.mark("closed", [work], self.checks_key)
                    if isinstance(error, Miss) and self.settings.rounds > 1:
                        error.message = f"after {self.settings.rounds} replies, {error.message}"
                    return visit.failure(error, work)
                work = following

    async def _checked(self, work: Work) -> Result:
        if work.reason:
            raise error_of(self.visit, work)
        checks.typed_outputs(self.visit, work)
        checks.check_writes(self.visit, work.change)
        await checks.verify(self.visit, work)
        self.store.mark("closed", [work], self.checks_key)
        self.store.mark("passed", [work])
        return self._success(work)

    def _success(self, work: Work) -> Result:
        visit, blobs = self.visit, self.visit.run.line.blobs
        outputs, prose = checks.typed_outputs(visit, work)
        if prose == "" and (wanted := self.settings.outputs):
            # A reply that only mends the JSON leaves the prose of the one before it standing.
            texts = [blobs.read(one.text) for one in self.store.conversation(work)[:-1] if one.slot == work.slot]
            prose = next(filter(None, ((wanted.extract(text) or (None, text))[1] for text in texts[::-1])), "")
        return visit.result(
            Status.SUCCEEDED,
            work,
            text=blobs.put(prose) if prose else work.text,
            outputs=outputs,
            files=visit.files_after(work.change),
            key={**work.key, "checks": self.checks_key},
            reply=work.id,
        )

    async def _after(self, work: Work, error: StageError) -> Work | None:
        """The next reply to check, or None if the failure stands."""
        visit, rounds = self.visit, self.settings.rounds
        if closed := self.store.marked("closed", work):
            # A reply that once passed, or whose rounds ran out, is granted `rounds` more.
            reported = work.reason or (closed == self.checks_key and not self.store.marked("passed", work))
            if reported and visit.run.memory.is_final(work, error.reason, visit.tolerated):
                return None
            self.round = self.attempt = 0
        self.why = f"its recorded reply failed ({error.reason})"
        if isinstance(error, Miss) and self.round < rounds:
            visit.require_go_ahead(self.why)
            visit.say(
                f"{error.message.splitlines()[0].rstrip(':')}; sending it back (reply {self.round + 1} of {rounds})"
            )
            return await self._ask(work, error.evidence)
        if not work.reason and not isinstance(error, Miss):
            return None  # the check is at fault, not the reply
        if not await retry(visit, error, self.attempt):
            return None
        self.attempt += 1
        earlier = self.store.works.get(work.parent or "") if work.reason else None
        change = earlier and visit.run.workspace.lay(earlier.change, self.wanted.files, visit.name)
        if earlier and change and earlier.slot == work.slot:
            self.round = work.round - 1
            self.store.mark("closed", [earlier], None)
            return earlier._replace(change=change)
        self.round = 0
        return await self._open()

    async def _open(self) -> Work:
        if not self.visit.revisions:
            return await self._ask(None, "")
        message, rejected = self.visit.revisions[-1]
        earlier = self.store.works[rejected.reply or ""]._replace(change=rejected.change)
        self.why = f"sent back: {message.splitlines()[0]}"
        return await self._ask(earlier, prompts.sent_back(message))

    async def _ask(self, earlier: Work | None, request: str) -> Work:
        visit, run = self.visit, self.visit.run
        visit.require_go_ahead(self.why)
        self.round += 1
        resumable = bool(earlier and earlier.conversation)
        if earlier and resumable and not run.dry:
            # Some CLIs would go on working in the folder where the conversation began.
            resumable = str((await visit.place(earlier.place)).root) == earlier.place
            if not resumable:
                visit.say("its worktree is in use, so a new conversation takes over from its last reply")
        work = await self._call(earlier, request, resumable)
        if work.conversation_lost:
            visit.say(f"{self.cli.name} no longer has the conversation, so a new one takes over from its last reply")
            self.store.mark("retired", [work])
            work = await self._call(earlier, request, False)
        return work

    async def _call(self, earlier: Work | None, request: str, resume: bool) -> Work:
        visit, run, own = self.visit, self.visit.run, self.settings
        schema = own.outputs.schema if own.outputs else None
        env = {**run.env, **visit.env}
        real = not self.scripted and not run.dry
        if real and not self.cli.locate(env):
            raise self.cli.missing()
        if real and self.cli.name not in run.versions:
            await visit.place()
            run.versions[self.cli.name] = await self.cli.version(env)

        def command(spot: Spot) -> Command:
            prompt = self._prompt(earlier, request, resume)
            if run.rehearsal and self.scripted:
                played = run.rehearsal.command(visit, spot)
                return played._replace(files={**played.files, "prompt.md": encode(prompt)})
            call = Call(
                prompt,
                spot.cwd,
                spot.folder,
                own.permissions,
                own.model,
                own.effort,
                own.system,
                own.flags,
                schema,
                session=earlier.conversation if earlier and resume else None,
                commands=tuple(script.shown.strip() for script in own.verify),
                readable=(run.line.blobs.folder, run.line.runs / run.id / "inputs"),
                root=spot.root,
            )
            launch = self.cli.adapter.launch(call)
            files = {name: encode(text) for name, text in {**launch.files, "prompt.md": prompt}.items()}
            stdin = "prompt.md" if launch.stdin == prompt else "stdin"
            program = launch.argv[0]
            if os.sep in program and not (spot.cwd / program).exists():  # ignored by git, or beside another cwd
                program = self.cli.locate(env) or program
            return Command((program, *launch.argv[1:]), {stdin: encode(launch.stdin)} | files, stdin, launch.env)

        return await visit.perform(
            self.wanted,
            self.why,
            command,
            earlier.change if earlier else None,
            cli=self.cli.name,
            adapter=None if self.scripted else self.cli.reads_like,
            model=own.model,
            version=run.versions.get(self.cli.name),
            schema=schema,
            parent=earlier.id if earlier else None,
            round=self.round,
            attempt=self.attempt,
            **({"totals": earlier.totals} if earlier and resume else {}),
        )

    def _prompt(self, earlier: Work | None, request: str, resume: bool) -> str:
        visit = self.visit
        if earlier is None:
            return prompts.first(visit)
        if resume:
            return prompts.follow_up(visit, request)
        last_reply = visit.run.line.blobs.cut(earlier.text, AUTOMATIC_LIMIT)
        return prompts.follow_up_anew(visit, request, last_reply, [one.message for one in visit.revisions])
