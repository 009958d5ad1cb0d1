"""The project whose runs are recorded, and the steps that take it from waiting to applied.

The recordings hold their own copy of these files. The stand-in programs are outside them, and must go on working
with every recording.
"""

import subprocess

from tests.e2e.project import PATIENCE, Project

MODES = ("worktree", "in-place", "in-place-in-git")

# Every value is made up.
SECRETS = {
    "DATABASE_URL": "db://loom:q7Lw2ZrXk9@localhost/shop",
    "DB_PASS": "v3Hs8NcTq1Jd",
    "DEPLOY_KEY": "m5Yb0WgKe6Ru",
    "API_TOKEN": "z9Fp4AxCn2Lo",
    "ISSUE_KEY": "SHOP-48213",
}
ENVIRONMENT = {**SECRETS, "REGION": "north"}

PIPELINE = r"""
name: shop
vars:
  task: {default: add a cart}
env: {FLAVOUR: plain}
env_file: .env
secrets: [DATABASE_URL]
workspace: WORKSPACE
clis:
  fake: {command: [fake-agent]}
  priced: {like: claude, command: [priced-agent]}
  absent: {command: [no-such-agent]}
defaults: {cli: fake}
stages:
  facts:
    run: echo "selling in $REGION"
  design:
    needs: facts
    cli: priced
    model: large
    effort: high
    system: Be brief.
    flags: {max_turns: 10}
    reads: [docs/**]
    writes: []
    prompt_file: prompts/design.md
  build:
    needs: design
    env:
      DB_PASS: "{{ env.DB_PASS }}"
      DEPLOY_KEY: "{{ env.DEPLOY_KEY }}"
      API_TOKEN: "{{ env.API_TOKEN }}"
      ISSUE_KEY: "{{ env.ISSUE_KEY }}"
    reads: [src/**, docs/link.md, local.cfg]
    writes: [src/**]
    prompt: |
      Connect to {{ env.DATABASE_URL }} with {{ env.API_TOKEN }}.
      [[1:sh:echo draft > src/cart.txt]] [[2:sh:echo cart > src/cart.txt]] [[say:built]]
    verify: grep -qx cart src/cart.txt
  translate:
    needs: build
    for_each: [de, fr]
    cwd: src
    writes: "{{ item }}.txt"
    prompt: "[[sh:echo {{ item }} > {{ item }}.txt]] [[say:translated {{ item }}]]"
  polish:
    needs: translate
    until: stages.judge.outputs.verdict == 'pass'
    stages:
      write:
        prompt: "[[sh:echo round {{ round }} >> notes.txt]] [[say:polished {{ round }}]]"
      judge:
        needs: write
        writes: []
        prompt: '[[say:{"verdict": "{{ "pass" if round == 2 else "revise" }}"}]]'
        outputs: {verdict: [pass, revise]}
  manual:
    needs: polish
    uses: lib/manual.yaml
    with: {title: Cart}
  package:
    needs: manual
    services:
      idle: {run: sleep 60, ready: "true"}
    run: |
      test -f prompts/design.md
      mkdir -p dist empty
      echo wheel > dist/shop.whl
      seq 2000
      pwd
    artifacts: [dist/*.whl]
    handoff: packaged
  tests:
    needs: package
    run: printf '1 passed in 0.%02ds\nseed %d%d\n' $((RANDOM % 100)) $RANDOM $RANDOM
  review:
    needs: tests
    writes: []
    # The second reply is for a loom that does not take JSON from inside a sentence.
    prompt: |
      [[1:say:The verdict is {"verdict": "pass"} I think.]] [[2:say:{"verdict": "pass"}]]
    outputs: {verdict: [pass, revise]}
  log:
    needs: review
    run: git log -1 --format=%s 2>/dev/null || echo no commits
  changelog:
    needs: log
    cli: absent
    fallback: fake
    prompt: |
      Read the git commits on this branch, and write the changelog.
      [[1:sh:echo first > CHANGES.md]] [[say:written]]
  sign-off:
    needs: changelog
    approve: Ship it?
    choices: [staging, production]
    revise: changelog
    timeout: 36500d
  hopeless:
    needs: sign-off
    allow_failure: true
    until: stages.probe.ok
    rounds: 1
    stages:
      probe: {run: echo not yet >&2; exit 4, allow_failure: true}
  deploy:
    needs: [sign-off, hopeless]
    run: [deploy, "{{ stages.sign-off.outputs.choice }}"]
  announce:
    needs: deploy
    prompt: "[[sh:echo shipped > NEWS.md]] [[say:announced]]"
  tidy:
    needs: announce
    always: true
    run: echo tidied
"""
WORKSPACES = {
    "worktree": "{copy: [local.cfg], setup: 'true'}",
    "in-place": "{setup: 'true'}",
    "in-place-in-git": "{mode: in-place}",
}

