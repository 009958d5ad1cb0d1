"""The words that loom puts around a stage's prompt."""

import json
from collections.abc import Sequence
from dataclasses import replace
from textwrap import indent

from loomfile.engine import handoffs
from loomfile.engine.context import StageRun
from loomfile.engine.stages import checks, forks
from loomfile.model.job import JobRecord
from loomfile.model.secrets import MASK
from loomfile.model.snapshot import some_of

LONGEST_CHECK = 2000
LONGEST_REASON = 200
NAMED_FILES = 50
NEW_TASK = (
    "That task is over, and the instructions that were given for it no longer apply. "
    "Files may have changed since you saw them. Here is your next task."
)
TURNS_UNDONE = (
    "A person has undone their last request: it no longer holds, and your changes for it are gone. "
    "Look again at the files."
)
AFTER_A_CUT = "Commands that were running have ended. Look again at `git status` and at any ignored file that you need."
WHOLE_ANSWER = "Then give your whole final answer again: only your last reply is handed on."


def opening(stage: StageRun) -> list[str]:
    sections = [stage.settings.prompt]
    sections += handoffs.for_prompt(_needing_what_it_continues(stage))
    sections += filter(None, [stage.helper and stage.helper.evidence])
    sections += map(sent_back, stage.scope.feedback)
    if writes := checks.allowed_writes(stage):
        sections.append(f"Change only files that match: {', '.join(writes)}")
    if stage.settings.verify:
        sections.append(_checks([script.shown.strip() for script in stage.settings.verify]))
    return sections


def _needing_what_it_continues(stage: StageRun) -> StageRun:
    """Returns the stage with the one that it continues among its needs, whose handoff then stands in for a fork."""
    if (earlier := forks.continued(stage)) is None:
        return stage
    return replace(stage, inputs=stage.inputs._replace(needs=(earlier, *stage.inputs.needs)))


def _checks(scripts: Sequence[str]) -> str:
    """Returns the section that names the `verify` commands. It is no part of the reply's key, as they are not."""
    listed = "\n\n".join(indent(_shortened(script), "    ") for script in scripts)
    return f"After your reply, your work is checked with the following, which must pass:\n\n{listed}"


def _shortened(script: str) -> str:
    """Returns the script without secrets, and cut short if a long value was written into it."""
    script = MASK(script)
    return script if len(script) <= LONGEST_CHECK else f"{script[:LONGEST_CHECK]} [cut short]"


def sent_back(message: str) -> str:
    return f"A person reviewed the work so far and sent it back, saying:\n\n{message}"


def first(stage: StageRun, request: str) -> str:
    return _ending(stage, [*opening(stage), *filter(None, [request])])


def follow_up(stage: StageRun, request: str, earlier: JobRecord) -> str:
    """Returns the prompt for a conversation that goes on."""
    was_edited = earlier.revision and earlier.revision.action == "edit"
    edited = ["A person has edited your files since your last reply. Keep their changes."] if was_edited else []
    undone = [TURNS_UNDONE] if _ends_on_undone_turn(stage, earlier) else []
    return _ending(stage, [*undone, *edited, request, f"Deal with that. {WHOLE_ANSWER}"])


def _ends_on_undone_turn(stage: StageRun, reply: JobRecord) -> bool:
    """Whether the last turn that the CLI remembers of the reply's conversation has been undone."""
    for job in stage.cache.store.of_instance(reply.instance_id):
        is_turn = not (job.logs or job.outcome.false_start or (job.revision and job.revision.action == "edit"))
        if is_turn and job.outcome.conversation == reply.outcome.conversation:
            return stage.cache.is_undone(job)
    return False


def follow_up_anew(stage: StageRun, request: str, earlier: JobRecord) -> str:
    """Returns the prompt of a later round for a CLI that remembers nothing."""
    recap = "You have worked on this already, and your changes are in place. Your last reply was:"
    sections = [*_whole_task(stage, request, earlier), recap, _words_of(stage, earlier), request]
    return _ending(stage, [*sections, f"Deal with that. {WHOLE_ANSWER}"])


def after_interruption(stage: StageRun, call: JobRecord, request: str, *, remembers: bool) -> str:
    """Returns the prompt that has an agent go on from a call that failed. `request` is what that call was told."""
    why = MASK(call.outcome.error).strip().partition("\n")[0][:LONGEST_REASON]
    changed = some_of([stage.workspace.from_folder(path) for path in call.change.paths], NAMED_FILES)
    in_place = f"These files have been changed so far, and the changes are in place: {changed}" if changed else ""
    if remembers:
        sections = [f"Your last turn was cut off ({call.outcome.reason}: {why}).", in_place]
    else:
        words = _words_of(stage, call)
        sections = [
            *_whole_task(stage, request, call),
            f"An attempt at this was cut off ({call.outcome.reason}: {why}).",
        ]
        sections += [in_place, words and f"Its last words were:\n\n{words}"]
    sections.append(request and f"This has yet to be dealt with:\n\n{request}")
    sections.append(f"Go on from there, and do not redo what is done. {AFTER_A_CUT} {WHOLE_ANSWER}")
    return _ending(stage, list(filter(None, sections)))


def moved(then: str, now: str) -> str:
    """Returns the words that lead a prompt if the conversation goes on in another worktree."""
    return "" if then == now else f"Your files have moved from {then} to {now}. Work only there.\n\n"


def forked(then: str, now: str) -> str:
    """Returns the words that lead the first prompt in a fork of another stage's conversation."""
    return f"{moved(then, now)}{NEW_TASK}\n\n"


def _whole_task(stage: StageRun, request: str, earlier: JobRecord) -> list[str]:
    revisions = (job.revision for job in stage.cache.store.conversation(earlier))
    messages = [*(one.message for one in stage.rejections), *(one.message for one in revisions if one and one.message)]
    feedback = map(sent_back, dict.fromkeys(messages))
    return [*opening(stage), *(section for section in feedback if section not in request)]


def _words_of(stage: StageRun, job: JobRecord) -> str:
    return stage.blobs.cut(job.outcome.text, handoffs.AUTOMATIC_LIMIT)


def _ending(stage: StageRun, sections: list[str]) -> str:
    if outputs := stage.settings.outputs:
        schema = json.dumps(outputs.schema, ensure_ascii=False)
        sections = [*sections, f"End your reply with one JSON value that fits this JSON Schema:\n{schema}"]
    return "\n\n".join(section.rstrip("\n") for section in sections) if sections[1:] else sections[0]
