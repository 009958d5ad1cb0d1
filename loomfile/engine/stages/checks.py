"""An agent's "done" is a claim. These check it: `outputs`, then `writes`, then `verify`, then `require`."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from loomfile.engine.keying import want
from loomfile.engine.names import fields_of
from loomfile.engine.stage_run import StageRun
from loomfile.engine.works import JobPaths, lacking, perform, recall
from loomfile.executors.base import Command, bash
from loomfile.model.digest import encode
from loomfile.model.errors import StageError, TemplateError
from loomfile.model.job import CANNOT_START, JobRecord
from loomfile.model.result import StageResult
from loomfile.model.secrets import MASK
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Reason, Status
from loomfile.spec.outputs import Outputs
from loomfile.spec.replies import Reading, read_answer, read_last_value

EVIDENCE_BYTES = 12_000


class CheckFailure(StageError):
    """A fault in the work, which the agent can be told of and mend."""

    def __init__(self, reason: Reason, message: str, evidence: str, hint: str = "") -> None:
        super().__init__(reason, message, hint)
        self.evidence = evidence


def _bullets(lines: Sequence[str], most: int = 30) -> str:
    more = [f"and {len(lines) - most} more"] if lines[most:] else []
    return "\n".join(f"- {line}" for line in (*lines[:most], *more))


def typed_outputs(visit: StageRun, job: JobRecord) -> tuple[Any, str | None]:
    """The outputs, and the prose around them where the stage declares any."""
    wanted = visit.settings.outputs
    if wanted is None:
        return {}, None
    text = visit.run.project.blobs.read(job.outcome.text, "its reply")
    if job.outcome.structured is not None:  # given through the CLI's own schema flag, so the text is only prose
        repeated = read_last_value(text, wanted)
        reading = Reading(job.outcome.structured, repeated.prose if repeated.value == job.outcome.structured else text)
    else:
        reading = read_answer(text, wanted, from_script=job.kind != "agent")
        if accepted_by_version_1(visit, job):
            reading = _as_version_1_read_it(visit, text, wanted, reading)
    if reading.fault:
        raise _no_answer(job, reading.fault)
    if problems := wanted.problems(reading.value):
        listed = _bullets(problems)
        raise CheckFailure(
            Reason.OUTPUTS,
            f"its outputs are not as declared:\n{listed}",
            f"Your JSON does not fit:\n{listed}",
        )
    return wanted.fill(reading.value), reading.prose


def _no_answer(job: JobRecord, fault: str) -> CheckFailure:
    what, hint = "its reply holds", ""
    if job.kind != "agent":
        what, hint = "it printed", "Print the result once, on a line of its own, and send logs to stderr."
    evidence = f"Your reply held {fault}. Give exactly one answer, as valid JSON on a line of its own."
    return CheckFailure(Reason.OUTPUTS, f"for its `outputs`, {what} {fault}", evidence, hint)


def accepted_by_version_1(visit: StageRun, job: JobRecord) -> bool:
    """Whether the release that took the last JSON value anywhere in a reply recorded and accepted this work."""
    if job.key_version != 1:
        return False
    return job.kind != "agent" or bool(visit.run.store.marked("passed", job))


def _as_version_1_read_it(visit: StageRun, text: str, wanted: Outputs, strict: Reading) -> Reading:
    """Returns the reading that a recorded reply had, so that an upgrade costs no agent call."""
    earlier = read_last_value(text, wanted)
    if earlier.fault or wanted.problems(earlier.value):
        return strict
    if not strict.fault and not wanted.problems(strict.value):
        # Later stages are keyed on the prose too, which the two readings may trim differently.
        return earlier if earlier.value == strict.value else strict
    again = visit.run.project.command(f"run --stage {shlex.quote(visit.name)}")
    visit.run.say_once(
        f"its recorded reply holds {strict.fault or 'an answer that does not fit'}; it keeps the reading that an "
        f"earlier loom gave it, which is its last JSON value. To ask again: {again}",
        visit.name,
    )
    return earlier


def earlier_prose(visit: StageRun, job: JobRecord) -> str:
    """Returns the prose of the last reply before this one that had any."""
    wanted, run = visit.settings.outputs, visit.run
    assert wanted
    read = read_last_value if accepted_by_version_1(visit, job) else read_answer
    for earlier in reversed(run.store.conversation(job)[:-1]):
        if earlier.instance_id == job.instance_id and (
            prose := read(run.project.blobs.read(earlier.outcome.text), wanted).prose
        ):
            return prose
    return ""


def allowed_writes(visit: StageRun) -> tuple[str, ...] | None:
    return () if visit.settings.permissions == "read-only" else visit.settings.writes


def check_writes(visit: StageRun, change: Change) -> None:
    writes, workspace = allowed_writes(visit), visit.run.workspace
    if writes is None or not change.paths:
        return
    if outside := [workspace.from_folder(path) for path in change.paths if path not in workspace.globs(writes)]:
        scope = f"only these may change: {', '.join(writes)}" if writes else "no file may change"
        who, put_back = "it changed files", "Put them back as they were when you began:"
        if visit.run.in_place:  # the user works in this folder too
            who = "files were changed, by it or by someone else,"
            put_back = "Undo only what you did yourself. Anything else is someone else's work, so leave it:"
        raise CheckFailure(
            Reason.WRITES,
            f"{who} outside `writes` ({scope}):\n{_bullets(outside)}",
            f"These files were added, changed or deleted, though {scope}. {put_back}\n{_bullets(outside)}",
            "If they belong to the work, widen `writes`; if they are by-products, list them in .gitignore.",
        )


def with_requirement(visit: StageRun, result: StageResult) -> StageResult:
    """Returns the result, failed if the stage's `require` is false of it. Its text and outputs stay."""
    condition = getattr(visit.node.stage, "require", None)
    if condition is None or not result.ok:
        return result
    # Without relays, a group hands on its own failure rather than its stages' successes.
    failed = replace(result, status=Status.FAILED, snapshot=visit.inputs.snapshot, relays=None)
    context = fields_of(visit.run, result, visit.inside, visit.context)
    try:
        if visit.node.source.templates.condition(condition, context):
            return result
    except TemplateError as error:
        return replace(failed, reason=error.reason, error=f"`require` at {error.message}", hint=error.hint)
    message = f"`require` is false: {str(condition).strip()}"
    if result.outputs:
        message += f"\nIts outputs: {MASK(json.dumps(result.outputs, ensure_ascii=False))[:EVIDENCE_BYTES]}"
    hint = ""
    if result.reply and not visit.tolerated:
        again = visit.run.project.command(f"run --stage {shlex.quote(visit.name)}")
        hint = f"The answer stands until the stage's inputs change. To ask again: {again}"
    return replace(failed, reason=Reason.REQUIRE, error=message, hint=hint)


