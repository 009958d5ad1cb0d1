"""The shell's completion of stage names."""

import subprocess

PIPELINE = """
    x-gate: &gate {approve: Go?}
    stages:
      x-unused: {run: x}
      on: {for_each: [1, 2], run: "true"}
      gate: {<<: *gate, needs: on}
      group: {needs: gate, stages: {lib: {uses: lib.yaml}}}
"""


def completed(project, line, **env):
    words = {"COMP_WORDS": f"loom {line}", "COMP_CWORD": str(len(line.split(" ")))}
    return project.loom(env={"_LOOM_COMPLETE": "bash_complete", **words, **env})


def names(project, line):
    return [row.removeprefix("plain,") for row in completed(project, line).stdout.split()]


def test_names_come_from_the_file_or_from_the_run(project):
    project.pipeline(PIPELINE)
    project.write("lib.yaml", "stages: {inner: {run: 'true'}}")
    assert names(project, "up ") == ["on", "gate", "group", "group.lib", "group.lib.inner"]
    assert names(project, "-f lib.yaml run --stage ") == names(project, "plan -f lib.yaml i") == ["inner"]
    assert names(project, "up --approve ") == ["gate"]
    project.loom("up", code=3)
    assert names(project, "logs o") == ["on", "on[0]", "on[1]"]
    assert names(project, "approve ") == ["gate"]
    for line in ("up ", "show "):
        imports = completed(project, line, PYTHONPROFILEIMPORTTIME="1").stderr.split()
        assert "click" in imports
        assert not {"pydantic", "jinja2", "trio"} & set(imports)


def test_items_complete_by_value_or_by_index(project):
    project.pipeline("stages: {x: {for_each: [src/a.py, two words], run: 'true'}}")
    project.loom("up")
    assert names(project, "revise ") == names(project, "show ") == ["x", "x[src/a.py]", "x[1]"]
    assert names(project, "edit ") == names(project, "shell x") == names(project, "up x[") == ["x[src/a.py]", "x[1]"]
    assert names(project, "logs x[0") == ["x[0]"]


def test_a_missing_or_broken_file_completes_to_nothing_in_silence(project):
    for text in (None, "stages: [", "stages: &all {a: {stages: *all}}"):
        if text:
            project.write("loom.yaml", text)
        done = completed(project, "up ")
        assert (done.stdout.strip(), done.stderr) == ("", "")


def test_bash_takes_the_script(project):
    project.pipeline("stages: {build: {run: x}, test: {run: x}}")
    script = """
        eval "$(_LOOM_COMPLETE=bash_source loom)"
        COMP_WORDS=(loom up b) COMP_CWORD=2; _loom_completion loom; echo "${COMPREPLY[@]}"
    """
    assert subprocess.check_output(["bash", "-c", script], cwd=project.root, env=project.env, text=True) == "build\n"
