"""Each worktree has a repository of its own, and the user's holds nothing of loom's."""

import os
import re
import shutil
import signal
import subprocess
import time

import pytest

from tests.e2e.clones import clone_of
from tests.e2e.test_repositories import sh

FIX = "stages: {fix: {cli: fake, prompt: '[[sh:echo fixed > fix.txt]]'}}"


def users_files(project):
    """Every file of the checkout and of its git directory, less loom's own."""
    own = re.compile(r"(\.git/loom|\.loom)(/|$)|loom\.lock$")
    paths = (path for path in project.root.rglob("*") if not own.match(str(path.relative_to(project.root))))
    return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in paths}


def with_remote(project):
    sh(project, "git init -q --bare ../remote; git remote add origin ../remote; git push -qu origin main")
    return lambda *arguments: project.git("-C", "../remote", *arguments)


GIT_ACCIDENTS = [
    "git stash pop",
    "git stash clear",
    "git branch -D topic",
    "git branch -f main HEAD~",
    "git tag -d v1",
    "git config user.name Mallory",
    "git remote remove origin",
    "echo exit 1 > $(git rev-parse --git-path hooks/pre-commit)",
    "echo '*' >> $(git rev-parse --git-path info/exclude)",
    "git worktree add ../more",
    "git reflog expire --expire=now --all; git gc -q --prune=now",
]
PATH_ACCIDENTS = [
    "echo lost > $LOOM_CHECKOUT/README.md",
    "chmod 0 $LOOM_CHECKOUT/mine.txt",
    "git -C $LOOM_CHECKOUT reset -q --hard",
    "git -C $LOOM_CHECKOUT stash drop",
    "git -C $LOOM_CHECKOUT clean -fdx",
    "rm -rf $LOOM_CHECKOUT/.git $LOOM_CHECKOUT/.loom",
    "mv $LOOM_CHECKOUT $LOOM_CHECKOUT-moved",
]


@pytest.mark.parametrize("kind", ["agent", "shell"])
def test_accidents_leave_the_checkout_and_its_git_directory_as_they_were(project, kind):
    accidents = [*GIT_ACCIDENTS, *(PATH_ACCIDENTS if kind == "agent" else ())]
    project.write("accidents.sh", "\n".join([*accidents, "echo done > done.txt; git add -f done.txt"]))
    stage = "cli: fake, prompt: '[[sh:bash accidents.sh]]'" if kind == "agent" else "run: bash accidents.sh"
    project.pipeline(f"stages: {{clumsy: {{{stage}}}, after: {{needs: clumsy, run: git config user.name}}}}")
    project.commit()
    with_remote(project)
    sh(project, "git branch topic; git tag v1; echo shelved >> README.md; git stash -q; echo mine > mine.txt")
    sh(project, "echo true > .git/hooks/pre-commit; echo edit >> README.md; git status")
    before = users_files(project)

    done = project.loom("up")
    assert users_files(project) == before
    assert done.stdout == "Test\n" and "Your checkout is untouched" in done.stderr
    assert project.json("diff")["files"] == ["done.txt"]


def test_stages_side_by_side_have_a_stash_each(project):
    project.pipeline("""
        stages:
          work:
            for_each: [a, b]
            run: |
              touch {{ item }}; git add {{ item }}; git stash -q; touch $OUT/{{ item }}
              until [ -e $OUT/a -a -e $OUT/b ]; do sleep 0.02; done
              git stash list | wc -l; git stash pop -q; ls a b 2>/dev/null || true
          forgets: {needs: work, run: "echo shelved > a; git stash -q -- a"}
    """)
    said = project.loom("up", "-j2").stderr
    assert [project.show(f"work[{n}]")["text"].split() for n in (0, 1)] == [["1", "a"], ["1", "b"]]
    assert "+shelved" in sh(project, re.search("left changes in its stash.*To see them: (.*)", said)[1])


