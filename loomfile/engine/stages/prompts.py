"""The words that loom puts around a stage's prompt."""

import json
from collections.abc import Sequence
from textwrap import indent

from loomfile.engine import handoffs
from loomfile.engine.context import StageRun
from loomfile.engine.stages import checks
from loomfile.model.secrets import MASK

LONGEST_CHECK = 2000
WHOLE_ANSWER = "Then give your whole final answer again: only your last reply is handed on."


def opening(stage: StageRun) -> list[str]:
    sections = [stage.settings.prompt]
    sections += handoffs.for_prompt(stage)
    sections += filter(None, [stage.helper and stage.helper.evidence])
    sections += map(sent_back, stage.scope.feedback)
    if writes := checks.allowed_writes(stage):
        sections.append(f"Change only files that match: {', '.join(writes)}")
    if stage.settings.verify:
        sections.append(_checks([script.shown.strip() for script in stage.settings.verify]))
    return sections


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


def first(stage: StageRun) -> str:
    return _ending(stage, opening(stage))


def follow_up(stage: StageRun, request: str) -> str:
    """Returns the prompt for a conversation that goes on."""
    return _ending(stage, [request, f"Deal with that. {WHOLE_ANSWER}"])


def follow_up_anew(stage: StageRun, request: str, last_reply: str, feedback: Sequence[str]) -> str:
    """Returns the prompt of a later round for a CLI that remembers nothing."""
    recap = f"You have worked on this already, and your changes are in place. Your last reply was:\n\n{last_reply}"
    earlier = [sent_back(message) for message in feedback if sent_back(message) != request]
    return _ending(stage, [*opening(stage), *earlier, recap, request, f"Deal with that. {WHOLE_ANSWER}"])


def _ending(stage: StageRun, sections: list[str]) -> str:
    if outputs := stage.settings.outputs:
        schema = json.dumps(outputs.schema, ensure_ascii=False)
        sections = [*sections, f"End your reply with one JSON value that fits this JSON Schema:\n{schema}"]
    return "\n\n".join(section.rstrip("\n") for section in sections) if sections[1:] else sections[0]
