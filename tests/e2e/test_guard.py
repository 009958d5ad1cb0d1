"""Agents and their checks cannot write to the user's files, and loom says what has changed there."""

import sys
from pathlib import Path

import pytest

from loomfile.executors import guard
from tests.e2e.test_repositories import sh

TRY = 'for folder in "$@"; do if touch "$folder/probe" 2>/dev/null; then echo "$folder"; fi; done'


def test_what_an_agent_its_verify_and_its_services_can_write(project):
    venv, other = project.home / "venv", project.home / "linked"
    venv.mkdir()
    project.git("worktree", "add", "-q", "--detach", str(other))
    project.write(".gitignore", "probe\n.cache/\n")
    project.write(".cache/npm/x", "")
    guarded = "$LOOM_CHECKOUT $LOOM_CHECKOUT/.git $LOOM_CHECKOUT/.loom/loom .. ../.. $VIRTUAL_ENV ~/linked"
    project.write("try.sh", f'set -- {guarded} . ~ "$npm_config_cache"\n{TRY}')
    project.pipeline("""
        stages:
          fix:
            cli: fake
            prompt: "[[sh:bash try.sh > $OUT/agent]]"
            verify: bash try.sh > $OUT/verify
            services: {web: {run: "bash try.sh > $OUT/service; touch $OUT/up; sleep 60", ready: test -e $OUT/up}}
          script: {sandbox: true, run: [bash, -c, bash try.sh > $OUT/script]}
    """)
    cache = str(project.root / ".cache/npm")
    project.loom("up", env={"VIRTUAL_ENV": str(venv), "npm_config_cache": cache})
    for who in ("agent", "verify", "service", "script"):
        assert (project.outside / who).read_text().split() == [".", str(project.home), cache], who


@pytest.mark.parametrize("stage", ["run: bash leak.sh", "cli: fake, sandbox: false, prompt: '[[sh:bash leak.sh]]'"])
def test_what_an_unguarded_stage_changes_in_the_checkout_is_named(project, stage):
    script = "touch own; cd $LOOM_CHECKOUT; echo x >> README.md; touch new; git tag v1; git config a.b c; echo y > .env"
    project.write("leak.sh", script)
    project.write(".gitignore", ".env\n")
    project.write(".env", "")
    project.pipeline(f"workspace: {{copy: .env}}\nstages: {{leak: {{{stage}}}}}")
    said = project.loom("up").stderr
    assert "by you or by one of them: README.md, new, the tag v1, git's config, .env\n" in said
    assert "untouched" not in said


@pytest.mark.parametrize(
    ("bwrap", "cure"),
    [(None, "apt install bubblewrap"), ("echo 'bwrap: No permissions' >&2; exit 1", "(No permissions). It needs user")],
)
def test_a_guard_that_cannot_start_is_tried_once_and_the_run_goes_on(project, tools, bwrap, cure):
    for tool in tools.iterdir():
        if tool.name != "bwrap":
            (project.bin / tool.name).symlink_to(tool)
    if bwrap:
        project.write("../bin/bwrap", f"#!/bin/sh\necho >> $OUT/tries; {bwrap}").chmod(0o755)
    project.pipeline("stages: {fix: {cli: fake, for_each: [1, 2], prompt: Go., verify: 'true'}}")
    said = project.loom("up", env={"PATH": str(project.bin)}).stderr
    assert said.count("stages can write to your checkout") == 1 and cure in said
    assert not bwrap or (project.outside / "tries").read_text() == "\n"


def test_a_missing_program_has_the_same_exit_code_under_the_guard(project):
    project.pipeline("stages: {lost: {sandbox: true, run: [no-such-program]}}")
    project.loom("up", code=1)
    assert project.show("lost")["exit_code"] == 127


def test_a_checkout_that_is_the_home_folder_stays_writable_but_for_its_git_directory(project):
    project.write("try.sh", f"set -- ~ ~/.git\n{TRY}")
    sh(project, "cp ~/.gitconfig .")
    project.pipeline("stages: {script: {sandbox: true, run: bash try.sh}}")
    done = project.loom("up", env={"HOME": str(project.root)})
    assert done.stdout == f"{project.root}\n" and "probe\n" in done.stderr


def test_seatbelt_gets_folders_as_parameters_with_the_innermost_last(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    words = guard.prefix({Path('/a "b"/job'): True, Path('/a "b"'): False}, {})
    rules = '(deny file-write* (subpath (param "F0")))(allow file-write* (subpath (param "F1")))'
    assert words[1:] == ["-p", f"(version 1)(allow default){rules}", '-DF0=/a "b"', '-DF1=/a "b"/job', "--"]


def test_the_repository_around_a_submodule_is_guarded_too(project):
    sh(project, "git init -q ../lib; cd ../lib; git commit -q --allow-empty -m lib")
    sh(project, "git -c protocol.file.allow=always submodule -q add ~/lib lib")
    project.write("lib/try.sh", f"set -- $LOOM_CHECKOUT/.. $LOOM_CHECKOUT/../.git .\n{TRY}")
    project.pipeline("stages: {script: {sandbox: true, run: bash try.sh}}", "lib/loom.yaml")
    assert project.loom("up", cwd=project.root / "lib").stdout == ".\n"
