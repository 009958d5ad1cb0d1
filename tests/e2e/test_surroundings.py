"""Checks test the stage's files and nothing else: its variables, what `setup` made, and the ignored files it gets."""

import pytest

from loomfile.workspace.installers import only_installs


def runs_of_setup(project):
    return (project.outside / "setups").read_text().split()


def test_variables_that_lead_into_the_checkout_lead_into_the_worktree(project):
    project.write("bin/which-copy", '#!/bin/sh\ncat "$(dirname "$0")/../README.md"').chmod(0o755)
    project.write(".gitignore", "data/\nbuilt/\n")
    project.write("data/x", "")
    (project.home / "link").symlink_to(project.root)
    project.pipeline("""
        env: {OWN: "{{ env.TOP }}/bin"}
        stages:
          look:
            run: |
              echo changed > README.md; which-copy
              echo $TOP $OWN $FILE $DATA ${PYTHONPATH#*:} | sed "s#$PWD#WORKTREE#g; s#$LOOM_CHECKOUT#CHECKOUT#g"
    """)
    root = project.root
    env = {"TOP": str(root), "FILE": f"{root}/README.md", "DATA": f"{root}/data", "PYTHONPATH": f"/else:{root}/built"}
    assert project.loom("up", env=env | {"PATH": f"{project.home}/link/bin:{project.env['PATH']}"}).stdout.split() == [
        *("changed", "WORKTREE", "WORKTREE/bin", "WORKTREE/README.md", "CHECKOUT/data"),
        "/else:WORKTREE/built:CHECKOUT/built",
    ]


def test_each_worktree_has_its_own_build_folder_and_compose_project_unless_the_pipeline_names_one(project):
    project.pipeline("""
        stages:
          side:
            for_each: [a, b]
            run: |
              touch $OUT/{{ item }}; until [ -e $OUT/a -a -e $OUT/b ]; do sleep 0.02; done
              echo $CARGO_TARGET_DIR $COMPOSE_PROJECT_NAME
          named:
            env: {CARGO_TARGET_DIR: /ours, COMPOSE_PROJECT_NAME: ours}
            run: echo $CARGO_TARGET_DIR $COMPOSE_PROJECT_NAME
    """)
    project.loom("up", "-j3", env={"CARGO_TARGET_DIR": "/users", "COMPOSE_PROJECT_NAME": "users"})
    seen = [word for name in ("side[0]", "side[1]") for word in project.show(name)["text"].split()]
    assert len({*seen, "/users", "users"}) == 6
    assert project.show("named")["text"] == "/ours ours"


def test_null_withholds_a_variable(either):
    either.write(".env", "FROM_FILE=1\n")
    either.pipeline("""
        env_file: .env
        env: {EVERYWHERE: null}
        workspace: {setup: 'echo "${EVERYWHERE-withheld}" > $OUT/setups'}
        stages:
          one:
            env: {FROM_FILE: null, INHERITED: null}
            run: &show "echo ${EVERYWHERE-e} ${FROM_FILE-f} ${INHERITED-i}"
          back: {env: {EVERYWHERE: again}, run: *show}
          group: {env: {INHERITED: null}, stages: {inner: {run: *show}}}
    """)
    either.loom("up", env={"EVERYWHERE": "1", "INHERITED": "1"})
    assert [either.show(name)["text"] for name in ("one", "back", "group.inner")] == ["e f i", "again 1 1", "e 1 i"]
    assert runs_of_setup(either) == ["withheld"]


@pytest.mark.parametrize("change", ["echo good > deps/lib/code", "echo good > deps/lib/code2", "rm deps/lib/code"])
def test_what_an_agent_changes_of_setups_work_is_made_anew_before_verify(project, change):
    project.write(".gitignore", "deps/\n")
    project.pipeline(f"""
        workspace: {{setup: {{run: "mkdir -p deps/lib; echo bad >> deps/lib/code", reads: []}}}}
        stages:
          fix: {{cli: fake, prompt: "[[sh:{change}]]", verify: "test $(cat deps/lib/*) = bad"}}
    """)
    assert "deps changed after workspace.setup made it" in project.loom("up").stderr.replace("deps/", "deps")
    assert project.new_calls() == ["fix"]


