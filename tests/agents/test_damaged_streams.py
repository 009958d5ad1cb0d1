"""No junk or truncation crashes a reader or passes for success."""

import json

from hypothesis import given
from hypothesis import strategies as st

from loomfile.agents.registry import builtin
from loomfile.model.usage import Usage
from tests.agents.recordings import STREAMS, line, lines, read
from tests.fuzzing import examples

seeded = examples(300)
CASES = sorted((path.parent.name, path.stem) for path in STREAMS.glob("*/*.jsonl") if path.stat().st_size)
FAILING = {"auth-error", "rate-limit", "server-error", "max-turns", "interrupted", "ended-by-refusal"}

cases = st.sampled_from(CASES)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.just(10**400),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)
junk = st.one_of(
    st.binary(),
    values.map(line),
    values.map(lambda value: line({"type": "novel", "subtype": value, "message": value})),
    st.sampled_from([b"[" * 100_000, b"9" * 5_000, b'{"type":"result"', b"\xff\xfe{\x00"]),
)


def places(value):
    """Every (container, key) in a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


@seeded
@given(cases, st.lists(st.tuples(st.integers(0, 15), junk), max_size=5))
def test_junk_lines_change_nothing(case, insertions):
    stream = lines(*case)
    expected = read(case[0], stream)
    for position, each in insertions:
        stream.insert(position, each)
    assert read(case[0], stream) == expected
    assert (expected.failure is not None) == (case[1] in FAILING)


@seeded
@given(cases, st.data())
def test_a_stream_cut_short_is_a_failure(case, data):
    whole = b"".join(lines(*case)).rstrip()
    cut = whole[: data.draw(st.integers(0, len(whole) - 1))]
    reply = read(case[0], cut.splitlines(keepends=True))
    assert reply.failure and reply.error and reply.hint


def test_a_stream_cut_between_any_two_lines_is_a_failure():
    for cli, case in CASES:
        stream = lines(cli, case)
        assert all(read(cli, stream[:count]).failure for count in range(len(stream)))


@seeded
@given(cases, st.data())
def test_a_field_of_another_shape_is_survived(case, data):
    events = [json.loads(each) for each in lines(*case)]
    for _ in range(10):
        container, key = data.draw(st.sampled_from(places(events)))
        container[key] = data.draw(values)
    reader = builtin(case[0]).reader(Usage(1, 1))
    assert all(seen.isprintable() for event in events for seen in reader.feed(line(event)))
    reply = reader.finish(0, "")
    assert isinstance(reply.text, str)
    assert all(count is None or count >= 0 for count in reply.usage)
    assert reply.failure or case[1] not in FAILING
