"""Which JSON in a reply, or in a script's output, is the answer."""

from typing import Any

import pytest

from loomfile.spec.outputs import Outputs, from_short_form
from loomfile.spec.replies import read_answer, read_last_value

DONE = from_short_form({"done": "boolean", "note?": "string"})
NAMES = Outputs({"type": "array", "items": {"type": "string"}})
YES, NO = '{"done": true}', '{"done": false}'
PACKAGE = '```json\n{\n  "name": "app",\n  "scripts": {"done": "x"}\n}\n```'


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("reply", "prose"),
    [
        (f" {YES}\n", ""),
        (f"\ufeff{YES}", "\ufeff"),
        (f"All closed.\n{YES}", "All closed."),
        (f"All closed\n  {YES}  \nAsk for more.", "All closed\n\nAsk for more."),
        ('All closed.\n{\n  "done": true\n}\n', "All closed."),
        (f"Done.\n```json\n{YES}\n```\nsee [1].", "Done.\n\nsee [1]."),
        (f"Done.\n~~~\n{YES}\n~~~", "Done."),
        (f"Done.\n```json {YES}```", "Done."),
        (f"Here: ```json {YES} ```", "Here:"),
        (f"1. Result\n   ```json\n   {YES}\n   ```", "1. Result"),
        (f"Done.\n`{YES}`\nBye.", "Done.\n\nBye."),
        (f"Done.\n**`{YES}`**", "Done."),
        (f"My answer: {YES}\n", "My answer:"),
        (f"**Answer:** `{YES}`.", "**Answer:**"),
        (f"- Answer: **{YES}**", "- Answer:"),
        (f'{YES}\nTo repeat:\n```\n{{"note": null, "done":true}}\n```', "To repeat:"),
        (f"Last time I said {NO}, but not now.\n{YES}", f"Last time I said {NO}, but not now."),
        (f"{YES}\nOtherwise I would have said {NO}.", f"Otherwise I would have said {NO}."),
        (f"{YES}\nI did not say\n{NO} this time.", f"I did not say\n{NO} this time."),
        (f"{YES} - all good", "- all good"),
        (f"> {NO}\n\n{YES}", f"> {NO}"),
        (f"{PACKAGE}\n{YES}", PACKAGE),
        (f"{YES}\n{PACKAGE}", PACKAGE),
        (f"{YES}\n```js\n{{name: 'app'}}\n```", "```js\n{name: 'app'}\n```"),
        (f'{{"done": yes}}\nI mean:\n{YES}', '{"done": yes}\nI mean:'),
        (f'if (x) {{ say("hi}} and {{\n{YES}', 'if (x) { say("hi} and {'),
    ],
)
def test_an_answer_and_its_prose(reply: str, prose: str, newline: str) -> None:
    reading = read_answer(reply.replace("\n", newline), DONE)
    assert reading.fault == ""
    assert DONE.fill(reading.value) == {"done": True, "note": None}
    assert reading.prose.replace("\r", "") == prose


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("", "no JSON"),
        ("null", "no JSON"),
        ("No JSON {here}.", "no JSON"),
        (f"I changed this:\n{PACKAGE}\nThat is all.", "no JSON with any of the fields (done, note)"),
        (f"I cannot answer {YES} yet.", "JSON only inside a sentence"),
        (f"I cannot answer `{YES}`", "JSON only inside a sentence"),
        (f"You want: {YES}, which I cannot give.", "JSON only inside a sentence"),
        (f"You want: {YES}\nI cannot give it.", "JSON only inside a sentence"),
        (f"I cannot answer\n{YES} yet.", "JSON only inside a sentence"),
        (f"I cannot answer\n{YES}.", "JSON only inside a sentence"),
        (f"I cannot answer\n`{YES}`\nuntil they are closed.", "JSON only inside a sentence"),
        (f"{YES} would be a lie.", "JSON only inside a sentence"),
        (f"You wrote:\n> {YES}", "JSON only inside a sentence"),
        (f"> Answer: {YES}", "JSON only inside a sentence"),
        (f"> ```json\n> {YES}\n> ```", "JSON only inside a sentence"),
        (f"Choices:\n- {NO}\n* {YES}", "JSON only inside a sentence"),
        (f"```js\ncheck({YES})\n```", "JSON only inside a sentence"),
        (f"```js\nrows = [ // all\n  {YES}\n]\n```", "JSON only inside a sentence"),
        (f"{NO}\n{YES}", 'two different answers, {"done": false, "note": null} and {"done": true, "note": null}'),
        (f"```\n{NO}\n```\nOr rather: {YES}", "two different answers"),
        (f'{{"done": 1}}\n{YES}', "two different answers"),
        (f"My answer: {NO}\n\nOnce it is fixed, I would say:\n{YES}", "two different answers"),
        (f"{YES}\n\nOn reflection my answer is {NO}", "two different answers"),
        (f"{YES}\nCorrection: {NO}\nSorry.", "two different answers"),
        (f"{YES}\n\n{NO} is what I meant.", "two different answers"),
        ('{"done": false, "done": true}', "malformed JSON (`done` is given twice"),
        ('{"done": NaN}', "malformed JSON"),
        (f'{YES}\nNo, wait.\n{{"done": false,}}', "malformed JSON"),
        (f'{YES}\n```json\n{{"done": false, "note": "two are', "malformed JSON (it is cut short"),
        (f"{YES}\nRather: {{'done': False}}", "malformed JSON"),
        (f'{YES}\n{{\n  "why": "a "b"",\n  "done": false\n}}', "malformed JSON"),
    ],
)
def test_a_miss_says_what_the_reply_held(reply: str, fault: str, newline: str) -> None:
    reading = read_answer(reply.replace("\n", newline), DONE)
    assert reading.value is None
    assert reading.fault.startswith(fault)


