"""`loom export` and `loom import`, between clones."""

import json
import os
import shutil
import zipfile

import pytest

from loomfile.state import archive
from tests.e2e.clones import clone_of, everything_in
from tests.e2e.project import Project, until

SECRET = "hunter2-hunter2"
GATED = """
    vars: {task: {description: What to build}}
    defaults: {cli: fake}
    stages:
      facts: {run: 'seq 3000; echo "using $API_TOKEN" >&2'}
      draft:
        needs: facts
        artifacts: shot.png
        prompt: |
          [[sh:echo {{ vars.task }} > app.txt; git add app.txt; git commit --allow-empty -qm draft]]
          [[sh:echo png > shot.png]]
        verify: 'echo "checked with $API_TOKEN"'
      sign-off: {needs: draft, approve: Ship it?, revise: draft}
      ship: {needs: sign-off, prompt: "[[sh:cat app.txt shot.png; git log -1 --format=%s; touch shipped]]"}
"""


@pytest.fixture(scope="module")
def first(tmp_path_factory, tools):
    """A first job that has stopped at its gate. Tests leave it as it is."""
    project = Project(tmp_path_factory.mktemp("first").resolve(), tools)
    for _ in range(2):
        (project.root / "bulk.bin").write_bytes(os.urandom(200_000))
        project.commit()
    project.pipeline(GATED)
    project.commit()
    project.env["API_TOKEN"] = SECRET
    project.loom("up", "--var", "task=tea", code=3)
    project.archive = project.home / "run.loom"
    project.loom("export", project.archive)
    return project


@pytest.fixture
def second(first, request):
    other = clone_of(first, request.node.name)
    other.env["API_TOKEN"] = "another-job's-token"
    return other


def entries(path):
    with zipfile.ZipFile(path) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def test_a_run_goes_on_in_a_shallow_clone_with_no_agent_called_again(first, second):
    assert second.git("rev-parse", "--is-shallow-repository") == "true"
    assert "Ship it?" in second.loom("import", first.archive).stderr
    second.git("gc", "-q", "--prune=now")
    assert "+tea" in second.loom("diff", "sign-off").stdout
    second.loom("approve")
    done = second.loom("up")
    assert done.stdout == "tea\npng\ndraft\ndone\n"
    assert second.new_calls() == ["ship"]
    assert "1 stage ran" in done.stderr
    assert "checked with ***" in second.loom("logs").stdout
    assert "has gone on since" in second.loom("import", first.archive, code=2).stderr
    second.loom("apply")
    assert second.read("app.txt") == "tea\n"


def test_the_archive_holds_no_history_no_secret_and_no_machine_path(first):
    held = entries(first.archive)
    assert first.archive.stat().st_size < 30_000
    assert not any(word.encode() in data for data in held.values() for word in (SECRET, str(first.home)))
    assert not any("masks" in name for name in held)


def test_a_yes_counts_only_for_what_was_shown_and_a_run_can_travel_on_and_back(first, second):
    second.loom("import", first.archive)
    second.loom("approve")
    second.edit("Ship it?", "Ship it to everyone?")
    assert "no earlier answer counts" in second.loom("up", code=3).stderr
    second.loom("reject", "-m", "[[say:revised]]")
    second.loom("export", onward := second.home / "onward.loom")

    third = clone_of(first, "third")
    third.env["API_TOKEN"] = SECRET
    third.loom("import", first.archive)
    third.loom("import", onward)
    third.edit("Ship it?", "Ship it to everyone?")
    third.loom("up", code=3)
    assert (second.new_calls(), set(third.new_calls())) == ([], {"draft"})
    assert "say:revised" in third.calls()[0]["prompt"]


def test_a_different_base_is_refused_with_what_differs(first, second):
    second.write("README.md", "edited\n")
    second.commit()
    before = everything_in(second.root)
    assert "README.md changed" in second.loom("import", first.archive, code=2).stderr
    assert everything_in(second.root) == before

    later = clone_of(second, "later")
    said = later.loom("import", first.archive, code=2).stderr
    assert first.git("rev-parse", "HEAD")[:12] in said
    assert later.git("rev-parse", "HEAD")[:12] in said


def test_runs_that_are_there_are_kept(first, second):
    second.loom("up", "--var", "task=coffee", code=3)
    assert "is still waiting here" in second.loom("import", first.archive, code=2).stderr
    second.loom("down")
    second.loom("import", first.archive)
    assert len(second.json("history")["runs"]) == 2
    second.new_calls()
    second.loom("up", "--var", "task=coffee", code=3)
    assert second.new_calls() == []


def test_reused_work_from_an_older_commit_and_uncommitted_files_travel(project):
    project.pipeline("""
        stages:
          build: {cli: fake, reads: [src/**], prompt: "[[sh:touch built]]"}
          ask: {needs: build, approve: Go on?}
          after: {needs: ask, run: cat notes.txt built}
    """)
    project.commit()
    project.loom("up", "build")
    project.write("README.md", "newer\n")
    project.commit()
    project.write("notes.txt", "uncommitted\n")
    project.loom("up", code=3)
    other = clone_of(project)
    project.loom("export", inside := other.root / "run.loom")
    said = other.loom("import", inside).stderr
    assert "lacks (notes.txt" in said
    assert "run.loom is in the checkout" in said
    other.loom("approve")
    assert other.loom("up").stdout == "uncommitted\n"
    assert (project.new_calls(), other.new_calls()) == (["build"], [])


