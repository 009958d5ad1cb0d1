"""What the approvers' reactions and replies add up to. It fails closed: any no outweighs every yes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from loomfile.state.answers import Answer
from loomfile.state.events import Asked

_YES = ("yes", "y", "approve", "approved", "lgtm", "同意", "批准")
_NO = re.compile(r"(?:(?:no|n|reject|rejected)(?![\w'/-])|拒绝|不同意)[\s:,.!：，。！–—-]*(.*)", re.I | re.S)
_STOP = re.compile(r"stop\b[.!]*(.*)", re.I | re.S)


class Signal(NamedTuple):
    person: str
    text: str = ""  # of a reply
    thumb: bool | None = None  # of a reaction: up or down


class Reading(NamedTuple):
    answer: Answer | None = None  # by the person's id
    lacking: str = ""  # why what was said is not an answer yet


def read_signals(ask: Asked, signals: Sequence[Signal]) -> Reading:
    choices = ask.choices
    replies = [signal for signal in signals if signal.text]
    against = [signal.person for signal in signals if signal.thumb is False]
    thumbs_up = [signal.person for signal in signals if signal.thumb]
    if ask.from_inside and not choices and not against:
        if replies:
            return Reading(Answer(True, replies[0].text, by=replies[0].person))
        return Reading(lacking="A reaction does not answer this. Reply in words." if thumbs_up else "")

    passes: dict[str, Answer] = {}  # a person's last one counts
    remarks: list[Signal] = []
    for reply in replies:
        if answer := _passing(reply, choices):
            passes[reply.person] = answer
        elif stop := _STOP.fullmatch(reply.text):  # alone it is final; "stop using tabs" is a reason
            return Reading(Answer(False, reply.text if stop[1] else "", by=reply.person))
        elif no := _NO.fullmatch(reply.text):
            against.append(reply.person)
            remarks.append(reply._replace(text=no[1]))
        else:
            remarks.append(reply)
    if against:
        return _rejection(ask, against, remarks)
    if len({answer.choice for answer in passes.values()}) > 1:
        return Reading(lacking="The approvers chose differently. Reply again with the same choice.")
    if passes:
        return Reading(next(iter(passes.values())))
    if thumbs_up and choices:
        return Reading(lacking="A reaction does not answer this. Reply with one of the choices.")
    return Reading(Answer(True, by=thumbs_up[0]) if thumbs_up else None)


def _passing(reply: Signal, choices: Sequence[str]) -> Answer | None:
    """Returns the yes in a reply: the word alone, or with a note after a colon. "yes, but not today" is none."""
    for word in sorted(choices or _YES, key=len, reverse=True):
        if said := re.fullmatch(rf"{re.escape(word)}(?:[.!。！]*|\s*[:：]\s*(.*))", reply.text, re.I | re.S):
            return Answer(True, said[1] or "", word if choices else None, reply.person)
    return None


def _rejection(ask: Asked, against: Sequence[str], remarks: Sequence[Signal]) -> Reading:
    reasons = [remark for remark in remarks if remark.text and remark.person in against]
    if reasons:
        return Reading(Answer(False, "\n".join(reason.text for reason in reasons), by=reasons[0].person))
    if ask.revise:  # with no message it would end the run, and the reason is probably being typed
        return Reading(lacking=f"{against[0]} said no. Reply with what to change, or with stop to reject it for good.")
    return Reading(Answer(False, by=against[0]))
