"""Finding a stage's answer, a JSON value, in an agent's reply or in what a script printed.

An agent may mention a value without giving it ("I cannot answer {...} yet"), so where the value stands decides
whether it is an answer. All of this takes time linear in the text.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from loomfile.model.secrets import MASK
from loomfile.spec.outputs import Outputs

_OBJECT = r'\{(?=\s*["}])'
_NEAR_OBJECT = r"\{(?=\s*['“]?[\w-]+['”]?\s*:)"  # as Python or JavaScript writes one
_LIST = r"\["
_LIST_OF_OBJECTS = r"\[(?=\s*\{)"
_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
_TOKEN = re.compile(rf"\s*(?:([\[{{])|([\]}}])|{_STRING}|[-+.,:0-9eE]+|true|false|null)")
_OPENING_FENCE = re.compile(r"(`{3,}|~{3,})[\w ]*\Z")

_MARKUP = "*_`"  # Markdown's bold, italics and inline code
_LINE_START = re.compile(r"[ \t\ufeff]*+(?:(?:`{3,}+|~{3,}+)\w*+[ \t]*+|[*_`]*+)")
_LINE_END = re.compile(r"[ \t*_`~]*+(?:[\r\n]|\Z)")
_SENTENCE_END = re.compile(r"[ \t*_`~.]*+(?:[\r\n]|\Z)")
_TEXT_END = re.compile(r"[\s*_`~.]*+\Z")
_BARE_END = re.compile(r"[\s*_`~]*+\Z")
_REMARK = re.compile(r"[*_`]*+[ \t]++(?:[-–—#(]|//|[A-Z])")  # a new sentence or a comment, after a value
_LOWER_CASE_LINE = re.compile(r"[ \t\r*_`]*+\n[ \t]*+[a-z]")
_MORE_ELEMENTS = re.compile(r"\s*+[,\]}]")
_PARAGRAPH_END = re.compile(r"\n[ \t\r]*+(?:\n|```|~~~)|\Z")
_KEY = re.compile(r"(?<![\w-])([\w-]++)[\"'”]?\s*+:")
_LIST_START = re.compile(r"\[\s*+[\"'{]")
_UNCLOSED = "it is cut short, or holds a comment, a stray quote or text that is not in double quotes"


class Reading(NamedTuple):
    """The answer that was found in a text, or why there is none."""

    value: Any  # None if there is a fault
    prose: str  # the text less its answers
    fault: str = ""  # what the text holds in place of one answer, such as "no JSON"


class _Span(NamedTuple):
    """A part of the text that is JSON, or begins like it."""

    start: int
    end: int
    value: Any  # None if it is malformed
    error: str
    is_answer: bool  # by where it stands
    may_be_answer: bool  # set apart from the prose, though not clearly enough


def read_answer(text: str, outputs: Outputs, *, from_script: bool = False) -> Reading:
    """Returns the one answer in the text, or why there is none. The caller checks it against the schema."""
    whole, _ = _parse(text)
    if whole is not None:
        return Reading(whole, "")
    spans = list(_spans(text, outputs, from_script))
    well_formed = [span for span in spans if span.value is not None]
    answers = [span for span in well_formed if span.is_answer and outputs.resembles(span.value)]
    if not answers:
        # A value that ends the text was meant as the answer, and the schema can say best what it lacks.
        answers = [span for span in well_formed[-1:] if span.is_answer and _TEXT_END.match(text, span.end)]
    prose = _without(text, answers)

    later = [span for span in spans if not answers or span.start > answers[-1].start]
    if malformed := _malformed_answer(text, later, outputs):
        return Reading(None, prose, f"malformed JSON ({malformed.error})")
    if not answers:
        return Reading(None, prose, _why_none(well_formed, outputs))

    value = answers[-1].value
    others = _other_results(answers, outputs) if from_script else _other_answers(text, answers, spans, outputs)
    shown = _canonical(value, outputs)
    for other in others:
        if (other_shown := _canonical(other, outputs)) != shown:
            return Reading(None, prose, f"two different answers, {_short(other_shown)} and {_short(shown)}")
    return Reading(value, prose)


def read_last_value(text: str, outputs: Outputs) -> Reading:
    """Returns the last JSON value, wherever it stands. Version 1 read replies so, and its prose is in keys."""
    with suppress(ValueError, RecursionError):
        whole = json.loads(text, parse_constant=int)  # int() refuses NaN and Infinity
        return Reading(whole, "", "no JSON" if whole is None else "")
    kind = outputs.schema.get("type")
    opener = _LIST if kind == "array" else _OBJECT if kind == "object" else f"{_LIST}|{_OBJECT}"
    for start, end, closed in reversed(list(_bracketed(text, opener))):
        if closed:
            with suppress(ValueError, RecursionError):
                value = json.loads(text[start:end])
                return Reading(value, _paragraphs(_less_fence(text[:start], text[end:])))
    return Reading(None, text, "no JSON")


def _other_answers(text: str, answers: Sequence[_Span], spans: Sequence[_Span], outputs: Outputs) -> list[Any]:
    """Returns the values with which an agent's last answer must agree: any that stands apart, or ends the reply."""
    doubtful = [span.value for span in spans if span.may_be_answer or _BARE_END.match(text, span.end)]
    objects = [value for value in doubtful if isinstance(value, dict) and outputs.resembles(value)]
    return [span.value for span in answers[:-1]] + objects


def _other_results(answers: Sequence[_Span], outputs: Outputs) -> list[Any]:
    """Returns the values with which a script's last one must agree. The rest are lines of its log."""
    if not outputs.field_names:
        return []  # nothing tells a result from a log line
    return [span.value for span in answers[:-1] if not outputs.problems(span.value)]


