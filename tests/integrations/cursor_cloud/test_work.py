"""What is sent, and what comes back."""

from tests.integrations.cursor_cloud.service import Turn, error
from tests.integrations.cursor_cloud.support import one_stage


def test_the_branch_becomes_the_stages_changes_and_the_repository_gains_no_ref(project, cloud):
    cloud.turns = [
        Turn(r"printf '\0\1' > app.bin; echo 'echo built' > run; chmod +x run; rm README.md", "built it", cents=12.5),
        Turn(text="looks fine"),
    ]
    project.write("httpx.py", "raise SystemExit('the worktree shadowed a module')")
    project.commit()
    project.git("push", "-q", "origin", "main")
    project.pipeline("""
        stages:
          build:
            cli: cursor-cloud
            model: big
            system: Be brief.
            flags: {auto_create_pr: true, machine: desk, param: thinking=high}
            env: {PYTHONPATH: .}
            prompt: Build it.
            verify: test -f app.bin
          review: {needs: build, cli: cursor-cloud, writes: [], prompt: Review it.}
          try: {needs: review, run: ./run}
    """)
    refs = project.git("for-each-ref", "refs/heads", "refs/remotes", "refs/tags")
    assert project.loom("up").stdout == "built\n"

    build, review = (request.body for request in cloud.seen("create"))
    assert build.pop("prompt")["text"].startswith("Be brief.\n\nBuild it.\n\nAfter your reply")
    assert build == {
        "agentId": build["agentId"],
        "name": "loom: build",
        "model": {"id": "big", "params": [{"id": "thinking", "value": "high"}]},
        "repos": [{"url": cloud.repo, "startingRef": "main"}],
        "env": {"type": "machine", "name": "desk"},
        "autoCreatePR": True,
    }
    assert review["repos"][0]["startingRef"] == "cursor/run-1"
    assert "read-only" in review["prompt"]["text"]
    shown = project.show("build")
    assert (shown["text"], shown["files"]) == ("built it", ["README.md", "app.bin", "run"])
    assert shown["usage"] == {"input_tokens": 110, "output_tokens": 20, "cached_tokens": 7, "usd": 0.125}
    logs = project.loom("logs", "build").stdout
    assert "Looking around." in logs
    assert logs.count("read_file README.md") == 1
    assert project.git("for-each-ref", "refs/heads", "refs/remotes", "refs/tags") == refs
    assert not list((project.root / ".git").rglob("FETCH_HEAD"))


def test_a_miss_goes_back_as_a_follow_up_run(project, cloud):
    cloud.turns = [Turn("echo bad > app.txt; touch stray"), Turn("echo good > app.txt; rm stray")]
    one_stage(project, verify="grep good app.txt")
    project.loom("up")
    assert (len(cloud.agents), len(cloud.runs)) == (1, 2)
    assert "grep good" in cloud.seen("follow_up")[0].body["prompt"]["text"]
    shown = project.show("build")
    assert (shown["files"], shown["usage"]["output_tokens"], shown["usage"].get("usd")) == (["app.txt"], 40, None)


def test_an_archived_agent_is_replaced_by_one_that_starts_from_its_branch(project, cloud):
    cloud.turns = [Turn("echo bad > app.txt"), Turn("echo good >> app.txt")]
    cloud.faults["follow_up"] = [error(409, "agent_archived")]
    one_stage(project, verify="grep good app.txt && grep bad app.txt")
    project.loom("up")
    assert cloud.seen("create")[1].body["repos"][0]["startingRef"] == "cursor/run-1"


