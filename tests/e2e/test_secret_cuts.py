"""No part of a secret shows where loom cuts a text. Secrets here are made of letters that nothing else prints."""

import pytest

from loomfile.engine.follow import SHOWN_PER_LOOK
from loomfile.engine.handoffs import AUTOMATIC_LIMIT
from loomfile.engine.stages.checks import EVIDENCE_BYTES
from loomfile.state.blobs import INLINE
from tests.e2e.project import until

LETTERS = "бгджзилпфцчшщыэюя"
SHORT, LONG = LETTERS[:6], LETTERS + LETTERS[::-1]  # two bytes a letter


def shown(*texts):
    return "".join(letter for text in texts for letter in text if letter in LETTERS)


def all_that_is_printed(project):
    project.loom("report", "--html", page := project.home / "report.html")
    commands = ("status", "status --json", "logs", "report", "graph")
    return [page.read_text(), *(project.loom(*command.split()).stdout for command in commands)]


@pytest.mark.parametrize("secret", [SHORT, LONG])
def test_the_end_of_long_output(folder, secret):
    folder.env["PIN"] = secret
    folder.pipeline(f"""
        secrets: PIN
        stages:
          flood: {{run: 'printf "%s%{SHOWN_PER_LOOK - 6}s" "$PIN" end'}}
          failure: {{run: 'printf "%s%{INLINE - 6}s" "$PIN$PIN$PIN" end >&2; false'}}
          checked: {{cli: fake, prompt: Go., rounds: 1, verify: 'printf "%s%{INLINE - 6}s" "$PIN" end; false'}}
    """)
    said = folder.loom("up", code=1).stderr
    assert "bytes not shown here" in said
    assert said.count("   end\n") >= 4
    assert shown(said, *all_that_is_printed(folder)) == ""


def test_a_flood_that_pauses_inside_a_secret(folder):
    folder.env["PIN"] = SHORT
    folder.pipeline("""
        secrets: PIN
        stages:
          flood:
            run: |
              python -c 'import os; os.write(1, ("line\\n" * 9000 + "ready\\n" + os.environ["PIN"][:3]).encode())'
              until [ -e "$OUT/go" ]; do sleep 0.05; done
              echo "${PIN:3}"
    """)
    engine = folder.start("up")
    until(lambda: "ready\n" in engine.log.read_text())
    (folder.outside / "go").touch()
    assert engine.wait() == 0
    assert shown(engine.log.read_text()) == ""


def test_the_head_and_tail_that_an_agent_is_given(folder):
    def across_both_cuts(limit, before=0):
        return f'printf "%{limit // 2 - 6 - before}s%s%{limit}s%s%{limit // 2 - 6}s" a "$PIN" b "$PIN" c'

    folder.env["PIN"] = SHORT
    folder.write("check", across_both_cuts(EVIDENCE_BYTES, len("$ bash check\n")) + "; false")
    folder.pipeline(f"""
        secrets: PIN
        stages:
          long: {{run: '{across_both_cuts(AUTOMATIC_LIMIT)}'}}
          agent: {{needs: long, cli: fake, prompt: Go., rounds: 2, verify: bash check}}
    """)
    folder.loom("up", code=1)
    prompt = folder.calls()[-1]["prompt"]
    assert all(f" a\n[... {limit + 24} bytes cut;" in prompt for limit in (AUTOMATIC_LIMIT, EVIDENCE_BYTES))
    assert shown(prompt) == ""


def test_a_secret_of_short_lines_and_one_that_is_written_in_the_file(folder):
    folder.env |= {"PIN": "бг\nдж\nзи", "API_TOKEN": LONG}
    folder.pipeline(f"""
        secrets: PIN
        stages:
          failure: {{run: 'printf "%s\\n" "$PIN" {{1..11}}; false'}}
          whole: {{run: 'echo "$PIN"; false'}}
          ask: {{approve: "{{{{ env.PIN }}}}?"}}
          noted: {{if: "'{"x" * 52}{LONG}' == ''", run: "true"}}
    """)
    assert shown(folder.loom("up", code=None).stderr, *all_that_is_printed(folder)) == ""


def test_a_line_that_is_shortened(folder):
    folder.env["PIN"] = SHORT
    folder.pipeline("""
        secrets: PIN
        stages:
          activity: {cli: fake, prompt: '[[sh:printf "%0156d%s\\n" 0 "$PIN"]]'}
          last-words: {cli: fake, prompt: '[[sh:printf "%s%01997d" "$PIN" 0 >&2; false]]'}
          value: {run: 'printf "{\\"n\\": \\"%054d%s0000\\"}" 0 "$PIN"', outputs: {n: integer}}
          heading: {cli: fake, prompt: Go., rounds: 1, verify: "false {{ '0' * 990 ~ env.PIN }}"}
    """)
    assert shown(folder.loom("up", code=1).stderr, *all_that_is_printed(folder)) == ""


def test_a_hunk_heading_that_git_cuts_and_a_quoted_line_of_the_file(project):
    project.env["API_TOKEN"] = LETTERS
    project.write("code", f"{'a' * 70}{LETTERS}\n" + " x\n" * 9)
    project.pipeline("stages: {edit: {run: echo more >> code}}")
    project.loom("up")
    patch = project.loom("diff").stdout
    assert "@@ aaaa" in patch and shown(patch) == ""

    project.pipeline(f"stages: {{edit: {{oops: 1, run: {'a' * 125}{LETTERS}}}}}")
    assert shown(project.loom("validate", code=2).stderr) == ""
