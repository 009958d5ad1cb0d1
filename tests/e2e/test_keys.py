"""A result is reused exactly while it is current: files, the environment, git, and what does not count."""

import pytest

from tests.e2e.clones import clone_of
from tests.e2e.loops import endings, marks


def paid(project, *arguments, **options):
    project.loom("up", *arguments, **options)
    return project.new_calls()


def test_an_included_file_counts_as_a_file(project):
    project.write("rules.md", "one\n")
    project.pipeline("""
        stages:
          quotes: {cli: fake, prompt: '{% include "rules.md" %}'}
          opens: {cli: fake, prompt: "[[sh:cat rules.md]]"}
    """)
    paid(project, "--apply")
    project.write("rules.md", "two\n")
    project.loom("check", code=1)
    assert paid(project) == ["opens", "quotes"]


def test_reads_follows_links_into_folders_and_out_of_the_repository(project):
    project.write("shared/deep/terms.md", "one\n")
    (project.root / "docs").symlink_to("shared")
    (project.outside / "config").write_text("one\n")
    (project.root / "config").symlink_to(project.outside / "config")
    project.pipeline("""
        defaults: {cli: fake}
        stages:
          inside: {reads: [docs/**], prompt: Read.}
          outside: {reads: [config], prompt: Read.}
    """)
    paid(project)
    project.write("shared/deep/terms.md", "two\n")
    assert paid(project) == ["inside"]
    (project.outside / "config").write_text("two\n")
    assert paid(project) == ["outside"]


def test_reads_sees_a_submodules_commit(project):
    library = project.home / "library"
    project.git("clone", "-q", ".", str(library))
    project.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", str(library), "vendor/library")
    project.pipeline("stages: {look: {cli: fake, reads: [vendor/library/*.md], prompt: Read.}}")
    project.commit()
    paid(project)
    project.git("-C", "vendor/library", "commit", "-qm", "newer", "--allow-empty")
    assert paid(project) == ["look"]


def test_a_hand_edit_to_a_generated_file_is_noticed_though_the_stage_changed_nothing(either):
    either.write("generated", "right\n")
    either.pipeline("stages: {make: {reads: [README.md], writes: [generated], run: echo right > generated}}")
    either.loom("up")
    either.write("generated", "edited\n")
    planned = either.json("plan")["stages"]["make"]
    assert (planned["action"], planned["why"]) == ("run", "generated changed")


@pytest.mark.parametrize("mode", ["worktree", "in-place"])
def test_a_forced_file_does_not_outdate_its_own_stage(project, mode):
    project.write(".gitignore", "*.out\n")
    project.pipeline(f"""
        workspace: {{mode: {mode}}}
        stages: {{make: {{cli: fake, prompt: "[[sh:echo made > a.out; git add -f a.out]]"}}}}
    """)
    paid(project, *["--apply"] * (mode == "worktree"))
    assert paid(project) == []
    assert project.read("a.out") == "made\n"


def test_copied_files_are_keyed_as_they_were_copied(project):
    project.write(".gitignore", "local\n")
    project.write("local", "one\n")
    project.pipeline("""
        workspace: {copy: [local]}
        stages:
          edit: {reads: [README.md], cache: true, run: 'test -e $OUT/edited || echo two > "$LOOM_CHECKOUT/local"'}
          use: {needs: edit, run: cat local}
    """)
    assert project.loom("up").stdout == "one\n"
    (project.outside / "edited").touch()
    assert project.loom("up").stdout == "two\n"


DEPLOY = """
    stages:
      build: {cli: fake, prompt: Build., verify: echo verify >> $OUT/ran}
      deploy: {needs: build, run: bash deploy.sh}
"""


def test_a_new_run_takes_up_the_environment_and_secrets_but_not_the_terminal(project):
    project.write("deploy.sh", "echo $TARGET-$API_TOKEN >> $OUT/ran")
    project.pipeline(DEPLOY)
    env = {"TARGET": "staging", "API_TOKEN": "token-one"}
    project.loom("up", env=env)
    lock = project.read("loom.lock")
    project.loom("up", env=env | {"TERM": "xterm", "TMUX": "/tmp/1", "SSH_AUTH_SOCK": "/tmp/2", "SHLVL": "3"})
    assert "TARGET changed in the environment" in project.loom("up", env=env | {"TARGET": "production"}).stderr
    project.loom("up", env={"TARGET": "production", "API_TOKEN": "token-two"})
    ran = ["verify", "staging-token-one", "verify", "production-token-one", "production-token-two"]
    assert marks(project, "ran") == ran
    assert project.new_calls() == ["build"]
    assert project.read("loom.lock") == lock


def test_within_a_run_finished_scripts_stand_in_another_job(project):
    project.write("deploy.sh", "echo deployed >> $OUT/ran")
    project.pipeline(
        DEPLOY.replace("echo verify >> $OUT/ran", "bash deploy.sh") + "      ok: {needs: deploy, approve: Go}"
    )
    project.commit()
    project.loom("up", code=3, env={"GITHUB_JOB": "first"})
    project.loom("export", archive := project.home / "run.zip")
    other = clone_of(project)
    other.loom("import", archive)
    other.loom("up", "--approve", "ok", env={"GITHUB_JOB": "second"})
    assert other.calls() == [] and not (other.outside / "ran").exists()


