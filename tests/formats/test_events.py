"""Typed events keep the stored form of the journal."""

import json

import pytest

from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Status
from loomfile.state import events
from loomfile.state.journal import RunState
from loomfile.state.log import read_log
from tests.formats.recordings import unpack

SNAPSHOT = Snapshot("tree", "commit")


def test_every_field_of_every_event_has_a_stored_name():
    for kind in events.Event.__args__:
        form = events._FORMATS[kind]
        assert sorted(form.fields) == sorted(kind._fields)
        assert len(form.readers) == len(kind._fields)


@pytest.mark.parametrize("mode", ["worktree", "in-place", "in-place-in-git"])
def test_the_events_of_version_1_are_written_back_as_they_were_read(mode, tmp_path):
    journals = list(unpack(1, mode, tmp_path).rglob("journal.jsonl"))
    assert journals
    for record in (record for journal in journals for record in read_log(journal)):
        written = json.loads(json.dumps(events.to_json(events.from_json(record))))
        if record["event"] == "up":
            assert written.pop("replaces") is False  # added since, and always written
        assert written == record


def test_unknown_events_and_fields_are_ignored():
    records = [{"event": "later", "time": 1}, {"event": "notice", "time": 2, "message": "hello", "later": True}]
    assert list(events.parse_events(records)) == [events.Notice("hello", time=2)]


@pytest.mark.parametrize(
    ("event", "stored"),
    [
        (events.Notice("hello"), {"event": "notice", "message": "hello"}),
        (events.RunEnded(Status.FAILED, hint=""), {"event": "end", "status": "failed", "hint": ""}),
        (
            events.StageChanged("a", Status.RUNNING, item_count=0),
            {"event": "stage", "stage": "a", "status": "running", "items": 0},
        ),
        (
            events.StageEnded("a", Status.SUCCEEDED, "id", Change.none(SNAPSHOT), exit_code=0),
            {
                "event": "result",
                "stage": "a",
                "status": "succeeded",
                "id": "id",
                "change": {"before": {"tree": "tree", "commit": "commit"}},
                "exit_code": 0,
            },
        ),
    ],
)
def test_only_some_empty_fields_are_stored(event, stored):
    assert events.to_json(event) == stored


def test_cancelling_a_run_closes_its_questions_and_keeps_what_they_showed():
    ask = events.Asked("id", "review", "review", "why", "Ship it?", base_tree="base", snapshot=SNAPSHOT)
    state = RunState("run", [events.StagesDeclared("", ["review", "ship"]), ask, events.RunEnded(Status.CANCELLED)])
    assert not state.open_asks
    assert [stage.status for stage in state.stages.values()] == [Status.CANCELLED, Status.PENDING]
    assert state.stages["review"].snapshots() == [SNAPSHOT]
