"""Detached runs, ps, attach, dispatch and questions from inside a stage."""

import json
import os
import shutil
import signal
import subprocess

import pexpect
import psutil
import pytest

from tests.e2e.project import LOOM, PATIENCE, until

pytestmark = pytest.mark.slow

HOLD = "touch $OUT/in; until [ -e $OUT/go ]; do sleep 0.02; done"


@pytest.fixture
def away(project):
    """With a user's config, and no run left behind."""
    config = project.home / ".config" / "loom" / "config.yaml"
    config.parent.mkdir(parents=True)
    config.write_text(
        "cli: fake\nmodels: {fake: small}\nlimits: {fake: 2}\nclis:\n  fake: {command: [fake-agent, '{{ model }}']}\n"
    )
    yield project
    for run in project.json("ps")["runs"]:
        project.loom("down", run["run"])


def listed(project, *arguments):
    return {run["run"]: run for run in project.json("ps", *arguments, cwd=project.outside)["runs"]}


def engine_of(project, run):
    """The process that has this run's journal open."""
    for process in psutil.process_iter():
        try:
            if process.environ().get("HOME") == str(project.home) and any(
                file.path.endswith(f"{run}/journal.jsonl") for file in process.open_files()
            ):
                return process
        except psutil.Error:
            continue
    raise AssertionError(f"{run} has no engine")


def test_a_detached_run_is_named_by_its_id_from_any_folder(away):
    away.pipeline(f"""
        stages:
          work: {{run: 'echo early; {HOLD}; echo late; touch made'}}
          gate: {{needs: work, approve: Ship?}}
          ship: {{needs: gate, run: echo shipped}}
    """)
    run = away.loom("up", "-d", real=True).stdout.strip()  # engine_of cannot see the environment of a fork
    away.wait_for("in")
    assert os.getsid(engine_of(away, run).pid) != os.getsid(0)
    assert listed(away)[run]["running"] == ["work"]
    assert str(away.root).replace(str(away.home), "~") in away.loom("ps").stdout
    assert "already running" in away.loom("up", "-d", code=2).stderr

    attached, following = away.start("attach", run), away.start("logs", "work", "--follow", "--run", run)
    until(lambda: "early" in attached.log.read_text() and "early" in following.log.read_text())
    attached.send_signal(signal.SIGINT)
    assert attached.wait() == 130
    assert listed(away)[run]["status"] == "running"

    (away.outside / "go").touch()
    assert following.wait() == 0
    assert following.log.read_text() == "early\nlate\n"
    until(lambda: listed(away)[run]["waiting"] == ["gate"])
    away.loom("approve", "--run", run[-4:], cwd=away.outside)
    assert away.loom("attach", run, cwd=away.outside).stdout == "shipped\n"
    assert listed(away) == {}
    assert listed(away, "--all")[run]["status"] == "succeeded"
    assert away.json("diff", run, cwd=away.outside)["files"] == ["made"]
    assert "there is no run `1999`" in away.loom("status", "1999", cwd=away.outside, code=2).stderr

    away.loom("up", "-d", "--force")
    assert "a newer run has taken its place" in away.loom("down", run, code=2).stderr


def test_a_mistake_is_reported_before_anything_detaches(away):
    away.pipeline("stages: {a: {run: x, needs: b}}")
    refused = away.loom("up", "-d", code=2)
    assert "loom.yaml:1:" in refused.stderr
    assert refused.stdout == ""
    assert "there is no CLI `cluade`" in away.loom("dispatch", "go", "--cli", "cluade", code=2).stderr
    assert "must be a duration" in away.loom("dispatch", "go", "--timeout", "soon", code=2).stderr
    assert "there is no prompt" in away.loom("dispatch", code=2).stderr
    assert listed(away, "--all") == {}
    assert not list(away.root.glob(".loom/*dispatch*"))