def test_no_later_stage_or_run_sees_such_a_change_and_caches_are_none(project):
    project.write(".gitignore", "node_modules/\n")
    project.pipeline("""
        workspace: {setup: {run: "mkdir node_modules; echo bad > node_modules/a; echo x >> $OUT/setups", reads: []}}
        stages:
          cache: {run: "mkdir -p node_modules/{.cache,.vite,__pycache__}; touch node_modules/.{cache,vite}/x"}
          look: {needs: cache, run: "cat node_modules/a; echo good > node_modules/a"}
    """)
    assert project.loom("up").stdout == "bad\n" and len(runs_of_setup(project)) == 1
    assert project.loom("up", "-p", "other").stdout == "bad\n"


def test_a_build_follows_every_file_and_an_installer_its_manifests(either):
    either.write("../bin/npm", "#!/bin/sh\necho install >> $OUT/setups; mkdir -p node_modules/x").chmod(0o755)
    either.write(".gitignore", "dist/\nnode_modules/\n")
    either.write("src/a", "one\n")
    either.pipeline("""
        workspace: {setup: [npm ci, "echo build >> $OUT/setups; mkdir -p dist; cp src/* dist"]}
        stages: {test: {run: cat dist/*}}
    """)
    assert [either.loom("up").stdout for _ in range(2)] == ["one\n"] * 2
    either.write("src/a", "two\n")
    assert either.loom("up").stdout == "two\n"
    either.write("web/package.json", "{}")
    either.loom("up")
    either.loom("up", "--force")
    either.loom("up")
    assert runs_of_setup(either) == ["install", "build", "build", "install", "build", "install", "build"]


def test_verify_gets_a_build_of_the_agents_files_without_what_it_deleted(project):
    project.write(".gitignore", "dist/\n")
    project.write("src/old", "")
    project.pipeline("""
        workspace: {setup: "mkdir -p dist; cp src/* dist"}
        stages: {fix: {cli: fake, prompt: "[[sh:mv src/old src/new]]", verify: test $(ls dist) = new}}
    """)
    project.loom("up")
    assert project.new_calls() == ["fix"]


@pytest.mark.parametrize(
    ("script", "installs"),
    [
        ("npm ci", True),
        ("cd web && pnpm install --frozen-lockfile", True),
        ("python3 -m venv .venv && echo '*' > .venv/.gitignore", True),
        (".venv/bin/python -m pip install -q -e '.[test]' -r ./dev.txt", True),
        ('VIRTUAL_ENV="$PWD/.venv" poetry install', True),
        ("uv sync --frozen\nyarn", True),
        ("npm ci && npm run build", False),
        ("yarn build", False),
        ("pip install .", False),
        ("uv pip install -q '.[test]'", False),
        ("uv sync --no-editable", False),
        ("echo $(cat version) > built", False),
        ("./bootstrap.sh", False),
    ],
)
def test_known_installers(script, installs):
    assert only_installs(script) is installs


def test_a_mistake_in_a_setup_command_is_named(project):
    project.pipeline("workspace: {setup: [{run: make, read: src}]}\nstages: {a: {run: 'true'}}")
    assert "Did you mean `reads`" in project.loom("validate", code=2).stderr


def test_ignored_instructions_reach_an_agent_and_outdate_no_reply(project):
    wanted = [".claude/settings.local.json", ".claude/skills/a/SKILL.md", ".mcp.json", "CLAUDE.local.md"]
    wanted += ["certs/dev.pem", "docs/AGENTS.override.md"]
    for name in (*wanted, ".claude/worktrees/w/CLAUDE.md", ".codex/auth.json", "certs/other", "deps/CLAUDE.md"):
        project.write(name, "one")
    project.write(".gitignore", ".claude/\n.codex/\n.mcp.json\n*.local.md\n*.override.md\ncerts/\ndeps/\n")
    project.write(".worktreeinclude", "# for the dev server\r\n*.pem\r\n")
    project.pipeline("stages: {look: {cli: fake, prompt: '[[sh:git ls-files -oi --exclude-standard]][[say:]]'}}")
    assert project.loom("up").stdout.split() == wanted
    project.write("CLAUDE.local.md", "two")
    project.loom("up")
    assert project.new_calls() == ["look"] and project.json("diff")["files"] == []
    project.edit("git ls-files -oi --exclude-standard", "cat CLAUDE.local.md")
    assert project.loom("up").stdout == "two\n"


