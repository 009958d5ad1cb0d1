"""Groups: nested, used from another file, and repeating."""

from tests.e2e.loops import crash, endings, marks, prompts

LOOP = """
    stages:
      loop:
        until: stages.count.text | int == 4
        rounds: 4
        stages:
          write: {cli: fake, prompt: "[[3:sh:hold]] [[sh:echo {{ round }} >> log.txt]]"}
          count: {needs: write, run: "echo {{ round }} >> $OUT/counted; wc -l < log.txt"}
      after: {needs: loop, run: cat log.txt}
"""


def test_inner_stages_inherit_the_inputs_and_the_final_ones_hand_on(project):
    project.pipeline("""
        defaults: {cli: fake}
        stages:
          brief: {prompt: "[[sh:echo from-brief > brief.txt]] [[say:the brief]]"}
          aside: {run: echo the aside}
          outer:
            needs: brief
            env: {COLOUR: red}
            stages:
              early: {prompt: "[[say:only early]]"}
              inner:
                needs: early
                stages:
                  deep: {run: "echo $COLOUR $(cat brief.txt) {{ stages.aside.text }} | tee deep.txt"}
              other: {run: echo the other}
          last: {needs: outer, prompt: "[[sh:cat deep.txt]] [[say:{{ stages.outer.stages.inner.stages.deep.status }}]]"}
    """)
    assert project.loom("up").stdout == "red from-brief the aside\nsucceeded\n"
    assert "the brief" in prompts(project, "outer.early")[0]
    [told] = prompts(project, "last")
    assert "red from-brief" in told
    assert "the other" in told
    assert "only early" not in told


def test_how_groups_fail(project):
    project.pipeline("""
        stages:
          broken:
            allow_failure: true
            stages:
              good: {run: touch good.txt}
              bad: {needs: good, run: echo why; exit 7}
              never: {needs: bad, run: "true"}
          look: {run: "test ! -e good.txt; echo {{ stages.broken.stages.bad.exit_code }} > $OUT/code"}
          endless: {until: "false", stages: {turn: {run: "echo {{ round }} >> $OUT/rounds"}}}
          vague: {until: stages.say.text, stages: {say: {run: echo perhaps}}}
          confined: {writes: [docs/**], stages: {stray: {run: touch stray.txt}}}
          skipped: {if: "false", stages: {inside: {run: exit 1}}}
          after: {needs: endless, run: "true"}
    """)
    project.loom("up", code=1)
    expected = {"broken": "exit", "broken.never": "blocked", "look": "succeeded", "endless": "until"}
    expected |= {"vague": "template", "confined": "writes", "skipped": "skipped", "after": "blocked"}
    assert expected.items() <= endings(project).items()
    assert marks(project, "code") == ["7"]
    assert "good.txt" in project.loom("diff", "broken").stdout
    assert marks(project, "rounds") == ["1", "2", "3"]


def test_a_timeout_covers_the_whole_group_but_not_its_wait_for_a_person(project):
    project.pipeline("""
        stages:
          slow:
            timeout: 300ms
            stages:
              stuck: {run: sleep 600}
              never: {needs: stuck, run: "true"}
          spinning: {timeout: 300ms, until: "false", rounds: 100, stages: {turn: {run: sleep 0.1}}}
          patient: {timeout: 1ms, stages: {ask: {approve: Go?}}}
    """)
    project.loom("up", code=1)
    project.loom("approve")
    project.loom("up", code=1)
    expected = {"slow": "timeout", "slow.never": "blocked", "spinning": "timeout", "patient": "succeeded"}
    assert expected.items() <= endings(project).items()


def test_a_used_file_has_its_own_vars_and_can_be_used_again(project):
    project.write("lib/say.md", "[[sh:echo {{ vars.word * vars.times }} > {{ vars.word }}.txt]]")
    project.write(
        "lib/make.yaml",
        "vars: {word: {description: A word}, times: 2}\nstages: {make: {cli: fake, prompt_file: say.md}}",
    )
    project.pipeline("""
        vars: {word: outer}
        clis: {fake: {command: [fake-agent]}}
        stages:
          pick: {run: echo a}
          one: {uses: lib/make.yaml, with: {word: "{{ stages.pick.text }}", times: 3}}
          many: {for_each: [b, c], uses: lib/make.yaml, with: {word: "{{ item }}"}}
          after: {needs: [one, many], run: "cat ?.txt; echo {{ stages.many.each[1].stages.make.files[0] }}"}
    """)
    assert project.loom("up").stdout.split() == ["aaa", "bb", "cc", "c.txt"]
    project.new_calls()
    project.edit("times: 2", "times: 1", "lib/make.yaml")
    assert project.loom("up").stdout.split() == ["aaa", "b", "c", "c.txt"]
    assert project.new_calls() == ["many[0].make", "many[1].make"]

    project.edit("times: 3", "tims: 3")
    assert "times" in project.loom("up", code=2).stderr