def test_a_last_value_with_no_known_field_is_left_to_the_schema() -> None:
    assert read_answer('Done.\n{"finished": true}', DONE).value == {"finished": True}
    assert read_answer(f"Done.\n[\n{YES}\n]", DONE).value == [{"done": True}]
    assert read_answer("Nothing to note.\n{}", from_short_form({"note?": "string"})) == ({}, "Nothing to note.", "")


def test_lists() -> None:
    assert read_answer('See [1].\n["a"]\n- [ ] more\n\n[1] A book', NAMES).value == ["a"]
    assert read_answer(f"{PACKAGE}\nFound: []", NAMES).value == []
    assert read_answer('["a"]\nRather:\n["a", "b",]', NAMES).fault.startswith("malformed JSON")
    assert read_answer('["a"]\n["b"]', NAMES).fault == 'two different answers, ["a"] and ["b"]'


def test_fields_are_found_behind_references() -> None:
    defined = {"a": {"anyOf": [DONE.schema, {"$ref": "#/$defs/a"}]}}
    assert read_answer(f"{YES}\n{PACKAGE}", Outputs({"$ref": "#/$defs/a", "$defs": defined})).value == {"done": True}
    rows = Outputs({"type": "array", "items": DONE.schema})
    assert read_answer(f'[{YES}]\nIn these files:\n["a.py"]', rows).value == [{"done": True}]


@pytest.mark.parametrize(
    ("printed", "value"),
    [
        (f"[INFO] building\n{YES}\ndone", {"done": True}),
        (f'{{"level": "info"}}\n{{"level": "info", "done": 3}}\n{YES}\n{{"level": "debug"}}', {"done": True}),
        (f"result: {YES}", {"done": True}),
        (f"{NO}\nexpected {YES}", {"done": False}),
        (f"{NO}\n{YES}", None),
        (f"expected {YES} but it crashed", None),
    ],
)
def test_a_script_may_log_around_its_result(printed: str, value: Any) -> None:
    assert read_answer(printed, DONE, from_script=True).value == value


def test_with_no_fields_declared_a_scripts_last_value_counts() -> None:
    assert read_answer('{"step": 1}\n{"step": 2}', Outputs({"type": "object"}), from_script=True).value == {"step": 2}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (' {"a": 1}\n', ({"a": 1}, "", "")),
        ('Done.\n```json\n{"a": {"b": "}"}}\n```\nSee [1].', ({"a": {"b": "}"}}, "Done.\n\nSee [1].", "")),
        ('First {"a": 1}, then `{"a": 2}`', ({"a": 2}, 'First {"a": 1}, then `\n\n`', "")),
        ('{"a": NaN}', (None, '{"a": NaN}', "no JSON")),
    ],
)
def test_the_reading_of_version_1(reply: str, expected: Any) -> None:
    assert read_last_value(reply, DONE) == expected


@pytest.mark.parametrize("outputs", [DONE, NAMES], ids=["object", "list"])
@pytest.mark.parametrize(
    "unit",
    ["{", '{"a":', '{"', "{ x", "{,}", '{"\\', "{ " + " " * 50, "[", "[x\n", "{a:\n", "{} ", "{}\n\n", "`", "a", " "],
)
def test_a_long_reply_of_near_json_has_no_answer(unit: str, outputs: Outputs) -> None:
    assert read_answer("{a: " + unit * 30_000 + "x", outputs).value is None


def test_many_equal_answers_are_one() -> None:
    assert read_answer(f"```json\n{YES}\n```\n" * 30_000, DONE) == ({"done": True}, "", "")
