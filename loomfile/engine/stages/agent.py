"""An agent stage: a reply, its checks, and further rounds while they miss.

Each reply is recorded before it is checked, under a key that leaves the checks out. Wherever a run
stops, the next one picks the conversation up at its last reply.
"""

from collections.abc import Awaitable, Callable
from functools import cached_property

from loomfile.engine.keying import make_key, want
from loomfile.engine.retries import error_of, retry
from loomfile.engine.stage_run import StageRun
from loomfile.engine.stages import checks, prompts
from loomfile.engine.stages.calls import Caller, Request
from loomfile.engine.stages.checks import CheckFailure
from loomfile.engine.works import recall
from loomfile.model.errors import StageError
from loomfile.model.job import JobRecord
from loomfile.model.result import StageResult
from loomfile.model.status import Reason, Status

Verify = Callable[[StageRun, JobRecord], Awaitable[None]]


async def run_agent(visit: StageRun) -> StageResult:
    return checks.with_requirement(visit, await Conversation(visit).run())


class Conversation:
    def __init__(self, visit: StageRun, verify: Verify = checks.verify) -> None:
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

    async def run(self) -> StageResult:
        visit = self.visit
        job, self.why = await recall(visit, self.wanted)
        if job and self.why:
            return await self._stale(job)
        if job:
            self.round, self.attempt = job.call.round, job.attempt
            self.caller.stay_with(job)
            if job.call.fallback:
                visit.run.say_once(f"its recorded reply is from the fallback, {job.call.fallback}", visit.name)
        else:
            job = await self._open()
        while True:
            try:
                return await self._checked(job)
            except StageError as error:
                miss = error
            try:
                following = await self._after(job, miss)
            except StageError as error:  # no further call could start; its work so far stays in view
                return visit.failure(error, job)
            if following is None:
                self.store.mark("closed", [job], self.checks_key)
                if isinstance(miss, CheckFailure) and self.settings.rounds > 1:
                    miss.message = f"after {self.settings.rounds} replies, {miss.message}"
                return visit.failure(miss, job)
            job = following

    async def _stale(self, job: JobRecord) -> StageResult:
        """Checks a reply to other inputs, taken by `loom run --stage`. A miss cannot go back to that conversation."""
        try:
            await self._check(job)
            if "require" in self.visit.node.written:
                raise StageError(Reason.REQUIRE, "an answer about other inputs cannot meet its `require`")
        except StageError as error:
            error.message = f"its recorded reply is stale ({self.why}), and {error.message}"
            error.hint = f"`{self.visit.run.project.command('up')}` calls it with today's inputs."
            return self.visit.failure(error, job)
        return self._success(job)

    async def _check(self, job: JobRecord) -> None:
        if job.outcome.reason:
            raise error_of(job)
        checks.typed_outputs(self.visit, job)
        checks.check_writes(self.visit, job.change)
        await self.verify(self.visit, job)

    async def _checked(self, job: JobRecord) -> StageResult:
        await self._check(job)
        self.store.mark("closed", [job], self.checks_key)
        self.store.mark("passed", [job])
        return self._success(job)

    def _success(self, job: JobRecord) -> StageResult:
        visit, blobs = self.visit, self.visit.run.project.blobs
        outputs, prose = checks.typed_outputs(visit, job)
        if prose == "":  # a reply that only mends the JSON leaves the prose of the one before it standing
            prose = checks.earlier_prose(visit, job)
        return visit.result(
            Status.SUCCEEDED,
            job,
            text=blobs.put(prose) if prose else job.outcome.text,
            outputs=outputs,
            snapshot=visit.files_after(job.change),
            key={**job.key, "checks": self.checks_key},
            reply=job.id,
        )

    async def _after(self, job: JobRecord, error: StageError) -> JobRecord | None:
        """The next reply to check, or None if the failure stands."""
        visit, rounds = self.visit, self.settings.rounds
        if closed := self.store.marked("closed", job):
            # A reply that once passed, or whose rounds ran out, is granted `rounds` more.
            reported = job.outcome.reason or (closed == self.checks_key and not self.store.marked("passed", job))
            if reported and visit.run.cache.is_final(job, error.reason, visit.tolerated):
                return None
            self.round = self.attempt = 0
        self.why = f"its recorded reply failed ({error.reason})"
        if isinstance(error, CheckFailure) and self.round < rounds:
            visit.require_go_ahead(self.why, paid=True)
            visit.say(f"{error.headline}; sending it back (reply {self.round + 1} of {rounds})")
            return await self._ask(job, error.evidence)
        if not job.outcome.reason and not isinstance(error, CheckFailure):
            return None  # the check is at fault, not the reply
        if job.outcome.in_doubt or not self.caller.fall_back(error):
            if not await retry(visit, error, self.attempt):
                return None
            self.attempt += 1
        return self._reply_before(job) or await self._open()

    def _reply_before(self, failed: JobRecord) -> JobRecord | None:
        """A call that broke off in a later round is tried again from there, not from the start."""
        earlier = self.store.jobs.get(failed.call.parent or "") if failed.outcome.reason else None
        if earlier is None or earlier.instance_id != failed.instance_id:
            return None
        change = self.visit.run.workspace.rebase(earlier.change, self.wanted.snapshot, self.visit.name)
        self.round = failed.call.round - 1
        self.store.mark("closed", [earlier], None)
        return change and earlier._replace(change=change)

    async def _open(self) -> JobRecord:
        self.round = 0
        if not self.visit.revisions:
            return await self._ask(None, "")
        message, rejected = self.visit.revisions[-1]
        earlier = self.store.jobs[rejected.reply or ""]._replace(change=rejected.change)
        self.why = f"sent back: {message.strip().splitlines()[0]}"
        return await self._ask(earlier, prompts.sent_back(message))

    async def _ask(self, earlier: JobRecord | None, words: str) -> JobRecord:
        self.round += 1
        return await self.caller.ask(self.wanted, Request(self.why, earlier, words, self.round, self.attempt))
