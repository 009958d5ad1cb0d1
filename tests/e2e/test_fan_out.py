"""`for_each`, `parallel` and `sequential`."""

import pytest

from tests.e2e.loops import crash, endings, marks, prompts


def test_items_come_from_outputs_and_their_changes_are_merged(project):
    project.pipeline("""
        stages:
          list:
            run: echo '[{"name":"a"}, {"name":"b c"}, {"name":"skip"}]'
            schema: {type: array}
          make:
            for_each: stages.list.outputs
            if: item.name != 'skip'
            cli: fake
            writes: "{{ item.name }}.txt"
            prompt: "[[sh:test ! -e a.txt; touch '{{ item.name }}.txt']] [[say:made {{ item.name }}]]"
            parallel: 1
          none: {for_each: [], run: exit 1}
          twice: {for_each: [x, x], run: "echo {{ item }} >> $OUT/twice"}
          sum:
            needs: [make, none, twice]
            cli: fake
            prompt: |
              [[sh:ls *.txt]] [[say:{{ stages.none.each | length }}]]
              {% for one in stages.make.each %}[[say:{{ one.item.name }} {{ one.status }} {{ one.files }}.]]{% endfor %}
    """)
    assert project.loom("up").stdout.splitlines() == [
        *("a.txt", "b c.txt", "0"),
        *('a succeeded ["a.txt"].', 'b c succeeded ["b c.txt"].', "skip skipped ."),
    ]
    assert marks(project, "twice") == ["x", "x"]
    assert "made b c" in prompts(project, "sum")[0]


def test_one_new_item_costs_one_call_wherever_it_stands(project):
    project.pipeline("""
        vars: {names: {type: list}}
        stages:
          plain: {for_each: vars.names, cli: fake, prompt: "[[sh:touch {{ item }}.txt]]"}
          group:
            for_each: vars.names
            stages:
              first: {cli: fake, prompt: "[[say:{{ item }}]]"}
              second: {needs: first, cli: fake, prompt: x}
    """)
    project.loom("up", "--var", "names=b,c")
    project.new_calls()
    project.loom("up", "--var", "names=a,c,b")
    assert project.new_calls() == ["group[0].first", "group[0].second", "plain[0]"]
    project.loom("up", "--var", "names=c", "--apply")
    assert project.new_calls() == []
    assert [path.name for path in project.root.glob("*.txt")] == ["c.txt"]


def test_one_new_item_from_an_earlier_stage_costs_one_call(project):
    project.pipeline("""
        stages:
          list: {run: cat $OUT/names}
          make: {for_each: stages.list.text | lines, cli: fake, prompt: "make {{ item }}"}
    """)
    for names, calls in (("b\nc\n", ["make[0]", "make[1]"]), ("a\nb\nc\n", ["make[0]"])):
        (project.outside / "names").write_text(names)
        project.loom("up")
        assert project.new_calls() == calls


def test_parallel_is_both_reached_and_kept_to(project):
    project.pipeline("""
        stages:
          pairs:
            for_each: [1, 2, 3, 4]
            parallel: 2
            run: |
              echo 1 >> $OUT/load
              touch $OUT/started-{{ item }}
              until [ -e $OUT/started-{{ item + 1 if item is odd else item - 1 }} ]; do sleep 0.02; done
              echo -1 >> $OUT/load
    """)
    project.loom("up")
    steps = [int(step) for step in marks(project, "load")]
    assert max(sum(steps[:end]) for end in range(len(steps))) == 2


def test_sequential_items_build_on_the_last_success_and_leftovers_are_named(project):
    project.pipeline("""
        stages:
          steps:
            for_each: [a, bad, c]
            sequential: true
            allow_failure: true
            cli: fake
            prompt: "[[sh:echo {{ item }} >> log.txt]]"
            verify: "! grep bad log.txt"
            rounds: 1
          report:
            run: cat log.txt; echo left {{ stages.steps.each | rejectattr('ok') | map(attribute='item') | join }}
    """)
    assert project.loom("up").stdout == "a\nc\nleft bad\n"
    assert len(project.new_calls()) == 3
    project.loom("up")
    assert project.new_calls() == []


