"""Finding a recorded job that is still current. `plan` and `up` both decide here, so they cannot disagree."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from enum import Flag, auto
from functools import cached_property
from typing import NamedTuple

from loomfile.cache import keys, version_1
from loomfile.cache.environment import Environment
from loomfile.cache.file_rules import COPIED, FileInputs, FileRules
from loomfile.cache.keys import Key, differences, files_changed
from loomfile.cache.states import JobState, Move, has_passed, is_reported, judged_by, make_move, state_of
from loomfile.model.job import JobKind, JobRecord
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import VERDICTS, Mode, Reason

REFUSALS = (Reason.QUOTA, Reason.AUTH, Reason.SERVER, Reason.BUDGET, Reason.MISSING)
TO_REDO = "redo"  # the value of the mark `kept`, once --restart has been given
MISSING_FILES = "missing files in "  # followed by a run's id, among the reasons to stop that hold once


class JobSpec(NamedTuple):
    """The job that a stage needs: all that a recorded one must match."""

    kind: JobKind
    stage: str
    instance_id: str
    key: Key
    files: FileInputs
    mode: Mode = Mode.NORMAL
    tolerated: bool = False  # under allow_failure
    uncached: str = ""  # why only this run's own jobs count
    fallbacks: Sequence[str] = ()
    version_1_key: Callable[[], Key] = dict


class Lookup(NamedTuple):
    job: JobRecord | None  # with its change rebased onto today's files
    why: str = ""  # why nothing is current; with a job, why that one is stale and taken all the same
    kept: str = ""  # says that a reply is kept although its files have changed


class Policy(NamedTuple):
    """What the run and its command allow to be reused."""

    run: str
    of_this_run: Container[str] = frozenset()  # the jobs that it has made or reused
    force: bool = False
    keep: bool = False
    moved: bool = False  # the run has gone on with a changed checkout
    since_move: Container[str] = frozenset()  # the jobs that it has used on the checkout as it is now


class Origin(Flag):
    """How a job came to this invocation. One that was only found in the log has none of these."""

    MADE = auto()  # it ended during this invocation
    ADOPTED = auto()  # an earlier invocation started its process
    SAME_COMMAND = auto()  # this same command made it, before it had to wait


class JobCache:
    def __init__(self, rules: FileRules, environment: Environment, policy: Policy) -> None:
        self.rules = rules
        self.store = rules.store
        self.environment = environment
        self.policy = policy
        self.used: dict[str, JobRecord] = {}  # all that this invocation's results rest on
        self._origins: dict[str, Origin] = defaultdict(lambda: Origin(0))

    def add_origin(self, job_ids: Iterable[str], origin: Origin) -> None:
        for job_id in job_ids:
            self._origins[job_id] |= origin

    def is_from(self, job_id: str, origin: Origin) -> bool:
        return job_id in self._origins and origin in self._origins[job_id]

    # Lookups

    def lookup(self, spec: JobSpec) -> Lookup:
        """Returns a current job, or the reason that there is none."""
        jobs = self.rules.candidates(spec.kind, self.store.of_instance(spec.instance_id))
        if spec.kind == "agent":
            self.rules.note_first_copies(filter(self._outlasts_first_copies, jobs), spec.key)
        whys = []
        for lenient in (False, True) if self.policy.keep and spec.kind == "agent" else (False,):
            for job in jobs:
                why = self.stale_reason(job, spec, lenient=lenient) or self._why_tried_again(job, spec)
                if not why and (rebased := self.rebased(job, spec)):
                    return Lookup(rebased, kept=self._kept(job, rebased, spec, by_option=lenient))
                if not self.is_undone(job):
                    whys.append(why or self._why_not_rebased(job, spec))
        why = whys[0] if whys else "it has not run before"
        takes_stale = spec.mode is Mode.RECORDED and spec.kind != "verify"  # an old check says nothing of new files
        stale = self.last_success(spec) if takes_stale else None
        if stale and self.rules.files_changed(self.store.jobs[stale.id], spec.files):
            self.rules.note_stale(stale)
        return Lookup(stale, why)

    def is_undone(self, job: JobRecord) -> bool:
        return self.state(job) is JobState.RETIRED and any(one.revision for one in self.store.conversation(job))

    def _outlasts_first_copies(self, reply: JobRecord) -> bool:
        """Whether the reply is one that this run rests on, or dates from when loom suggested `workspace.copy`."""
        return self._is_used(reply) or any(run >= reply.run for run in self._runs_missing_files)

    @cached_property
    def _runs_missing_files(self) -> list[str]:
        return [one.removeprefix(MISSING_FILES) for one in self.store.exhausted if one.startswith(MISSING_FILES)]

    def note_missing_files(self) -> None:
        """Notes that this run has suggested lines for `workspace`. Adding them is to outdate no reply so far."""
        self.report_now(MISSING_FILES + self.policy.run)

    def last_success(self, spec: JobSpec) -> JobRecord | None:
        """Returns the instance's last successful job of that kind, current or not, if its change still applies."""
        for job in self.store.of_instance(spec.instance_id):
            has_succeeded = not job.outcome.reason and (job.kind != "agent" or has_passed(self.store, job))
            if job.kind == spec.kind and has_succeeded:
                return self.rebased(job, spec)
        return None

    def why_disallowed(self, job: JobRecord, mode: Mode) -> str:
        """Says why the command forbids reusing the job, if it does."""
        if mode is Mode.FRESH and not self._is_own(job) and not self.is_from(job.id, Origin.SAME_COMMAND):
            return "asked for by name"
        return "--force" if self.policy.force and job.run != self.policy.run else ""

    def stale_reason(self, job: JobRecord, spec: JobSpec, *, lenient: bool = False) -> str:
        """Says why the job, finished or not, does not answer today's inputs. `lenient` passes over changed files.

        An agent's job in a run whose checkout has moved is judged by the rules for that.
        """
        if why := self.why_disallowed(job, spec.mode):
            return why
        if spec.uncached and spec.mode is not Mode.RECORDED and not self._is_this_runs(job):
            return spec.uncached
        if job.kind != spec.kind:
            return "it was another kind of stage last time"
        if self.state(job) is JobState.RETIRED:
            return "it has run with other inputs since"
        if job.call.fallback and job.call.fallback not in spec.fallbacks:
            return f"its reply is from {job.call.fallback}, which is no longer a fallback"
        if any(self.store.marked("kept", one) == TO_REDO for one in self.store.conversation(job)):
            what = "reply" if job.kind == "agent" else "result"
            return f"its {what} was kept on changed files, and --restart redoes it"
        why = self._inputs_changed(job, spec, lenient=lenient)
        if why and self._is_built_on(job, spec):
            return ""
        if why and self._is_carried(job) and self._only_files_differ(job, spec):
            return "" if lenient else self.rules.outdated_by_move(job, spec.files)
        return why

    def _inputs_changed(self, job: JobRecord, spec: JobSpec, *, lenient: bool = False) -> str:
        if changed := differences(self.store.key_of(job), spec.key):
            return ", ".join(changed)
        if job.id not in self.policy.of_this_run and (why := self._surroundings_changed(job, spec)):
            return why
        same_upstream = job.change.before.history == spec.files.snapshot.history
        if same_upstream and (lenient or self.rules.trusts(job)):
            return ""
        return self.rules.files_changed(job, spec.files) or self.rules.head_changed(job, spec.files)

    def _is_carried(self, job: JobRecord) -> bool:
        """Whether it is an agent's job that this run has taken along to a changed checkout."""
        return self.policy.moved and job.kind == "agent" and self._is_used(job)

    def _is_used(self, job: JobRecord) -> bool:
        """Whether this run has made or reused the job."""
        return self._is_this_runs(job) or any(one in self.policy.of_this_run for one in (job.id, job.logs or ""))

    def _is_built_on(self, job: JobRecord, spec: JobSpec) -> bool:
        """Whether it is a script that stands on a changed checkout, since it cannot be given its files again."""
        if not self.policy.moved or job.change.before.history != spec.files.snapshot.history:
            return False
        of_the_checkout = ["head", "linked files", "submodules", "prompt files", COPIED]
        is_alike = not differences(self.store.key_of(job), spec.key, of_the_checkout)
        return is_alike and self.rules.is_built_on(job, spec.files)

    def _kept_script(self, job: JobRecord, spec: JobSpec) -> str:
        """Returns what to say of a script that stands because later stages built on it, and notes that it does."""
        if not (self.policy.moved and (why := self._inputs_changed(job, spec))):
            return ""
        then = self.store.key_of(job)
        key = {part: value for part, value in spec.key.items() if part not in keys.NEW_RUN_PARTS}
        self.store.mark("key", [job], key | {part: then[part] for part in keys.NEW_RUN_PARTS if part in then})
        self.store.mark("kept", [job])
        what = "its `verify`" if job.kind == "verify" else "it"
        return f"{what} does not run again although {why}: its files now hold later stages' work"

    def _only_files_differ(self, job: JobRecord, spec: JobSpec) -> bool:
        """Whether the agent would be told the same today, and find the same changes by the agents before it."""
        then = self.store.key_of(job)
        ignored = ["linked files"] if spec.files.reads is None else []
        if job.change.before.history == spec.files.snapshot.history and not differences(then, spec.key, ignored):
            return True
        # A script that ran again on the changed checkout, such as a formatter, may have written something else.
        if (job.logs or job.id) in self.policy.since_move:
            return False
        ignored += ["prompt", "system", *(part for part in then if part.startswith(keys.NEED))]
        return not differences(then, spec.key, ignored) and then.get(keys.TOLD) == spec.files.told()

    def _kept(self, job: JobRecord, rebased: JobRecord, spec: JobSpec, *, by_option: bool) -> str:
        """Returns what to say of a job that is used although its inputs have changed, and notes that it is."""
        if job.kind != "agent":
            return self._kept_script(job, spec)
        if not (by_option or self._is_carried(job)):
            return ""
        why = self._inputs_changed(job, spec)
        if not why and self.rules.can_record_again() and _commits_on_another_head(job, spec):
            why = "HEAD changed"
        elif not why and job.change.before.head != job.change.after.head != rebased.change.after.head:
            why = "a file that it committed changed"
        if why and not self.rules.can_record_again():
            self.store.mark("key", [job], self.rules.with_files(spec.key, spec.files))
            self.store.mark("kept", [job])
        return why and f"its reply is kept although {why}" + " (--keep)" * by_option

    def change_within_run(self, job: JobRecord, spec: JobSpec) -> str:
        """Says what has changed around a script that stands all the same, because it belongs to this run."""
        if names := self.environment.changed_since(job.key.get("environment")):
            return f"{files_changed(names)} in the environment"
        same_variables = job.key.get("environment") == spec.key.get("environment")
        return "a secret changed" if same_variables and job.key.get("secrets") != spec.key.get("secrets") else ""

    def failure_stands(self, job: JobRecord, reason: Reason, tolerated: bool) -> bool:
        """Whether a failure that was reported is reused, rather than tried again."""
        return self.is_from(job.id, Origin.MADE) or (tolerated and reason in VERDICTS and not job.is_outage)

    def _is_own(self, job: JobRecord) -> bool:
        """Whether this invocation started the job."""
        return self.is_from(job.id, Origin.MADE) and not self.is_from(job.id, Origin.ADOPTED)

    def _is_this_runs(self, job: JobRecord) -> bool:
        return job.run == self.policy.run or self.is_from(job.id, Origin.ADOPTED)

    def _surroundings_changed(self, job: JobRecord, spec: JobSpec) -> str:
        """Says how the environment, secrets, or branches and tags differ from those that a script ran with."""
        then, now = self.store.key_of(job), spec.key
        if then.get("environment") != now.get("environment"):
            names = self.environment.changed_since(then.get("environment"))
            return f"{files_changed(names)} in the environment" if names else "its last environment is not known here"
        if then.get("secrets") != now.get("secrets"):
            return "a secret that it may use changed"
        if now.get("refs") not in (then.get("refs"), self.store.marked("refs", job)):
            return "a branch or tag changed, and it uses git"
        return ""

    def _why_tried_again(self, job: JobRecord, spec: JobSpec) -> str:
        """Says why a failed job is not reused. It is while it has not been reported, and as a tolerated verdict."""
        reason = job.outcome.reason
        if not reason:
            return ""
        if reason is Reason.CANCELLED:
            return "it was cancelled last time"
        if reason is Reason.LOST:
            return "its end is unknown"
        # An attempt that was retried is never reported, and a refusal says nothing of the present.
        is_last = job == self.store.latest(job.instance_id)
        is_old_refusal = reason in REFUSALS and not self._is_own(job)
        unreported = is_last and self.state(job) is JobState.RECORDED and self._is_this_runs(job)
        if not is_old_refusal and (unreported or self.failure_stands(job, reason, spec.tolerated)):
            return ""
        return f"it failed last time ({reason})"

    def rebased(self, job: JobRecord, spec: JobSpec) -> JobRecord | None:
        """Returns the job with its change on today's files, or None if that no longer applies."""
        replayed = self.rules.on_todays_head(job.change, spec.files.snapshot, is_carried=self._is_carried(job))
        if not (replayed and (change := self.rules.workspace.rebase(replayed.change, spec.files.snapshot, spec.stage))):
            return None
        if replayed.notices:
            job = job.with_outcome(notices=tuple(dict.fromkeys([*job.outcome.notices, *replayed.notices])))
        return job._replace(change=change, key=self.store.key_of(job))

    def _why_not_rebased(self, job: JobRecord, spec: JobSpec) -> str:
        if _commits_on_another_head(job, spec):
            return "its commits no longer apply" if self._is_carried(job) else "HEAD changed, and it commits"
        if not self.rules.workspace.pins.holds(job.change.after):
            return "its snapshot is gone from the repository"
        return "its changes no longer apply"

    # Changes

    def state(self, job: JobRecord) -> JobState:
        return state_of(self.store, job)

    def is_reported(self, job: JobRecord) -> bool:
        """Whether a verdict on the job has been reported."""
        return is_reported(self.store, job)

    def failed_under(self, job: JobRecord, checks: str) -> bool:
        """Whether the reply was reported to fail exactly these checks, and has never passed any."""
        return self.state(job) is JobState.FAILED and judged_by(self.store, job) == checks

    def record(self, job: JobRecord) -> None:
        """Stores a job that has ended during this invocation."""
        make_move(self.store, job, Move.RECORD)
        self.add_origin([job.id], Origin.MADE)

    def record_again(self, job: JobRecord, spec: JobSpec, job_id: str) -> JobRecord:
        """Stores a copy of the job under today's key, so that it stays current in later runs."""
        key = self.rules.with_files(spec.key, spec.files)
        copy = job._replace(id=job_id, key=key, key_version=keys.VERSION, logs=job.logs or job.id)
        self.rules.workspace.pins.add([copy.change.before, copy.change.after])
        make_move(self.store, copy, Move.RECORD)
        self.store.mark("kept", [copy])
        self.add_origin([copy.id], self._origins.get(job.id, Origin(0)))
        if self.is_reported(job):
            verdict = Move.PASS if has_passed(self.store, job) else Move.FAIL
            make_move(self.store, copy, verdict, judged_by(self.store, job))
        return copy

    def redo_kept(self) -> None:
        """Outdates every reply that was kept on changed files, with the replies that followed it."""
        self.store.mark("kept", [job for job in self.store.jobs.values() if self.store.marked("kept", job)], TO_REDO)

    def move(self, job: JobRecord, move: Move, checks: str = "") -> None:
        """Changes a recorded job's state. One whose process never started has no record, and so no state to change."""
        if job.id in self.store.jobs:
            make_move(self.store, job, move, checks)

    def use(self, job: JobRecord) -> None:
        """Notes that a result rests on the job."""
        self.used[job.id] = job
        self.rules.note_used(job)

    def note_own_refs(self, job: JobRecord) -> None:
        """Notes the branches and tags that a script has left, so that those it made do not outdate it."""
        if "refs" in job.key and (refs := self.rules.workspace.repo.refs_digest()) != job.key["refs"]:
            self.store.mark("refs", [job], refs)

    def convert_keys(self, spec: JobSpec, adopted: Sequence[JobRecord], *, trust_scripts: bool) -> list[JobRecord]:
        """Gives today's key to the jobs that are current by version 1's rules, and returns them.

        Version 1 did not record a script's environment, so one of an earlier run is left to run again, unless
        `trust_scripts` says that this could cost a call or an approval.
        """
        old = version_1.unconverted(self.store, [*self.store.of_instance(spec.instance_id), *adopted])
        if spec.kind != "agent" and not trust_scripts:
            old = [job for job in old if job.id in self.policy.of_this_run]
        converted = version_1.convert(self.store, old, spec.version_1_key(), spec.key) if old else []
        if converted and (head := spec.files.snapshot.head) and spec.files.minds_head():
            self.store.mark("head", converted, head)  # it did not count then
        return converted

    def report_now(self, verdict: str) -> bool:
        """Records a reason to stop that holds once, such as that rounds ran out. Returns false if it is an old one."""
        if verdict not in self.store.exhausted:
            self.store.exhaust(verdict)
            self.add_origin([verdict], Origin.MADE)
        return not self.was_reported_earlier(verdict)

    def was_reported_earlier(self, verdict: str) -> bool:
        """Whether an earlier invocation has stopped for that reason."""
        return verdict in self.store.exhausted and not self.is_from(verdict, Origin.MADE)

    def retire_items(self, fan_out: str, listed: Container[str]) -> None:
        """Retires the scripts of items that have left the list: deploying the item v2 undoes the item v1."""
        for instance_id in self.store.instances_under(f"{fan_out}["):
            item = instance_id[: instance_id.index("]", len(fan_out)) + 1]
            if item not in listed and (job := self.store.latest(instance_id)) and job.kind == "shell":
                self.move(job, Move.RETIRE)

    def finish(self, result: Snapshot | None, *, is_whole: bool) -> None:
        """Notes what the invocation has left. `is_whole` says that every stage is current and has succeeded."""
        self.rules.note_end(self.used.values(), result)
        # A script that made a tag would fail to make it again, so the refs that later stages made do not outdate it.
        if makers := [job for job in self.used.values() if self.store.marked("refs", job)]:
            self.store.mark("refs", makers, self.rules.workspace.repo.refs_digest())
        if is_whole:
            self._retire_overtaken()

    def _retire_overtaken(self) -> None:
        """Retires the rounds and revisions that this run left out, since a script may undo what it did before."""
        ran = {job.node for job in self.used.values() if job.kind == "shell" and job.run == self.policy.run}
        instances = {job.instance_id for job in self.used.values()}
        for job in self.store.jobs.values():
            if job.kind == "shell" and job.node in ran and job.instance_id not in instances:
                self.move(job, Move.RETIRE)


def _commits_on_another_head(job: JobRecord, spec: JobSpec) -> bool:
    return job.change.after.head != job.change.before.head != spec.files.snapshot.head