def test_each_round_sees_the_last_ones_files_and_results(either):
    either.pipeline("""
        stages:
          loop:
            until: stages.test.ok
            stages:
              fix: {cli: fake, prompt: "[[sh:echo {{ round }} >> log.txt]] told: <{{ previous.test.text }}>"}
              test: {needs: fix, run: "echo $(cat log.txt); grep -q 3 log.txt", allow_failure: true}
          after: {run: "echo {{ stages.loop.stages.test.text }} in {{ stages.loop.files }}"}
    """)
    for _ in range(2):
        assert either.loom("up").stdout == '1 2 3 in ["log.txt"]\n'
        assert [prompt.partition("told: ")[2] for prompt in prompts(either, "loop.fix")] == ["<>", "<1>", "<1 2>"]


def test_a_crash_in_round_3_goes_on_in_round_3(either):
    either.pipeline(LOOP)
    crash(either)
    assert either.loom("up").stdout == "1\n2\n3\n4\n"
    lock = either.read("loom.lock")
    assert set(either.actions().values()) == {"reuse"}
    either.loom("up")
    assert either.read("loom.lock") == lock
    assert len(either.calls()) == 4
    assert marks(either, "counted") == ["1", "2", "3", "4"]


def test_continuing_grants_the_rounds_again(project):
    project.pipeline(LOOP.replace("[[3:sh:hold]]", "").replace("rounds: 4", "rounds: 2").replace("== 4", "== 5"))
    for code, calls in ((1, 2), (1, 2), (0, 1), (0, 0)):
        project.loom("up", code=code)
        assert len(project.new_calls()) == calls
    assert marks(project, "counted") == ["1", "2", "3", "4", "5"]


def test_a_pause_in_round_3_goes_on_in_round_3(project):
    project.pipeline("""
        stages:
          loop:
            until: stages.ask.ok
            stages:
              write: {cli: fake, prompt: "[[sh:echo {{ round }} >> log.txt]]"}
              ask: {needs: write, if: round == 3, approve: "Stop after round {{ round }}?"}
          after: {needs: loop, run: cat log.txt}
    """)
    assert "Stop after round 3?" in project.loom("up", code=3).stderr
    project.loom("approve", "loop.ask")
    assert project.loom("up").stdout == "1\n2\n3\n"
    assert len(project.calls()) == 3


def test_a_gate_in_a_fan_out_in_a_loop(project):
    project.pipeline("""
        stages:
          loop:
            until: stages.parts.each | map(attribute='stages.ask.outputs.choice') | unique | list == ['done']
            stages:
              parts:
                for_each: [a, b]
                stages:
                  write: {cli: fake, prompt: "[[sh:echo {{ item }}{{ round }} >> {{ item }}.txt]]"}
                  ask: {needs: write, approve: "{{ item }} in round {{ round }}?", choices: [done, more], revise: write}
          after: {needs: loop, run: cat a.txt b.txt}
    """)
    first, second = "loop.parts[0].ask", "loop.parts[1].ask"
    project.loom("up", code=3)
    project.loom("approve", first, "--choice", "done")
    project.loom("approve", second, "--choice", "more")
    said = project.loom("up", code=3).stderr
    assert "a in round 2?" in said
    assert "b in round 2?" in said
    assert len(project.new_calls()) == 4

    project.loom("approve", first, "--choice", "done")
    project.loom("reject", second, "-m", "once more")
    assert project.loom("up", "--approve", f"{second}=done").stdout.split() == ["a1", "a2", "b1", "b2", "b2"]
    assert project.new_calls() == ["loop.parts[1].write"]


def test_a_crash_in_granted_rounds_grants_no_more(project):
    project.pipeline(LOOP.replace("rounds: 4", "rounds: 2").replace("== 4", "== 9"))
    project.loom("up", code=1)
    crash(project)
    project.loom("up", code=1)
    assert len(project.calls()) == 4


def test_loops_nest(project):
    project.pipeline("""
        stages:
          outer:
            until: round == 2
            stages:
              label: {run: "echo {{ round }}"}
              inner:
                until: round == 2
                handoff: "{{ stages.note.text }} after {{ round }}"
                stages:
                  note: {run: "echo {{ stages.label.text }}.{{ round }} >> log.txt; echo $(cat log.txt)"}
    """)
    assert project.loom("up").stdout == "1.1 1.2 2.1 2.2 after 2\n"


def test_mending_until_costs_no_call(project):
    project.pipeline(LOOP.replace("[[3:sh:hold]]", "").replace("== 4", "== 40"))
    project.loom("up", code=1)
    project.edit("== 40", "== 2")
    assert project.loom("up").stdout == "1\n2\n"
    assert len(project.calls()) == 4
