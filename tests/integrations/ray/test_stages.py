"""A stage on a node does what it would do here."""

import os
import re
import shutil
import subprocess
import sys
import time

from tests.e2e.project import until

LOGIN = {name: value for name, value in os.environ.items() if re.match("ANTHROPIC_|CLAUDE_|DISABLE_|PATH", name)}
FAN_OUT = """
defaults: {runs_on: "{{ vars.where }}"}
vars: {where: ray}
stages:
  list:
    reads: [src/**]
    run: ls src
  migrate:
    needs: list
    for_each: stages.list.text | lines
    cli: fake
    prompt: >-
      [[sh:sed -i s/old/new/ src/{{ item }}; echo $NODE >>$OUT/nodes; chmod +x src/{{ item }}]] [[say:did {{ item }}]]
    verify: grep -q new src/{{ item }}
    writes: ["src/{{ item }}"]
  count:
    needs: migrate
    run: cat src/* | grep -c new | tee total
"""


def test_a_fan_out_of_50_ends_in_the_same_files_as_here_and_is_then_reused(project):
    for number in range(50):
        project.write(f"src/{number:02}.txt", f"old {number}\n")
    project.pipeline(FAN_OUT)
    project.commit()
    project.write("src/07.txt", "old, and not committed\n")

    assert project.loom("up", "-p", "here", "--var", "where=local").stdout.strip() == "50"
    assert len(project.new_calls()) == 50
    (project.outside / "nodes").unlink()
    assert project.start("up").wait(timeout=300) == 0
    assert len(project.new_calls()) == 50
    assert set((project.outside / "nodes").read_text().split()) == {"one", "two"}
    assert "+new, and not committed" in project.loom("diff").stdout
    assert project.loom("diff").stdout == project.loom("diff", "-p", "here").stdout
    lock = project.read("loom.lock")

    for again in ([], ["--var", "where=local"]):  # with no cluster to be had, since none is needed
        project.loom("up", *again, env={"RAY_ADDRESS": "127.0.0.1:1"})
        assert all(stage["reused"] for stage in project.json("status")["stages"].values())
        assert project.new_calls() == []
        assert project.read("loom.lock") == lock
    assert project.git("fsck", "--no-dangling") == ""


def test_a_stage_gets_its_files_setup_services_and_inputs_with_no_shared_disk(project):
    project.write(".gitignore", "local.cfg\nmade/\n*.bin\n")
    project.write("app/gone.txt", "x\n")
    project.commit()
    project.write("app/local.cfg", "copied\n")
    project.write("app/untracked é.txt", "untracked\n")
    project.pipeline(
        f"""
        workspace: {{copy: local.cfg, setup: "mkdir -p made; echo set up >made/it"}}
        stages:
          long:
            run: seq 30000; echo built >thing.bin
            artifacts: "*.bin"
          away:
            needs: long
            runs_on: {{ray: {{cpus: 0.5, memory: 100MB, resources: {{one: 1}}}}}}
            services:
              web: exec python -m http.server --bind 127.0.0.1 $PORT
            artifacts: "*.bin"
            run: |
              test ! -e {project.root}
              cat local.cfg made/it untracked* thing.bin
              python -c "import urllib.request as u; print(u.urlopen('http://127.0.0.1:$WEB_PORT/gone.txt').status)"
              tail -n1 {{{{ stages.long.text | file }}}}; echo
              grep -c . "$LOOM_INPUTS/long.md" | cut -c1-3
              echo {{{{ stages.long.text }}}} | wc -l
              git rm -q gone.txt; git commit -qm "from $NODE"
              ln -s nowhere link; mkdir empty; head -c 100 /dev/zero >zeros; echo more >>thing.bin
          back:
            needs: away
            run: git log -2 --format='%s by %an'; readlink link; ls -d empty; wc -c <zeros; cat thing.bin
        """,
        "app/loom.yaml",
    )
    (project.root / "marks.env").rename(project.root / "app/marks.env")
    done = project.loom("up", cwd=project.root / "app")
    assert done.stdout.split("\n")[:-1] == [
        "from one by Test",
        "work by Test",
        "nowhere",
        "empty",
        "100",
        "built",
        "more",
    ]
    text = project.json("show", "away", cwd=project.root / "app")["text"]
    assert text.split("\n") == ["copied", "set up", "untracked", "built", "200", "30000", "300", "30000"]
    assert "on one" in done.stderr
    assert "service web is ready" in done.stderr
    assert "GET /gone.txt" in project.loom("logs", "away", cwd=project.root / "app").stdout


