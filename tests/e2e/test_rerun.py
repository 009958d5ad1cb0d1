"""Whether `up` continues or starts anew, and running part of a pipeline."""

from tests.e2e.test_reuse import paid, scripts

FLAKY = """
    vars: {task: {}}
    stages:
      build: {cli: fake, prompt: "[[say:{{ vars.task }}]]", verify: echo verify >> $OUT/ran}
      test: {needs: build, run: "test -e $OUT/fixed; echo {{ vars.task }}"}
"""
CHAIN = """
    defaults: {cli: fake}
    stages:
      a: {reads: [README.md], prompt: "[[say:a one]]"}
      b: {needs: a, prompt: "[[sh:echo b >> b.txt; cat b.txt]] [[2:say:second]] [[3:say:third]]"}
      c: {needs: b, prompt: hi}
      aside: {reads: [README.md], prompt: hi}
"""


def run_id(project):
    return (project.root / ".loom/loom/current").readlink().name


def test_a_failed_run_goes_on_with_its_vars_until_they_change(either):
    either.pipeline(FLAKY)
    paid(either, "--var", "task=tea", code=1)
    runs = [run_id(either)]
    assert (paid(either, code=1), run_id(either)) == ([], runs[-1])

    def is_new():
        runs.append(run_id(either))
        return runs[-1] > runs[-2]

    assert paid(either, "--restart", "--var", "task=tea", code=1) == [] and is_new()
    assert paid(either, "--var", "task=cake", code=1) == ["build"] and is_new()

    either.write("README.md", "edited\n")
    assert "README.md changed" in either.loom("up", code=1).stderr
    assert either.new_calls() == [] and not is_new()
    (either.outside / "fixed").touch()
    assert either.loom("up").stdout == "cake\n"

    either.write("README.md", "edited again\n")
    scripts(either)
    done = either.loom("up", "--keep", "--var", "task=cake")
    assert (done.stdout, either.new_calls(), scripts(either)) == ("cake\n", [], ["verify"])
    assert "--keep" in done.stderr and is_new()
    assert paid(either, "--var", "task=cake") == [] and is_new()


def test_a_waiting_run_goes_on_with_the_files_it_began_with(project):
    project.pipeline("""
        stages:
          think: {cli: fake, prompt: hi}
          gate: {needs: think, approve: "Go?"}
          show: {needs: gate, run: cat README.md}
    """)
    paid(project, code=3)
    first = run_id(project)
    project.write("README.md", "edited\n")
    done = project.loom("up", "--approve", "gate")
    assert (done.stdout, project.new_calls(), run_id(project)) == ("hello\n", [], first)
    assert "README.md changed" in done.stderr


def test_continuing_grants_more_rounds(either):
    either.pipeline("""
        defaults: {cli: fake}
        stages:
          fix: {prompt: "[[sh:echo x >> fix.txt]]", verify: "test $(wc -l < fix.txt) -ge 3", rounds: 2}
          loop: {needs: fix, until: round == 4, rounds: 2, stages: {try: {prompt: "{{ round }}"}}}
    """)
    assert paid(either, code=1) == ["fix", "fix"]
    assert paid(either, code=1) == ["fix", "loop.try", "loop.try"]
    assert paid(either) == ["loop.try", "loop.try"]


def test_up_stops_at_a_stage_and_run_repeats_one(either):
    either.pipeline(CHAIN)
    assert either.actions("b") == {"a": "run", "b": "run"}
    assert paid(either, "b") == ["a", "b"]
    assert either.statuses() == {"a": "succeeded", "b": "succeeded", "c": "pending", "aside": "pending"}
    assert paid(either) == ["aside", "c"]

    either.edit("a one", "a two")
    done = either.loom("run", "--stage", "b")
    assert either.new_calls() == ["b"]
    assert "a one" in either.calls()[-1]["prompt"]
    assert "stale" in done.stderr
    if (either.root / ".git").exists():
        assert done.stdout == "b\nsecond\n"
    either.loom("check", code=1)

    either.edit("a two", "a one")
    either.loom("run", "--stage", "b", "--downstream")
    assert either.new_calls() == ["b", "c"]
    assert paid(either) == []


def test_run_first_runs_the_needs_that_have_no_result(either):
    either.pipeline(CHAIN)
    either.loom("run", "--stage", "b")
    assert either.new_calls() == ["a", "b"]
    assert "`aside`" in either.loom("run", "--stage", "asid", code=2).stderr


def test_each_name_keeps_a_line_of_its_own(project):
    project.pipeline(FLAKY)
    engines = [project.start("-p", task, "up", "--var", f"task={task}") for task in ("tea", "cake")]
    assert [engine.wait() for engine in engines] == [1, 1]
    (project.outside / "fixed").touch()
    assert project.loom("up", "-p", "tea").stdout == "tea\n"
    assert project.statuses("-p", "cake")["test"] == "failed"
    assert project.new_calls() == ["build", "build"]
    assert not list(project.root.glob("*.lock"))
    project.loom("status", code=2)
    project.loom("up", "-p", "../up", code=2)


def test_a_reply_outlasts_a_script_that_stood_in_for_its_agent(project):
    for stage in ("{cli: fake, prompt: hi}", "{run: echo stub}", "{cli: fake, prompt: hi}"):
        project.pipeline(f"stages: {{build: {stage}}}")
        project.loom("up")
    assert len(project.calls()) == 1


def test_a_script_runs_again_after_an_agent_has_overtaken_it(project):
    first, second = (f"{{reads: [], run: echo {version} > $OUT/live}}" for version in ("v1", "v2"))
    for stage in (first, second, "{cli: fake, prompt: '[[sh:echo agent > $OUT/live]]'}", first):
        project.pipeline(f"stages: {{deploy: {stage}}}")
        said = project.loom("up").stderr
    assert "another kind of stage" in said
    assert (project.outside / "live").read_text() == "v1\n"


def test_the_plan_of_a_fan_out_that_turns_from_scripts_to_agents(project):
    for items in ("[p, q]", "[p]"):
        project.pipeline(f"stages: {{each: {{for_each: {items}, run: 'echo {{{{ item }}}}'}}}}")
        project.loom("up")
    project.pipeline("stages: {each: {for_each: [p, q], cli: fake, prompt: '{{ item }}'}}")
    assert project.actions() == {"each": "run", "each[0]": "run", "each[1]": "run"}


def test_a_failed_item_that_left_its_list_is_tried_again_when_it_returns(project):
    for items, answer, command, code in [
        ("[p, q]", "junk", ["up"], 1),
        ("[p]", '{"n": 1}', ["up"], 0),
        ("[p, q]", '{"n": 2}', ["run", "--stage", "last"], 0),
    ]:
        (project.outside / "answer").write_text(answer)
        project.pipeline(f"""
            stages:
              each: {{for_each: {items}, run: cat $OUT/answer, outputs: {{n: integer}}}}
              last: {{needs: each, run: "true"}}
        """)
        project.loom(*command, code=code)
    assert project.show("each[1]")["outputs"] == {"n": 2}
