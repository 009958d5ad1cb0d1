"""Today's loom opens what the release with format version 1 wrote, and calls no finished agent again.

`record.py` made the fixtures, with the loom of commit c02bad7. If a test here fails, change the code, not them.
"""

import shutil

import pytest

from tests.e2e.project import LOOM
from tests.formats.recordings import field_names, records, restored, stored_documents, unpack, without_state
from tests.formats.scenario import MODES, SECRETS, empty_project, play

STATES = ("waiting", "failed", "finished")
EXPORTED = [(mode, state) for mode in MODES for state in STATES]
RECORDED = [*EXPORTED, ("worktree", "applied")]
RUN_STATUS = {"waiting": "waiting", "failed": "failed", "finished": "succeeded", "applied": "succeeded"}

AGENTS_BEFORE_THE_GATE = [
    *("design", "build", "translate[0]", "translate[1]", "polish.write", "polish.judge", "manual.draft"),
    *("review", "changelog"),
]
OTHERS_BEFORE_THE_GATE = ["facts", "translate", "polish", "manual", "package", "tests", "log"]
FILES_BEFORE_THE_GATE = {
    "CHANGES.md": "second\n",
    "MANUAL.md": "Cart\n",
    "notes.txt": "round 1\nround 2\n",
    "src/cart.txt": "cart\n",
    "src/de.txt": "de\n",
    "src/fr.txt": "fr\n",
}
FILES_AT_THE_END = FILES_BEFORE_THE_GATE | {"NEWS.md": "shipped\n"}
USAGE = {"input_tokens": 80, "output_tokens": 20, "cached_tokens": 10, "usd": 0.25}


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    return {mode: unpack(1, mode, tmp_path_factory.mktemp(mode)) for mode in MODES}


@pytest.fixture
def project(recordings, mode, state, tmp_path, tools):
    return restored(recordings[mode] / state, tmp_path.resolve(), tools)


def statuses_when(state):
    statuses = dict.fromkeys(AGENTS_BEFORE_THE_GATE + OTHERS_BEFORE_THE_GATE, "succeeded")
    if state == "waiting":
        return statuses | {"sign-off": "waiting"} | dict.fromkeys(("hopeless", "deploy", "announce", "tidy"), "pending")
    statuses |= {"sign-off": "succeeded", "hopeless": "failed", "hopeless.probe": "failed", "tidy": "succeeded"}
    if state == "failed":
        return statuses | {"deploy": "failed", "announce": "blocked"}
    return statuses | {"deploy": "succeeded", "announce": "succeeded"}


def finish(project, state):
    """Take the run to its end. Only the agent that had not run is called."""
    if state == "waiting":
        project.loom("approve", "sign-off", "--choice", "staging", "-m", "Go ahead.")
    project.loom("up")
    assert project.new_calls() == (["announce"] if state in ("waiting", "failed") else [])
    assert project.statuses() == statuses_when("finished")


def assert_holds_the_result(project):
    assert {name: project.read(name) for name in FILES_AT_THE_END} == FILES_AT_THE_END
    project.loom("check")


@pytest.mark.parametrize(("mode", "state"), RECORDED)
def test_the_run_reads_as_it_was_recorded(project, mode, state):
    status = project.json("status")
    assert (status["status"], status["usage"]) == (RUN_STATUS[state], USAGE)
    assert {name: stage["status"] for name, stage in status["stages"].items()} == statuses_when(state)

    [run] = project.json("history")["runs"]
    assert (run["run"], run["status"], run["usage"]) == (status["run"], RUN_STATUS[state], USAGE)

    heading = project.loom("report").stdout.splitlines()[0]
    assert "`shop`" in heading and RUN_STATUS[state] in heading

    if state != "applied":
        expected = FILES_AT_THE_END if state == "finished" else FILES_BEFORE_THE_GATE
        assert project.json("diff")["files"] == sorted(expected)

    is_the_result = state == "applied" or (state == "finished" and mode != "worktree")
    assert project.json("check", code=0 if is_the_result else 1)["ok"] == is_the_result


@pytest.mark.parametrize(("mode", "state"), [("worktree", "waiting"), ("in-place", "waiting")])
def test_each_stage_reads_as_it_was_recorded(project, mode):
    design = project.show("design")
    assert (design["text"], design["cli"], design["model"], design["usage"]) == ("designed", "priced", "large", USAGE)
    review = project.show("review")
    assert (review["text"], review["outputs"]) == ("The verdict is\n\nI think.", {"verdict": "pass"})
    item = project.show("translate[1]")
    assert (item["text"], item["files"]) == ("translated fr", ["src/fr.txt"])
    package = project.show("package")
    assert package["text"].splitlines()[:2000] == [str(number) for number in range(1, 2001)]
    assert (package["handoff"], package["artifacts"]) == ("packaged", ["dist/shop.whl"])
    gate = project.show("sign-off")
    assert (gate["question"], gate["choices"]) == ("Ship it?", ["staging", "production"])

    project.loom("show", "package", "--artifacts", project.outside)
    assert (project.outside / "dist/shop.whl").read_text() == "wheel\n"
    assert "+round 1\n+round 2\n" in project.loom("diff", "polish").stdout
    assert "+second\n" in project.loom("diff", "changelog").stdout

    # Without the variables, only the stored fingerprints can mask the prompt.
    for name in SECRETS:
        del project.env[name]
    jobs = project.json("logs", "build")["jobs"]
    assert [job["kind"] for job in jobs] == ["agent", "verify", "agent", "verify"]
    assert jobs[0]["stdout"] == "built\n"
    assert jobs[0]["prompt"].startswith("Connect to *** with ***.\n")


