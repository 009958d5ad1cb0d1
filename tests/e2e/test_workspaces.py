"""What stages find in their folder, and what travels from it."""

import subprocess
import sys
from pathlib import Path

import pytest


def test_joins_follow_true_ancestry(project):
    project.pipeline("""
        stages:
          add: {run: echo line >> README.md}
          revert: {needs: add, run: echo hello > README.md}
          aside: {needs: add, run: touch aside}
          twin-1: {run: echo same > twin}
          twin-2: {run: echo same > twin}
          noisy: {run: touch noise, merge: false}
          failing: {run: touch half; false, allow_failure: true}
          join: {needs: [revert, aside, twin-1, twin-2, noisy, failing], run: cat README.md twin; ls}
    """)
    assert project.loom("up").stdout.split() == ["hello", "same", "README.md", "aside", "loom.yaml", "twin"]
    assert project.json("diff")["files"] == ["aside", "twin"]
    assert project.json("diff", "failing")["files"] == ["half"]


def test_a_conflict_names_both_stages_and_loses_neither(project):
    project.pipeline("""
        stages:
          left: {run: echo left > README.md}
          right: {run: echo right > README.md}
          join: {needs: [left, right], run: "true"}
    """)
    assert "left and right made conflicting changes to README.md" in project.loom("up", code=1).stderr
    assert project.json("status")["stages"]["join"]["reason"] == "conflict"
    assert "+right" in project.loom("diff", "right").stdout
    project.edit("join: {needs: [left, right]", "join: {needs: left")
    assert "conflicting changes to README.md" in project.loom("up", code=1).stderr
    project.loom("apply", "--unfinished", code=1)
    assert project.read("README.md") == "hello\n"


def test_commits_and_staged_files_reach_later_stages(project):
    project.pipeline("""
        stages:
          one: {run: "git checkout -qb topic; touch one; git add one; git commit -qm one"}
          two: {run: "touch two; git add two; git commit -qm two"}
          stage: {needs: [one, two], run: "touch staged loose; git add staged"}
          see: {needs: stage, run: "git log --no-merges --format=%s | sort; git status --short"}
    """)
    project.commit()
    assert project.loom("up").stdout == "one\ntwo\nwork\nwork\nA  loose\nA  staged\n"
    assert project.git("branch", "--show-current") == "main"
    assert project.git("branch", "--list", "topic") == ""


def test_an_ignored_file_that_a_stage_adds_by_force_travels(project):
    project.write(".gitignore", "*.log\n")
    project.pipeline("""
        stages:
          add: {run: "echo kept | tee fixture.log debug.log; git add -f fixture.log"}
          see: {needs: add, run: "cat *.log"}
    """)
    assert project.loom("up", "--apply").stdout == "kept\n"
    assert project.read("fixture.log") == "kept\n"


def test_pwd_names_the_stages_own_folder(project):
    project.pipeline("stages: {where: {run: [printenv, PWD]}}")
    assert project.loom("up", env={"PWD": str(project.root)}).stdout.strip() != str(project.root)


def test_copied_files_are_always_there_and_never_leak(project):
    project.write(".gitignore", ".env\ndeps/\njunk\n")
    project.write(".env", "hunter2\n")
    project.pipeline("""
        workspace: {copy: .env, setup: "mkdir -p deps; echo hunter2 > deps/lib"}
        stages:
          spoil: {run: "echo spoilt > .env; touch junk"}
          delete: {needs: spoil, run: "grep hunter2 .env; test ! -e junk; git clean -fdxq"}
          expose: {needs: delete, run: "grep hunter2 .env deps/lib; : > .gitignore; git add -A"}
          commit: {needs: expose, run: "touch work; git add -A; git commit -qm everything"}
          last: {needs: commit, run: cat .env deps/lib}
    """)
    project.commit()
    done = project.loom("up")
    assert done.stdout == "hunter2\nhunter2\n"
    assert "its commits hold .env" in done.stderr
    assert project.json("apply", "--branch", "result")["files"] == [".gitignore", "work"]
    reachable = project.git("rev-list", "--all", "--objects")
    assert ".env" not in reachable
    assert "deps" not in reachable


def test_in_place_a_rewritten_gitignore_exposes_nothing(folder):
    folder.write("sub/.gitignore", ".env\n")
    folder.write("sub/.env", "hunter2\n")
    folder.pipeline("""
        stages:
          expose: {run: "rm sub/.gitignore; touch work"}
          next: {needs: expose, run: touch more}
    """)
    folder.loom("up")
    assert folder.json("diff")["files"] == ["more", "sub/.gitignore", "work"]


def test_in_place_stages_that_meddle_with_git(folder):
    folder.pipeline("workspace: {mode: in-place}\nstages: {scaffold: {run: git init -q; touch app}}")
    folder.loom("up")
    assert folder.json("diff")["files"] == ["app"]
    folder.edit("git init -q; touch app}", "git clean -fdxq -e loom.yaml}, next: {needs: scaffold, run: 'true'}")
    folder.loom("up")
    assert len(folder.json("history")["runs"]) == 2  # `git clean` has taken neither


