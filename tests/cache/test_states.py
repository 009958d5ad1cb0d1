"""A job's state follows the table of moves, in memory and when the log is read again."""

from itertools import product
from pathlib import Path

import pytest

from loomfile.cache.states import TRANSITIONS, IllegalMove, JobState, Move, judged_by, make_move, state_of
from loomfile.state.store import JobStore
from tests.cache.support import job

WAY_TO = {
    JobState.RUNNING: [],
    JobState.RECORDED: [Move.RECORD],
    JobState.PASSED: [Move.RECORD, Move.PASS],
    JobState.FAILED: [Move.RECORD, Move.FAIL],
    JobState.REOPENED: [Move.RECORD, Move.PASS, Move.REOPEN],
    JobState.RETIRED: [Move.RECORD, Move.RETIRE],
}


@pytest.mark.parametrize(("state", "move"), list(product(JobState, Move)))
def test_a_move_leads_where_the_table_says_or_raises(tmp_path, state, move):
    store, one = JobStore(tmp_path / "results.jsonl", writable=True), job()
    for step in WAY_TO[state]:
        make_move(store, one, step)
    assert state_of(store, one) is state
    if move in TRANSITIONS[state]:
        make_move(store, one, move)
    else:
        with pytest.raises(IllegalMove):
            make_move(store, one, move)
    store.close()
    assert state_of(store, one) is state_of(JobStore(store.path), one) is TRANSITIONS[state].get(move, state)


def test_a_verdict_keeps_the_digest_of_its_checks(tmp_path):
    store, one = JobStore(tmp_path / "results.jsonl"), job()
    seen = []
    for move, checks in [(Move.RECORD, ""), (Move.FAIL, "first"), (Move.PASS, "second"), (Move.REOPEN, "")]:
        make_move(store, one, move, checks)
        seen.append(judged_by(store, one))
    assert seen == ["", "first", "second", ""]


def test_the_manual_draws_this_table():
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    drawn = {line.strip() for line in manual.partition("stateDiagram-v2")[2].partition("```")[0].splitlines()}
    moves = [(old, move, new) for old, row in TRANSITIONS.items() for move, new in row.items() if new is not old]
    assert drawn - {""} == {f"{old.name} --> {new.name}: {move.value}" for old, move, new in moves}
