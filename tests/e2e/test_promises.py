"""Roundabout ways to pay twice, to pass off a stale result, or to lose work."""

BUILD = """
    stages:
      plan: {cli: fake, writes: [], prompt: plan}
      build: {needs: plan, cli: fake, prompt: "[[sh:echo code >> README.md]]"}
"""


def test_part_of_a_run_does_not_take_back_what_was_applied(project):
    project.pipeline(BUILD)
    project.loom("up", "--apply")
    project.commit()
    assert "would take part of it back" in project.loom("up", "plan", "--apply", code=1).stderr
    project.loom("apply", "--unfinished", code=1)
    assert project.read("README.md") == "hello\ncode\n"

    project.edit("echo code", "echo better")
    assert "replaces the result that was applied" in project.loom("up", "--apply", "--replace").stderr
    assert project.read("README.md") == "hello\nbetter\n"


def test_a_result_can_be_applied_again_after_it_was_undone(project):
    project.pipeline(BUILD)
    project.loom("up", "--apply")
    project.loom("up")
    project.git("checkout", "README.md")
    project.loom("apply")
    assert project.read("README.md") == "hello\ncode\n"


def test_a_result_that_came_home_by_a_branch_is_not_made_again(project):
    project.pipeline(BUILD)
    project.loom("up")
    project.loom("apply", "--branch", "work")
    project.git("merge", "-q", "work")
    project.new_calls()
    project.loom("up")
    assert project.new_calls() == []


def test_a_name_that_only_looks_secret_counts_by_value(project):
    project.pipeline("""
        vars: {issue: PROJ-1234}
        env: {ISSUE_KEY: "{{ vars.issue }}", MY_TOKEN: "{{ vars.issue }}"}
        stages:
          fix: {cli: fake, prompt: "Fix {{ vars.issue }} with {{ env.API_TOKEN }}"}
          note: {reads: [], run: echo $CACHE_KEY}
    """)
    env = {"API_TOKEN": "token-number-1", "CACHE_KEY": "cache-number-1"}
    project.loom("up", env=env)
    project.new_calls()
    project.loom("up", env=env | {"API_TOKEN": "token-number-2"})
    assert project.new_calls() == []
    assert "cache-number-2" in project.loom("up", env=env | {"CACHE_KEY": "cache-number-2"}).stdout
    project.loom("up", "--var", "issue=PROJ-5678", env=env)
    assert project.new_calls() == ["fix"]


def test_in_place_an_edit_while_it_waits_is_tested_and_asked_about(folder):
    folder.pipeline("""
        stages:
          build: {cli: fake, prompt: "[[sh:echo good > app.txt]]"}
          test: {needs: build, run: grep good app.txt}
          gate: {needs: test, approve: Ship?}
          ship: {needs: gate, run: cat app.txt}
    """)
    folder.loom("up", code=3)
    folder.loom("approve")
    folder.write("app.txt", "good\nand more\n")
    assert "no earlier answer counts" in folder.loom("up", code=3).stderr
    folder.loom("approve")
    folder.write("app.txt", "BAD\n")
    folder.loom("up", code=1)
    assert folder.statuses() == {"build": "succeeded", "test": "failed", "gate": "blocked", "ship": "blocked"}
    assert folder.new_calls() == ["build"]


def test_the_hint_after_a_rerun_that_waits_does_not_pay_again(project):
    project.pipeline("""
        stages:
          issue: {run: echo the issue}
          work:
            needs: issue
            stages:
              build: {cli: fake, prompt: build}
              inner: {needs: build, approve: Good?}
          outer: {needs: work, approve: Ship?}
          ship: {needs: outer, run: 'true', cache: false}
    """)
    project.loom("up", "--approve", "work.inner", "--approve", "outer")
    project.new_calls()
    rerun = ("run", "--stage", "work", "--downstream")
    assert "go on with `loom run --stage work --downstream`" in project.loom(*rerun, code=3).stderr
    project.loom("approve")
    assert "go on with `loom up`" in project.loom(*rerun, code=3).stderr
    assert project.new_calls() == ["work.build"]

    project.loom(*rerun, "--approve", "work.inner", "--approve", "outer")
    assert project.new_calls() == ["work.build"]
    project.loom("check")


