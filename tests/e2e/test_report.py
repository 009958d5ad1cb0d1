import json
import re

from markdown_it import MarkdownIt

from loomfile.state.journal import find_run
from loomfile.state.project import Project as ProjectState
from loomfile.views.markdown import report
from loomfile.views.text import excerpt

HOSTILE = "@octocat ``` | <img src=x> [a](b)\n```\n````\n# @octocat </details></script><!-- \x1b[31mred hunter2hunter2"
TALKERS = """
    secrets: PIN
    defaults: {cli: fake}
    stages:
      build: {prompt: "[[sh:echo $PIN > app.txt; cat $OUT/hostile]]", verify: echo checked}
      broken: {run: "cat $OUT/hostile >&2; exit 4", allow_failure: true}
      each: {for_each: [1, 2], run: "true"}
      gate: {needs: build, approve: "{{ stages.build.text }}"}
"""


def talk(project):
    (project.outside / "hostile").write_text(HOSTILE)
    project.pipeline(TALKERS)
    project.loom("up", code=3, env={"PIN": "hunter2hunter2"})


def parsed(text):
    blocks = MarkdownIt("commonmark").enable("table").parse(text)
    return [token for block in blocks for token in block.children or [block]]


def embedded(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


def test_markdown_tells_the_run_and_keeps_what_stages_said_as_code(project):
    talk(project)
    text = project.loom("report").stdout
    assert "is waiting for a person" in text.splitlines()[0]
    assert "### `broken` failed (exit), which `allow_failure` allows" in text
    assert "### `gate` asks" in text
    assert "| `each[1: 2]` | ✅ succeeded |" in text
    assert "app.txt | 1 +" in text
    assert "s0 --> s3" in text
    assert "hunter2" not in text
    assert "\x1b" not in text
    tokens = parsed(text)
    assert {token.type for token in tokens if "octocat" in token.content} == {"fence", "code_inline"}
    assert not [token for token in tokens if token.type in ("html_block", "html_inline", "link_open")]

    line = ProjectState(project.root / "loom.yaml")
    state = find_run(line, None)
    whole = len(report(line, state).encode())
    for limit in range(100, whole, 61):
        cut = report(line, state, limit=limit)
        assert len(cut.encode()) <= limit
        assert [token.type for token in parsed(cut) if "was cut here" in token.content] == ["text"]
        assert not [token for token in parsed(cut) if token.type == "text" and "octocat" in token.content]


def test_the_page_holds_each_stage_masked_and_needs_no_pipeline_file(project):
    talk(project)
    project.write("loom.yaml", "stages: [")
    project.loom("report", "--html", project.outside / "run.html")
    page = (project.outside / "run.html").read_text()
    assert "hunter2" not in page
    assert page.count("</script>") == 2
    assert "<img" not in page
    data = embedded(page)
    build = data["details"][data["run"]["stages"][0]["id"]]
    tabs = {tab["title"]: tab["parts"][0].get("text") for tab in build["tabs"]}
    assert list(tabs) == ["Envelope", "Prompt", "Transcript", "Checks", "Diff", "Usage"]
    assert tabs["Diff"].endswith("+***")
    assert tabs["Checks"] == "$ echo checked\nchecked"
    assert "cannot write" in project.loom("report", "--html", "no/such/run.html", code=2).stderr


def test_long_output_is_cut_with_a_marker_and_reused_work_is_still_shown(folder):
    folder.pipeline("stages: {long: {run: seq 300000, cache: true}}")
    folder.loom("up")
    folder.loom("up")
    folder.loom("report", "--html", folder.outside / "run.html")
    page = (folder.outside / "run.html").read_text()
    assert len(page) < 600_000
    assert "bytes cut; `loom logs long --run" in page
    assert "Command, from run" in page
    text = folder.json("report")["markdown"]
    assert "succeeded (reused)" in text
    assert re.search(r"```text\n1\n2\n.*bytes cut; `loom show long --run .*\n300000\n```", text, re.DOTALL)


def test_a_control_sequence_hides_no_part_of_a_diff(project):
    project.pipeline(r"""stages: {edit: {run: 'printf "a\033]b\rc\n" > app.txt'}}""")
    project.loom("up")
    project.loom("report", "--html", "run.html")
    assert "+a␛]b␍c" in project.read("run.html")


def test_work_from_before_a_gate_is_not_called_reused(folder):
    folder.pipeline("stages: {make: {run: 'true'}, gate: {needs: make, approve: Go on}}")
    folder.loom("up", code=3)
    folder.loom("up", "--approve", "gate")
    assert "reused" not in folder.loom("report").stdout


def test_a_rehearsal_is_labelled(folder):
    folder.pipeline("stages: {plan: {cli: claude, prompt: plan}}")
    folder.write("script.yaml", "plan: scripted")
    folder.loom("up", "--rehearse", "script.yaml")
    assert "This is a rehearsal" in folder.loom("report").stdout
    folder.loom("report", "--html", "run.html")
    assert "This is a rehearsal" in embedded(folder.read("run.html"))["run"]["warnings"][0]


def test_an_excerpt_is_whole_up_to_its_limit():
    assert excerpt([b"abc", b"def"], 6) == "abcdef"
    assert excerpt([b"ab", b"cdefg", b"h"], 6) == "abc\n[... 2 bytes cut ...]\nfgh"
