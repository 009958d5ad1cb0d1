"""Whether `loom up` continues the last run or starts a new one."""

import pytest

from loomfile.model.digest import digest
from loomfile.model.errors import UsageError
from loomfile.model.status import Status
from loomfile.ops.resume import Options, Variables, choose_variables, decide
from loomfile.state.events import InvocationStarted, RunCreated, RunEnded
from loomfile.state.journal import RunState
from loomfile.state.project import Project
from tests.cache.support import FakeWorkspace, snapshot
from tests.spec.support import load_text


def last_run(status, mode="worktree", **given):
    """A run that began on `a=1`. With the status `running`, its engine has died."""
    files = snapshot("a=1")
    started = InvocationStarted("last", "up", mode, "", files, "a=1", files, "a=1", given, digest(given))
    end = [] if status is Status.RUNNING else [RunEnded(status, result=files, digest="a=1")]
    return RunState("last", [RunCreated("last", list(given)), started, *end])


def decision(tmp_path, last, tree="a=1", mode="worktree", same_vars=True, **options):
    project = Project(tmp_path / "loom.yaml")
    return decide(project, FakeWorkspace(mode, tree), last, Variables({}, {}, same_vars), Options(**options))


@pytest.mark.parametrize(
    ("status", "how", "continues", "base", "note"),
    [
        (Status.SUCCEEDED, {}, False, "a=1", ""),
        (Status.FAILED, {}, True, "a=1", ""),
        (Status.CANCELLED, {}, True, "a=1", ""),
        (Status.FAILED, {"tree": "a=2"}, True, "a=2", "a changed in the checkout, so checks and scripts run again"),
        (Status.WAITING, {"tree": "a=2"}, True, "a=1", "it goes on with the files it began with"),
        (Status.RUNNING, {"tree": "a=2"}, True, "a=2", "checks and scripts run again"),
        (Status.WAITING, {"tree": "a=2", "restart": True}, False, "a=2", "run last is left unfinished"),
        (Status.FAILED, {"force": True}, False, "a=1", "run last is left unfinished"),
        (Status.WAITING, {"same_vars": False}, False, "a=1", "the vars differ"),
        (Status.WAITING, {"mode": "in-place"}, False, "a=1", "the workspace of run last is gone"),
    ],
)
def test_the_last_runs_status_and_what_has_changed(tmp_path, status, how, continues, base, note):
    decided = decision(tmp_path, last_run(status), **how)
    assert (decided.continues is not None, decided.base.tree) == (continues, base)
    assert note in " ".join(decided.notes) and bool(decided.notes) == bool(note)


def test_in_place_an_edit_while_it_waits_is_noted_and_there_is_nothing_to_replace(tmp_path):
    decided = decision(tmp_path, last_run(Status.WAITING, "in-place"), "a=2", "in-place")
    assert decided.continues and decided.edited
    with pytest.raises(UsageError, match="in place nothing is applied"):
        decision(tmp_path, None, mode="in-place", replace=True)


def test_an_unfinished_run_lends_its_vars_and_a_finished_one_does_not(tmp_path):
    pipeline = load_text(tmp_path, "vars: {task: {}}\nstages: {s: {run: x}}")
    failed = last_run(Status.FAILED, task="one")
    assert choose_variables(pipeline, failed, Options(), {}) == ({"task": "one"}, {"task": "one"}, True)
    assert not choose_variables(pipeline, failed, Options(variables={"task": "two"}), {}).as_before
    with pytest.raises(UsageError) as refusal:
        choose_variables(pipeline, last_run(Status.SUCCEEDED, task="one"), Options(), {})
    assert "--var task=one" in refusal.value.hint