def _malformed_answer(text: str, spans: Sequence[_Span], outputs: Outputs) -> _Span | None:
    """Returns the first span that was meant as an answer and is not JSON."""
    searched = 0
    for span in spans:
        if not span.error or not span.may_be_answer or span.start < searched:
            continue
        if text[span.start] == "[":
            if outputs.allows("array") and _LIST_START.match(text, span.start):
                return span
        elif outputs.allows("object"):
            paragraph_end = _PARAGRAPH_END.search(text, span.end)
            assert paragraph_end
            searched = paragraph_end.start()
            if outputs.resembles(dict.fromkeys(_KEY.findall(text, span.start, searched))):
                return span
    return None


def _why_none(spans: Sequence[_Span], outputs: Outputs) -> str:
    if any(outputs.resembles(span.value) for span in spans):
        return "JSON only inside a sentence, a list item or a quotation"
    if spans and outputs.field_names:
        return f"no JSON with any of the fields ({', '.join(outputs.field_names)})"
    return "no JSON"


def _canonical(value: Any, outputs: Outputs) -> str:
    """Returns a text to compare: in Python, True equals 1."""
    with suppress(RecursionError):
        return json.dumps(outputs.fill(value), sort_keys=True, ensure_ascii=False)
    return "a value that is nested too deeply"


def _short(shown: str) -> str:
    masked = MASK(shown)
    return masked if len(masked) <= 200 else f"{masked[:200]}…"


def _spans(text: str, outputs: Outputs, from_script: bool) -> Iterator[_Span]:
    # Prose and logs are full of `[1]`, so any list counts only where one may be wanted.
    lists = _LIST if outputs.allows("array") else _LIST_OF_OBJECTS
    last_start, quoted = 0, False
    for start, end, closed in _bracketed(text, f"{lists}|{_OBJECT}|{_NEAR_OBJECT}"):
        # Looking back no further than the last span keeps this linear.
        before = text[last_start:start]
        above, newline, line = before.rpartition("\n")
        first_on_line = bool(newline) or not last_start
        if first_on_line:
            quoted = line.lstrip().startswith(">")
        last_start = start

        starts_line = first_on_line and bool(_LINE_START.fullmatch(line))
        after_colon = not quoted and _follows_colon(before)
        last_above = above.removesuffix("\r").rstrip(" \t")[-1:]
        mid_sentence = not from_script and (last_above.isalnum() or last_above == ",")
        value, error = _parse(text[start:end]) if closed else (None, _UNCLOSED)
        if error:
            yield _Span(start, end, None, error, False, starts_line or after_colon)
            continue

        wrapped = mid_sentence and _LOWER_CASE_LINE.match(text, end)
        ends_line = _LINE_END.match(text, end) or (not mid_sentence and text[start] == "{" and _REMARK.match(text, end))
        alone = starts_line and ends_line and not wrapped and not _MORE_ELEMENTS.match(text, end)
        is_answer = alone or (after_colon and _TEXT_END.match(text, end))
        may_be_answer = (starts_line and not mid_sentence) or (after_colon and _SENTENCE_END.match(text, end))
        yield _Span(start, end, value, "", bool(is_answer), bool(may_be_answer))


def _follows_colon(before: str) -> bool:
    return before.removesuffix("json ").rstrip(f"{_MARKUP} \t\r\n").endswith((":", "："))


def _bracketed(text: str, opener: str) -> Iterator[tuple[int, int, bool]]:
    """Yields each outermost run of JSON's tokens: its start, its end, and whether its brackets closed."""
    search = re.compile(opener).search
    position = 0
    while found := search(text, position):
        position, depth = found.start(), 0
        while token := _TOKEN.match(text, position):
            position = token.end()
            depth += bool(token[1]) - bool(token[2])
            if depth == 0:
                break
        yield found.start(), position, depth == 0


def _parse(text: str) -> tuple[Any, str]:
    """Returns the value, or None and what is wrong."""
    try:
        return json.loads(text, parse_constant=int, object_pairs_hook=_object), ""  # int() refuses NaN and Infinity
    except RecursionError:
        return None, "it is nested too deeply"
    except ValueError as error:
        return None, MASK(str(error))[:200]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) != value:
            raise ValueError(f"`{name}` is given twice, with different values")
    return fields


def _without(text: str, answers: Sequence[_Span]) -> str:
    """Returns the text less the answers, and less the fence or markup around each."""
    if not answers:
        return text
    starts = [0, *(span.end for span in answers)]
    ends = [*(span.start for span in answers), len(text)]
    parts = [text[start:end] for start, end in zip(starts, ends, strict=True)]
    for index in range(len(answers)):
        before, after = _less_fence(parts[index], parts[index + 1])
        closing = after[: len(after) - len(after.lstrip(_MARKUP))]
        if closing and before.endswith(closing[::-1]):
            before, after = before[: -len(closing)], after[len(closing) :]
        parts[index : index + 2] = before, after
    if parts[-1].strip() == ".":
        parts.pop()
    return _paragraphs(parts)


def _less_fence(before: str, after: str) -> tuple[str, str]:
    before, after = before.rstrip(), after.lstrip()
    fence = _OPENING_FENCE.search(before, max(0, len(before) - 40))
    if fence and after.startswith(fence[1]):
        return before[: fence.start()], after[len(fence[1]) :]
    return before, after


def _paragraphs(parts: Sequence[str]) -> str:
    return "\n\n".join(part.strip() for part in parts if part.strip())
