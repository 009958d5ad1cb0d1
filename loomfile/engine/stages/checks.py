"""The checks of a stage's result, in order: `outputs`, `writes`, `verify` and `require`."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from loomfile.cache.states import Move, has_passed
from loomfile.engine.context import JobPaths, Launch, StageRun
from loomfile.engine.execution import find_job, lacking_hint, rerun_command, run_job
from loomfile.engine.keying import job_spec
from loomfile.executors.base import Command, bash
from loomfile.model.digest import encode
from loomfile.model.errors import StageError, TemplateError
from loomfile.model.job import CANNOT_START, JobRecord
from loomfile.model.result import StageResult
from loomfile.model.secrets import MASK
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Reason
from loomfile.spec.outputs import Outputs
from loomfile.spec.replies import Reading, read_answer, read_last_value

EVIDENCE_BYTES = 12_000
MOVED = "Other people have changed the repository since your last reply. Your changes now lie on top of theirs."


class CheckFailure(StageError):
    """Raised for a fault in a reply, which the agent can be told of and mend."""

    def __init__(self, reason: Reason, message: str, evidence: str, hint: str = "") -> None:
        super().__init__(reason, message, hint)
        self.evidence = evidence


def _bullets(lines: Sequence[str], most: int = 30) -> str:
    more = [f"and {len(lines) - most} more"] if lines[most:] else []
    return "\n".join(f"- {line}" for line in (*lines[:most], *more))


def typed_outputs(stage: StageRun, job: JobRecord) -> tuple[Any, str | None]:
    """Returns the outputs, and the prose around them where the stage declares any."""
    wanted = stage.settings.outputs
    if wanted is None:
        return {}, None
    text = stage.blobs.read(job.outcome.text, "its reply")
    if job.outcome.structured is not None:  # given through the CLI's own schema flag, so the text is only prose
        repeated = read_last_value(text, wanted)
        reading = Reading(job.outcome.structured, repeated.prose if repeated.value == job.outcome.structured else text)
    else:
        reading = read_answer(text, wanted, from_script=job.kind != "agent")
        if accepted_by_version_1(stage, job):
            reading = _as_version_1_read_it(stage, text, wanted, reading)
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


def accepted_by_version_1(stage: StageRun, job: JobRecord) -> bool:
    """Whether the release that took the last JSON value anywhere in a reply recorded and accepted this job."""
    if job.key_version != 1:
        return False
    return job.kind != "agent" or has_passed(stage.cache.store, job)


def _as_version_1_read_it(stage: StageRun, text: str, wanted: Outputs, strict: Reading) -> Reading:
    """Returns the reading that a recorded reply had, so that an upgrade costs no agent call."""
    earlier = read_last_value(text, wanted)
    if earlier.fault or wanted.problems(earlier.value):
        return strict
    if not strict.fault and not wanted.problems(strict.value):
        # Later stages are keyed on the prose too, which the two readings may trim differently.
        return earlier if earlier.value == strict.value else strict
    again = rerun_command(stage)
    stage.say_once(
        f"its recorded reply holds {strict.fault or 'an answer that does not fit'}; it keeps the reading that an "
        f"earlier loom gave it, which is its last JSON value. To ask again: {again}"
    )
    return earlier


def earlier_prose(stage: StageRun, job: JobRecord) -> str:
    """Returns the prose of the last reply before this one that had any."""
    wanted = stage.settings.outputs
    assert wanted
    read = read_last_value if accepted_by_version_1(stage, job) else read_answer
    for earlier in reversed(stage.cache.store.conversation(job)[:-1]):
        if earlier.instance_id == job.instance_id and (
            prose := read(stage.blobs.read(earlier.outcome.text), wanted).prose
        ):
            return prose
    return ""


def allowed_writes(stage: StageRun) -> tuple[str, ...] | None:
    return () if stage.settings.permissions == "read-only" else stage.settings.writes


def check_writes(stage: StageRun, change: Change) -> None:
    writes, workspace = allowed_writes(stage), stage.workspace
    if writes is None or not change.paths:
        return
    if outside := [workspace.from_folder(path) for path in change.paths if path not in workspace.globs(writes)]:
        scope = f"only these may change: {', '.join(writes)}" if writes else "no file may change"
        raise CheckFailure(
            Reason.WRITES,
            f"{workspace.strays_are} outside `writes` ({scope}):\n{_bullets(outside)}",
            f"These files were added, changed or deleted, though {scope}. {workspace.strays_cure}\n{_bullets(outside)}",
            "If they belong to the work, widen `writes`; if they are by-products, list them in .gitignore.",
        )


def with_requirement(stage: StageRun, result: StageResult) -> StageResult:
    """Returns the result, failed if the stage's `require` is false of it. Its text and outputs stay."""
    condition = getattr(stage.node.stage, "require", None)
    if condition is None or not result.ok:
        return result
    # Without relays, a group hands on its own failure rather than its stages' successes.
    held_back = replace(result, snapshot=stage.inputs.snapshot).with_parts(relays=None)
    context = stage.invocation.results.fields(result, result.parts.names, stage.context)
    try:
        if stage.node.source.templates.condition(condition, context):
            return result
    except TemplateError as error:
        return held_back.failed(TemplateError(f"`require` at {error.message}", error.hint))
    message = f"`require` is false: {str(condition).strip()}"
    if result.outputs:
        message += f"\nIts outputs: {MASK(json.dumps(result.outputs, ensure_ascii=False))[:EVIDENCE_BYTES]}"
    hint = ""
    if result.provenance.reply and not stage.tolerated:
        again = rerun_command(stage)
        hint = f"The answer stands until the stage's inputs change. To ask again: {again}"
        if stage.cache.policy.moved and result.provenance.reused:
            hint = f"The answer may be about the files before the checkout changed. To ask again: {again}"
    return held_back.failed(StageError(Reason.REQUIRE, message, hint))


