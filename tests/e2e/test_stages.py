"""The keys of a stage, and the order in which stages run."""

import json

AWAIT = 'until [ -e "$OUT/{}" ]; do sleep 0.02; done'


def test_vars_env_defaults_and_overrides(folder):
    folder.write(".env", "# note\nexport A='from file'\nB=file\n")
    folder.write("task.txt", "two\nlines\n")
    folder.pipeline("""
        vars: {task: {description: What to do}, python: 3.10, count: {type: integer, default: 1}}
        env_file: .env
        env: {B: top, C: top, D: no}
        defaults: {env: {E: default}, cwd: sub}
        stages:
          show:
            env: {C: own}
            run: printf '%s|' {{ vars.task }} {{ vars.python }} {{ vars.count + 1 }} "$A" $B $C $D $E ${PWD##*/}
    """)
    folder.write("sub/file", "")
    folder.write("loom.override.yaml", "defaults: {env: {E: override}}")
    assert "What to do" in folder.loom("up", code=2).stderr
    assert "count" in folder.loom("up", "--var", "task=x", "--var", "count=many", code=2).stderr
    done = folder.loom("up", "--var", "task=@task.txt", "--var", "count=4")
    assert done.stdout == "two\nlines|3.10|5|from file|top|own|no|override|sub|\n"


def test_own_clis_get_the_prompt_model_and_flags(folder):
    folder.write("prompt.md", "from {{ 'a file' }}")
    folder.pipeline("""
        clis:
          argv: {command: [printf, "%s|", "{{ prompt }}", "{{ model }}", "{{ permissions }}"]}
          file: {command: [cat, "{{ prompt_file }}"]}
          stdin: {command: [cat]}
        stages:
          argv: {cli: argv, prompt: $(hi), model: 4.10, writes: [], flags: {max_turns: 10, v: true, dir: [a, b]}}
          file: {cli: file, prompt_file: prompt.md}
          stdin: {cli: stdin, prompt: piped}
    """)
    argv = "$(hi)|4.10|read-only|--max-turns|10|-v|--dir|a|--dir|b|"
    assert folder.loom("up").stdout == f"## argv\n\n{argv}\n\n## file\n\nfrom a file\n\n## stdin\n\npiped\n"


def test_how_each_ending_affects_later_stages(either):
    either.pipeline("""
        stages:
          bad: {run: "echo the cause >&2; exit 7"}
          blocked: {needs: bad, run: "true"}
          cleanup: {needs: bad, always: true, run: "echo {{ stages.bad.exit_code }} {{ stages.bad.reason }}"}
          after-cleanup: {needs: cleanup, run: "true"}
          allowed: {run: "false | true", allow_failure: true}
          then: {needs: allowed, if: not stages.allowed.ok, run: "true"}
          else: {needs: allowed, if: "{{ stages.allowed.ok }}", run: "true"}
          after-else: {needs: else, run: "true"}
          join: {needs: [then, else], run: "echo [{{ stages.else.text }}]"}
          slow: {run: "trap 'exit 0' TERM; sleep 600 & wait", timeout: 200ms}
          flaky: {run: "echo >> $OUT/tries; test $(wc -l < $OUT/tries) -eq 3", retry: 2}
          absent: {run: [no-such-program]}
          not-boolean: {if: stages.join.text, run: "true"}
    """)
    said = either.loom("up", code=1).stderr
    assert "  | the cause" in said
    assert "loom logs bad" in said
    stages = either.json("status")["stages"]
    assert {name: stage["reason"] or stage["status"] for name, stage in stages.items()} == {
        "bad": "exit",
        "blocked": "blocked",
        "cleanup": "succeeded",
        "after-cleanup": "blocked",
        "allowed": "exit",
        "then": "succeeded",
        "else": "skipped",
        "after-else": "skipped",
        "join": "succeeded",
        "slow": "timeout",
        "flaky": "succeeded",
        "absent": "exit",
        "not-boolean": "template",
    }
    assert either.loom("logs", "cleanup").stdout == "7 exit\n"
    assert either.show("join")["text"] == "[]"


def test_a_stage_starts_as_soon_as_its_own_needs_end(either):
    either.pipeline(f"""
        stages:
          slow: {{run: '{AWAIT.format("second")}'}}
          first: {{run: "true"}}
          second: {{needs: first, run: touch $OUT/second}}
    """)
    either.loom("up")


def test_one_job_at_a_time_in_the_files_order(either):
    script = "mkdir $OUT/busy; echo $LOOM_STAGE >> $OUT/order; rmdir $OUT/busy"
    either.pipeline(json.dumps({"stages": {name: {"run": script} for name in "dbeac"}}))
    either.loom("up", "-j", "1")
    assert (either.outside / "order").read_text().split() == list("dbeac")


def test_fail_fast_stops_other_branches_but_not_cleanup(project):
    project.pipeline(f"""
        stages:
          long: {{run: touch $OUT/long; sleep 600}}
          bad: {{run: '{AWAIT.format("long")}; false'}}
          cleanup: {{needs: long, always: true, run: "true"}}
    """)
    project.loom("up", "--fail-fast", code=1)
    assert project.statuses() == {"long": "cancelled", "bad": "failed", "cleanup": "succeeded"}


def test_in_place_agents_that_may_write_run_alone(folder):
    prompt = "[[sh:mkdir $OUT/busy; touch $LOOM_STAGE; rmdir $OUT/busy]]"
    folder.pipeline(f"stages: {{a: &agent {{cli: fake, prompt: '{prompt}'}}, b: *agent, c: *agent}}")
    folder.loom("up")
    assert folder.show("b")["files"] == ["b"]
    assert "in place" in folder.loom("apply", code=2).stderr


def test_unruly_stages(either):
    either.pipeline(r"""
        stages:
          bytes: {run: printf 'a\377\0b'}
          copy: {run: "cp {{ stages.bytes.text | file }} $OUT/bytes"}
          agent: {needs: bytes, cli: fake, prompt: go}
          stdin: {run: "cat; echo read"}
          child: {run: "sleep 600 & echo started"}
          killed: {run: kill -9 $$, allow_failure: true}
    """)
    assert "## stdin\n\nread\n\n## child\n\nstarted\n" in either.loom("up").stdout
    assert (either.outside / "bytes").read_bytes() == b"a\xff\0b"
    assert either.loom("logs", "bytes").stdout == "a\udcff\0b\n"
    assert either.show("killed")["status"] == "failed"
