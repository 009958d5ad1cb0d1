import textwrap

SHAPES = """
    defaults: {cli: fake}
    stages:
      调查: {for_each: [a, b], prompt: look}
      plan: {needs: 调查, prompt: plan}
      lint: {needs: 调查, run: "true", if: 'env.X == "<a>"'}
      sign-off: {needs: [plan, 调查], approve: Go?, revise: plan}
      end:
        needs: [sign-off, lint]
        until: round == 2
        rounds: 5
        stages:
          build: {prompt: build}
          test: {needs: build, run: "true"}
"""


def test_text_shows_lanes_fan_outs_loops_and_revise(folder):
    folder.pipeline(SHAPES)
    assert folder.loom("graph").stdout == textwrap.dedent("""\
        ●   调查[]      fake, for each of 2 items
        │
        ├─● plan        fake
        │ │
        ● │ lint        shell, if env.X == "<a>"
        │ │
        │ ◆ sign-off    approval, a rejection revises plan
        │ │
        ■─╯ end         group, repeats until round == 2, at most 5 rounds
              ● build   fake
              │
              ● test    shell
    """)


def test_a_graph_too_wide_for_lanes_names_the_needs(folder):
    names = [f"s{number}" for number in range(20)]
    stages = "".join(f"  {name}: {{run: 'true'}}\n" for name in names)
    folder.pipeline(f"stages:\n{stages}  last: {{run: 'true', needs: [{', '.join(names)}]}}\n")
    assert folder.loom("graph").stdout.splitlines()[-1] == f"● last   shell, after {' + '.join(names)}"


def test_mermaid_keeps_names_and_expressions_out_of_its_syntax(folder):
    folder.pipeline(SHAPES)
    lines = [line.strip() for line in folder.loom("graph", "--format", "mermaid").stdout.splitlines()]
    assert lines[0] == "flowchart LR"
    assert 's0[["调查<br>fake, for each of 2 items"]]' in lines
    assert 's2("lint<br>shell, if env.X == #34;#60;a#62;#34;")' in lines
    assert 'subgraph s4 ["end · group, repeats until round == 2, at most 5 rounds"]' in lines
    edges = {"s0 --> s1", "s0 --> s2", "s1 --> s3", "s3 --> s4", "s2 --> s4", "s5 --> s6", "s3 -. revise .-> s1"}
    assert {line for line in lines if "->" in line} == edges


def test_dot_quotes_labels_and_clips_edges_at_groups(folder):
    folder.pipeline(SHAPES)
    lines = [line.strip() for line in folder.loom("graph", "--format", "dot").stdout.splitlines()]
    assert r's2 [label="lint\nshell, if env.X == \"<a>\""]' in lines
    assert "subgraph cluster_s4 {" in lines
    assert "s3 -> s5 [lhead=cluster_s4]" in lines
    assert "s3 -> s1 [label=revise, style=dashed, constraint=false]" in lines


def test_json_has_every_stage_with_its_group(folder):
    folder.pipeline(SHAPES)
    stages = folder.json("graph")["stages"]
    assert list(stages) == ["调查", "plan", "lint", "sign-off", "end", "end.build", "end.test"]
    assert stages["调查"]["fans_out"]
    assert (stages["sign-off"]["waits"], stages["sign-off"]["revise"]) == (["plan"], "plan")
    assert (stages["end.test"]["group"], stages["end.test"]["waits"]) == ("end", ["end.build"])
    assert "Give one" in folder.loom("graph", "--json", "--format", "dot", code=2).stderr