def test_setup_runs_again_only_for_a_new_script_or_what_it_reads(either):
    either.write(".gitignore", "deps/\n")
    either.write("uv.lock", "1\n")
    either.pipeline("""
        workspace: {setup: {run: "mkdir -p deps; cp uv.lock deps; cat uv.lock >> $OUT/setups", reads: uv.lock}}
        stages:
          one: {run: touch one; cat deps/uv.lock}
          bump: {needs: one, run: echo 2 > uv.lock}
          two: {needs: bump, run: cat deps/uv.lock}
    """)
    assert either.loom("up").stdout == "2\n"
    assert (either.outside / "setups").read_text() == "1\n2\n"
    either.edit("mkdir -p deps;", "echo no such package; exit 4;")
    assert "no such package" in either.loom("up", code=1).stderr


def test_a_failure_names_the_ignored_folders_that_it_lacked(project):
    project.write(".gitignore", "node_modules/\n__pycache__/\n")
    project.write("node_modules/tool", "")
    project.write("__pycache__/x", "")
    project.pipeline("stages: {test: {run: cat node_modules/tool}}")
    said = project.loom("up", code=1).stderr
    assert "ignored folders of the checkout: node_modules/." in said
    assert "workspace.setup" in said


def test_a_pipeline_in_an_ignored_folder_is_told_what_that_means(project):
    project.write(".gitignore", "scratch/\n")
    project.pipeline("stages: {make: {run: touch lost}}", "scratch/loom.yaml")
    assert "git ignores scratch/" in project.loom("up", "-f", "scratch/loom.yaml").stderr


def test_writes_catches_every_kind_of_change(project):
    project.pipeline("""
        defaults: {writes: [src/**, "!src/keep"], allow_failure: true}
        stages:
          fine: {run: mkdir src; touch src/a}
          add: {run: mkdir src; touch src/keep}
          delete: {run: rm README.md}
          rename: {run: mkdir src; mv README.md src}
          mode: {run: chmod +x README.md}
    """)
    project.loom("up")
    reasons = [stage["reason"] for stage in project.json("status")["stages"].values()]
    assert reasons == [None, "writes", "writes", "writes", "writes"]


def test_no_wreckage_outlives_its_stage(project):
    project.write("src/code", "code\n")
    project.pipeline("""
        x-sound: &sound test "$(git -C src log --format=%s)" = "$(printf 'work\\nwork')"; test ! -e new/.git
        stages:
          nested:
            run: |
              git init -q new; echo inner > new/file
              for folder in new .; do git -C $folder add -A; git -C $folder commit -qm nested; done
          check-1: {needs: nested, run: *sound}
          tracked: {needs: check-1, run: "git init -q src"}
          check-2: {needs: tracked, run: *sound}
          anew: {needs: check-2, run: "rm .git; git init -q"}
          check-3: {needs: anew, run: *sound}
          vanish: {needs: check-3, run: 'rm -rf "$PWD"', allow_failure: true}
          check-4: {needs: vanish, run: *sound}
          last: {needs: check-4, run: cat new/file src/code}
    """)
    project.commit()
    done = project.loom("up")
    assert done.stdout == "inner\ncode\n"
    assert "deleted its own worktree" in done.stderr


def test_the_files_of_a_folder_that_takes_a_files_place_travel(project):
    project.write("tool", "")
    project.write(".gitignore", "*.log\n")
    project.commit()
    project.pipeline("""
        stages:
          split: {run: "rm tool; mkdir -p tool/deep; echo made > tool/deep/file; touch tool/run.log"}
          use: {needs: split, run: "cat tool/deep/file; ls tool"}
    """)
    assert project.loom("up").stdout == "made\ndeep\n"
    assert project.json("apply")["files"] == ["tool", "tool/deep/file"]


def test_a_nested_repository_is_found_in_the_folders_that_earlier_stages_left(project):
    project.write("gone/file", "")
    project.pipeline("""
        stages:
          move: {run: "rm -r gone; mkdir -p new/deep; touch new/deep/file; echo gone > .gitignore"}
          nest: {needs: move, run: "git init -q new/deep; git init -q gone"}
    """)
    said = project.loom("up").stderr
    assert "new/deep/ is a nested git repository" in said
    assert "gone/ is a nested" not in said
    assert project.show("move")["files"] == [".gitignore", "gone/file", "new/deep/file"]


@pytest.mark.parametrize("kind", ["pth", "finder"])
def test_an_editable_install_is_read_from_the_worktree(project, kind):
    project.write(".gitignore", ".venv/\n__pycache__/\nbuild/\n")
    project.write("lib/src/pkg/__init__.py", "WHERE = 'checkout'\n")
    project.write("build/built.py", "")
    venv = project.root / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    site = next(venv.glob("lib/*/site-packages"))
    (site / "sitecustomize.py").write_text("print('own hook')")
    (site / "built.pth").write_text(f"{project.root}/build\n")
    if kind == "pth":
        (site / "pkg.pth").write_text(f"{project.root}/lib/src\n")
    else:
        template = pytest.importorskip("setuptools.command.editable_wheel")._finder_template
        finder = "__editable___pkg_finder"
        Path(site, f"{finder}.py").write_text(template("pkg", {"pkg": f"{project.root}/lib/src/pkg"}, {}))
        (site / "pkg.pth").write_text(f"import {finder}; {finder}.install()\n")
    project.pipeline(f"""
        stages:
          edit: {{run: "echo 'WHERE = 42' > lib/src/pkg/__init__.py"}}
          delete: {{run: "rm -r lib; if {venv}/bin/python -c 'import pkg' 2>&-; then false; fi", merge: false}}
          test: {{needs: [edit, delete], run: "{venv}/bin/python -c 'import built, pkg; print(pkg.WHERE)'"}}
    """)
    assert project.loom("up").stdout == "own hook\n42\n"
