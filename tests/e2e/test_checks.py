"""An agent's "done" is a claim: `outputs`, `writes` and `verify`, and the rounds in which it mends them."""

from tests.e2e.loops import crash, endings, marks, prompts


def test_typed_outputs_are_found_in_any_reply_and_the_prose_is_kept(project):
    project.pipeline("""
        defaults: {cli: fake}
        stages:
          bare: {prompt: '[[say:{"n": 1}]]', outputs: {n: integer, note?: string}}
          fenced:
            prompt: |
              [[say:Looks good.]] [[say:```json]] [[say:{"verdict": "pass", "bugs": [{"line": 3}] }]] [[say:```]]
            outputs: {verdict: [pass, revise], bugs: [{line: integer}]}
          after-prose:
            prompt: '[[say:Of {a, b} I pick: {"pick": "b"}]]'
            schema: {type: object, properties: {pick: {type: string, maxLength: 1}}, required: [pick]}
          script: {run: 'echo ''{"sizes": [1.5, 2]}''', outputs: {sizes: "list[number]"}}
          use:
            run: >-
              echo {{ stages.bare.outputs }} {{ stages.fenced.outputs.bugs[0].line + 1 }} {{ stages.fenced.text }}
              {{ stages.after-prose.outputs.pick }} {{ stages.script.outputs.sizes | sum }}
    """)
    assert project.loom("up").stdout == '{"n": 1, "note": null} 4 Looks good. b 3.5\n'
    assert project.new_calls() == ["after-prose", "bare", "fenced"]
    assert '"enum": ["pass", "revise"]' in prompts(project, "fenced")[0]


def test_each_miss_goes_back_with_its_evidence_in_the_order_outputs_writes_verify(either):
    either.pipeline("""
        stages:
          build:
            cli: fake
            prompt: |
              [[1:sh:echo bad > app.txt; echo x > stray.txt]] [[1:say:{"n": "many"}]]
              [[2:say:{"n": 2}]]
              [[3:sh:rm stray.txt]] [[3:say:{"n": 3}]]
              [[4:sh:echo good >> app.txt]] [[4:say:Mended.]] [[4:say:{"n": 4}]]
            outputs: {n: integer}
            writes: [app.txt]
            verify: ['echo ran >> $OUT/verify', 'grep good app.txt || { echo "it says $(cat app.txt)" >&2; exit 1; }']
            rounds: 4
          after: {needs: build, run: cat app.txt}
    """)
    assert either.loom("up").stdout == "bad\ngood\n"
    _, second, third, fourth = prompts(either, "build")
    assert "does not fit" in second
    assert "- stray.txt" not in second
    assert "- stray.txt" in third
    assert "it says bad" in fourth
    assert marks(either, "verify") == ["ran", "ran"]
    shown = either.show("build")
    assert (shown["text"], shown["outputs"], shown["files"]) == ("Mended.", {"n": 4}, ["app.txt"])


def test_a_stage_that_never_passes_fails_with_its_reason(project):
    for name in ("deleted", "renamed", "mode"):
        project.write(name, f"{name}\n")
    project.commit()
    project.pipeline("""
        defaults: {cli: fake, rounds: 1}
        stages:
          no-json: {prompt: x, outputs: {n: integer}, rounds: null}
          undeclared: {prompt: '[[say:{"n": 1, "m": 2}]]', outputs: {n: integer}}
          script: {run: echo words, outputs: {n: integer}}
          adds: {prompt: "[[sh:touch new]]", writes: []}
          deletes: {prompt: "[[sh:rm deleted]]", writes: [src/**]}
          renames: {prompt: "[[sh:mkdir src; mv renamed src]]", writes: [src/**]}
          chmods: {run: chmod +x mode, writes: [src/**]}
          excepted: {prompt: "[[sh:mkdir src; touch src/a src/b]]", writes: [src/**, "!src/b"]}
          wrong: {prompt: "[[sh:echo attempt > try.txt]]", verify: ["false", "touch $OUT/second"], rounds: 2}
          typo: {prompt: x, verify: no-such-program, rounds: 3}
          after: {needs: wrong, run: "true"}
    """)
    project.loom("up", code=1)
    assert endings(project) == {
        **dict.fromkeys(["no-json", "undeclared", "script"], "outputs"),
        **dict.fromkeys(["adds", "deletes", "renames", "chmods", "excepted"], "writes"),
        **dict.fromkeys(["wrong", "typo"], "verify"),
        "after": "blocked",
    }
    assert [len(prompts(project, name)) for name in ("no-json", "wrong", "typo")] == [3, 2, 1]
    assert not (project.outside / "second").exists()
    assert "+attempt" in project.loom("diff", "wrong").stdout