def test_only_named_variables_travel_and_both_sides_secrets_are_masked(project):
    project.pipeline("""
        secrets: DEPLOY_WORD
        env: {PLAIN: plain}
        workspace: {setup: 'echo $TZ'}
        stages:
          look:
            runs_on: ray
            run: echo "$PLAIN ${#DEPLOY_WORD} ${LEFT:-unset} $DEPLOY_WORD $NODES_OWN_TOKEN"; env >$OUT/env
    """)
    env = {"DEPLOY_WORD": "open-sesame", "LEFT": "behind", "TZ": "UTC", "ANTHROPIC_API_KEY": "the-laptops-own"}
    done = project.loom("up", env=env)
    assert done.stdout.strip() == "plain 11 unset *** ***"
    assert "look names LEFT, whose value here stays here" in done.stderr
    assert "workspace.setup names TZ" in done.stderr
    assert "knows-this" not in done.stderr + project.loom("logs").stdout
    seen = (project.outside / "env").read_text()
    assert "the-laptops-own" not in seen
    assert f"HOME={project.home}" not in seen


def test_a_result_made_without_a_variable_does_not_stand_for_one_made_with_it(project):
    project.pipeline("""
        stages:
          say: {runs_on: ray, reads: [], run: 'echo "${TARGET:-none}"'}
    """)
    assert project.loom("up", env={"TARGET": "prod"}).stdout.strip() == "none"
    project.edit("runs_on: ray", "runs_on: local")
    assert project.loom("up", env={"TARGET": "prod"}).stdout.strip() == "prod"


def test_a_group_hands_runs_on_down_and_a_miss_goes_back_to_the_same_worktree(project):
    project.pipeline("""
        stages:
          group:
            runs_on: ray
            stages:
              mend:
                cli: fake
                prompt: "[[sh:echo $NODE $PWD >>$OUT/places]] [[2:sh:touch ok]]"
                verify: test -e ok
              home: {needs: mend, runs_on: local, run: 'ls ok; echo "${NODE:-here}"'}
    """)
    assert project.loom("up").stdout.split() == ["ok", "here"]
    first, second = (project.outside / "places").read_text().splitlines()
    assert first == second
    assert first.split()[0] in ("one", "two")


def test_the_base_crosses_once_and_then_only_differences(project, cluster):
    def kept():
        objects = cluster.nodes["one"].home.glob(".cache/loom/node/*/repository/*/.git/objects/*/*")
        return {path: path.stat() for path in objects}

    def growth(*command):
        before = kept()
        project.loom(*command)
        return sum(now.st_size for path, now in kept().items() if path not in before or before[path] != now)

    for number in range(150):
        (project.root / f"{number}.dat").write_bytes(os.urandom(20_000))
    project.pipeline("""
        stages:
          each: {for_each: [a, b, c], runs_on: {ray: {resources: {one: 1}}}, run: "cat *.dat | wc -c"}
    """)
    project.commit()
    assert 3_000_000 < growth("up") < 3_200_000
    (project.root / "0.dat").write_bytes(os.urandom(30_000))
    project.commit()
    assert 30_000 < growth("up") < 50_000
    assert project.show("each[2]")["text"] == "3010000"


def test_a_shallow_clone_works_and_what_git_ignores_here_is_ignored_there(project):
    project.commit()
    origin = project.root.rename(project.home / "origin")
    project.root.mkdir()
    project.git("clone", "-q", "--depth=1", f"file://{origin}", ".")
    shutil.copy(origin / "marks.env", project.root)
    project.write(".git/info/exclude", "*.tmp\nmarks.env\n")
    project.write("../.config/git/ignore", "*.swp\n")
    project.pipeline("""
        stages:
          write: {runs_on: ray, run: "touch a.tmp a.swp a.txt; git log --oneline | wc -l"}
    """)
    assert project.loom("up").stdout.strip() == "1"
    assert project.show("write")["files"] == ["a.txt"]


def test_output_arrives_live_and_whole_and_a_question_gets_its_answer(project):
    project.pipeline("""
        stages:
          talk:
            runs_on: ray
            run: |
              echo early >&2
              loom ask "Which?" --choice red --choice blue >answer
              seq 3000000
    """)
    engine = project.start("up")
    until(lambda: "early" in engine.log.read_text() and "Which?" in engine.log.read_text())
    assert "early" in project.loom("logs", "talk").stdout
    project.loom("approve", "talk", "--choice", "blue")
    assert engine.wait(timeout=60) == 0
    assert "+blue" in project.loom("diff").stdout
    assert project.loom("logs", "talk").stdout.split() == [*map(str, range(1, 3000001)), "early"]


