"""`loom.lock`, `loom check`, and the versions of what is on disk."""

import shutil
import stat

import yaml

PIPELINE = """
    stages:
      build: {cli: fake, env: {API_TOKEN: "{{ env.API_TOKEN }}"}, prompt: "[[sh:echo x > app.txt]] [[say:a reply]]"}
      gate: {needs: build, approve: "Go?"}
      test: {needs: gate, run: "test ! -e $OUT/broken", cache: true}
"""


def test_the_lock_is_fit_to_commit_and_check_needs_nothing_else(either):
    in_git = (either.root / ".git").exists()
    either.env["API_TOKEN"] = "hunter2-hunter2"
    either.pipeline(PIPELINE)
    assert "no loom.lock" in either.loom("check", code=1).stderr
    either.loom("up", code=3)
    assert "waiting" in either.loom("check", code=1).stderr
    either.loom("approve")
    either.loom("up")

    text = either.read("loom.lock")
    lock = yaml.safe_load(text)
    assert list(lock) == ["version", "status", "pipeline", "base", "result", "stages"]
    build = lock["stages"]["build"]
    assert (build["status"], build["cli"], build["files"]) == ("succeeded", "fake", ["app.txt"])
    assert build["envelope"] == either.show("build")["id"] and "prompt" in build["key"]
    assert lock["stages"]["gate"]["answered_by"] == "tester"
    assert not any(word in text for word in ("hunter2", "a reply", str(either.home), "seconds"))
    assert stat.S_IMODE((either.root / ".loom").stat().st_mode) == 0o700

    if in_git:
        assert either.git("status", "--porcelain").split() == ["??", "loom.lock", "??", "loom.yaml"]
        assert "not been applied" in either.loom("check", code=1).stderr
        either.loom("apply")
        either.commit()
    either.loom("up")
    assert either.read("loom.lock") == text

    clone = either.home / "clone"
    if in_git:
        either.git("clone", "-q", ".", str(clone))
    else:
        shutil.copytree(either.root, clone, ignore=shutil.ignore_patterns(".loom"))
    assert either.json("check", cwd=clone) == {"ok": True, "why": None}
    (clone / "app.txt").write_text("edited\n")
    assert "not the result" in either.loom("check", cwd=clone, code=1).stderr
    either.edit("a reply", "another reply")
    assert "pipeline has changed" in either.loom("check", code=1).stderr


def test_a_lock_with_conflict_markers_fails_the_check_and_is_written_anew(project):
    project.pipeline("stages: {a: {run: 'true'}}", "review.yaml")
    project.loom("up", "-f", "review.yaml")
    good = project.read("review.loom.lock")
    project.write("review.loom.lock", good.replace("status:", "<<<<<<< ours\nstatus:", 1))
    assert "conflict markers" in project.loom("check", "-f", "review.yaml", code=1).stderr
    project.loom("up", "-f", "review.yaml")
    assert project.read("review.loom.lock") == good


def test_a_newer_format_is_refused_by_name_and_left_alone(project):
    project.pipeline("stages: {a: {cli: fake, prompt: hi}}")
    project.loom("up")
    files = {"loom.lock": "check", ".loom/loom/results.jsonl": "plan", ".loom/loom/current/journal.jsonl": "status"}
    for name, reader in files.items():
        good = project.read(name)
        newer = good.replace("version: 1", "version: 2", 1).replace('{"format":1}', '{"format":2}', 1)
        path = project.write(name, newer)
        for command in ("up", reader):
            assert f"{path.name} has format version 2" in project.loom(command, code=2).stderr
        assert project.read(name) == newer
        project.write(name, good)
    assert len(project.json("history")["runs"]) == 1
    assert len(list(project.root.glob(".loom/loom/runs/*"))) == 1
