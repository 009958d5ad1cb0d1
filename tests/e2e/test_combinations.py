"""Fan-outs, loops, groups, `uses`, revisions and resolved conflicts, through the commands that read and carry a run."""

import json
import re
import shutil

import pytest
import trio
from mcp import Client, StdioServerParameters

from tests.e2e.clones import clone_of
from tests.e2e.project import LOOM, PATIENCE, until

pytestmark = pytest.mark.slow

# Speaks as Claude Code does, and reports 100 tokens and 25 cents for each call.
PRICED = """#!/bin/bash
if [ "$1" = --version ]; then echo "9.9.9 (Claude Code)"; exit; fi
fake-agent >/dev/null
echo '{"type": "assistant", "message": {"content": [{"type": "text", "text": "done"}]}}'
echo '{"type": "result", "subtype": "success", "is_error": false, "result": "done", "total_cost_usd": 0.25,' \\
     '"modelUsage": {"some-model": {"inputTokens": 80, "outputTokens": 20}}}'
"""
# The second round has fewer items than the first.
SHRINKING_LOOP = """
    stages:
      loop:
        until: round == 2
        stages:
          fan:
            for_each: "['a', 'b'] if round == 1 else ['a']"
            cli: fake
            prompt: "[[say:{{ item }}{{ round }}]]"
"""
CONFLICT = """
    workspace: {resolve: {cli: settle}}
    clis:
      fake: {command: [fake-agent]}
      settle: {command: [bash, -c, 'echo settled > f.txt; fake-agent']}
    stages:
      change: {for_each: [a, b], cli: fake, prompt: "[[sh:echo {{ item }} > f.txt]]"}
      gate: {needs: change, approve: Ship?}
      last: {needs: gate, run: cat f.txt}
"""


@pytest.fixture(params=["worktree", "in-place"])
def repository(request, project):
    """A git repository whose pipelines run in each workspace mode."""
    project.write("loom.override.yaml", f"workspace: {{mode: {request.param}}}\n")
    project.in_place = request.param == "in-place"
    return project


def carried(project, in_place=False):
    """A fresh clone, into which the project's last run has been imported."""
    archive = project.home / "run.zip"
    project.loom("export", archive)
    clone = clone_of(project)
    if in_place:
        shutil.copytree(project.root, clone.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".git", ".loom"))
    clone.loom("import", archive)
    return clone


def install_priced_claude(project):
    (project.bin / "claude").write_text(PRICED)
    (project.bin / "claude").chmod(0o755)


def page_of(project):
    """The web page's stages by name, each with its `details`, and the details of the whole run."""
    project.loom("report", "--html", project.home / "page.html")
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', (project.home / "page.html").read_text())[1])
    stages, unseen = {}, list(data["run"]["stages"])
    while unseen:
        stage = unseen.pop()
        stages[stage["name"]] = stage | {"details": data["details"][stage["id"]]}
        unseen += stage["inner"]
    return stages, data["details"]["run"]


def tab(details, title):
    [parts] = [one["parts"] for one in details["tabs"] if one["title"] == title]
    return parts


def report_row(project, stage):
    """The cells of its row in the Markdown report."""
    [row] = [row for row in project.loom("report").stdout.splitlines() if row.startswith(f"| `{stage}` |")]
    return [cell.strip() for cell in row.split("|")[1:-1]]


def ran_and_reused(project):
    return [(run["ran"], run["reused"]) for run in project.json("history")["runs"]]


