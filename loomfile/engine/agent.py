"""An agent stage: a reply, its checks, and further rounds while they miss.

Each reply is recorded before it is checked, under a key that leaves the checks out. Wherever a run
stops, the next one picks the conversation up at its last reply.
"""

from collections.abc import Awaitable, Callable
from functools import cached_property

from loomfile.engine import checks, prompts
from loomfile.engine.calls import Caller, Request
from loomfile.engine.checks import Miss
from loomfile.engine.keying import make_key, want
from loomfile.engine.retries import error_of, retry
from loomfile.engine.visit import Visit
from loomfile.engine.works import recall
from loomfile.model.errors import StageError
from loomfile.model.result import Result
from loomfile.model.status import Reason, Status
from loomfile.model.work import Work

Verify = Callable[[Visit, Work], Awaitable[None]]


async def run_agent(visit: Visit) -> Result:
    return checks.with_requirement(visit, await Conversation(visit).run())


class Conversation:
    def __init__(self, visit: Visit, verify: Verify = checks.verify) -> None:
        self.visit = visit
        self.verify = verify
        self.settings = own = visit.settings
        self.store = visit.run.store
        self.caller = caller = Caller(visit)
        self.round = 0  # replies so far, of the `rounds` granted
        self.attempt = 0
        self.why = ""
        parts = {
            "prompt": own.prompt,
            "cli": [own.cli, caller.cli.reads_like, caller.cli.command],
            **caller.asked_of(caller.choices[0]),
            "outputs": own.outputs and own.outputs.schema,
            "feedback": [*visit.scope.feedback, *((r.message, r.of.id) for r in visit.revisions)],
            "rehearsal": caller.scripted,
        }
        self.wanted = want(visit, "agent", parts)._replace(fallbacks=[str(one) for one in caller.choices[1:]])

    @cached_property
    def checks_key(self) -> str:
        own, run = self.settings, self.visit.run
        scripts = [[script.identity for script in group] for group in (own.verify, run.provisions.setup)]
        return make_key(self.visit, {"checks": [scripts, own.writes, own.rounds]})["checks"]

    async def run(self) -> Result:
        visit = self.visit
        work, self.why = await recall(visit, self.wanted)
        if work and self.why:
            return await self._stale(work)
        if work:
            self.round, self.attempt = work.round, work.attempt
            self.caller.stay_with(work)
            if work.fallback:
                visit.run.say_once(f"its recorded reply is from the fallback, {work.fallback}", visit.name)
        else:
            work = await self._open()
        while True:
            try:
                return await self._checked(work)
            except StageError as error:
                miss = error
            try:
                following = await self._after(work, miss)
            except StageError as error:  # no further call could start; its work so far stays in view
                return visit.failure(error, work)
            if following is None:
                self.store.mark("closed", [work], self.checks_key)
                if isinstance(miss, Miss) and self.settings.rounds > 1:
                    miss.message = f"after {self.settings.rounds} replies, {miss.message}"
                return visit.failure(miss, work)
            work = following

    async def _stale(self, work: Work) -> Result:
        """Checks a reply to other inputs, taken by `loom run --stage`. A miss cannot go back to that conversation."""
        try:
            await self._check(work)
            if "require" in self.visit.node.written:
                raise StageError(Reason.REQUIRE, "an answer about other inputs cannot meet its `require`")
        except StageError as error:
            error.message = f"its recorded reply is stale ({self.why}), and {error.message}"
            error.hint = f"`{self.visit.run.line.command('up')}` calls it with today's inputs."
            return self.visit.failure(error, work)
        return self._success(work)

    async def _check(self, work: Work) -> None:
        if work.reason:
            raise error_of(work)
        checks.typed_outputs(self.visit, work)
        checks.check_writes(self.visit, work.change)
        await self.verify(self.visit, work)

    async def _checked(self, work: Work) -> Result:
        await self._check(work)
        self.store.mark("closed", [work], self.checks_key)
        self.store.mark("passed", [work])
        return self._success(work)

    def _success(self, work: Work) -> Result:
        visit, blobs = self.visit, self.visit.run.line.blobs
        outputs, prose = checks.typed_outputs(visit, work)
        if prose == "":  # a reply that only mends the JSON leaves the prose of the one before it standing
            prose = checks.earlier_prose(visit, work)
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
            visit.require_go_ahead(self.why, paid=True)
            visit.say(f"{error.headline}; sending it back (reply {self.round + 1} of {rounds})")
            return await self._ask(work, error.evidence)
        if not work.reason and not isinstance(error, Miss):
            return None  # the check is at fault, not the reply
        if work.in_doubt or not self.caller.fall_back(error):
            if not await retry(visit, error, self.attempt):
                return None
            self.attempt += 1
        return self._reply_before(work) or await self._open()

    def _reply_before(self, failed: Work) -> Work | None:
        """A call that broke off in a later round is tried again from there, not from the start."""
        earlier = self.store.works.get(failed.parent or "") if failed.reason else None
        if earlier is None or earlier.slot != failed.slot:
            return None
        change = self.visit.run.workspace.lay(earlier.change, self.wanted.files, self.visit.name)
        self.round = failed.round - 1
        self.store.mark("closed", [earlier], None)
        return change and earlier._replace(change=change)

    async def _open(self) -> Work:
        self.round = 0
        if not self.visit.revisions:
            return await self._ask(None, "")
        message, rejected = self.visit.revisions[-1]
        earlier = self.store.works[rejected.reply or ""]._replace(change=rejected.change)
        self.why = f"sent back: {message.strip().splitlines()[0]}"
        return await self._ask(earlier, prompts.sent_back(message))

    async def _ask(self, earlier: Work | None, words: str) -> Work:
        self.round += 1
        return await self.caller.ask(self.wanted, Request(self.why, earlier, words, self.round, self.attempt))
