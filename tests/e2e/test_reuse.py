"""What is reused, what runs again, and the reasons that `plan` and `up` give."""

import json


def whys(project, *arguments):
    stages = project.json("plan", *arguments)["stages"]
    return {name: f"{stage['action']}: {stage['why']}" for name, stage in stages.items() if stage["action"] != "reuse"}


def paid(project, *arguments, **options):
    project.loom("up", *arguments, **options)
    return project.new_calls()


def scripts(project):
    """What shell stages have written to $OUT/ran since the last look."""
    log = project.outside / "ran"
    words = log.read_text().split() if log.exists() else []
    log.write_text("")
    return sorted(words)


def test_ten_agents_cost_only_what_changed(project):
    stages = {f"a{n}": {"needs": f"a{n - 1}", "reads": ["README.md"], "prompt": f"[[say:{n}]]"} for n in range(10)}
    del stages["a0"]["needs"]
    stages["a2"] |= {"reads": ["src/**"], "prompt": "[[sh:test -s src/app.py]]"}
    stages["a5"] |= {"reads": ["src/**"], "prompt": "[[sh:cat src/app.py]]"}
    project.write("src/app.py", "one\n")
    project.pipeline(f"defaults: {{cli: fake}}\nstages: {json.dumps(stages)}")
    assert len(paid(project)) == 10

    project.edit("[[say:9]]", "[[say:nine]]")
    assert whys(project) == {"a9": "run: prompt changed"}
    done = project.loom("up")
    assert project.new_calls() == ["a9"]
    assert all(words in done.stderr for words in ("prompt changed", "reused", "saved"))
    assert [name for name, stage in project.json("status")["stages"].items() if not stage["reused"]] == ["a9"]

    project.edit("[[say:nine]]", "[[say:9]]")
    assert project.loom("up").stdout == "9\n"
    project.git("add", "loom.yaml", "loom.lock")
    project.git("commit", "-qm", "pipeline")
    assert paid(project) == []

    project.write("src/app.py", "two\n")
    forecast = whys(project)
    assert forecast["a2"] == forecast["a5"] == "run: src/app.py changed"
    assert forecast["a6"].startswith("maybe") and "a1" not in forecast
    assert "a5's result changed" in project.loom("up").stderr
    assert project.new_calls() == ["a2", "a5", "a6"]


def test_what_is_and_is_not_part_of_a_key(either):
    either.env |= {"NAMED": "1", "UNNAMED": "1", "API_TOKEN": "first-secret"}
    either.write("ask.md", "[[say:from a file]]")
    either.pipeline("""
        defaults: {cli: fake}
        stages:
          tuned: {prompt: hi, timeout: 10m, retry: 1, description: old words}
          filed: {prompt_file: ask.md}
          set: {prompt: hi, env: {LEVEL: low}}
          each: {for_each: "['a', 'b']", prompt: "{{ item }}"}
          named: {needs: tuned, run: 'echo named >> $OUT/ran; : $NAMED'}
          secret: {needs: tuned, run: 'echo secret >> $OUT/ran; : $API_TOKEN $LOOM_RUN $PWD'}
    """)
    assert len(paid(either)) == 5
    assert scripts(either) == ["named", "secret"]

    either.edit("timeout: 10m, retry: 1, description: old words", "timeout: 20m, retry: 2, description: new words")
    either.edit("['a', 'b']", "['b', 'a']")
    either.write("other.loom.lock", "version: 1\n")
    assert (paid(either), scripts(either)) == ([], [])
    either.env["API_TOKEN"] = "second-secret"
    assert (paid(either), scripts(either)) == ([], ["secret"])

    either.write("ask.md", "[[say:from an edited file]]")
    either.edit("low", "high")
    either.edit("['b', 'a']", "['c', 'b', 'a']")
    assert (paid(either), scripts(either)) == (["each[0]", "filed", "set"], [])
    either.env["UNNAMED"] = "2"
    assert (paid(either), scripts(either)) == ([], ["named", "secret"])

    either.edit("  set:", "  renamed:")
    assert paid(either) == ["renamed"]


def test_head_counts_for_a_stage_that_commits_or_names_git(project):
    project.pipeline("""
        defaults: {cli: fake}
        stages:
          plain: {prompt: hi}
          commits: {prompt: "[[sh:echo x > x; git add x; git commit -qm x]]"}
          looks: {needs: plain, run: echo looks >> $OUT/ran; git log -1 --format=%s}
          blind: {needs: plain, run: echo blind >> $OUT/ran}
    """)
    paid(project), scripts(project)
    project.git("commit", "-qm", "nothing", "--allow-empty")
    assert (paid(project), scripts(project)) == (["commits"], ["looks"])


def test_edited_checks_look_at_the_recorded_reply_before_paying(either):
    either.write("notes.txt", "1\n")
    either.pipeline("""
        workspace: {setup: "true"}
        stages:
          build:
            cli: fake
            reads: [README.md]
            prompt: "[[sh:echo line >> app.txt]] [[say:built]]"
            verify: echo verify >> $OUT/ran; test $(wc -l < app.txt) -ge 1
            handoff: old {{ text }}
    """)
    assert (paid(either), scripts(either)) == (["build"], ["verify"])

    either.edit("old {{", "new {{")
    assert either.loom("up").stdout == "new built\n"
    assert scripts(either) == []
    either.edit('"true"', '"true again"')
    assert (paid(either), scripts(either)) == ([], ["verify"])
    either.write("notes.txt", "outside `reads`, but `verify` sees the whole tree\n")
    assert (paid(either), scripts(either)) == ([], ["verify"])

    either.edit("-ge 1", "-ge 2")
    assert (paid(either), scripts(either)) == (["build"], ["verify", "verify"])
    assert "failed with exit code 1" in either.calls()[-1]["prompt"]