def test_always_runs_each_time_that_a_failed_run_is_continued(either):
    either.pipeline("""
        stages:
          test: {run: exit 1}
          pack: {needs: test, run: 'true'}
          tidy: {needs: pack, always: true, run: echo >> $OUT/tidied}
    """)
    either.loom("up", code=1)
    either.loom("up", code=1)
    assert (either.outside / "tidied").read_text() == "\n\n"


def test_an_item_is_deployed_again_after_another_that_failed_its_test(project):
    project.pipeline("""
        vars: {version: v1}
        stages:
          deploy: {reads: [], for_each: "[vars.version]", run: "echo {{ item }} >> $OUT/deployed"}
          smoke: {needs: deploy, run: "test {{ vars.version }} != v2"}
    """)
    project.loom("up")
    project.loom("up", "--var", "version=v2", code=1)
    project.loom("up", "--var", "version=v1")
    assert (project.outside / "deployed").read_text() == "v1\nv2\nv1\n"


def test_artifacts_in_a_folder_of_setups_travel_and_do_not_linger(project):
    project.write(".gitignore", "build\n")
    project.pipeline("""
        workspace: {setup: mkdir -p build; touch build/cache; sleep 0.05}
        stages:
          make: {artifacts: [build/**], run: echo app > build/app}
          use: {needs: make, for_each: [1, 2], run: cat build/app}
    """)
    project.loom("up")
    assert project.show("make")["artifacts"] == ["build/app"]
    project.pipeline("""
        workspace: {setup: mkdir -p build; touch build/cache; sleep 0.05}
        stages: {look: {for_each: [1, 2], run: test ! -e build/app -a -e build/cache}}
    """)
    project.loom("up")


def test_in_place_deleted_artifacts_are_made_again(folder):
    folder.write(".gitignore", "dist\n")
    folder.pipeline("stages: {build: {reads: [README.md], artifacts: [dist/**], run: mkdir -p dist; touch dist/x}}")
    folder.loom("up")
    (folder.root / "dist" / "x").unlink()
    assert "dist/x is gone" in folder.loom("up").stderr
    assert (folder.root / "dist" / "x").exists()


def test_an_empty_folder_reaches_later_stages_also_when_its_stage_is_reused(project):
    project.write(".gitignore", "tmp/\n")
    project.pipeline("""
        stages:
          prep: {reads: [], run: mkdir -p out/deep other/tmp}
          idle: {needs: prep, run: 'true'}
          fill: {needs: idle, for_each: [a, b], run: "touch out/deep/{{ item }}; test ! -e other/tmp"}
    """)
    project.loom("up")
    project.write("README.md", "changed\n")
    project.loom("up")
    assert project.json("status")["stages"]["prep"]["reused"]
    assert project.json("diff")["files"] == ["out/deep/a", "out/deep/b"]


def test_a_false_if_skips_a_fan_out_whatever_its_list(project):
    project.pipeline("""
        stages:
          none: {if: 'false', for_each: [], run: 'true'}
          after: {needs: none, run: 'true'}
          some: {if: item > 1, for_each: [1, 2], run: 'true'}
    """)
    project.loom("up")
    statuses = project.statuses()
    assert [statuses[name] for name in ("none", "after", "some[0]", "some[1]")] == [*["skipped"] * 3, "succeeded"]


def test_git_stash_in_a_stage_leaves_the_users_entry_alone(project):
    project.write("README.md", "mine\n")
    project.git("stash")
    project.pipeline("""
        stages:
          add: {run: echo new > new.txt}
          compare: {needs: add, run: git stash -q || true; git stash pop -q; cat README.md new.txt}
    """)
    assert project.loom("up").stdout == "hello\nnew\n"
    assert len(project.git("stash", "list").splitlines()) == 1