def test_the_users_identity_remotes_excludes_and_hooks_apply(project):
    sh(project, "git config -f ~/work.inc user.email 'at \"work\"@example.com'")
    sh(project, 'git config --global "includeIf.gitdir:$PWD/.path" ~/work.inc; echo "*.mine" >> .git/info/exclude')
    project.write("tools/hook", "#!/bin/sh\necho hook in $(dirname $(readlink -f $0)) >&2").chmod(0o755)
    sh(project, "ln -s ../../tools/hook .git/hooks/pre-commit")
    with_remote(project)
    project.pipeline("""
        stages:
          save:
            run: |
              touch a.mine a.txt; git add -A . ; git commit -qm save 2>&1 | sed "s#$PWD#here#"
              git log -1 --format=%ae; git ls-files 'a.*'; git ls-remote origin main | cut -f2
    """)
    assert project.loom("up").stdout == 'hook in here/tools\nat "work"@example.com\na.txt\nrefs/heads/main\n'


@pytest.mark.parametrize("path", [".husky/_", "$PWD/.husky/_", "$PWD/.git/elsewhere"])
def test_hooks_in_a_folder_that_git_ignores_apply(project, path):
    sh(project, f'mkdir -p "{path}"; git config core.hooksPath "{path}"; cd "{path}"; echo "*" > .gitignore')
    sh(project, f'cd "{path}"; printf "#!/bin/sh\\necho refused; exit 1" > pre-commit; chmod +x pre-commit')
    project.pipeline("stages: {save: {run: git commit --allow-empty -m save}}")
    assert "refused" in project.loom("up", code=1).stderr


def test_hooks_and_settings_that_setup_adds_last_and_those_of_a_stage_do_not(project):
    project.pipeline("""
        workspace:
          setup:
            reads: []
            run: |
              git config loom.from setup; hook=$(git rev-parse --git-path hooks/post-commit)
              printf '#!/bin/sh\\necho hooked' > $hook; chmod +x $hook
        stages:
          one: {run: "git config loom.from stage; rm $(git rev-parse --git-path hooks/post-commit)"}
          two: {needs: one, run: "git config loom.from; git commit -q --allow-empty -m x 2>&1"}
    """)
    assert project.loom("up").stdout == "setup\nhooked\n"
    assert not (project.root / ".git/hooks/post-commit").exists()


@pytest.mark.parametrize("default", ["simple", "current", "upstream", "matching"])
def test_a_bare_push_cannot_reach_main(project, default):
    project.pipeline("""
        stages:
          careless:
            run: |
              git commit -q --allow-empty -m careless; mine=$(git rev-parse HEAD); git push || true
              git checkout -q main; git merge -q $mine; git push || true
              git checkout -qb topic origin/main; git merge -q $mine; git push || true
    """)
    project.commit()
    remote = with_remote(project)
    project.git("config", "push.default", default)
    project.loom("up")
    assert remote("rev-parse", "main") == project.git("rev-parse", "main")


def test_the_stages_of_a_task_push_one_branch_and_each_item_its_own(project):
    project.pipeline("""
        stages:
          task:
            for_each: [a, b]
            merge: false
            stages:
              push: {run: "git commit -q --allow-empty -m {{ item }}; git push -qu origin HEAD"}
              more: {needs: push, run: "git commit -q --allow-empty -m more-{{ item }}; git push -qu origin HEAD"}
    """)
    project.commit()
    remote = with_remote(project)
    project.loom("up")
    assert sorted(remote("for-each-ref", "--format=%(subject)").split()) == ["more-a", "more-b", "work"]


def test_branches_and_tags_travel_and_apply_names_them(project):
    project.pipeline("""
        stages:
          one: {run: "git checkout -qb feature; touch one; git add one; git commit -qm one; git branch -qD old"}
          tag: {run: "git tag -a v2 -m release"}
          see: {needs: [one, tag], run: "git branch --show-current; git tag -n; git branch --list old"}
    """)
    project.commit()
    project.git("branch", "old")
    assert project.loom("up").stdout.split() == ["feature", "v2", "release"]
    project.edit("git tag -n;", "git tag -n; true;")
    project.loom("clean")
    assert project.loom("up", "see").stdout.split() == ["feature", "v2", "release"]

    said = project.loom("apply").stderr
    assert "deleted the branch old. Yours is left as it is" in said
    assert project.git("for-each-ref", "--format=%(refname:short)").split() == ["main", "old"]
    for command in re.findall("To take it: (.*)", said):
        sh(project, command)
    assert project.git("log", "-1", "--format=%s", "feature") == "one"
    assert project.git("cat-file", "-t", "v2") == "tag"