def test_reused_changes_are_laid_on_todays_files_or_are_stale(project):
    project.write("list.txt", "a\nb\nc\n")
    project.write("other.txt", "old\n")
    project.pipeline("""
        stages:
          edit: {cli: fake, reads: [README.md], prompt: "[[sh:sed -i.bak '1s/$/!/' list.txt; rm list.txt.bak]]"}
          show: {needs: edit, run: cat list.txt other.txt | paste -s -d' '}
    """)
    paid(project)
    project.write("other.txt", "new\n")
    assert project.loom("up").stdout == "a! b c new\n"
    assert project.new_calls() == []
    project.edit("c", "C", "list.txt")
    assert whys(project)["edit"] == "run: list.txt changed"
    assert project.loom("up").stdout == "a! b C new\n"


def test_only_a_scripts_latest_result_counts_and_in_place_an_agents_too(either):
    either.pipeline("""
        vars: {v: {}}
        stages:
          think: {cli: fake, prompt: "{{ vars.v }}"}
          deploy: {reads: [README.md], run: "echo {{ vars.v }} >> $OUT/ran"}
          fan: {reads: [README.md], for_each: "[vars.v]", run: "echo item-{{ item }} >> $OUT/ran"}
    """)
    for version in ("v1", "v2", "v1", "v1"):
        either.loom("up", "--var", f"v={version}")
    assert scripts(either) == ["item-v1", "item-v1", "item-v2", "v1", "v1", "v2"]
    assert len(either.calls()) == (2 if (either.root / ".git").exists() else 3)


def test_in_place_a_result_stands_while_its_files_are_as_the_last_run_left_them(folder):
    folder.pipeline("""
        defaults: {cli: fake}
        stages:
          write: {reads: [README.md], prompt: "[[sh:echo draft > text.txt]]"}
          polish: {needs: write, prompt: "[[sh:echo polished > text.txt]]"}
    """)
    paid(folder)
    assert paid(folder) == []
    (folder.root / "text.txt").unlink()
    assert whys(folder)["write"] == "run: text.txt changed"
    assert paid(folder) == ["polish", "write"]
    assert folder.read("text.txt") == "polished\n"


def test_sources_cache_always_and_force(either):
    (either.outside / "issue").write_text("old")
    either.pipeline("""
        defaults: {cli: fake}
        stages:
          source: {run: echo source >> $OUT/ran; cat $OUT/issue}
          pinned: {cache: true, run: echo pinned >> $OUT/ran}
          work: {needs: source, prompt: hi}
          fresh: {cache: false, prompt: hi}
          tidy: {needs: work, always: true, run: echo tidy >> $OUT/ran}
    """)
    paid(either), scripts(either)
    assert (paid(either), scripts(either)) == (["fresh"], ["source", "tidy"])
    (either.outside / "issue").write_text("new")
    assert (paid(either), scripts(either)) == (["fresh", "work"], ["source", "tidy"])
    assert set(either.actions("--force").values()) == {"run"}
    assert (paid(either, "--force"), scripts(either)) == (["fresh", "work"], ["pinned", "source", "tidy"])


def test_a_tolerated_verdict_is_reused_and_an_outage_is_not(either):
    either.pipeline("""
        defaults: {cli: fake, allow_failure: true, reads: [README.md]}
        stages:
          exit: {run: echo exit >> $OUT/ran; exit 1}
          outputs: {run: echo outputs >> $OUT/ran, outputs: {n: integer}}
          writes: {run: echo writes >> $OUT/ran; touch stray, writes: [allowed]}
          verify: {prompt: hi, verify: "false", rounds: 1}
          until: {until: "false", rounds: 1, allow_failure: true, stages: {try: {prompt: hi}}}
          timeout: {run: sleep 60, timeout: 0.1}
    """)
    paid(either), scripts(either)
    assert (paid(either), scripts(either)) == ([], [])
    stages = either.json("status")["stages"]
    for reason in ("exit", "outputs", "writes", "verify", "until", "timeout"):
        assert (stages[reason]["reason"], stages[reason]["reused"]) == (reason, reason != "timeout")


GATED = """
    defaults: {cli: fake}
    stages:
      plan: {prompt: "[[say:plan one]]"}
      gate: {needs: plan, approve: "Go?"}
      build: {needs: gate, prompt: build one}
      tidy: {needs: build, always: true, run: "true"}
"""


def test_a_yes_belongs_to_its_run(either):
    either.pipeline(GATED)
    assert paid(either, "--approve", "gate") == ["build", "plan"]
    assert paid(either) == []

    either.edit("build one", "build two")
    assert either.actions()["gate"] == "run"
    assert paid(either, "--keep", code=3) == []
    either.loom("run", "--stage", "build", code=3)
    either.loom("approve")
    assert paid(either) == ["build"]

    either.edit("plan one", "plan two")
    assert paid(either, "--keep", code=3) == ["plan"]


def test_an_applied_result_stands_for_its_base_while_the_vars_are_the_same(project):
    project.pipeline("""
        vars: {task: tea}
        stages:
          build: {cli: fake, prompt: "[[sh:echo {{ vars.task }} >> app.txt]]"}
    """)
    paid(project, "--apply")
    assert paid(project) == []
    project.commit()
    assert paid(project, "--apply") == []
    assert project.read("app.txt") == "tea\n"
    assert paid(project, "--var", "task=cake", "--apply") == ["build"]
    assert project.read("app.txt") == "tea\ncake\n"