FILES = {
    ".gitignore": ".env\nlocal.cfg\ndist/\n",
    "docs/spec.md": "A cart holds items.\n",
    "shared/terms.md": "An item has a price.\n",
    "src/shop.txt": "shop\n",
    "prompts/design.md": 'Design this: {{ vars.task }}\n{% include "style.md" %}\n',
    "prompts/style.md": "Use short words.\n",
    "lib/manual.yaml": (
        "vars: {title: {description: Its heading}}\n"
        "stages:\n"
        '  draft: {cli: fake, prompt: "[[sh:echo {{ vars.title }} > MANUAL.md]] [[say:drafted]]"}\n'
    ),
}
IGNORED_FILES = {".env": "SHOP_NAME=corner\n", "local.cfg": "port=8080\n"}

PROGRAMS = {
    # Speaks as Claude Code does, so that usage, a version and a conversation are stored.
    "priced-agent": """#!/bin/bash
if [ "$1" = --version ]; then echo "9.9.9 (Claude Code)"; exit; fi
fake-agent >/dev/null
echo '{"type": "system", "subtype": "init", "session_id": "talk-1", "model": "large", "claude_code_version": "9.9.9"}'
echo '{"type": "assistant", "message": {"content": [{"type": "text", "text": "designed"}]}}'
echo '{"type": "result", "subtype": "success", "is_error": false, "result": "designed", "total_cost_usd": 0.25,' \\
     '"modelUsage": {"large": {"inputTokens": 70, "cacheReadInputTokens": 10, "outputTokens": 20}}}'
""",
    "deploy": """#!/bin/bash
if [ -e "$OUT/outage" ]; then echo "the server is down" >&2; exit 1; fi
echo "deployed to $1"
""",
}


def empty_project(home, tools):
    """A project with the scenario's environment and programs, and no files."""
    project = Project(home, tools, git=False)
    (project.root / "README.md").unlink()
    project.env |= ENVIRONMENT
    for name, script in PROGRAMS.items():
        (project.bin / name).write_text(script)
        (project.bin / name).chmod(0o755)
    return project


def play(project, mode, loom):
    """Run the scenario with the program `loom`, and yield the name of each state as it is reached."""

    def command(*arguments, code=0):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": PATIENCE}
        done = subprocess.run([loom, *arguments], cwd=project.root, env=project.env, **options)
        assert done.returncode == code, f"loom {arguments[0]}: exit {done.returncode}\n{done.stderr}"

    for name, text in (FILES | IGNORED_FILES).items():
        project.write(name, text)
    project.write("loom.yaml", PIPELINE.replace("WORKSPACE", WORKSPACES[mode]))
    (project.root / "docs/link.md").symlink_to("../shared/terms.md")
    if mode != "in-place":
        project.git("init", "-q", "--template=")
        project.commit()

    command("up", "--var", "task=add a cart", code=3)
    command("reject", "sign-off", "-m", "Say more. [[sh:echo second > CHANGES.md]]")
    command("up", code=3)
    command("export", project.home / "waiting.zip")
    yield "waiting"

    (project.outside / "outage").touch()
    command("approve", "sign-off", "--choice", "staging", "-m", "Go ahead.")
    command("up", code=1)
    command("export", project.home / "failed.zip")
    yield "failed"

    (project.outside / "outage").unlink()
    command("up")
    command("export", project.home / "finished.zip")
    yield "finished"

    if mode == "worktree":
        command("apply")
        yield "applied"
