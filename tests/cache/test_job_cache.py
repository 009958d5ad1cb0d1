"""What the cache reuses, and the reason that it gives when it does not."""

import pytest

from loomfile.cache.environment import Environment
from loomfile.cache.file_rules import FileInputs, InPlaceRules, WorktreeRules
from loomfile.cache.job_cache import JobCache, JobSpec, Origin, Policy
from loomfile.cache.states import JobState, Move
from loomfile.model.status import Mode, Reason
from loomfile.state.store import JobStore
from tests.cache.support import FakeWorkspace, job, snapshot


@pytest.fixture
def cache_of(tmp_path):
    """Makes the cache of the run `new`, whose log holds these jobs."""

    def make(*jobs, rules=WorktreeRules, **policy):
        store = JobStore(tmp_path / "results.jsonl")
        for one in jobs:
            store.add(one)
        environment = Environment(tmp_path, {}, (), record=False)
        return JobCache(rules(store, FakeWorkspace()), environment, Policy("new", **policy))

    return make


def look(cache, kind="agent", key=None, tree="a=1", reads=None, **fields):
    """Returns the id of the job that is found, and the reason."""
    found = cache.lookup(JobSpec(kind, "s", "s", key or {"prompt": "p"}, FileInputs(snapshot(tree), reads), **fields))
    return found.job and found.job.id, found.why


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({}, ("old/1", "")),
        ({"key": {"prompt": "q"}}, (None, "prompt changed")),
        ({"key": {"prompt": "p", "need:x": "1"}}, (None, "its needs changed (x)")),
        ({"tree": "a=2"}, (None, "a changed")),
        ({"tree": "a=1 b=1", "reads": ("a",)}, ("old/1", "")),
        ({"mode": Mode.FRESH}, (None, "asked for by name")),
        ({"uncached": "cache is off"}, (None, "cache is off")),
    ],
)
def test_a_hit_or_the_reason_for_a_miss(cache_of, wanted, expected):
    assert look(cache_of(job()), **wanted) == expected


def test_an_empty_cache_and_force(cache_of):
    assert look(cache_of()) == (None, "it has not run before")
    assert look(cache_of(job(), force=True)) == (None, "--force")
    assert look(cache_of(job("new/1"), force=True)) == ("new/1", "")


@pytest.mark.parametrize(
    ("kind", "rules", "found"),
    [("agent", WorktreeRules, "old/1"), ("shell", WorktreeRules, None), ("agent", InPlaceRules, None)],
)
def test_only_an_agent_in_a_worktree_gets_a_job_back_that_is_not_its_latest(cache_of, kind, rules, found):
    cache = cache_of(job("old/1", kind), job("old/2", kind, {"prompt": "q"}), rules=rules)
    assert look(cache, kind)[0] == found


def test_keep_passes_over_changed_files_for_agents_alone(cache_of):
    assert look(cache_of(job(), keep=True), tree="a=2") == ("old/1", "")
    assert look(cache_of(job(), keep=True), key={"prompt": "q"})[0] is None
    assert look(cache_of(job(kind="shell"), keep=True), "shell", tree="a=2")[0] is None


@pytest.mark.parametrize(("kind", "found"), [("agent", "old/1"), ("verify", None)])
def test_a_stale_job_is_taken_for_a_need_if_it_once_passed_but_never_a_check(cache_of, kind, found):
    cache = cache_of(one := job(kind=kind))
    if kind == "agent":
        assert look(cache, tree="a=2", mode=Mode.RECORDED) == (None, "a changed")
        cache.move(one, Move.PASS)
    assert look(cache, kind, tree="a=2", mode=Mode.RECORDED) == (found, "a changed")


@pytest.mark.parametrize(
    ("outcome", "tolerated", "is_reused"),
    [
        ({"reason": Reason.EXIT, "exit_code": 1}, False, False),
        ({"reason": Reason.EXIT, "exit_code": 1}, True, True),
        ({"reason": Reason.EXIT, "exit_code": 127}, True, False),
        ({"reason": Reason.TIMEOUT}, True, False),
        ({"reason": Reason.CANCELLED}, True, False),
    ],
)
def test_a_reported_failure_is_reused_only_as_a_tolerated_verdict(cache_of, outcome, tolerated, is_reused):
    cache = cache_of(one := job(kind="shell", **outcome))
    cache.move(one, Move.FAIL)
    assert (look(cache, "shell", tolerated=tolerated)[0] is not None) == is_reused


def test_a_failure_of_this_run_is_found_until_it_has_been_reported(cache_of):
    cache = cache_of(one := job("new/1", "shell", reason=Reason.EXIT))
    assert look(cache, "shell")[0] == "new/1"
    cache.move(one, Move.FAIL)
    assert look(cache, "shell") == (None, "it failed last time (exit)")


def test_a_stage_asked_for_by_name_runs_once(cache_of):
    cache = cache_of()
    cache.record(job("new/1"))
    assert look(cache, mode=Mode.FRESH)[0] == "new/1"
    cache.add_origin(["new/1"], Origin.ADOPTED)
    assert look(cache, mode=Mode.FRESH)[0] is None
    cache.add_origin(["new/1"], Origin.SAME_COMMAND)
    assert look(cache, mode=Mode.FRESH)[0] == "new/1"


def test_the_environment_counts_only_in_a_new_run(cache_of):
    script, key = job(kind="shell", key={"run": "x", "secrets": "1"}), {"run": "x", "secrets": "2"}
    assert look(cache_of(script), "shell", key) == (None, "a secret that it may use changed")
    assert look(cache_of(script, of_this_run={"old/1"}), "shell", key) == ("old/1", "")


def test_in_place_a_job_is_current_on_the_files_that_its_run_left(cache_of):
    cache = cache_of(one := job(), rules=InPlaceRules)
    assert look(cache, tree="a=2")[0] is None
    cache.use(one)
    cache.finish(snapshot("a=2"), is_whole=True)
    later = JobCache(InPlaceRules(cache.store, FakeWorkspace()), cache.environment, Policy("later"))
    assert [look(later, tree=tree)[0] for tree in ("a=2", "a=1")] == ["old/1", None]


def test_scripts_of_items_that_left_the_list_are_retired(cache_of):
    first, second = (job(f"old/{n}", "shell")._replace(instance_id=f"each[{n}].deploy") for n in (1, 2))
    cache = cache_of(first, second)
    cache.retire_items("each", {"each[2]"})
    assert [cache.state(one) for one in (first, second)] == [JobState.RETIRED, JobState.RECORDED]
