"""An agent stage: a reply, its checks, and further rounds while they miss.

Each reply is recorded before it is checked, under a key that leaves the checks out. Wherever a run
stops, the next one picks the conversation up at its last reply.
"""

from collections.abc import Awaitable, Callable
from functools import cached_property

from loomfile.cache.states import Move
from loomfile.engine.context import StageRun
from loomfile.engine.execution import error_of, find_job, materialize, retry
from loomfile.engine.keying import declared_parts, job_spec, make_key
from loomfile.engine.stages import checks, dependencies, interruptions, prompts, revisions
from loomfile.engine.stages.calls import REASONS_TO_FALL_BACK, Caller, Request
from loomfile.engine.stages.checks import CheckFailure
from loomfile.model.errors import StageError
from loomfile.model.job import JobRecord
from loomfile.model.result import StageResult
from loomfile.model.status import Reason, Status
from loomfile.spec.settings import Choice
from loomfile.state.requests import RevisionRequest

Verify = Callable[[StageRun, JobRecord], Awaitable[None]]


async def run_agent(stage: StageRun) -> StageResult:
    while True:
        with stage.invocation.requests.interrupting(stage.name):
            return checks.with_requirement(stage, await Conversation(stage).run())
        stage.progress.lease.release()
        stage.reset_budget()