@pytest.mark.parametrize(
    ("command", "manifest", "content"),
    [
        ("npm ci", "package.json", '{"scripts": {"prepare": "tsc"}}'),
        ("pip install -r dev.txt", "dev.txt", "pytest\n./libs/own\n"),
    ],
)
def test_an_installer_that_builds_or_copies_the_projects_code_follows_every_file(project, command, manifest, content):
    project.write(f"../bin/{command.split()[0]}", "#!/bin/sh\necho x >> $OUT/setups").chmod(0o755)
    project.pipeline(f"workspace: {{setup: {command}}}\nstages: {{a: {{run: touch a}}, b: {{needs: a, run: ls}}}}")
    project.write(manifest, content.replace("tsc", "husky").replace("./", "-e ./"))
    project.loom("up")
    assert len(runs_of_setup(project)) == 1
    project.write(manifest, content)
    project.loom("up")
    assert len(runs_of_setup(project)) == 3


def test_setup_cannot_install_into_the_users_virtualenv_outside_ci(project):
    project.write("../bin/pip", '#!/bin/sh\ntouch "$VIRTUAL_ENV/installed"').chmod(0o755)
    (venv := project.home / "venv").mkdir()
    project.pipeline("workspace: {setup: pip install -e .}\nstages: {a: {run: 'true'}}")
    assert "Your own virtualenv is read-only" in project.loom("up", env={"VIRTUAL_ENV": str(venv)}, code=1).stderr
    assert not (venv / "installed").exists()
    project.loom("up", env={"VIRTUAL_ENV": str(venv), "CI": "1"})


def test_a_file_that_an_agent_means_to_keep_in_a_folder_of_setups_is_in_its_result(project):
    project.write(".gitignore", "out/\n")
    project.pipeline("""
        workspace: {setup: {run: "mkdir -p out; touch out/made; echo x >> $OUT/setups", reads: []}}
        stages:
          fix:
            cli: fake
            prompt: "[[sh:touch out/named out/forced out/other; git add -f out/forced]]"
            writes: [out/named, "**"]
          look: {needs: fix, run: ls out}
          again: {needs: look, run: ls out}
    """)
    assert project.loom("up").stdout.split() == ["forced", "made", "named"]
    assert (project.json("diff")["files"], len(runs_of_setup(project))) == (["out/forced", "out/named"], 2)


def test_a_build_that_an_agent_breaks_goes_back_to_it_and_one_that_was_broken_does_not(project):
    project.pipeline("""
        workspace: {setup: "grep hello README.md || { echo no greeting; exit 1; }"}
        stages:
          fix: {cli: fake, prompt: "[[1:sh:echo typo > README.md]] [[2:sh:echo hello you > README.md]]", verify: "true"}
    """)
    project.loom("up")
    assert project.new_calls() == ["fix", "fix"] and "no greeting" in project.calls()[1]["prompt"]
    project.edit("grep hello", "grep goodbye")
    project.loom("up", code=1)
    assert project.new_calls() == []


def test_ignored_links_that_leave_the_checkout_are_copied_as_files(project):
    for name in ("real.env", "shared/CLAUDE.local.md", "shared/.claude/settings.local.json"):
        project.write(f"../{name}", f"{name}\n")
    (project.root / ".env").symlink_to(project.home / "real.env")
    for name in ("CLAUDE.local.md", ".claude"):
        (project.root / name).symlink_to(f"../shared/{name}")
    project.write(".gitignore", ".env\n.claude\nCLAUDE.local.md\n")
    project.pipeline(
        "workspace: {copy: .env}\nstages: {a: {run: cat .env CLAUDE.local.md .claude/*; echo lost > .env}}"
    )
    assert project.loom("up").stdout.split() == [
        "real.env",
        "shared/CLAUDE.local.md",
        "shared/.claude/settings.local.json",
    ]
    assert project.read(".env") == "real.env\n"