def test_every_kind_of_fan_out_goes_on_in_another_clone(repository):
    repository.pipeline("""
        defaults: {cli: fake}
        stages:
          empty: {for_each: [], prompt: never}
          outer:
            for_each: [a, b]
            stages:
              name: {run: "echo {{ item }}"}
              inner: {for_each: [1], prompt: "[[sh:touch {{ stages.name.text }}{{ item }}.txt]]"}
          in-turn: {for_each: [p, q], sequential: true, prompt: "[[sh:echo {{ item }} >> turns.txt]]"}
          some:
            for_each: [good, skipped, bad]
            if: item != 'skipped'
            allow_failure: true
            prompt: '[[say:{"fine": {{ "true" if item == "good" else "0" }}}]]'
            outputs: {fine: boolean}
            rounds: 1
          gate: {needs: [empty, outer, in-turn, some], approve: Ship?}
          after: {needs: gate, prompt: "[[sh:cat turns.txt a1.txt b1.txt]]"}
    """)
    repository.commit()
    repository.loom("up", code=3)
    clone = carried(repository, repository.in_place)
    assert clone.statuses() == repository.statuses()
    assert clone.json("diff", "outer[1].inner[0]")["files"] == ["b1.txt"]
    assert clone.loom("logs", "some").stdout == 'some[good] | {"fine": true}\nsome[bad] | {"fine": 0}\n'
    assert "empty has no logs: it ran no process" in clone.loom("logs", "empty", code=2).stderr

    clone.loom("approve")
    assert clone.loom("up").stdout == "p\nq\ndone\n"
    assert clone.new_calls() == ["after"]
    statuses = clone.statuses()
    assert [statuses[f"some[{index}]"] for index in range(3)] == ["succeeded", "skipped", "failed"]


def test_items_with_gates_are_revised_and_approved_in_another_clone(repository):
    repository.pipeline("""
        stages:
          work:
            for_each: [a, b]
            stages:
              do: {cli: fake, prompt: "[[sh:echo work >> {{ item }}.txt]]"}
              ok: {needs: do, approve: "Is {{ item }} fine?", revise: do}
    """)
    repository.commit()
    repository.loom("up", code=3)
    assert repository.json("ps")["runs"][0]["waiting"] == ["work[0].ok", "work[1].ok"]
    repository.loom("approve", "work[1].ok")
    repository.loom("down")

    clone = carried(repository, repository.in_place)
    clone.loom("up", code=3)
    clone.loom("reject", "work[0].ok", "-m", "Again.")
    clone.loom("up", "--approve", "work[0].ok", *([] if repository.in_place else ["--apply"]))
    assert clone.new_calls() == ["work[0].do"]
    assert (clone.read("a.txt"), clone.read("b.txt")) == ("work\nwork\n", "work\n")
    clone.loom("check")


def test_a_revised_loop_that_uses_a_file_is_cleaned_and_goes_on_in_another_clone(repository):
    repository.write("lib.yaml", 'stages: {add: {cli: fake, prompt: "[[sh:echo line >> lines.txt]]"}}\n')
    repository.pipeline("""
        clis: {fake: {command: [fake-agent]}}
        stages:
          loop: {uses: lib.yaml, until: round == 2}
          gate: {needs: loop, approve: Ship?, revise: loop}
    """)
    repository.commit()
    repository.loom("up", code=3)
    repository.loom("reject", "-m", "Again.")
    repository.loom("up", code=3)
    repository.loom("clean")
    repository.git("gc", "-q", "--prune=now")

    clone = carried(repository, repository.in_place)
    clone.loom("approve")
    clone.loom("up")
    clone.loom("up")
    assert clone.new_calls() == []
    assert clone.loom("diff", "loop").stdout.count("+line\n") == 4
    assert clone.loom("logs", "loop.add").stdout == "done\n" * 4


def test_a_loop_that_ran_out_gets_more_rounds_in_another_clone(repository):
    repository.pipeline("""
        stages:
          loop:
            until: round == 3
            rounds: 2
            stages:
              write: {cli: fake, prompt: "[[say:round {{ round }}]]"}
    """)
    repository.commit()
    repository.loom("up", code=1)
    clone = carried(repository, repository.in_place)
    assert clone.loom("up").stdout == "round 3\n"
    assert clone.new_calls() == ["loop.write"]


def test_replies_kept_in_an_earlier_run_are_exported(project):
    project.pipeline("stages: {fan: {for_each: [a, b], cli: fake, prompt: '[[sh:touch {{ item }}.txt]]'}}")
    project.commit()
    project.loom("up")
    project.write("README.md", "edited\n")
    project.commit()
    project.loom("up", "--keep")
    project.loom("up")
    clone = carried(project)
    clone.loom("up")
    assert clone.new_calls() == []