class Conversation:
    """An agent's replies for one instance, from the first to the one that passes or the last that it is granted."""

    def __init__(self, stage: StageRun, verify: Verify = checks.verify) -> None:
        self.stage = stage
        self.verify = verify
        self.caller = caller = Caller(stage)
        self.round = 0  # replies so far, of the `rounds` granted
        self.attempt = 0
        self.why = ""  # the next call is made
        self.messages: list[RevisionRequest] = []  # from `loom revise`, until a reply has answered them
        settings = stage.settings
        parts = {
            "prompt": settings.prompt,
            "cli": [settings.cli, caller.cli.reads_like, caller.cli.command],
            **declared_parts(stage),
            "outputs": settings.outputs and settings.outputs.schema,
            "feedback": [*stage.scope.feedback, *((one.message, one.of.id) for one in stage.rejections)],
            "rehearsal": stage.invocation.strategy.scripted(stage.name),
        }
        self.spec = job_spec(stage, "agent", parts)._replace(fallbacks=[str(one) for one in caller.choices[1:]])

    @cached_property
    def checks_key(self) -> str:
        """A digest of all that judges a reply."""
        settings, setup = self.stage.settings, self.stage.config.workspace.setup
        scripts = [[script.identity for script in group] for group in (settings.verify, setup)]
        return make_key(self.stage, {"checks": [scripts, settings.writes, settings.rounds]})["checks"]

    async def run(self) -> StageResult:
        stage = self.stage
        revisions.undo_and_save(stage)
        reply, self.why = await find_job(stage, self.spec)
        if reply and self.why:
            return await self._stale(reply)
        reply = revisions.with_edits(stage, self.spec, reply)
        if reply and interruptions.overtakes(stage, self.spec, reply):
            stage.forget_jobs()
            reply = None
        interrupted = [] if reply else interruptions.last_interrupted(stage, self.spec, None)
        last = reply or next(iter(interrupted), None)
        if left := revisions.note_left_behind(stage, stage.cache.store.conversation(last) if last else ()):
            self.why = f"{self.why}; {left}"
        self.messages = revisions.pending_messages(stage)
        if self.messages:
            try:
                reply = await self._revise(reply, last)
            except StageError as error:
                return self._failure(error, last) if last else stage.failure(error)
        elif reply:
            self.round, self.attempt = reply.call.round, reply.attempt
            self.caller.stay_with(reply)
            if reply.call.fallback:
                stage.say_once(f"its recorded reply is from the fallback, {reply.call.fallback}")
        elif interrupted:
            if interrupted[0].outcome.reason not in REASONS_TO_FALL_BACK:
                self.caller.stay_with(interrupted[0])
            try:
                reply = await self._first_reply()
            except StageError as error:
                return self._failure(error, interrupted[0])
        else:
            await dependencies.require(stage, self.why)
            reply = await self._first_reply()
        while True:
            try:
                await self._check(reply)
            except StageError as error:
                failure = error
            else:
                stage.cache.move(reply, Move.PASS, self.checks_key)
                if self._passes_over_a_turn(reply):
                    stage.say("its reply passes its checks now, so the later turn that was cut off is not used")
                return self._success(reply)
            try:
                following = await self._next_reply(reply, failure)
            except StageError as error:  # no further call could start; its work so far stays in view
                return self._failure(error, reply)
            if following is None:
                stage.cache.move(reply, Move.FAIL, self.checks_key)
                if reply.revision and reply.revision.is_by_hand:
                    failure.hint = revisions.how_to_mend(stage)
                elif isinstance(failure, CheckFailure) and stage.settings.rounds > 1:
                    failure.message = f"after {stage.settings.rounds} replies, {failure.message}"
                return self._failure(failure, reply)
            reply = following

    async def _revise(self, reply: JobRecord | None, last: JobRecord | None) -> JobRecord:
        """Returns the reply to a person's messages, from the CLI and model that they name."""
        request = self.messages[-1]
        if last:
            self.caller.stay_with(last)
        if request.cli or request.model:
            cli = request.cli or self.caller.cli.name
            choice = next((one for one in self.caller.choices if one.cli == cli), Choice(cli))
            self.caller = Caller(self.stage, choice._replace(model=request.model or choice.model))
        self.why = f"revised by {request.by}: {request.message.strip().splitlines()[0]}"
        if self.stage.progress.will_run:  # or else its start says so
            self.stage.say(self.why)
        earlier = reply and (self._reply_before(reply) if reply.outcome.reason else reply)
        self.round = 0
        return await (self._ask(earlier, "") if earlier else self._first_reply())

    def _passes_over_a_turn(self, reply: JobRecord) -> bool:
        """Whether a reply that has just been checked again has an interrupted turn after it."""
        return bool(self.stage.progress.will_run and interruptions.last_interrupted(self.stage, self.spec, reply))

    def _failure(self, error: StageError, reply: JobRecord) -> StageResult:
        error.hint = f"{error.hint} {interruptions.what_is_kept(self.stage, reply)}".strip()
        return self.stage.failure(error, reply)

    async def _stale(self, reply: JobRecord) -> StageResult:
        """Checks a reply to other inputs, taken by `loom run --stage`. A failure cannot go back to that agent."""
        try:
            await self._check(reply)
            if "require" in self.stage.node.written:
                raise StageError(Reason.REQUIRE, "an answer about other inputs cannot meet its `require`")
        except StageError as error:
            error.message = f"its recorded reply is stale ({self.why}), and {error.message}"
            error.hint = f"`{self.stage.config.project.command('up')}` calls it with today's inputs."
            return self.stage.failure(error, reply)
        return self._success(reply)

    async def _check(self, reply: JobRecord) -> None:
        if reply.outcome.reason:
            raise error_of(reply)
        checks.typed_outputs(self.stage, reply)
        checks.check_writes(self.stage, reply.change)
        try:
            await self.verify(self.stage, reply)
        except StageError as error:
            if error.reason is not Reason.SETUP or not reply.change.paths:
                raise
            await self._blame_setup_failure(reply)

    async def _blame_setup_failure(self, reply: JobRecord) -> None:
        """Raises a failure for the agent to mend if `setup` works without its changes, and fails again with them."""
        stage = self.stage
        await materialize(stage, await stage.executor(), reply.change.before)
        try:
            await self.verify(stage, reply)
        except StageError as error:
            if error.reason is not Reason.SETUP:
                raise
            evidence = f"The commands that prepare your files for the checks fail with your changes: {error.message}"
            raise CheckFailure(Reason.SETUP, error.message, evidence) from None

    def _success(self, reply: JobRecord) -> StageResult:
        stage = self.stage
        outputs, prose = checks.typed_outputs(stage, reply)
        if prose == "":  # a reply that only mends the JSON leaves the prose of the one before it standing
            prose = checks.earlier_prose(stage, reply)
        text = stage.blobs.put(prose) if prose else reply.outcome.text
        result = stage.result(
            Status.SUCCEEDED, reply, text=text, outputs=outputs, snapshot=stage.handed_on(reply.change)
        )
        return result.with_provenance(key={**reply.key, "checks": self.checks_key}, reply=reply.id)

    async def _next_reply(self, reply: JobRecord, error: StageError) -> JobRecord | None:
        """Returns the next reply to check, or None if the failure stands."""
        stage, cache, rounds = self.stage, self.stage.cache, self.stage.settings.rounds
        if reply.revision and reply.revision.is_by_hand:
            return None
        if cache.is_reported(reply):
            # A reply that once passed, or whose rounds ran out, is granted `rounds` more.
            is_known = reply.outcome.reason or cache.failed_under(reply, self.checks_key)
            if is_known and cache.failure_stands(reply, error.reason, stage.tolerated):
                return None
            self.round = self.attempt = 0
        self.why = f"its recorded reply failed ({error.reason})"
        if isinstance(error, CheckFailure) and self.round < rounds:
            stage.require_go_ahead(self.why, paid=True)
            stage.say(f"{error.headline}; sending it back (reply {self.round + 1} of {rounds})")
            return await self._ask(reply, error.evidence)
        if not reply.outcome.reason and not isinstance(error, CheckFailure):
            return None  # the check is at fault, not the reply
        has_spent_its_share = error.reason is Reason.BUDGET and reply.outcome.usage.usd and self.caller.has_budget()
        if not has_spent_its_share and (reply.outcome.in_doubt or not await self.caller.get_around(error)):
            if not await retry(stage, error, self.attempt):
                return None
            self.attempt += 1
        earlier = self._reply_before(reply)
        # That one might pass its checks again, with a message unanswered or with files that are half changed.
        if earlier and (self.messages or interruptions.overtakes(stage, self.spec, earlier)):
            return await self._ask(earlier, "")
        return earlier or await self._first_reply()

    def _reply_before(self, failed: JobRecord) -> JobRecord | None:
        """Returns the reply that a broken-off call followed, so that it is tried again from there."""
        stage = self.stage
        earlier = stage.cache.store.last_reply(failed) if failed.outcome.reason else None
        if earlier is None or earlier.instance_id != failed.instance_id:
            return None
        self.round = failed.call.round - 1
        stage.cache.move(earlier, Move.REOPEN)
        return stage.cache.rebased(earlier, self.spec)

    async def _first_reply(self) -> JobRecord:
        self.round = 0
        if not self.stage.rejections:
            return await self._ask(None, "")
        message, rejected = self.stage.rejections[-1]
        earlier = self.stage.cache.store.jobs[rejected.provenance.reply or ""]._replace(change=rejected.change)
        self.why = f"sent back: {message.strip().splitlines()[0]}"
        return await self._ask(earlier, prompts.sent_back(message))

    async def _ask(self, earlier: JobRecord | None, words: str) -> JobRecord:
        stage, why = self.stage, self.why
        self.round += 1
        if interrupted := interruptions.last_interrupted(stage, self.spec, earlier):
            earlier = interruptions.to_resume(interrupted, self.caller.cli.name)
            going_on = f"going on from its interrupted call ({interrupted[0].outcome.reason})"
            why = f"{why}; {going_on}" if self.messages else going_on
            if stage.progress.will_run:  # or else its start says so
                stage.say(going_on)
            for job in stage.cache.store.conversation(earlier):
                stage.use(job)
        revision = None
        if self.messages:
            message = "\n\n".join(one.message for one in self.messages)
            revision = self.messages[-1].revision._replace(message=message)
            words = "\n\n".join(filter(None, (words, prompts.sent_back(message))))
        reply = await self.caller.ask(self.spec, Request(why, earlier, words, self.round, self.attempt, revision))
        if not reply.outcome.reason and reply.revision == revision:  # a plan gives an old reply
            stage.invocation.requests.done(self.messages)
        self.messages = self.messages if reply.outcome.reason else []
        return reply
