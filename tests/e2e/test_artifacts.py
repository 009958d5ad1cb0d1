"""`artifacts` and `merge: false`: what travels to later stages, and what reaches the final diff."""

from tests.e2e.loops import crash, endings

BUILD = """
    stages:
      build:
        cli: fake
        prompt: |
          [[sh:mkdir dist; printf '\\0\\377' > dist/app; chmod +x dist/app; touch dist/scratch report.txt app.txt]]
        artifacts: [dist/app, report.txt]
        writes: [app.txt]
      aside: {run: "true"}
      between: {needs: [build, aside], run: "true"}
      use: {needs: between, run: "test -x dist/app; echo dist/* *.txt {{ stages.build.artifacts }}"}
"""
SEEN = 'dist/app app.txt report.txt ["dist/app", "report.txt"]\n'


def test_artifacts_travel_and_can_be_fetched_but_stay_out_of_the_diff(project):
    project.write(".gitignore", "dist/\n")
    project.pipeline(BUILD)
    assert project.loom("up").stdout == SEEN
    project.edit("test -x", "test -s")
    assert project.loom("up", "--apply").stdout == SEEN
    assert project.new_calls() == ["build"]
    assert [(project.root / name).exists() for name in ("app.txt", "report.txt", "dist")] == [True, False, False]

    fetched = project.outside / "fetched"
    listed = project.loom("show", "build", "--artifacts", fetched).stdout
    assert sorted(listed.split()) == [str(fetched / "dist/app"), str(fetched / "report.txt")]
    assert (fetched / "dist/app").read_bytes() == b"\0\377"
    assert "no artifacts" in project.loom("show", "aside", "--artifacts", fetched, code=1).stderr


def test_artifacts_outlive_a_crash(project):
    project.write(".gitignore", "dist/\n")
    project.pipeline(BUILD.replace("mkdir dist;", "mkdir dist; hold;"))
    crash(project)
    assert project.loom("up").stdout == SEEN
    assert project.new_calls() == ["build"]


def test_a_changed_artifact_outdates_the_stages_after_it(project):
    project.write(".gitignore", "*.bin\n")
    project.pipeline("""
        stages:
          fetch: {run: cp $OUT/source data.bin, artifacts: "*.bin"}
          use: {needs: fetch, cli: fake, prompt: "[[sh:cat data.bin]] [[say:read]]"}
    """)
    for content, calls in (("one", ["use"]), ("one", []), ("two", ["use"])):
        (project.outside / "source").write_text(content)
        assert project.loom("up").stdout == f"{content}read\n"
        assert project.new_calls() == calls


def test_a_failed_stages_artifacts_can_be_fetched_but_do_not_travel(either):
    either.pipeline("""
        stages:
          test: {run: echo trace > trace.log; exit 1, artifacts: "*.log", allow_failure: true}
          none: {run: "true", artifacts: "*.png"}
          after: {needs: [test, none], run: "echo *.log"}
    """)
    done = either.loom("up")
    assert "`artifacts` matches no file" in done.stderr
    assert done.stdout == ("*.log\n" if (either.root / ".git").exists() else "trace.log\n")
    either.loom("show", "test", "--artifacts", either.outside)
    assert (either.outside / "trace.log").read_text() == "trace\n"


def test_unmerged_changes_do_not_collide_and_one_can_be_adopted(project):
    project.pipeline("""
        stages:
          try:
            for_each: [a, b]
            merge: false
            cli: fake
            prompt: "[[sh:hold; echo {{ item }} > README.md; printf '\\\\0{{ item }}' > logo; touch {{ item }}.log]]"
            artifacts: "*.log"
          noisy: {merge: false, stages: {test: {run: touch noise}}}
          adopt: {needs: noisy, run: "cat README.md; echo *.log; git apply {{ stages.try.each[1].diff | file }}"}
    """)
    crash(project)
    assert project.loom("up", "--apply").stdout == "hello\na.log b.log\n"
    assert project.new_calls() == ["try[0]", "try[1]"]
    assert (project.read("README.md"), project.read("logo")) == ("b\n", "\0b")
    assert not (project.root / "noise").exists()
    assert set(endings(project).values()) == {"succeeded"}