def test_a_resolved_conflict_goes_on_in_another_clone_and_is_not_the_last_stage(project):
    project.pipeline(CONFLICT)
    project.commit()
    project.loom("up", code=3)
    clone = carried(project)
    clone.loom("approve")
    clone.loom("up")
    assert clone.new_calls() == []
    last = clone.json("show")
    assert (last["stage"], last["text"]) == ("last", "settled")


def test_logs_hold_every_round_whether_it_ran_or_was_reused(either):
    either.pipeline(SHRINKING_LOOP)
    for _ in ("ran", "reused"):
        either.loom("up")
        assert either.loom("logs").stdout == "loop.fan[a] | a1\nloop.fan[a] | a2\nloop.fan[b] | b1\n"
        assert either.loom("logs", "loop.fan[1]").stdout == "b1\n"
        stages, _ = page_of(either)
        assert [part["text"] for part in tab(stages["loop.fan[a]"]["details"], "Transcript")] == ["a1", "a2"]
    assert "loop.fan has no item `2`" in either.loom("logs", "loop.fan[2]", code=2).stderr


def test_following_a_stage_in_a_loop_goes_on_into_the_next_round(project):
    project.pipeline("""
        stages:
          loop:
            until: round == 2
            stages:
              say: {run: "echo round {{ round }}"}
              gate: {needs: say, approve: Again?, if: round == 1}
    """)
    engine = project.start("up", "--wait")
    until(lambda: "waiting for a person" in engine.log.read_text(), "the gate")
    follower = project.start("logs", "--follow", "loop.say")
    until(lambda: follower.log.read_text(), "the first round's output")
    project.loom("status")  # gives the follower time to look again, and to find nothing new
    project.loom("approve")
    assert (engine.wait(PATIENCE), follower.wait(PATIENCE)) == (0, 0)
    assert follower.log.read_text() == "round 1\nround 2\n"


def test_history_and_the_summary_count_each_stage_once_and_no_approval(either):
    either.pipeline(SHRINKING_LOOP + "      gate: {needs: loop, approve: Ship?}\n")
    either.loom("up", "--approve", "gate")
    assert "0 stages ran; 2 reused" in either.loom("up").stderr
    assert "0 stages ran; 2 reused" in either.loom("attach").stderr
    assert ran_and_reused(either) == [(0, 2), (2, 0)]


def test_usage_on_the_page_includes_items_that_only_an_earlier_round_had(project):
    install_priced_claude(project)
    project.pipeline(SHRINKING_LOOP.replace("fake", "claude"))
    project.loom("up")
    stages, run = page_of(project)
    [_, row] = tab(run, "Usage")[0]["rows"]
    assert (row[1], row[-1]) == ("3", "$0.75")
    assert "$0.75" in stages["loop.fan"]["details"]["facts"]


def test_a_fan_out_costs_what_this_run_spent_on_it(project):
    install_priced_claude(project)
    project.pipeline("""
        vars: {items: {type: list}}
        stages:
          fan: {for_each: vars.items, cli: claude, prompt: "Do {{ item }}."}
    """)
    project.loom("up", "--var", "items=a,b")
    project.loom("up", "--var", "items=c,b,a")
    assert report_row(project, "fan")[3] == "100 tokens, $0.25"
    assert report_row(project, "fan[a]")[1:4] == ["✅ succeeded (reused)", "", ""]


def test_the_page_names_a_moved_item_by_its_value(project):
    project.pipeline("""
        vars: {items: {type: list}}
        stages:
          fan: {for_each: vars.items, reads: [README.md], run: "echo {{ item }}; seq 50000"}
    """)
    project.loom("up", "--var", "items=a")
    project.loom("up", "--var", "items=b,a")
    stages, _ = page_of(project)
    [transcript] = tab(stages["fan[a]"]["details"], "Transcript")
    assert stages["fan[a]"]["reused"]
    assert "loom logs 'fan[a]'" in transcript["text"]