def test_what_verify_or_a_failed_stage_changed_reaches_no_later_stage(project):
    project.pipeline("""
        defaults: {cli: fake}
        stages:
          build:
            prompt: "[[sh:ls >> $OUT/seen; echo reply >> app.txt]]"
            verify: touch junk; rm README.md; test $(wc -l < app.txt) = 2
          broken: {prompt: "[[sh:touch broken]]", verify: "false", rounds: 1, allow_failure: true}
          after: {needs: [build, broken], run: LC_ALL=C ls}
    """)
    assert project.loom("up").stdout.split() == ["README.md", "app.txt", "loom.yaml"]
    assert "junk" not in marks(project, "seen")
    project.new_calls()
    project.loom("up")
    assert project.new_calls() == []  # a tolerated verdict is reused too


def test_mending_a_check_costs_no_call(project):
    project.pipeline("""
        stages:
          build:
            cli: fake
            prompt: "[[sh:echo built > app.txt]]"
            verify: grep biult app.txt
            rounds: 1
            handoff: first
    """)
    project.loom("up", code=1)
    project.edit("grep biult", "grpe built")
    assert "could not start" in project.loom("up", code=1).stderr
    assert project.new_calls() == ["build"]

    project.edit("grpe", "grep")
    project.edit("first", "second {{ files[0] }}")
    assert project.loom("up").stdout == "second app.txt\n"
    assert project.new_calls() == []


def test_a_stricter_check_sends_the_recorded_work_back(project):
    project.pipeline("""
        stages:
          build: {cli: fake, prompt: "[[sh:echo line >> app.txt]]", verify: test $(wc -l < app.txt) = 1}
    """)
    project.loom("up")
    project.edit("= 1", "= 2")
    project.loom("up")
    assert project.new_calls() == ["build", "build"]


def test_verify_is_keyed_on_the_whole_tree_though_the_reply_reads_less(project):
    project.pipeline("""
        stages:
          build: {cli: fake, prompt: x, reads: [README.md], verify: cat other.txt >> $OUT/verify}
    """)
    for content in ("one\n", "one\n", "two\n"):
        project.write("other.txt", content)
        project.loom("up")
    assert marks(project, "verify") == ["one", "two"]
    assert project.new_calls() == ["build"]


def test_continuing_grants_the_rounds_again_from_the_last_reply(project):
    project.pipeline("""
        stages:
          build: {cli: fake, prompt: "[[sh:echo line >> app.txt]]", verify: test $(wc -l < app.txt) = 5, rounds: 2}
    """)
    for code, calls in ((1, 2), (1, 2), (0, 1)):
        project.loom("up", code=code)
        assert len(project.new_calls()) == calls


def test_a_crash_in_the_second_reply_repeats_no_call_and_grants_no_round(either):
    either.pipeline("""
        stages:
          build:
            cli: fake
            prompt: "[[2:sh:hold]] [[sh:echo line >> app.txt]]"
            verify: wc -l < app.txt >> $OUT/verify; false
    """)
    crash(either)
    either.loom("up", code=1)
    assert either.new_calls() == ["build"] * 3
    assert marks(either, "verify") == ["1", "2", "3"]


def test_a_crash_during_verify_repeats_no_call(project):
    project.pipeline("""
        stages:
          build:
            cli: fake
            prompt: '[[sh:echo built > app.txt]] [[say:{"n": 1}]]'
            outputs: {n: integer}
            verify: touch junk; hold; grep built app.txt
    """)
    crash(project)
    project.loom("up")
    assert project.new_calls() == ["build"]
    shown = project.show("build")
    assert (shown["outputs"], shown["files"]) == ({"n": 1}, ["app.txt"])


def test_a_stale_reply_is_handed_on_only_if_it_passes_on_todays_files(project):
    project.write("limit", "2\n")
    project.pipeline("""
        stages:
          build: {cli: fake, prompt: "[[sh:echo 1 > size]]", verify: test $(cat size) -lt $(cat limit)}
          ship: {needs: build, run: echo shipped >> $OUT/shipped}
    """)
    project.loom("up")
    project.write("limit", "3\n")
    assert "though it is stale" in project.loom("run", "--stage", "ship").stderr
    project.write("limit", "1\n")
    assert "its recorded reply is stale" in project.loom("run", "--stage", "ship", code=1).stderr
    assert (project.outside / "shipped").read_text() == "shipped\n" * 2
    assert project.new_calls() == ["build"]


def test_an_agents_ignored_file_travels_if_writes_names_it_and_is_named_if_not(project):
    project.write(".gitignore", "*.local\n__pycache__/\n")
    project.pipeline("""
        stages:
          build:
            cli: fake
            rounds: 1
            prompt: "[[sh:mkdir __pycache__; touch __pycache__/a.pyc app.py settings.local]]"
            verify: test -e settings.local
    """)
    said = project.loom("up", code=1).stderr
    assert "left out of its result and its checks: settings.local." in said

    project.edit("rounds: 1", "rounds: 1\n    writes: [app.py, settings.local]")
    project.loom("run", "--stage", "build", "--apply")
    assert (project.root / "settings.local").exists() and not (project.root / "__pycache__").exists()