def test_matching_artifacts_arrive_without_the_key_and_never_outside(project, cloud):
    cloud.turns = [Turn(f"mkdir artifacts; ln -s '{project.outside}' artifacts/link")]
    names = ("shot.png", "notes.txt", "../../escaped.png", "link/escaped.png")
    cloud.files = {f"artifacts/{name}": b"pixels" for name in names}
    cloud.faults["presigned"] = [(503, b"later")]
    project.pipeline("""
        stages:
          build: {cli: cursor-cloud, prompt: Draw it., artifacts: ["*.png"]}
          look: {needs: build, run: ls artifacts; cat artifacts/shot.png}
    """)
    assert project.loom("up").stdout == "link\nshot.png\npixels\n"
    assert {request.query["path"][0] for request in cloud.seen("download")} == {"artifacts/shot.png"}
    assert not any("Authorization" in request.headers for request in cloud.seen("presigned"))
    assert not list(project.home.rglob("escaped.png"))


def test_unpushed_files_fail_before_any_request_until_they_are_pushed(project, cloud):
    project.write("committed.txt", "x")
    project.commit()
    project.write("untracked.txt", "x")
    one_stage(project)
    assert f"differ from main on {cloud.repo}: committed.txt, untracked.txt\n" in project.loom("up", code=1).stderr
    assert cloud.requests == []

    project.commit()
    project.git("push", "-q", "origin", "main:feature")
    one_stage(project, prompt="The pipeline's own file need not be pushed.")
    project.loom("up")
    assert cloud.seen("create")[0].body["repos"][0]["startingRef"] == "feature"


def test_a_checkout_that_is_behind_starts_from_its_own_commit(project, cloud):
    newer = project.git("--git-dir", str(cloud.bare), "hash-object", "-t", "tree", "-w", "/dev/null")
    newer = project.git("--git-dir", str(cloud.bare), "commit-tree", "-p", "main", "-m", "newer", newer)
    project.git("--git-dir", str(cloud.bare), "update-ref", "refs/heads/main", newer)
    one_stage(project, flags={"ref": "main"})
    assert "README.md" in project.loom("up", code=1).stderr
    project.git("prune", "--expire=now")
    one_stage(project)
    project.loom("up")
    assert [request.body["repos"][0]["startingRef"] for request in cloud.seen("create")] == [
        project.git("rev-parse", "HEAD")
    ]


def test_a_listed_repository_and_its_pull_request_in_place(project, cloud):
    project.git("push", "-q", "origin", "main:refs/pull/7/head")
    project.git("remote", "remove", "origin")
    cloud.turns = [Turn("echo built > app.txt")]
    project.pipeline(f"""
        workspace: {{mode: in-place}}
        stages:
          build: {{cli: cursor-cloud, prompt: Mend it., flags: {{repo: "{cloud.repo}", pr_url: "{cloud.repo}/pull/7"}}}}
    """)
    assert "not one of this repository's remotes" in project.loom("up", code=1).stderr
    assert cloud.requests == []
    project.loom("up", env={"LOOM_CURSOR_REPOS": f"{cloud.repo}.git"})
    assert cloud.seen("create")[0].body["repos"] == [{"url": cloud.repo, "prUrl": f"{cloud.repo}/pull/7"}]
    assert "?? app.txt" in project.git("status", "--short")


def test_mistaken_settings_are_found_at_validation(project):
    one_stage(project, effort="high", flags={"labels": "x", "machine": "a", "pool": "b"})
    said = project.loom("validate", code=2).stderr
    assert all(words in said for words in ("no flag --labels", "not both", "has no effort"))


def test_nothing_is_sent_with_a_secret_without_a_key_or_in_the_clear(project, cloud):
    project.pipeline(f"""
        defaults: {{cli: cursor-cloud}}
        stages:
          known: {{prompt: "Use {{{{ env.DB_PASSWORD }}}}"}}
          shaped: {{prompt: Use ghp_{"a" * 36}}}
          keyless: {{prompt: Go., env: {{CURSOR_API_KEY: ""}}}}
          clear: {{prompt: Go., env: {{LOOM_CURSOR_URL: "ftp://{cloud.host}"}}}}
    """)
    said = project.loom("up", code=1, env={"DB_PASSWORD": "correct-horse"}).stderr
    for words in ("value of DB_PASSWORD", "a GitHub token", "CURSOR_API_KEY is not set", "must be https"):
        assert words in said
    assert "correct-horse" not in said
    assert cloud.requests == []
