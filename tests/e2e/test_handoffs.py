"""What stages tell each other."""

import re
from pathlib import Path

import yaml


def test_a_value_stays_text_in_every_quoting(folder):
    value = "$(touch pwned) `touch pwned` '\" \\ * {{ vars.x }} ${HOME}\nEOF\n-n é"
    folder.write("value", value)
    folder.pipeline("""
        stages:
          source: {run: cat value}
          use:
            run: |
              words=({{ stages.source.text }} "{{ stages.source.text }}" '{{ stages.source.text }}')
              printf '%s\\n' ${#words[@]} "${words[@]}"
              cat <<'EOF'
              {{ stages.source.text }}
              EOF
              {{ "echo code" | shell }}
    """)
    assert folder.loom("up").stdout == "3\n" + f"{value}\n" * 4 + "code\n"
    assert not (folder.root / "pwned").exists()


def test_envelopes_and_the_handoffs_in_a_prompt(project):
    project.pipeline("""
        stages:
          facts: {run: "echo '{\\"items\\": [1]}'", outputs: {items: "list[integer]"}}
          code-fix:
            needs: facts
            run: touch a b; echo fixed
            handoff: "{{ text }} ({{ files | join(', ') }})"
          quoted: {run: echo only-once}
          agent:
            needs: [code-fix, quoted]
            cli: fake
            prompt: "{{ stages.quoted.text }} {{ stages.facts.outputs.items }}"
          read: {needs: [facts, code-fix], run: "cp -r $LOOM_INPUTS $OUT/inputs; echo $LOOM_RUN > $OUT/run"}
    """)
    project.loom("up")
    prompt = project.calls()[0]["prompt"]
    assert prompt.startswith("only-once [1]\n")
    assert prompt.count("only-once") == 1
    assert '<handoff from="code-fix" status="succeeded">\nfixed (a, b)\n</handoff>' in prompt

    envelopes = {path.name: path.read_text() for path in (project.outside / "inputs").iterdir()}
    assert sorted(envelopes) == ["code-fix.md", "facts.md"]
    assert project.loom("show", "code-fix").stdout == envelopes["code-fix.md"]
    facts, fix = (yaml.safe_load(envelopes[name].split("---\n")[1]) for name in ("facts.md", "code-fix.md"))
    assert (facts["outputs"], fix["files"], fix["parents"]) == ({"items": [1]}, ["a", "b"], [facts["id"]])
    assert (project.outside / "run").read_text().strip() == project.json("status")["run"]


def test_long_text_is_cut_only_in_an_automatic_handoff(folder):
    folder.pipeline("""
        stages:
          long: {run: seq 100000}
          agent: {needs: long, cli: fake, prompt: go}
          whole: {run: "wc -l <<< {{ stages.long.text }}"}
          huge: {run: "head -c 17000000 /dev/zero | tr '\\\\0' x"}
          too-much: {run: "echo {{ stages.huge.text }}"}
    """)
    said = folder.loom("up", code=1).stderr
    assert "over 64 KB" in said
    assert "over the limit of 16 MiB" in said
    assert len(said) < 200_000
    prompt = folder.calls()[0]["prompt"]
    assert len(prompt) < 66_000
    assert "\n1\n2\n" in prompt
    assert "\n100000\n" in prompt
    assert len(Path(re.search(r"whole text is in (\S+)", prompt)[1]).read_text().split()) == 100_000
    assert folder.show("whole")["text"].strip() == "100000"
    assert len(folder.show("huge")["text"]) == 17_000_000
