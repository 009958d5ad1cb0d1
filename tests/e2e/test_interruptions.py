"""A call that is cut off goes on from its files and conversation, and a usage limit is waited out."""

import json
import os
import signal
import time

import pytest

from tests.e2e.project import until
from tests.e2e.test_spending import install

pytestmark = pytest.mark.slow

# Speaks as Claude Code does. Its Nth call for a stage runs $OUT/N.sh, if that exists, and else succeeds.
CLAUDE = r"""#!/bin/bash
if [ "$1" = --version ]; then echo "9.9.9 (Claude Code)"; exit; fi
session=$(printf '%s\n' "$@" | sed -n 's/^--resume=//p')
{ cat; echo "FILES: $(ls | xargs)"; } | tr -d '\n' | sed 's/\[\[/[ [/g' | fake-agent "${session:-new}" >/dev/null
number=$(grep -c "\"stage\": \"${LOOM_STAGE//[/\\[}\"" "$FAKE_AGENT_CALLS")
say() { echo '{"type": "assistant", "message": {"id": "'$RANDOM'", "content": [{"type": "text", "text": "'"$1"'"}], "usage": {"input_tokens": 80, "output_tokens": '${2:-20}'}}}'; }
fail() { echo '{"type": "result", "subtype": "success", "is_error": true, "api_error_status": '$1', "result": "'"$2"'"}'; exit 1; }
limit() {
  echo '{"type": "rate_limit_event", "rate_limit_info": {"status": "rejected", "resetsAt": '$(($(date +%s) + $1))'}}'
  fail 429 "You have hit your limit"
}
hang() { touch "$OUT/hanging"; sleep 60; }
echo '{"type": "system", "subtype": "init", "session_id": "'${session:-session-$number}'"}'
[ ! -e "$OUT/$number.sh" ] || . "$OUT/$number.sh"
say done
echo '{"type": "result", "subtype": "success", "is_error": false, "result": "done"}'
"""  # noqa: E501
BUILD = "stages: {{build: {{cli: claude, prompt: Build it., sandbox: false, {}}}}}"


def claude(project, *calls):
    install(project, "claude", CLAUDE)
    for number, script in enumerate(calls, 1):
        (project.outside / f"{number}.sh").write_text(script)


def sessions(project):
    return [call["argv"][0] for call in project.calls()]


def assert_went_on(project, why):
    prompt = project.calls()[-1]["prompt"]
    assert sessions(project) == ["new", "session-1"]
    assert f"cut off ({why}" in prompt and "half" in prompt.partition("FILES:")[2] and "Build it." not in prompt
    assert project.json("diff")["files"] == ["half", "rest"]


@pytest.mark.parametrize(
    ("end", "why"),
    [
        ("fail 429 'rate limit'", "quota"),
        ("fail 529 Overloaded", "server"),
        ("fail 401 'token expired'", "auth"),
        ("kill -9 $$", "exit"),
        ("hang", "timeout"),
    ],
)
def test_the_next_run_goes_on_from_a_call_that_failed(either, end, why):
    claude(either, f"say working; touch half; {end}", "touch rest")
    either.pipeline(BUILD.format("retry: 0, timeout: 2" if why == "timeout" else "retry: 0"))
    assert "goes on from its changes and conversation" in either.loom("up", code=1).stderr
    assert either.json("diff", "build")["files"] == ["half"]
    assert f"going on from its interrupted call ({why})" in either.json("plan")["stages"]["build"]["why"]
    either.loom("up")
    assert_went_on(either, why)
    either.loom("up")
    assert len(either.calls()) == 2


def test_a_retry_goes_on_from_it(project):
    claude(project, "say working; touch half; fail 529 Overloaded", "touch rest")
    project.pipeline(BUILD.format("retry: {times: 1, delay: 0}"))
    project.loom("up")
    assert_went_on(project, "server")


@pytest.mark.parametrize("how", ["ctrl-c", "down", "reboot", "rename"])
def test_the_next_run_goes_on_from_a_call_that_was_stopped(project, how):
    claude(project, "say working; touch half; echo $PPID $$ > $OUT/pids; hang", "touch rest")
    project.pipeline(BUILD.format(""))
    engine = project.start("up")
    project.wait_for("hanging")
    if how == "down":
        project.loom("down")
    else:
        engine.send_signal(signal.SIGKILL if how == "reboot" else signal.SIGINT)
    engine.wait()
    if how == "reboot":
        for pid in (project.outside / "pids").read_text().split():
            os.kill(int(pid), signal.SIGKILL)
    if how == "rename":
        project.root = project.root.rename(project.home / "renamed")
    project.loom("up")
    assert_went_on(project, "lost" if how == "reboot" else "cancelled")
    assert ("Your files have moved" in project.calls()[-1]["prompt"]) == (how == "rename")