def test_dispatch_sends_its_words_as_they_are_and_is_never_reused(away):
    away.write("sub/keep", "")
    prompt = "Fix {{ this }} and {% that %} 🙂\r\n'quoted' [[2:sh:touch '{{.Id}}']] [[say:fixed]]"
    task = ("dispatch", prompt, "--cwd", "sub", "--flag", "max_turns=3", "--flag", "v", "--verify", "test -e '{{.Id}}'")
    preview = away.json(*task, "--dry-run")
    assert preview["command"] == ["fake-agent", "small", "--max-turns", "3", "-v"]
    assert away.calls() == []

    assert away.loom(*task, "--wait").stdout == "fixed\n"
    first, _repair = away.calls()
    assert first["prompt"] == preview["prompt"] and first["prompt"].startswith(f"{prompt}\n\nAfter your reply")
    assert first["argv"] == preview["command"][1:]
    assert first["cwd"].endswith("/sub")
    assert away.git("status", "--porcelain") == "?? sub/"

    (run,) = listed(away, "--all")
    away.loom("dispatch", "--replay", run, "--model", "large", "--verify", "true", "--wait", cwd=away.outside)
    assert away.calls()[2]["prompt"].startswith(prompt) and away.calls()[2]["argv"][0] == "large"
    away.loom("apply", "--run", run, cwd=away.outside)
    assert (away.root / "sub" / "{{.Id}}").exists()


def test_a_dry_run_copies_no_file_into_the_repository(away):
    away.write("notes.txt", "private")
    away.loom("dispatch", "hi", "--dry-run")
    stored = away.git("cat-file", "--batch-all-objects", "--batch-check")
    assert away.git("hash-object", "notes.txt") not in stored


def test_dispatch_relays_another_runs_envelope_and_files(away):
    first = away.json("dispatch", "[[sh:echo one > a.txt]] [[say:I wrote a.txt]]")["run"]
    away.loom("attach", first)
    task = ("dispatch", "[[sh:cat a.txt > b.txt]]", "--from", first)
    preview = away.json(*task, "--dry-run")
    second = away.loom(*task).stdout.strip()
    away.loom("attach", second)
    assert "I wrote a.txt" in preview["prompt"]
    assert away.calls()[1]["prompt"] == preview["prompt"]
    away.loom("apply", "--run", second)
    assert (away.read("a.txt"), away.read("b.txt")) == ("one\n", "one\n")

    failed = away.json("dispatch", "[[sh:test -e $OUT/mended]]")["run"]
    assert f"loom up --run {failed}" in away.loom("attach", failed, code=1).stderr
    assert "no result to pass on" in away.loom("dispatch", "go", "--from", failed, code=2).stderr
    (away.outside / "mended").touch()
    away.loom("up", "--run", failed, cwd=away.outside)