def test_tags_count_for_a_script_that_names_git_but_its_own_do_not(project):
    project.pipeline("""
        stages:
          list: {reads: [README.md], run: git tag --list 'v*'}
          blind: {reads: [README.md], run: echo blind >> $OUT/ran}
    """)
    project.loom("up")
    project.git("tag", "v2")
    assert "v2" in project.loom("up").stdout
    assert marks(project, "ran") == ["blind"]

    project.pipeline(
        "stages: {release: {reads: [README.md], run: git tag v3}, next: {needs: release, run: git branch b}}"
    )
    project.loom("up")
    project.loom("up")


def test_head_counts_for_an_agent_whose_own_prompt_speaks_of_git(project):
    project.pipeline("""
        defaults: {cli: fake}
        stages:
          speaks: {prompt: Review the last commit.}
          source: {run: echo git branch | cat}
          quotes: {prompt: "Explain: {{ stages.source.text }}"}
          near: {prompt: Write to the committee about digits.}
    """)
    project.commit()
    paid(project)
    project.commit()  # of the lock file alone
    assert paid(project) == []
    project.git("commit", "-qm", "nothing", "--allow-empty")
    assert paid(project) == ["speaks"]


def test_times_in_a_scripts_output_do_not_outdate_a_reply_but_its_other_words_do(project):
    project.pipeline("""
        defaults: {cli: fake}
        stages:
          tests: {run: cat $OUT/output}
          told: {needs: tests, prompt: Fix it.}
          quotes: {prompt: "Fix it: {{ stages.tests.text }}"}
    """)
    calls = []
    for output in ("1 failed in 0.32s", "1 failed in 12.07s", "2 failed in 12.07s"):
        (project.outside / "output").write_text(output)
        calls.append(paid(project))
    assert calls == [["quotes", "told"], [], ["quotes", "told"]]
    assert "2 failed in 12.07s" in project.calls()[-1]["prompt"]


def test_an_outage_is_never_reused_as_a_verdict(project):
    project.pipeline("""
        defaults: {allow_failure: true, reads: [README.md]}
        stages:
          crash: {cli: fake, prompt: "[[1:sh:exit 1]]"}
          verdict: {cli: fake, prompt: Go., verify: "false", rounds: 1}
          missing: {run: late-tool}
          killed: {run: test -e $OUT/mended || kill -9 $$}
          says-no: {run: echo no >> $OUT/ran; false}
    """)
    paid(project)
    (project.bin / "late-tool").write_text("#!/bin/sh\n")
    (project.bin / "late-tool").chmod(0o755)
    (project.outside / "mended").touch()
    assert paid(project) == ["crash"]
    assert {name for name, ending in endings(project).items() if ending != "succeeded"} == {"verdict", "says-no"}
    assert marks(project, "ran") == ["no"]


def test_a_key_that_names_a_thing_counts_and_so_does_a_var_under_a_secrets_name(project):
    project.pipeline("""
        vars: {setting: {}}
        stages:
          told: {cli: fake, prompt: "Mend {{ env.S3_KEY }}"}
          set: {cli: fake, env: {CONFIG_KEY: "{{ vars.setting }}"}, prompt: Mend it.}
    """)
    paid(project, "--var", "setting=timeouts", env={"S3_KEY": "reports/jan.csv"})
    assert paid(project, "--var", "setting=retrying", env={"S3_KEY": "reports/feb.csv"}) == ["set", "told"]


def test_a_continued_run_says_that_a_secret_has_changed(project):
    project.pipeline("stages: {migrate: {run: echo $DB_PASSWORD | wc -c}, later: {needs: migrate, approve: Go}}")
    project.loom("up", code=3, env={"DB_PASSWORD": "for-staging"})
    assert "a secret changed" in project.loom("up", code=3, env={"DB_PASSWORD": "for-production"}).stderr


def test_a_prompt_file_counts_for_stages_that_read_its_folder(project):
    project.write("prompts/ask.md", "one")
    project.pipeline("""
        stages:
          ask: {cli: fake, prompt_file: prompts/ask.md}
          proofread: {cli: fake, reads: [prompts/**], prompt: Read.}
          other: {cli: fake, prompt: Go.}
          lint: {cache: true, run: grep -r one prompts}
    """)
    paid(project)
    project.write("prompts/ask.md", "two")
    assert paid(project, code=1) == ["ask", "proofread"]


def test_a_link_out_of_the_repository_counts_for_a_stage_that_reads_everything(project):
    (project.root / "spec").symlink_to(project.outside / "spec")
    project.pipeline("stages: {build: {cli: fake, prompt: Go.}}")
    for text in ("one", "two"):
        (project.outside / "spec").write_text(text)
        assert paid(project) == ["build"]


def test_in_place_an_edit_inside_a_submodule_counts_for_a_script(project):
    project.git("clone", "-q", ".", library := str(project.home / "library"))
    project.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", library, "lib")
    project.pipeline("workspace: {mode: in-place}\nstages: {test: {reads: [lib/**], run: grep hello lib/README.md}}")
    project.loom("up")
    project.write("lib/README.md", "broken\n")
    project.loom("up", code=1)