async def verify(visit: StageRun, reply: JobRecord) -> None:
    try:
        await verify_files(visit, reply.change.after, "checking its recorded reply", reply.logs or reply.id)
    except CheckFailure as miss:
        if reply.outcome.notices:  # a file that was left out is a likely cause
            miss.evidence += f"\n\nAbout your changes:\n{_bullets(reply.outcome.notices)}"
        raise


async def verify_files(visit: StageRun, snapshot: Snapshot, purpose: str, reply: str | None = None) -> None:
    """Raises unless `verify` passes. All the commands run in one process, so that one may use what another built."""
    run, scripts = visit.run, visit.settings.verify
    if not scripts:
        return
    parts = {"verify": [script.identity for script in scripts], "reply": reply}
    spec = want(visit, "verify", parts, [script.code for script in scripts])
    spec = spec._replace(instance_id=f"{spec.instance_id}/verify", snapshot=run.workspace.current(snapshot))

    def command(paths: JobPaths) -> Command:
        files: dict[str, bytes] = {}
        lines = []
        for number, script in enumerate(paths.executor.here(scripts), 1):
            name = f"verify-{number}.sh"
            files |= script.files(paths.folder, name)
            heading = f"$ {MASK(script.shown).strip()[:1000]}"
            lines += [f"printf '%s\\n' {shlex.quote(heading)}", shlex.join(bash(paths.folder / name))]
        return Command(bash(paths.folder / "verify.sh"), files | {"verify.sh": encode("\n".join(lines))})

    job, why = await recall(visit, spec)
    if job is None:
        job = await perform(visit, spec, f"{purpose}: {why}", command)
    if not job.outcome.reason:
        return
    run.store.mark("closed", [job])
    blobs = run.project.blobs
    said = blobs.tail(job.outcome.text, 20)
    if job.outcome.reason is not Reason.EXIT:
        raise StageError(job.outcome.reason, f"`verify` did not finish: {job.outcome.error}\n{said}")
    if job.outcome.exit_code in CANNOT_START:
        run.store.mark("retired", [job])  # installing what it lacks changes no key
        hint = f"Mend the command; the agent's work is kept and will be checked again. {lacking(visit)}"
        raise StageError(
            Reason.VERIFY, f"`verify` could not start (exit code {job.outcome.exit_code}):\n{said}", hint.strip()
        )
    raise CheckFailure(
        Reason.VERIFY,
        f"`verify` failed with exit code {job.outcome.exit_code}:\n{said}",
        f"A check of your work failed with exit code {job.outcome.exit_code}. Its output:\n\n"
        + blobs.cut(job.outcome.text, EVIDENCE_BYTES),
        lacking(visit),
    )