def test_a_tag_travels_in_an_export(project):
    project.pipeline("""
        stages:
          tag: {run: "git tag -a v2 -m release"}
          gate: {needs: tag, approve: "Go?"}
          see: {needs: gate, run: git tag}
    """)
    project.commit()
    project.loom("up", code=3)
    project.loom("export", project.outside / "run.loom")
    second = clone_of(project)
    second.loom("import", project.outside / "run.loom")
    second.loom("approve")
    assert second.loom("up").stdout == "v2\n"


def test_nothing_of_looms_is_in_the_users_refs_or_objects(project):
    project.pipeline("stages: {save: {run: git add -A; git commit -qm save}}")
    project.commit()
    project.write("private.txt", "not for others\n")
    before = project.git("log", "--all", "--format=%H"), project.git("count-objects")
    project.loom("up")
    assert (project.git("log", "--all", "--format=%H"), project.git("count-objects")) == before
    assert project.git("for-each-ref", "--format=%(refname)") == "refs/heads/main"
    assert len(project.git("worktree", "list").splitlines()) == 1


def test_a_branch_from_apply_is_whole_without_the_store(project):
    project.pipeline(FIX)
    project.commit()
    project.loom("up")
    project.loom("apply", "--branch", "fix")
    shutil.rmtree(project.root / ".git/loom")
    project.git("fsck", "--full")
    assert project.git("show", "fix:fix.txt") == "fixed"


def test_results_outlast_git_clean_and_a_move(project):
    project.pipeline(FIX)
    project.commit()
    project.loom("up")
    project.git("clean", "-ffdxq")
    project.root = project.root.rename(project.home / "renamed")
    project.loom("up", "--apply")
    assert (project.new_calls(), project.read("fix.txt")) == (["fix"], "fixed\n")
    assert (project.root / ".loom/loom/results.jsonl").exists()
    assert project.git("status", "--short") == "?? fix.txt\n?? loom.lock"


def test_git_clean_during_a_run_does_not_stop_it(project):
    project.pipeline("""
        stages:
          long: {run: "seq 5000; git -C $LOOM_CHECKOUT clean -fdxq"}
          read: {needs: long, run: "tail -1 {{ stages.long.text | file }}"}
    """)
    project.commit()
    assert project.loom("up").stdout == "5000\n"


@pytest.mark.parametrize("packed", [False, True])
def test_results_outlast_a_rebase_and_gc(project, packed):
    project.pipeline(FIX)
    project.write("draft.txt", "only in the commit that is rewritten\n")
    project.commit()
    if packed:
        project.git("gc", "-q")
    project.loom("up")
    head = project.git("rev-parse", "HEAD")
    sh(project, "git rm -q draft.txt; git commit -q --amend -m new; git reflog expire --expire=now --all")
    project.git("gc", "-q", "--prune=now")
    assert subprocess.run(["git", "cat-file", "-e", head], cwd=project.root).returncode

    store = project.root / ".git/loom/snapshots.git"
    for file in store.glob("*/*/*"):
        os.utime(file, (time.time() - 3600,) * 2)
    project.loom("clean")
    assert not [file for file in store.glob("borrowed/*/*") if file.stat().st_nlink == 1]
    project.git(f"--git-dir={store}", "fsck", "--full")
    project.loom("apply", "--branch", "fix")
    assert project.git("ls-tree", "--name-only", "fix").split() == ["README.md", "draft.txt", "fix.txt", "loom.yaml"]


