"""The repositories that people really have."""

import os
import subprocess

import pytest

EDIT = """
    stages:
      edit: {run: "echo more >> README.md; echo new > new.txt"}
      look: {needs: edit, run: "cat README.md new.txt"}
"""


def sh(project, script):
    done = subprocess.run(["bash", "-ec", script], cwd=project.root, env=project.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def fingerprint(project):
    files = {
        str(path.relative_to(project.root)): (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)
        for path in project.root.rglob("*")
        if path.is_file() and path.relative_to(project.root).parts[0] not in (".git", ".loom", "loom.lock")
    }
    inner = {name: (project.root / ".git" / name).read_bytes() for name in ("index", "HEAD", "config", "logs/HEAD")}
    refs = project.git("for-each-ref", "refs/heads", "refs/tags", "refs/stash")
    return files, inner, refs, project.git("stash", "list")


def test_a_dirty_checkout_is_seen_by_stages_and_left_as_it_was(project):
    project.pipeline("""
        stages:
          see: {run: git status --short; git log --format=%s -1}
          wreck: {run: "rm README.md untracked; echo x > staged; git add -A; git commit -qm wreck; git clean -fdxq"}
          agent: {cli: fake, prompt: "[[sh:echo y > other; git add other]]"}
          gate: {needs: [wreck, agent], approve: Fine?}
    """)
    sh(project, "echo 1 | tee staged both gone; echo ignored > .gitignore; git add -A; git commit -qm first")
    sh(project, "git branch side; echo stashed > README.md; git stash -q; echo 2 | tee staged both; git add -u")
    sh(project, "echo 3 | tee both README.md untracked ignored; rm gone")
    status = sh(project, "git status --short")
    before = fingerprint(project)

    project.loom("up", "--approve", "gate")
    project.loom("diff")

    assert fingerprint(project) == before
    assert project.show("see")["text"] == status + "first"
    assert sh(project, "git status --short").replace("?? loom.lock\n", "") == status


CONFLICTING = """
    git checkout -qb side; echo side > clash; echo x > moved; git add clash moved; git commit -qm side
    git checkout -q main; echo main > clash; git add clash; git commit -qm main
"""
STATES = {
    "no commit": "rm -rf .git; git init -q",
    "detached": "git checkout -q --detach",
    "shallow": "git commit -qm two --allow-empty; git clone -q --depth 1 file://$PWD ../s; rm -rf .git; mv ../s/.git .",
    "mid-rebase": CONFLICTING + "! git rebase side",
    "mid-merge of two renames": """
        seq 20 > old; git add old; git commit -qm old; git checkout -qb side; git mv old a; git commit -qm a
        git checkout -q main; git mv old b; git commit -qm b; ! git merge side
    """,
    "no identity": "rm ~/.gitconfig; git config user.useConfigOnly true",
    "split index": "git update-index --split-index; git update-index --assume-unchanged README.md",
    "cache inside": "mkdir cache; ln -s $PWD/cache ~/.cache",
    "hooks and signing": """
        git config commit.gpgSign true; git config gpg.program false; git config diff.noprefix true
        git config color.ui always; git config diff.external false; git config apply.whitespace error
        for hook in post-checkout reference-transaction post-index-change pre-commit; do
            printf '#!/bin/sh\\ntouch "$OUT/hook"; exit 1' > .git/hooks/$hook; chmod +x .git/hooks/$hook
        done
    """,
}


@pytest.mark.parametrize("state", STATES)
def test_a_run_and_its_apply_work_in_any_state_of_the_repository(project, state):
    sh(project, STATES[state])
    project.pipeline(EDIT)
    index = project.root / ".git" / "index"
    before = index.exists() and index.read_bytes()

    assert project.loom("up").stdout == "hello\nmore\nnew\n"
    assert project.json("apply")["files"] == ["README.md", "new.txt"]

    assert project.read("README.md") == "hello\nmore\n"
    assert (index.exists() and index.read_bytes()) == before
    assert not (project.outside / "hook").exists()
    if state == "cache inside":
        assert "cache" not in project.git("status", "--short")


def test_a_linked_worktree_with_the_variables_of_a_hook(project):
    linked = project.home / "linked"
    project.git("worktree", "add", "-q", str(linked))
    project.pipeline("stages: {add: {run: 'echo x > new; git add new; git status --short'}}", "../linked/loom.yaml")
    git_dir = project.root / ".git" / "worktrees" / "linked"
    index = (git_dir / "index").read_bytes()

    hook = {"GIT_DIR": str(git_dir), "GIT_INDEX_FILE": str(git_dir / "index")}
    assert project.loom("up", "--apply", cwd=linked, env=hook).stdout == "A  new\n?? loom.yaml\n"

    assert (git_dir / "index").read_bytes() == index
    assert (linked / "new").exists()
    assert not (project.root / "new").exists()


def test_a_sparse_checkout_loses_nothing_that_it_leaves_out(project):
    project.write("in/a", "a\n")
    project.write("out/b", "b\n")
    project.pipeline("stages: {edit: {run: 'echo more | tee -a in/a out/b > /dev/null; cat out/b'}}")
    project.commit()
    project.git("sparse-checkout", "set", "--sparse-index", "in")

    assert project.loom("up").stdout == "b\nmore\n"
    refusal = project.loom("apply", code=1).stderr
    assert "out/b" in refusal
    assert "sparse" in refusal
    assert project.read("in/a") == "a\n"
    assert project.json("apply", "--branch", "all")["files"] == ["in/a", "out/b"]


def test_autocrlf_breaks_no_script_and_bloats_no_diff(project):
    project.git("config", "core.autocrlf", "true")
    sh(project, "rm README.md; git checkout README.md; echo 'echo mine' > mine.sh")
    project.pipeline("""
        stages:
          one: {run: "echo 'echo made' > made.sh; echo more >> README.md"}
          two: {run: touch two}
          use: {needs: [one, two], run: "cat mine.sh made.sh | od -c | grep -c '\\\\\\\\r' || true"}
    """)
    assert project.loom("up").stdout == "0\n"
    assert "\n hello\n+more\n" in project.loom("diff").stdout
    project.loom("apply")
    assert (project.root / "README.md").read_bytes() == b"hello\r\nmore\r\n"


def test_a_filter_such_as_lfs_is_applied_both_ways(project):
    sh(project, "git config filter.x.clean 'tr a-z A-Z'; git config filter.x.smudge 'tr A-Z a-z'")
    sh(project, "echo '*.big filter=x' > .gitattributes; echo one > a.big; git add -A; git commit -qm big")
    project.pipeline("stages: {edit: {run: 'echo two >> a.big; cat a.big'}}")
    assert project.loom("up", "--apply").stdout == "one\ntwo\n"
    assert project.read("a.big") == "one\ntwo\n"


def test_links_modes_binaries_and_odd_names_arrive_intact(project):
    sh(project, "mkdir was-folder; echo x | tee was-folder/x was-file tool; ln -s tool link")
    project.commit()
    project.write(
        "make.sh",
        r"""
        chmod +x tool; ln -sfn nowhere link; printf '\0\377\r\n' > binary; printf 'a\r\nb' > crlf; : > empty
        rm -r was-folder was-file; echo file > was-folder; mkdir was-file; echo inner > was-file/x
        for name in 'a b' 'é"q' '-rf' ':(top)*' $'new\nline' $'tab\t'; do echo odd > "./$name"; done
        if [ "$(uname)" = Linux ]; then echo odd > $'\xff'; fi
        """,
    )
    project.write("list.sh", "find . -name '.?*' -prune -o -name loom.lock -o -type f -exec cksum {} + | sort")
    project.pipeline("""
        stages:
          make: {run: bash make.sh; bash list.sh > $OUT/made}
          other: {run: "true"}
          see: {needs: [other, make], run: "test -x tool; bash list.sh > $OUT/seen"}
    """)
    project.loom("up", "--apply")
    sh(project, "bash list.sh | cmp - $OUT/made; cmp $OUT/made $OUT/seen; test -x tool")
    assert os.readlink(project.root / "link") == "nowhere"
    assert "new\nline" in project.show("make")["files"]


def test_submodules_can_be_read_and_an_edit_in_one_is_named(project):
    sh(project, "git init -q ../lib; cd ../lib; echo lib > code; git add code; git commit -qm lib")
    sh(project, "for name in lib absent; do git -c protocol.file.allow=always submodule -q add ~/lib $name; done")
    sh(project, "git commit -qm libs; git submodule -q deinit absent; git config status.showUntrackedFiles no")
    project.pipeline("""
        stages:
          edit: {run: echo edit >> lib/code}
          fill: {needs: edit, run: echo lost > absent/file}
          read: {needs: fill, run: cat lib/code; ls absent}
    """)
    project.write("lib/mine", "")
    done = project.loom("up")
    assert done.stdout == "lib\n"
    assert "uncommitted changes inside the submodule lib" in done.stderr
    assert "left out of its result and its checks: lib/code" in done.stderr
    assert "left out of its result and its checks: absent/file" in done.stderr
    assert project.read("lib/code") == "lib\n"

    project.pipeline("""
        workspace: {setup: git -c protocol.file.allow=always submodule update --init absent}
        stages: {one: {run: touch one}, two: {needs: one, run: cat absent/code}}
    """)
    assert project.loom("up").stdout == "lib\n"


def test_a_git_that_is_too_old_is_named(project):
    real = sh(project, "command -v git").strip()
    old = f'#!/bin/bash\nif [ "${{@: -1}}" = version ]; then echo git version 2.34.1; else exec {real} "$@"; fi'
    project.write("../bin/git", old).chmod(0o755)
    project.pipeline(EDIT)
    assert "git 2.38 or later" in project.loom("up", code=2).stderr


def test_every_kind_of_change_is_seen_in_a_large_repository(project):
    sh(project, "mkdir many; cd many; touch $(seq -f 'a-file-with-quite-a-long-name-%g' 3000) ../gone")
    project.commit()
    project.write("untracked", "mine\n")
    project.pipeline("stages: {edit: {run: 'rm gone; echo more >> README.md; mkdir new; cp untracked new/file'}}")
    project.loom("up")
    assert project.show("edit")["files"] == ["README.md", "gone", "new/file"]


def test_a_file_that_is_only_touched_is_no_change_in_a_large_repository(project):
    sh(project, "mkdir many; cd many; touch $(seq -f 'a-file-with-quite-a-long-name-%g' 3000) ../tool")
    project.write("same-size", "one\n")
    project.commit()
    project.git("config", "diff.autoRefreshIndex", "false")
    project.pipeline("""
        stages:
          edit: {run: 'touch -t 200101010000 README.md; chmod +x tool; echo two > same-size', artifacts: ["*.md"]}
    """)
    project.loom("up")
    assert project.show("edit")["files"] == ["same-size", "tool"]
    assert "made no artifacts" in project.loom("show", "edit", "--artifacts", project.outside, code=1).stderr