async def verify(stage: StageRun, reply: JobRecord) -> None:
    try:
        await verify_files(stage, reply.change.after, "checking its recorded reply", reply.logs or reply.id)
    except CheckFailure as failure:
        if stage.cache.store.marked("kept", reply):
            failure.evidence = f"{MOVED}\n\n{failure.evidence}"
        if reply.outcome.notices:  # a file that was left out is a likely cause
            failure.evidence += f"\n\nAbout your changes:\n{_bullets(reply.outcome.notices)}"
        raise


async def verify_files(stage: StageRun, snapshot: Snapshot, purpose: str, reply: str | None = None) -> None:
    """Raises unless `verify` passes. All the commands run in one process, so that one may use what another built."""
    scripts = stage.settings.verify
    if not scripts:
        return
    parts = {"verify": [script.identity for script in scripts], "reply": reply}
    spec = job_spec(stage, "verify", parts, [script.code for script in scripts])
    on_these = spec.files._replace(snapshot=stage.workspace.current(snapshot))
    spec = spec._replace(instance_id=f"{spec.instance_id}/verify", files=on_these)

    def command(paths: JobPaths) -> Command:
        files: dict[str, bytes] = {}
        lines = []
        for number, script in enumerate(paths.executor.relocate(scripts), 1):
            name = f"verify-{number}.sh"
            files |= script.files(paths.folder, name)
            heading = f"$ {MASK(script.shown).strip()[:1000]}"
            lines += [f"printf '%s\\n' {shlex.quote(heading)}", shlex.join(bash(paths.folder / name))]
        return Command(bash(paths.folder / "verify.sh"), files | {"verify.sh": encode("\n".join(lines))})

    job, why = await find_job(stage, spec)
    if job is None:
        job = await run_job(stage, spec, Launch(f"{purpose}: {why}", command))
    if not job.outcome.reason:
        return
    stage.cache.move(job, Move.FAIL)
    blobs = stage.blobs
    said = blobs.tail(job.outcome.text, 20)
    if job.outcome.reason is not Reason.EXIT:
        raise StageError(job.outcome.reason, f"`verify` did not finish: {job.outcome.error}\n{said}")
    if job.outcome.exit_code in CANNOT_START:
        stage.cache.move(job, Move.RETIRE)  # installing what it lacks changes no key
        hint = f"Mend the command; the agent's work is kept and will be checked again. {lacking_hint(stage)}"
        raise StageError(
            Reason.VERIFY, f"`verify` could not start (exit code {job.outcome.exit_code}):\n{said}", hint.strip()
        )
    raise CheckFailure(
        Reason.VERIFY,
        f"`verify` failed with exit code {job.outcome.exit_code}:\n{said}",
        f"A check of your work failed with exit code {job.outcome.exit_code}. Its output:\n\n"
        + blobs.cut(job.outcome.text, EVIDENCE_BYTES),
        lacking_hint(stage),
    )
