"""The words that loom puts around a stage's prompt."""

import json
from collections.abc import Sequence

from loomfile.engine import handoffs
from loomfile.engine.stage_run import StageRun
from loomfile.engine.stages import checks

WHOLE_ANSWER = "Then give your whole final answer again: only your last reply is handed on."


def opening(visit: StageRun) -> list[str]:
    sections = [visit.settings.prompt]
    sections += handoffs.for_prompt(visit.run, visit.name, visit.inputs.needs, visit.node.quotes, sections[0])
    sections += filter(None, [visit.evidence])
    sections += map(sent_back, visit.scope.feedback)
    if writes := checks.allowed_writes(visit):
        sections.append(f"Change only files that match: {', '.join(writes)}")
    return sections


def sent_back(message: str) -> str:
    return f"A person reviewed the work so far and sent it back, saying:\n\n{message}"


def first(visit: StageRun) -> str:
    return _ending(visit, opening(visit))


def follow_up(visit: StageRun, request: str) -> str:
    """For a conversation that goes on."""
    return _ending(visit, [request, f"Deal with that. {WHOLE_ANSWER}"])


def follow_up_anew(visit: StageRun, request: str, last_reply: str, feedback: Sequence[str]) -> str:
    """For a CLI that remembers nothing."""
    recap = f"You have worked on this already, and your changes are in place. Your last reply was:\n\n{last_reply}"
    earlier = [sent_back(message) for message in feedback if sent_back(message) != request]
    return _ending(visit, [*opening(visit), *earlier, recap, request, f"Deal with that. {WHOLE_ANSWER}"])


def _ending(visit: StageRun, sections: list[str]) -> str:
    if outputs := visit.settings.outputs:
        schema = json.dumps(outputs.schema, ensure_ascii=False)
        sections = [*sections, f"End your reply with one JSON value that fits this JSON Schema:\n{schema}"]
    return "\n\n".join(section.rstrip("\n") for section in sections) if sections[1:] else sections[0]