def test_a_failed_item_fails_the_stage_and_only_it_runs_again(project):
    project.pipeline("""
        defaults: {cli: fake}
        stages:
          wide: {for_each: [a, b, c], prompt: "[[sh:test {{ item }} != b -o -e $OUT/mended]]"}
          long: {for_each: [a, b, c], sequential: true, prompt: "[[sh:test {{ item }} != b -o -e $OUT/mended]]"}
          after: {needs: wide, run: "true"}
    """)
    project.loom("up", code=1)
    assert endings(project) == {
        "wide": "exit",
        "wide[0]": "succeeded",
        "wide[1]": "exit",
        "wide[2]": "succeeded",
        "long": "exit",
        "long[0]": "succeeded",
        "long[1]": "exit",
        "long[2]": "blocked",
        "after": "blocked",
    }
    project.new_calls()
    (project.outside / "mended").touch()
    project.loom("up")
    assert project.new_calls() == ["long[1]", "long[2]", "wide[1]"]
    project.loom("run", "--stage", "wide[2]")
    assert project.new_calls() == ["wide[2]"]


def test_a_value_that_is_no_list_and_items_that_collide_are_errors(project):
    project.pipeline("""
        stages:
          words: {run: echo a b}
          text: {for_each: stages.words.text, run: touch $OUT/ran}
          clash: {for_each: [a, b], run: "echo {{ item }} > README.md"}
    """)
    said = project.loom("up", code=1).stderr
    assert {"text": "template", "clash": "conflict"}.items() <= endings(project).items()
    assert not (project.outside / "ran").exists()
    assert all(word in said for word in ("list", "clash[a]", "clash[b]", "README.md"))


@pytest.mark.parametrize("order", ["parallel: 2", "sequential: true"])
def test_a_crash_among_the_items_repeats_no_call(project, order):
    project.pipeline("""
        stages:
          make:
            for_each: [a, b, hold, d]
            ORDER
            cli: fake
            prompt: "[[sh:{{ 'hold' if item == 'hold' else 'true' }}; touch {{ item }}.txt]]"
          after: {needs: make, run: echo *.txt}
    """)
    project.edit("ORDER", order)
    crash(project)
    assert project.loom("up").stdout == "a.txt b.txt d.txt hold.txt\n"
    assert project.new_calls() == [f"make[{index}]" for index in range(4)]


@pytest.mark.parametrize(
    ("maker", "items"),
    [
        ("run: echo {{ vars.names }} | tr , '\\n'", "stages.find.text | lines"),
        ("{outputs}\n            run: echo {{ dict(names=vars.names.split(',')) }}", "stages.find.outputs.names"),
    ],
)
def test_a_new_item_costs_one_call_though_the_stage_needs_the_lists_maker(project, maker, items):
    project.pipeline(f"""
        vars: {{names: "a,b"}}
        stages:
          find:
            {maker.replace("{outputs}", 'outputs: {names: "list[string]", note?: string}')}
          work: {{needs: find, cli: fake, for_each: "{items}", prompt: "Do {{{{ item }}}}"}}
    """)
    project.loom("up")
    assert project.new_calls() == ["work[0]", "work[1]"]
    project.loom("up", "--var", "names=new,a,b")
    assert [call["prompt"] for call in project.calls()[2:]] == ["Do new"]


def test_an_item_is_told_the_rest_of_what_the_lists_maker_said(project):
    project.pipeline("""
        defaults: {cli: fake}
        stages:
          plan:
            prompt: '[[say:Use tabs.]] [[say:{"files": ["a.py", "b.py"], "style": "terse"}]]'
            outputs: {files: "list[string]", style: string}
          work: {needs: plan, for_each: stages.plan.outputs.files, prompt: "Do {{ item }}"}
    """)
    project.loom("up", "-j1")
    told = project.calls()[1]["prompt"]
    assert "Use tabs." in told
    assert "terse" in told
    assert "b.py" not in told
