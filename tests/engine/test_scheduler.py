"""The scheduler is told what has ended, and answers with what may start."""

from loomfile.engine.scheduler import Scheduler
from loomfile.model.result import Control, StageResult
from loomfile.model.snapshot import Change, Snapshot
from loomfile.model.status import Status
from tests.spec.support import load_text

DIAMOND = """
    stages:
      top: {run: x}
      left: {needs: top, run: x}
      right: {needs: top, run: x}
      bottom: {needs: [left, right], run: x}
      apart: {run: x}
"""


def finish(scheduler, name, **control):
    files = Snapshot("tree", "commit")
    result = StageResult(name, name, Status.SUCCEEDED, Change.none(files), files, control=Control(**control))
    return scheduler.finish(name, result)


def test_a_stage_starts_the_moment_its_last_need_has_ended(tmp_path):
    scheduler = Scheduler(load_text(tmp_path, DIAMOND).graph)
    assert (scheduler.roots(), sorted(scheduler.finals())) == (["top", "apart"], ["apart", "bottom"])
    started = [finish(scheduler, name) for name in ("top", "right", "apart", "left", "bottom")]
    assert started == [["left", "right"], [], [], ["bottom"], []]


def test_invalidating_a_stage_takes_back_all_that_followed_and_nothing_else(tmp_path):
    scheduler = Scheduler(load_text(tmp_path, DIAMOND).graph)
    for name in ("top", "left", "right", "apart", "bottom"):
        finish(scheduler, name)
    assert scheduler.invalidate(["left"]) == ({"left", "bottom"}, ["left"])
    assert scheduler.ended == {"top", "right", "apart"}
    assert finish(scheduler, "left") == ["bottom"]


def test_a_stage_that_had_not_ended_is_still_waited_for_once(tmp_path):
    scheduler = Scheduler(load_text(tmp_path, DIAMOND).graph)
    finish(scheduler, "top"), finish(scheduler, "left")
    assert scheduler.invalidate(["top"]) == ({"top", "left", "right", "bottom"}, ["top"])
    assert [finish(scheduler, name) for name in ("top", "left", "right")] == [["left", "right"], [], ["bottom"]]


def test_a_rejection_and_an_approval_that_must_ask_again_outdate_stages(tmp_path):
    scheduler, yes = Scheduler(load_text(tmp_path, DIAMOND).graph), frozenset({"top"})
    finish(scheduler, "apart")
    finish(scheduler, "top", cached_approvals=yes)
    finish(scheduler, "left", sends_back="top")
    finish(scheduler, "right", reapprove=yes)
    assert scheduler.outdated_by("apart", frozenset()) == []
    assert scheduler.outdated_by("left", frozenset()) == ["top"]
    assert scheduler.outdated_by("right", frozenset()) == ["right", "top"]
    assert scheduler.outdated_by("right", yes) == []  # that approval is in a graph further out