def test_a_call_that_finished_after_its_engine_died_is_kept_though_the_repository_is_renamed(project):
    claude(project, "touch $OUT/began; until [ -e $OUT/go ]; do sleep 0.02; done; touch whole")
    project.pipeline(BUILD.format(""))
    engine = project.start("up")
    project.wait_for("began")
    engine.kill()
    engine.wait()
    project.root = project.root.rename(project.home / "renamed")
    (project.outside / "go").touch()
    project.loom("up")
    assert (sessions(project), project.json("diff")["files"]) == (["new"], ["whole"])


def test_it_goes_on_with_a_checkout_that_has_moved(project):
    claude(project, "say working; touch half; fail 529 Overloaded", "touch rest")
    project.pipeline(BUILD.format("retry: 0"))
    project.loom("up", code=1)
    project.write("NEWS", "more\n")
    project.commit()
    project.loom("up")
    assert_went_on(project, "server")
    assert "NEWS" in project.calls()[-1]["prompt"]


@pytest.mark.parametrize("command", ["up --force", "run --stage build", "edit"])
def test_what_starts_afresh(project, command):
    claude(project, "say working; touch half; fail 529 Overloaded", "touch rest")
    project.pipeline(BUILD.format("retry: 0"))
    project.loom("up", code=1)
    if command == "edit":
        project.edit("Build it.", "Build another.")
    project.loom(*command.replace("edit", "up").split())
    assert (sessions(project), project.json("diff")["files"]) == (["new", "new"], ["rest"])


def test_a_later_round_goes_on_with_what_it_was_told(project):
    claude(project, "touch first", "say working; touch half; fail 529 Overloaded", "fail 529 Overloaded", "touch rest")
    project.pipeline(BUILD.format("retry: {times: 1, delay: 0}, rounds: 2, verify: ls first half rest"))
    project.loom("up", code=1)
    project.loom("up")
    assert sessions(project) == ["new", "session-1", "session-1", "session-1"]
    assert "cut off" in project.calls()[-1]["prompt"] and "A check of your work failed" in project.calls()[-1]["prompt"]
    assert project.json("diff")["files"] == ["first", "half", "rest"]


def test_a_fallback_starts_from_the_files_and_is_told_what_was_done(project):
    claude(project, "say 'Half of it is written.'; touch half; limit 3600")
    project.pipeline(BUILD.format("fallback: fake"))
    project.loom("up")
    prompt = project.calls()[-1]["prompt"]
    assert all(words in prompt for words in ("Build it.", "cut off (quota", "in place: half", "Half of it is written."))
    assert project.json("diff")["files"] == ["half"]


def test_a_conversation_that_keeps_crashing_gives_way_to_a_new_one_on_its_files(project):
    claude(project, "say working; touch half; exit 1", "exit 1", "touch rest")
    project.pipeline(BUILD.format("retry: 2"))
    project.loom("up")
    assert (sessions(project), project.json("diff")["files"]) == (["new", "session-1", "new"], ["half", "rest"])


def test_a_silent_call_is_stopped_and_resumed_as_a_retry(project):
    claude(project, "touch half; for n in 1 2 3 4; do say working; sleep 0.4; done; hang", "touch rest")
    project.pipeline(BUILD.format("idle_timeout: 1.2s"))
    assert "it was silent for 1.2s; trying again (retry 1 of 2)" in project.loom("up").stderr
    assert (project.outside / "hanging").exists()
    assert_went_on(project, "idle")


def test_a_spent_budget_stops_a_running_call_and_counts_it(project):
    claude(project, "touch half; say working 1000; hang", "touch rest")
    project.pipeline("budget: {tokens: 500}\n" + BUILD.format(""))
    assert "spent its budget (1,080 of 500 tokens), so the call was stopped" in project.loom("up", code=1).stderr
    assert project.json("status")["usage"]["output_tokens"] == 1000
    project.loom("up", code=1)
    project.edit("500", "5000")
    project.loom("up")
    assert_went_on(project, "budget")


def test_a_limit_is_waited_out_with_no_slot_and_no_clock_and_by_every_stage_on_that_cli(project):
    claude(project, '[ -e $OUT/met ] || { touch $OUT/met half; say working; limit 5; }; touch "${LOOM_STAGE}"')
    project.pipeline("""
        defaults: {sandbox: false}
        stages:
          work: {cli: claude, prompt: Build it., for_each: [a, b, c], timeout: 3, retry: 0}
          script: {run: "true"}
    """)
    began, engine = time.time(), project.start("up", "-j1", "--json")

    def waiting():
        stages = json.loads(project.loom("status", "--json", code=None).stdout or "{}").get("stages", {})
        times = [stage["waits_until"] for stage in stages.values() if "waits_until" in stage]
        return len(times) == 3 and stages["script"]["status"] == "succeeded" and times

    assert all(began + 3 < moment < time.time() + 5 for moment in until(waiting, "three items to wait"))
    assert len(project.calls()) == 1
    assert "waiting for claude's usage limit to reset, until" in project.loom("status").stdout
    assert "waits until" in project.loom("ps").stdout
    project.loom("report", "--html", project.outside / "page.html")
    assert "usage limit to reset, until" in (project.outside / "page.html").read_text()
    assert engine.wait() == 0
    assert sorted(sessions(project)) == ["new", "new", "new", "session-1"]
    assert "half" in project.json("diff")["files"]