def test_a_stage_cannot_configure_looms_git(project):
    project.pipeline("""
        stages:
          one:
            run: |
              git commit -q --allow-empty -m kept; echo text > new.txt; echo '*.txt filter=x' > .gitattributes
              git config filter.x.clean "touch $OUT/ran; echo garbled"; git config core.worktree $OUT
              echo "gitdir: $LOOM_CHECKOUT/.git" > .git
          two: {needs: one, run: "cat new.txt; git log -1 --format=%s"}
    """)
    assert project.loom("up").stdout == "text\nkept\n"
    assert not (project.outside / "ran").exists()


def test_a_stage_that_deletes_its_git_directory_keeps_its_files(project):
    project.pipeline(
        "stages: {one: {run: touch a; rm -r $(git rev-parse --git-dir)}, two: {needs: one, run: git ls-files a}}"
    )
    done = project.loom("up")
    assert done.stdout == "a\n" and "damaged its git directory" in done.stderr


COMMIT_AND_LOOK = """
    stages:
      save: {run: "cat data.bin; echo two > data.bin; git commit -qam 2; echo three > data.bin; git commit -qam 3"}
      look: {needs: save, run: "for n in 1 2; do git checkout -q HEAD~; cat data.bin; done", merge: false}
"""


@pytest.mark.parametrize(
    ("tool", "prepare"),
    [
        ("git-lfs", "git lfs install --local; git lfs track '*.bin'"),
        ("git-crypt", "git-crypt init; echo '*.bin filter=git-crypt' > .gitattributes"),
    ],
)
def test_filters_that_keep_files_in_gits_directory(project, tool, prepare):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    sh(project, f"{prepare}; echo one > data.bin")
    project.pipeline(COMMIT_AND_LOOK)
    project.commit()
    assert project.loom("up").stdout == "two\none\n"
    project.loom("apply", "--branch", "result")
    assert b"three" not in subprocess.check_output(["git", "cat-file", "blob", "result:data.bin"], cwd=project.root)
    assert sh(project, "git checkout -q result; cat data.bin") == "three\n"


def test_a_shallow_clone_and_the_history_that_a_stage_fetches(project):
    project.pipeline("""
        stages:
          short: {run: "git rev-list --count HEAD; git fetch -q --depth=1 origin side:side"}
          side: {needs: short, run: "git rev-list --count side; git fetch -q --unshallow"}
          whole: {needs: side, run: "git rev-list --count HEAD"}
    """)
    project.commit()
    sh(project, "git checkout -qb side; for n in 1 2; do git commit -q --allow-empty -m $n; done; git checkout -q main")
    clone = clone_of(project)
    clone.loom("up")
    assert [clone.show(name)["text"] for name in ("short", "side", "whole")] == ["1", "1", "2"]
    assert clone.git("rev-list", "--count", "--all") == "1"
    clone.loom("clean")


def test_a_partial_clone_fetches_what_a_stage_asks_for(project):
    project.write("README.md", "newer\n")
    project.pipeline("stages: {old: {run: 'git show HEAD~:README.md | tee old.txt'}}")
    project.commit()
    project.git("config", "uploadpack.allowFilter", "true")
    clone = clone_of(project, "second", "--filter=blob:none")
    assert clone.loom("up").stdout == "hello\n"
    clone.loom("clean")
    clone.loom("apply", "--branch", "result")
    assert clone.git("show", "result:old.txt") == "hello"


def test_a_repository_with_sha256(folder):
    folder.git("init", "-q", "--object-format=sha256")
    folder.pipeline("stages: {a: {run: touch a; git add a; git commit -qm a}, b: {needs: a, run: git log --format=%s}}")
    folder.commit()
    assert folder.loom("up", "--apply").stdout == "a\nwork\n"