@pytest.mark.parametrize(("mode", "state"), RECORDED)
def test_the_run_goes_on_and_no_finished_agent_is_called_again(project, mode, state):
    planned = project.json("plan")["stages"]
    whys = [planned[name]["why"] for name in AGENTS_BEFORE_THE_GATE if planned[name]["action"] == "run"]
    assert [why for why in whys if not why.startswith("checking its recorded reply")] == []

    finish(project, state)
    project.loom("up")
    assert project.new_calls() == []

    if mode == "worktree":
        project.loom("apply")
    assert_holds_the_result(project)


@pytest.mark.parametrize(("mode", "state"), [(mode, "waiting") for mode in MODES])
def test_a_waiting_run_goes_on_waiting_and_can_be_revised_again(project):
    run = project.json("status")["run"]
    project.loom("up", code=3)
    assert (project.json("status")["run"], project.new_calls()) == (run, [])

    project.loom("reject", "sign-off", "-m", "Once more. [[sh:echo third > CHANGES.md]]")
    project.loom("up", code=3)
    assert project.new_calls() == ["changelog"]
    assert "+third\n" in project.loom("diff", "changelog").stdout


@pytest.mark.parametrize(("mode", "state"), [("worktree", "finished")])
def test_a_finished_run_is_applied_as_it_is(project):
    assert sorted(project.json("apply")["files"]) == sorted(FILES_AT_THE_END)
    assert_holds_the_result(project)
    project.loom("up")
    assert project.new_calls() == []


@pytest.mark.parametrize(("mode", "state"), [("worktree", "waiting"), ("worktree", "applied"), ("in-place", "failed")])
def test_clean_keeps_what_the_run_needs(project, mode, state):
    assert project.json("clean")["dropped"] == []
    store = ".loom/files.git" if mode == "in-place" else ".git"
    project.git("--git-dir", store, "gc", "-q", "--prune=now")
    finish(project, state)


@pytest.mark.parametrize(("mode", "state"), [("worktree", "applied"), ("in-place", "finished")])
def test_the_lock_file_is_enough_for_check(project):
    shutil.rmtree(project.root / ".loom")
    project.loom("check")
    project.write("src/cart.txt", "edited\n")
    assert "is not the result" in project.loom("check", code=1).stderr


@pytest.mark.parametrize(("mode", "state"), EXPORTED)
def test_the_export_goes_on_in_a_fresh_clone(recordings, mode, state, tmp_path, tools):
    project = without_state(recordings[mode] / state, tmp_path.resolve(), tools)
    imported = project.json("import", recordings[mode] / f"{state}.zip")
    assert (imported["status"], imported["waiting"]) == (RUN_STATUS[state], ["sign-off"] if state == "waiting" else [])

    finish(project, state)
    project.loom("up", *(["--apply"] if mode == "worktree" else []))
    assert project.new_calls() == []
    assert_holds_the_result(project)


def test_the_recordings_hold_every_part_of_a_key(recordings):
    parts = set()
    for folder in recordings.values():
        for record in records((folder / "finished/.loom/loom/results.jsonl").read_text()):
            parts |= {part.partition(":")[0] for part in record.get("work", {}).get("key", ())}
    assert parts == {
        *("prompt", "cli", "model", "effort", "system", "flags", "permissions", "outputs", "feedback"),
        *("run", "verify", "reply", "question", "choices", "revision", "shown files"),
        *("need", "files", "reads", "named files", "ignored files", "head", "after"),
        *("env", "env_file", "inherited", "cwd", "services", "artifacts", "setup"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["worktree", "in-place"])
def test_today_writes_version_1_with_all_its_fields(recordings, mode, tmp_path, tools):
    project = empty_project(tmp_path.resolve(), tools)
    then, now = [], []
    for state in play(project, mode, LOOM):
        export = "finished.zip" if state == "applied" else f"{state}.zip"
        then += stored_documents(recordings[mode] / state, recordings[mode] / export)
        now += stored_documents(project.root, project.home / export)

    def fields(documents):
        return {field for kind, record in documents for field in field_names(record, kind)}

    assert fields(then) - fields(now) == set()
    assert {record["format"] for _, record in now if "format" in record} == {1}
    assert {record["version"] for kind, record in now if kind == "loom.lock"} == {1}


@pytest.mark.parametrize(("mode", "state"), [("worktree", "finished")])
def test_its_refs_and_worktrees_leave_the_users_repository_and_its_results_stay(project):
    pool = project.home / ".cache/loom/worktrees/project-0123456789"
    project.git("worktree", "add", "-q", "--detach", str(pool / "1/project"))
    project.git("worktree", "add", "-q", "--detach", str(project.home / "mine"))
    assert project.git("for-each-ref", "refs/loom")
    project.loom("up")
    assert project.git("for-each-ref", "refs/loom") == ""
    assert [line.split()[0] for line in project.git("worktree", "list").splitlines()] == [
        str(project.root),
        str(project.home / "mine"),
    ]
    project.git("gc", "-q", "--prune=now")
    project.git("clean", "-fdxq", ".loom")
    project.loom("up", "--apply")
    assert project.new_calls() == []
    assert_holds_the_result(project)