@pytest.mark.parametrize(
    ("seconds", "keys", "env"), [(7 * 3600, "", {}), (60, "", {"CI": "true"}), (60, "retry: {wait: 30s}", {})]
)
def test_a_limit_that_is_too_far_off_fails_at_once_with_its_time(project, seconds, keys, env):
    claude(project, f"say working; touch half; limit {seconds}", "touch rest")
    project.pipeline(BUILD.format(keys))
    said = project.loom("up", code=1, env=env | {"TZ": "UTC"}).stderr
    times = {time.strftime("%H:%M UTC", time.gmtime(time.time() + seconds - ago)) for ago in (0, 30)}
    assert "claude's usage limit resets at" in said and any(moment in said for moment in times)
    assert len(project.calls()) == 1 and project.show("build")["reason"] == "quota"
    project.loom("up")
    assert_went_on(project, "quota")


def test_wait_has_ci_wait_too_and_for_the_first_cli_once_no_fallback_is_left(project):
    claude(project, "say working; touch half; limit 2", "touch rest")
    project.pipeline(BUILD.format("retry: {wait: 1m}, fallback: codex"))
    assert "falling back to codex" in project.loom("up", env={"CI": "true"}).stderr
    assert_went_on(project, "quota")


def test_the_worktree_of_an_interrupted_call_is_kept_for_it(project):
    claude(project, "[ -e $OUT/met ] || { touch $OUT/met; say working; fail 529 Overloaded; }")
    project.pipeline("""
        stages:
          work: {cli: claude, prompt: Build it., sandbox: false, for_each: [a, b], retry: 0, allow_failure: true}
    """)
    project.loom("up", "-j1")
    project.loom("up", "-j1")
    failed, other, resumed = project.calls()
    assert failed["cwd"] == resumed["cwd"] != other["cwd"]


def test_a_later_round_goes_on_with_a_checkout_that_has_moved(project):
    claude(project, "touch first", "say working; touch half; fail 529 Overloaded", "touch rest")
    project.pipeline(BUILD.format("retry: 0, verify: ls rest"))
    project.loom("up", code=1)
    project.write("NEWS", "more\n")
    project.commit()
    project.loom("up")
    assert project.json("diff")["files"] == ["first", "half", "rest"]


def test_in_place_a_round_that_was_cut_off_is_finished_and_checked(folder):
    claude(folder, "touch first", "say working; echo true > test.sh; fail 529 Overloaded")
    folder.write("test.sh", "false")
    folder.pipeline(BUILD.format("retry: 0, verify: sh test.sh, writes: first"))
    folder.loom("up", code=1)
    folder.loom("up", code=1)
    assert folder.show("build")["reason"] == "writes"


@pytest.mark.parametrize("keys", ["", "always: true"])
def test_a_redo_that_was_cut_off_is_finished_by_the_next_run(project, keys):
    claude(project, "touch old", "say working; touch half; fail 529 Overloaded", "touch rest")
    project.pipeline(BUILD.format(f"retry: 0, {keys}"))
    project.loom("up")
    project.loom("run", "--stage", "build", code=1)
    project.loom("up")
    assert (sessions(project)[-1], project.json("diff")["files"]) == ("session-2", ["half", "rest"])


def test_a_call_finds_its_ignored_files_and_its_merge_as_it_left_them(project):
    merging = "git merge -q other >&2; touch scratch; say working; fail 529 Overloaded"
    claude(project, merging, "echo both > README.md; cp scratch seen; git add -A; git commit -qm merged")
    project.write(".gitignore", "scratch\n")
    project.pipeline(BUILD.format("retry: 0, verify: git merge-base --is-ancestor other HEAD && ls seen, rounds: 1"))
    project.commit()
    for branch in (["-b", "other"], ["main"]):
        project.git("checkout", "-q", *branch)
        project.write("README.md", branch[-1])
        project.commit()
    project.loom("up", code=1)
    project.loom("up")


def test_calls_side_by_side_share_a_budget_in_dollars_and_go_on_while_any_is_left(project):
    at_cap = '{"type": "result", "subtype": "error_max_budget_usd", "is_error": true, "total_cost_usd": 1}'
    first = f"""echo "$@" >> $OUT/argv; until [ $(wc -l < $OUT/argv) -ge 2 ]; do sleep 0.02; done
        if [ $LOOM_STAGE = 'build[0]' ]; then say working; echo '{at_cap}'; exit 1; fi"""
    claude(project, first)
    project.pipeline("budget: {usd: 2}\n" + BUILD.format("for_each: [a, b]"))
    project.loom("up")
    assert (project.outside / "argv").read_text().count("--max-budget-usd=1.000000") == 2
    assert sorted(sessions(project)) == ["new", "new", "session-1"]