def test_ray_client_reaches_the_cluster_from_outside(project, cluster):
    project.pipeline("""
        stages:
          hello: {runs_on: ray, run: "echo $NODE | tee node"}
    """)
    project.env["RAY_ADDRESS"] = cluster.client_address
    engine = project.start("up")
    assert engine.wait(timeout=200) == 0, engine.log.read_text()
    assert project.show("hello")["text"] in ("one", "two")
    assert project.show("hello")["files"] == ["node"]


def test_a_real_cli_runs_on_a_node_with_that_nodes_login(project, cluster, model_requests):
    cluster.add("agents", env=LOGIN)
    project.pipeline("""
        stages:
          build:
            runs_on: {ray: {resources: {agents: 1}}}
            cli: claude
            prompt: "[[write:made.txt:by claude]] [[say:Written]]"
            verify: test -e $OUT/second || { touch $OUT/second; echo '[[say:Mended]]'; exit 1; }
    """)
    done = project.loom("up")
    assert "+by claude" in project.loom("diff").stdout
    assert done.stdout.strip() == "Mended"
    assert "a new conversation" not in done.stderr
    assert project.show("build")["usage"]["output_tokens"]
    assert "cli_version: 2." in project.read("loom.lock")
    assert model_requests()


def test_a_node_keeps_no_logs_and_drops_what_is_long_unused(project, cluster):
    def run(*options):
        project.loom("up", *options)
        return {path for path in cache.glob("node/*/") if list(path.glob("repository/*/.git/ready"))}

    cache = cluster.add("tidy").home / ".cache/loom"
    project.pipeline("stages:\n  it: {runs_on: {ray: {resources: {tidy: 1}}}, run: echo hello}\n")
    (old,) = run()
    until(lambda: not cluster.stages_at_work())
    assert not list(cache.rglob("stdout"))
    project.git("config", "user.name", "Another")  # so the node needs another mirror
    for path in (old, cache / "node/swept"):
        os.utime(path, (time.time() - 15 * 24 * 3600,) * 2)
    (new,) = run()
    assert new != old
    assert len(list(cache.glob("worktrees/*/"))) == 1


def test_a_stage_may_not_write_under_a_filter_that_the_node_does_not_run(project):
    for way in ("clean", "smudge"):
        project.git("config", f"filter.crypt.{way}", "tr a-z n-za-m")
    project.write(".gitattributes", "*.enc\tfilter=crypt\n")
    project.write("old.enc", "password\n")
    project.pipeline("""
        defaults: {runs_on: ray}
        stages:
          reads: {run: cat old.enc | tee copy.txt; rm .git}
          writes: {run: echo password >new.enc}
    """)
    project.commit()
    said = project.loom("up", code=1).stderr
    assert "old.enc and other files under the git filter crypt are as git stores them" in said
    assert "it wrote new.enc, which is under the git filter crypt" in said
    assert project.statuses() == {"reads": "succeeded", "writes": "failed"}


def test_on_looms_own_cluster_tests_test_the_worktree_and_clean_leaves_nothing(alone):
    venv = alone.home / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    next(venv.glob("lib/*/site-packages")).joinpath("app.pth").write_text(f"{alone.root}/src\n")
    alone.env["PATH"] = f"{venv}/bin:{alone.env['PATH']}"
    alone.write("src/app.py", "WHOSE = 'the checkouts'\n")
    alone.pipeline("""
        stages:
          test:
            runs_on: ray
            run: echo "WHOSE = 'the worktrees'" >src/app.py; python -Bc 'import app; print(app.WHOSE)'
    """)
    assert alone.loom("up").stdout.strip() == "the worktrees"
    assert list(alone.home.glob(".cache/loom/**/app.py"))
    until(lambda: alone.loom("clean") and not list(alone.home.glob(".cache/loom/*/*/")))


def test_on_looms_own_cluster_a_conversation_goes_on_in_a_later_up(alone):
    alone.env |= LOGIN
    alone.pipeline("""
        stages:
          plan: {runs_on: ray, cli: claude, prompt: "[[say:Plan]]"}
          gate: {needs: plan, approve: Go?, revise: plan}
    """)
    alone.loom("up", code=3)
    alone.loom("reject", "gate", "-m", "[[say:Again]]")
    assert "new conversation" not in alone.loom("up", code=3).stderr
    assert alone.show("plan")["text"] == "Again"