def test_twenty_dispatches_keep_to_a_limit_of_two_though_an_engine_is_killed(away):
    count = "mkdir $OUT/in-$LOOM_RUN; ls -d $OUT/in-* | wc -l >> $OUT/counts"
    prompt = f"[[sh:{count}; until [ -e $OUT/go ]; do sleep 0.02; done; sleep 0.05; rmdir $OUT/in-$LOOM_RUN]]"
    options = {"cwd": away.root, "env": away.env, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    starting = [subprocess.Popen([LOOM, "dispatch", prompt], **options) for _ in range(20)]
    runs = [process.communicate()[0].strip() for process in starting]
    assert len(set(runs)) == 20

    inside = until(lambda: len(found := list(away.outside.glob("in-*"))) == 2 and found)
    killed = inside[0].name.removeprefix("in-")
    engine_of(away, killed).kill()
    until(lambda: listed(away)[killed]["engine"] == "dead")
    (away.outside / "go").touch()
    until(lambda: list(listed(away)) == [killed])
    away.loom("up", "--run", killed)

    assert {run["status"] for run in listed(away, "--all").values()} == {"succeeded"}
    counts = [int(line) for line in (away.outside / "counts").read_text().split()]
    assert (len(counts), max(counts)) == (20, 2)


def waiting(project, stage="work"):
    def question():
        status = project.loom("status", "--json", code=None)
        return not status.returncode and json.loads(status.stdout)["stages"].get(stage, {}).get("question")

    return until(question, "a question")


def test_a_stage_asks_once_and_its_clock_stops(either):
    either.pipeline("""
        stages:
          work:
            timeout: 4s
            run: |
              loom ask "Which colour?" --choice red --choice blue
              loom ask "Which colour?" --choice red --choice blue
              loom ask "What name?"
          longer: {run: sleep 4.5}
    """)
    engine = either.start("up")
    assert waiting(either) == "Which colour?"
    until(lambda: either.statuses()["longer"] == "succeeded")
    assert either.json("status")["status"] == "waiting"
    assert "asks for a choice" in either.loom("approve", code=2).stderr
    either.loom("approve", "--choice", "blue")
    until(lambda: waiting(either) == "What name?")
    either.loom("approve", "-m", "Ada; $(x)")
    assert engine.wait() == 0
    assert either.show("work")["text"] == "blue\nblue\nAda; $(x)"
    assert engine.log.read_text().count("waiting for a person") == 2


def test_no_answer_and_a_no_are_errors(project):
    project.pipeline("""
        stages:
          late: {run: "loom ask Really? --timeout 300ms"}
          work: {needs: late, always: true, run: "loom ask Sure? || echo code $?"}
    """)
    engine = project.start("up")
    waiting(project)
    project.loom("reject", "-m", "not today")
    assert engine.wait() == 1
    assert "nobody answered in time" in project.loom("logs", "late").stdout
    assert project.loom("logs", "work").stdout == "code 1\ntester said no: not today\n"
    assert "only inside a running stage" in project.loom("ask", "Hello?", code=2).stderr


def test_a_question_outlasts_its_engine(project):
    project.pipeline("stages: {work: {cli: fake, prompt: '[[sh:loom ask Name?]] [[say:thanks]]'}}")
    engine = project.start("up")
    waiting(project)
    engine.kill()
    engine.wait()
    project.loom("approve", "-m", "Ada")
    assert project.loom("up").stdout == "Ada\nthanks\n"
    assert project.new_calls() == ["work"]


def test_a_question_is_asked_at_the_terminal(project):
    project.pipeline("stages: {work: {run: 'echo got $(loom ask Name?)'}}")
    terminal = pexpect.spawn(LOOM, ["up"], cwd=project.root, env=project.env, timeout=PATIENCE, encoding="utf-8")
    terminal.expect("Your answer")
    terminal.sendline("Ada L")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0
    assert project.show("work")["text"] == "got Ada L"


def test_old_dispatched_tasks_are_dropped_unless_they_hold_unapplied_work(away):
    away.loom("dispatch", "[[sh:touch work]]", "--wait")
    away.loom("dispatch", "look", "--wait")
    idle = next(line for line in away.root.glob(".loom/*@*") if "look" in (line / "task.json").read_text())
    for number in range(60):
        shutil.copytree(idle, idle.with_name(f"loom-dispatch@copy{number}"), symlinks=True, ignore=lambda *_: ["bell"])
    away.loom("dispatch", "look again", "--wait")
    tasks = [json.loads(path.read_text())["prompt"] for path in away.root.glob(".loom/*@*/task.json")]
    assert len(tasks) == 52
    assert "[[sh:touch work]]" in tasks


def test_a_dispatched_task_is_found_by_its_id_and_keeps_its_secret(away):
    env = {"MY_TOKEN": "tok_abcdefghijklmnopqrstuvwxyz"}
    away.loom("dispatch", f"[[say:hi]] {'x' * 30} {env['MY_TOKEN']}", "--wait", env=env)
    (run,) = listed(away, "--all")
    assert "tok_abc" not in away.loom("ps", "--all").stdout
    assert f"--run {run}" in away.loom("status", code=2).stderr
    assert away.json("show", run)["text"] == "hi"
    assert "is not an export" in away.loom("export", "README.md", "--run", run, code=2).stderr
    assert "no pipeline file" in away.loom("export", "new.loom", "--run", run, code=2).stderr
    assert away.read("README.md") == "hello\n"