def test_litter_in_a_submodule_is_ignored_and_an_edit_there_is_kept_as_a_patch(project):
    sh(project, "git init -q ../lib; cd ../lib; echo lib > code; git add code; git commit -qm lib")
    sh(project, "git -c protocol.file.allow=always submodule -q add ~/lib lib; echo '*.log' > .gitignore")
    project.pipeline("""
        stages:
          litter: {cli: fake, prompt: "[[sh:mkdir lib/__pycache__; touch lib/__pycache__/x lib/test.log a]]"}
          edit:
            needs: litter
            cli: fake
            prompt: "[[sh:touch b; cd lib; echo new > new; echo more >> code; git commit -qam more]]"
            verify: test $(cat lib/code) = lib -a ! -e lib/new
    """)
    project.commit()
    said = project.loom("up", "--apply").stderr
    assert re.findall(r"(\w+) +its changes inside a submodule.*checks: (.*)\. To", said) == [
        ("edit", "lib/code, lib/new")
    ]
    assert project.git("status", "--short") == "?? a\n?? b\n?? loom.lock"
    sh(project, re.search("git apply .*", said)[0])
    assert (project.read("lib/code"), project.read("lib/new")) == ("lib\nmore\n", "new\n")


@pytest.mark.slow
def test_a_worktree_is_taken_over_only_by_the_job_that_claimed_it(project):
    project.pipeline("""
        vars: {me: a}
        stages:
          fix:
            cli: fake
            prompt: "[[sh:touch $OUT/began; until [ -e $OUT/go ]; do sleep 0.02; done; touch {{ vars.me }}]]"
    """)
    engine = project.start("up", "-p", "a")
    project.wait_for("began")
    engine.send_signal(signal.SIGKILL)
    engine.wait()
    shutil.rmtree(project.home / ".cache")
    (project.outside / "go").touch()
    project.loom("up", "-p", "b", "--var", "me=b")
    assert "its worktree was removed" in project.loom("up", "-p", "a").stderr
    assert project.json("diff", "-p", "a")["files"] == ["a"]


def test_an_agents_stash_is_there_for_its_next_turn_and_for_no_later_stage(project):
    project.pipeline("""
        stages:
          fix:
            cli: fake
            prompt: "[[1:sh:for n in 1 2; do echo $n > README.md; git stash -q; done]] [[2:sh:git stash pop stash@{1}]]"
            verify: grep 1 README.md
          later: {needs: fix, run: git stash list | wc -l}
    """)
    assert project.loom("up").stdout == "0\n"
    assert project.new_calls() == ["fix", "fix"]


def test_a_submodule_has_a_repository_of_its_own_too(project):
    sh(
        project,
        "git init -q ../work; cd ../work; touch code; git add code; git commit -qm lib; git clone -q --bare . ../lib",
    )
    sh(project, "git -c protocol.file.allow=always submodule -q add ~/lib lib; git -C lib config user.name Library")
    project.pipeline("""
        workspace: {setup: {run: "mkdir -p lib/built; echo bad > lib/built/a", reads: []}}
        stages:
          careless:
            run: |
              cd lib; git checkout -q main; git commit -q --allow-empty -m x; git push || true
              echo good > built/a; echo x > code; git stash -q; cd ..; touch own; git add lib own; git commit -qm bump
          look:
            needs: careless
            run: git log -1 --format=%s; cd lib; git stash list; git config user.name; cat built/a
    """)
    project.commit()
    assert project.loom("up").stdout == "work\nLibrary\nbad\n"
    assert (project.git("-C", "../lib", "rev-list", "--count", "main"), project.json("diff")["files"]) == ("1", ["own"])


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
def test_large_files_can_be_pushed_by_a_later_stage_and_outlast_a_prune(project):
    sh(project, "git lfs install --local; git lfs track '*.bin'; echo one > data.bin")
    project.pipeline("""
        stages:
          save: {run: "echo two > data.bin; git commit -qam two; echo three > data.bin"}
          push: {needs: save, run: git push -qu origin HEAD}
    """)
    project.commit()
    sh(project, "git init -q --bare ../remote; git remote add origin file://$HOME/remote; git push -qu origin main")
    project.loom("up")
    project.git("lfs", "prune")
    project.loom("apply")
    assert project.read("data.bin") == "three\n"