def test_gates_answered_in_this_run_are_not_reported_as_reused(project):
    project.pipeline("""
        stages:
          each: {for_each: [a], approve: "Is {{ item }} fine?"}
          last: {needs: each, approve: Ship?}
    """)
    project.loom("up", "--approve", "each[0]", code=3)
    project.loom("up", "--approve", "last")
    assert report_row(project, "each")[1] == "✅ succeeded"


def test_mcp_tools_read_and_answer_an_item_in_a_loop(project):
    project.pipeline("""
        stages:
          work:
            for_each: [a, b]
            until: round == 2
            stages:
              do: {cli: fake, prompt: "[[sh:echo {{ round }} >> {{ item }}.txt]] [[say:{{ item }}{{ round }}]]"}
              ok: {needs: do, if: round == 2, approve: "Is {{ item }} fine?"}
    """)
    project.loom("up", code=3)

    async def use_the_tools():
        server = StdioServerParameters(command=LOOM, args=["mcp", "--allow-approve"], env=project.env, cwd=project.root)
        async with Client(server) as client:

            async def call(tool, **arguments):
                return (await client.call_tool(tool, arguments)).content[0].text

            assert re.findall(r"^b\d$", await call("logs", stage="work[1]"), re.MULTILINE) == ["b1", "b2"]
            assert "+1\n+2\n" in await call("diff", stage="work[1]")
            assert "Is b fine?" in await call("show", stage="work[1].ok")
            await call("approve", stage="work[1].ok")
            stages = json.loads(await call("status"))["stages"]
            assert (stages["work[0].ok"]["answer"], stages["work[1].ok"]["answer"]["approved"]) == (None, True)

    trio.run(use_the_tools)


def test_a_used_file_gets_a_notice_only_for_keys_of_its_own(project):
    config = project.home / ".config/loom/config.yaml"
    config.parent.mkdir(parents=True)
    config.write_text("limits: {claude: 2}\n")
    project.write("plain.yaml", "stages: {one: {run: 'true'}}\n")
    project.write("own.yaml", "workspace: {setup: 'false'}\nlimits: {claude: 1}\nstages: {one: {run: 'true'}}\n")
    project.pipeline("stages: {plain: {uses: plain.yaml}, own: {uses: own.yaml}}")
    notices = re.findall(r"`(\w+)` in (\S+) is not applied", project.loom("up").stderr)
    assert notices == [("workspace", "own.yaml"), ("limits", "own.yaml")]


@pytest.mark.parametrize("python", [{}, {"PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}], ids=["utf-8-mode", "ascii"])
def test_text_outside_ascii_works_under_the_c_locale(either, python):
    either.env |= {"LANG": "C", "LC_ALL": "C", **python}
    either.write(".env", "NAME=Zoë\n")
    either.write("données/été.md", "[[sh:echo $NAME > crème.txt]] [[say:{{ vars.word }} 日本]]")
    either.pipeline("""
        vars: {word: {description: A word}}
        env_file: .env
        stages:
          écrire: {cli: fake, cwd: données, prompt_file: données/été.md, writes: [données/crème.txt]}
          lire:
            needs: écrire
            env: {PLACE: Köln}
            run: echo $(cat données/crème.txt) $PLACE {{ stages.écrire.text }} "${PYTHONUTF8-unset}"
    """)
    done = either.loom("up", "--var", "word=naïve")
    assert done.stdout == f"Zoë Köln naïve 日本 {python.get('PYTHONUTF8', 'unset')}\n"
    assert "écrire | naïve 日本" in done.stderr
    assert either.json("diff", "écrire")["files"] == ["données/crème.txt"]

    # The same keys as under a UTF-8 locale.
    either.new_calls()
    either.loom("up", "--var", "word=naïve", env={"LANG": "C.UTF-8", "LC_ALL": "C.UTF-8"})
    assert either.new_calls() == []