def test_an_item_is_told_what_stands_around_the_list(project):
    project.pipeline("""
        vars: {how: tabs}
        stages:
          plan: {run: "echo {{ dict(files=['a'], how=vars.how) }}"}
          each: {needs: plan, cli: fake, for_each: (stages.plan.text | from_json).files, prompt: go}
    """)
    project.loom("up")
    project.loom("up", "--var", "how=spaces")
    assert ["tabs" in call["prompt"] for call in project.calls()] == [True, False]


def test_asking_for_one_stage_leaves_a_waiting_run_waiting(project):
    project.pipeline("""
        stages:
          build: {cli: fake, prompt: build}
          gate: {needs: build, approve: Ship?}
          other: {run: echo other}
    """)
    project.loom("up", code=3)
    assert project.loom("up", "other").stdout == "other\n"
    project.loom("approve")
    project.write("README.md", "changed\n")
    project.loom("up")
    assert project.new_calls() == ["build"]
    assert "Not current: build, gate." in project.loom("up", "other").stderr


def test_checks_depend_on_env_files_and_on_prompt_files_that_they_name(project):
    project.write(".gitignore", ".env\n")
    project.write(".env", "MODE=good\n")
    project.write("check.sh", "test $MODE = good\n")
    project.write("SPEC.md", "one\n")
    project.pipeline("""
        env_file: .env
        stages:
          spec: {cli: fake, prompt_file: SPEC.md}
          lint: {needs: spec, run: bash check.sh; cat SPEC.md}
    """)
    project.loom("up")
    project.write("SPEC.md", "two\n")
    assert project.loom("up").stdout == "two\n"
    project.new_calls()
    project.write(".env", "MODE=bad\n")
    project.loom("up", code=1)
    assert project.new_calls() == []


def test_which_worktree_a_need_drew_is_no_reason_to_pay_again(project):
    project.pipeline("""
        stages:
          short: {run: echo $PWD/README.md $0}
          long: {run: "for n in $(seq 200); do echo $PWD/README.md $0; done"}
          use: {needs: [short, long], cli: fake, prompt: "{{ stages.short.text }}"}
    """)
    project.loom("up", "-j1")
    first = project.show("short")["text"]
    project.loom("up", "-j2")
    assert project.show("short")["text"] != first
    assert project.new_calls() == ["use"]


def test_always_runs_after_a_conflict_and_sees_what_a_blocked_join_would_have(project):
    project.pipeline("""
        stages:
          a: {run: echo a > f}
          b: {run: echo b > f}
          tidy: {needs: [a, b], always: true, run: touch $OUT/tidied}
          bad: {run: exit 1}
          good: {run: touch good}
          both: {needs: [bad, good], run: 'true'}
          report: {needs: both, always: true, run: ls good}
    """)
    project.loom("up", code=1)
    assert (project.outside / "tidied").exists()
    assert project.json("status")["stages"]["tidy"]["reason"] == "conflict"
    assert project.show("report")["text"] == "good"


def test_a_rerun_that_was_killed_is_taken_over_by_the_same_command(project):
    hold = "touch $OUT/in; until [ -e $OUT/go ]; do sleep 0.02; done"
    project.pipeline(f"stages: {{work: {{cli: fake, prompt: '[[sh:{hold}]]'}}}}")
    engine = project.start("run", "--stage", "work")
    project.wait_for("in")
    engine.kill()
    engine.wait()
    (project.outside / "go").touch()
    project.loom("run", "--stage", "work")
    assert project.new_calls() == ["work"]


def test_restart_builds_on_an_applied_result(project):
    project.pipeline(BUILD)
    project.loom("up", "--apply")
    project.loom("up", "--restart", "--apply")
    assert project.read("README.md") == "hello\ncode\ncode\n"