def test_a_run_in_place_needs_the_folder_as_it_left_it(folder, tools):
    folder.pipeline("""
        stages:
          build: {cli: fake, prompt: "[[sh:echo made > made.txt]]"}
          ask: {needs: build, approve: Go on?}
    """)
    folder.loom("up", code=3)
    folder.loom("export", carried := folder.home / "run.loom")
    other = Project(folder.home / "other", tools, git=False)
    shutil.copy(folder.root / "loom.yaml", other.root)
    assert "made.txt changed" in other.loom("import", carried, code=2).stderr
    shutil.copy(folder.root / "made.txt", other.root)
    other.loom("import", carried)
    other.loom("up", "--approve", "ask")
    assert other.new_calls() == []


def test_a_secret_in_a_result_is_refused_by_its_place(project):
    project.env["API_TOKEN"] = SECRET
    project.pipeline("""
        vars: {note: ""}
        stages:
          long: {run: 'seq 3000; echo $API_TOKEN', handoff: fine}
          typed: {run: 'echo "{\\"a\\": \\"$API_TOKEN\\"}"', outputs: {a: string}}
          told: {run: "true", handoff: "{{ env.API_TOKEN }}"}
          writer: {run: 'printf "\\0$API_TOKEN" > out.bin'}
          maker: {run: 'echo $API_TOKEN > made.log', artifacts: made.log}
    """)
    project.write("draft.txt", SECRET)
    project.loom("up", "--var", f"note={SECRET}")
    del project.env["API_TOKEN"]
    said = project.loom("export", project.home / "run.loom", code=1).stderr
    places = ["var note", "text of long", "outputs of typed", "handoff of told", "draft.txt, which was in the checkout"]
    for place in (*places, "out.bin, as writer", "made.log, as maker"):
        assert place in said
    assert SECRET not in said
    assert not list(project.home.glob("*run.loom*"))


def test_a_run_under_way_is_not_exported(project):
    project.pipeline("""stages: {slow: {run: 'touch "$OUT/began"; sleep 600'}}""")
    engine = project.start("up")
    project.wait_for("began")
    assert "still at work" in project.loom("export", project.home / "a", code=2).stderr
    engine.kill()
    until(lambda: engine.poll() is not None)
    assert "loom down" in project.loom("export", project.home / "a", code=2).stderr


def _replace(name, old, new):
    def spoil(held):
        assert old in held[name]
        held[name] = held[name].replace(old, new, 1)

    return spoil


def _link(held):
    link = zipfile.ZipInfo("results.jsonl")
    link.external_attr = 0o120777 << 16
    held[link] = held.pop("results.jsonl")


def _listed(name):
    def spoil(held):
        manifest = json.loads(held["manifest.json"])
        held |= {name: b"x", "manifest.json": json.dumps({**manifest, "entries": [*manifest["entries"], name]})}

    return spoil


SPOILT = [
    (_replace("manifest.json", b'"format": 1', b'"format": 2'), "format version 2"),
    (_replace("manifest.json", b'"run": "', b'"run": "../'), "no id or path"),
    (_replace("manifest.json", b"loom.yaml", b"other.yaml"), "a run of other.yaml"),
    (_listed("logs/../../escaped"), "no plain file"),
    (_link, "no plain file"),
    (lambda held: held.pop(next(name for name in held if name.startswith("blobs/"))), "manifest lists"),
    (lambda held: held.update({name: b"other" for name in held if name.startswith("blobs/")}), "named for"),
    (_replace("results.jsonl", b'"blob":"', b'"blob":"../'), "no id or path"),
    (_replace("results.jsonl", b'"id":"', b'"id":"../../'), "no id or path"),
    (_replace("results.jsonl", b'{"shot.png"', b'{"../shot.png"'), "no id or path"),
    (_replace("journal.jsonl", b'"tree":"', b'"tree":"--output='), "no id or path"),
    (_replace("results.jsonl", b'{"tree":', b'{"folders":["../out"],"tree":'), "no id or path"),
    (_replace("journal.jsonl", b'"event":"stages"', b'"nothing":1'), "cannot be read"),
    (lambda held: held.update({"snapshots.pack": held["snapshots.pack"][:-30]}), "is damaged"),
]


def test_an_unfit_archive_is_refused_and_changes_nothing(first, second):
    before, spoilt = everything_in(second.root), second.home / "spoilt.loom"
    for spoil, words in SPOILT:
        spoil(held := entries(first.archive))
        with zipfile.ZipFile(spoilt, "w") as opened:
            for name, data in held.items():
                opened.writestr(name, data)
        assert words in second.loom("import", spoilt, code=2).stderr
    spoilt.write_bytes(first.archive.read_bytes()[:-100])
    assert "is damaged" in second.loom("import", spoilt, code=2).stderr
    assert everything_in(second.root) == before
    assert not (second.root / ".loom").exists()


@pytest.mark.parametrize("limit", ["MOST_ENTRIES", "MOST_BYTES", "MOST_RECORD_BYTES"])
def test_an_archive_past_a_limit_is_not_unpacked(first, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(archive, limit, 5)
    with pytest.raises(archive.Unfit, match="over the limit"):
        archive.read_archive(first.archive, tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_export_holds_the_logs_of_setup(project):
    project.pipeline("workspace: {setup: echo from setup}\nstages: {a: {run: echo from a}}")
    project.loom("up")
    project.loom("export", project.home / "run.loom")
    with zipfile.ZipFile(project.home / "run.loom") as archive:
        logs = {archive.read(name) for name in archive.namelist() if name.endswith("/stdout")}
    assert logs == {b"from setup\n", b"from a\n"}
