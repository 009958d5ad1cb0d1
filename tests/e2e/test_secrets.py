"""Secrets are masked in all that loom prints, and exact in all that stages get."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loomfile.model.secrets import PIECE, Mask, secrets_in
from tests.e2e.project import until
from tests.fuzzing import examples

INHERITED = {
    "API_TOKEN": "tok-Zq81xw0Lp",
    "DB_PASSWORD": "Qx7w\"pa\\ss'é-Vb3k",
    "SIGNING_KEY": "first-line-Hh27s\nsecond-line-Jj93d",
    "PIN": "7q4z",
}
FRAGMENTS = ("Zq81", "Qx7w", "Vb3k", "Hh27s", "Jj93d", "7q4z", "Ff55e", "Ss66t", "90817263")
EVERYWHERE = """
    secrets: [PIN, ACCOUNT]
    env_file: .env
    stages:
      say:
        env: {STAGE_SECRET: "{{ 'stage-' ~ 'Ss' ~ '66t' }}"}
        run: |
          printf '%s\\n' "$API_TOKEN" "$DB_PASSWORD" "$SIGNING_KEY" "$PIN" "$FILE_TOKEN" "$STAGE_SECRET" | tee all.txt
          cat all.txt >&2
      typed:
        run: |
          python -c 'if True:
            import json, os
            e = os.environ
            print(json.dumps({"a": e["DB_PASSWORD"] + e["SIGNING_KEY"], "b": {e["API_TOKEN"]: int(e["ACCOUNT"])}}))'
        schema: {type: object}
      agent: {needs: say, cli: fake, prompt: "[[sh:cat all.txt]]"}
      exact: {needs: say, run: 'printf "%s\\n" {{ stages.say.text }} | cmp - all.txt; cp all.txt "$OUT"'}
      fails: {needs: say, cli: fake, rounds: 1, prompt: Go., verify: 'cat all.txt; false'}
      ask: {needs: [agent, typed, exact], approve: "Use {{ env.API_TOKEN }}?"}
"""


def assert_masked(done):
    said = done.stdout + done.stderr
    assert [fragment for fragment in FRAGMENTS if fragment in said] == []
    assert "***" in said
    return said


def test_every_command_masks_even_in_a_shell_that_lacks_the_variables(project):
    project.pipeline(EVERYWHERE)
    project.write(".gitignore", ".env\n")
    project.write(".env", "FILE_TOKEN=file-Ff55e\nACCOUNT=90817263\n")
    assert_masked(project.loom("up", code=None, env=INHERITED))
    assert project.statuses() == dict.fromkeys(("say", "typed", "agent", "exact"), "succeeded") | {
        "fails": "failed",
        "ask": "waiting",
    }
    for line in assert_masked(project.loom("up", "--json", code=None, env=INHERITED)).splitlines():
        json.loads(line)
    exact = "".join(f"{value}\n" for value in (*INHERITED.values(), "file-Ff55e", "stage-Ss66t"))
    assert (project.outside / "all.txt").read_text() == exact
    assert any(exact.strip() in call["prompt"] for call in project.calls())

    (project.root / ".env").unlink()
    for command in ("logs", "logs --json", "show typed", "show typed --json", "show ask", "status", "status --json"):
        assert_masked(project.loom(*command.split()))
    assert_masked(project.loom("report"))
    assert_masked(project.loom("attach", code=None))
    assert "a secret is masked in this patch" in assert_masked(project.loom("diff", "say"))
    assert_masked(project.loom("show", INHERITED["API_TOKEN"], code=2))
    for kept in ("loom.lock", ".loom/loom/masks.json"):
        assert not any(fragment in project.read(kept) for fragment in FRAGMENTS)


def test_a_secret_that_is_written_in_two_goes_is_masked_while_following(project):
    project.env["API_TOKEN"] = INHERITED["API_TOKEN"]
    project.pipeline("""
        stages:
          slow:
            run: |
              printf 'ready\\n%s' "${API_TOKEN:0:9}"; touch "$OUT/half"
              until [ -e "$OUT/go" ]; do sleep 0.05; done
              echo "${API_TOKEN:9}"
    """)
    engine = project.start("up")
    project.wait_for("half")
    del project.env["API_TOKEN"]
    follower = project.start("logs", "slow", "--follow")
    until(lambda: all("ready\n" in one.log.read_text() for one in (engine, follower)))
    (project.outside / "go").touch()
    assert (engine.wait(), follower.wait()) == (0, 0)
    assert follower.log.read_text() == "ready\n***\n"
    assert "Zq81" not in engine.log.read_text()


def test_an_error_before_the_run_opens_is_masked(project):
    project.write(".env", "FILE_TOKEN=file-Ff55e\n")
    project.pipeline("""{env_file: .env, limits: {claude: "{{ env.FILE_TOKEN }}"}, stages: {a: {run: "true"}}}""")
    assert_masked(project.loom("plan", code=2))


def test_a_new_secret_runs_scripts_again_but_no_agent_and_leaves_the_lock_as_it_is(project):
    project.pipeline("""
        secrets: PIN
        stages:
          agent: {cli: fake, env: {CODE: "{{ env.API_TOKEN }}"}, prompt: "Use {{ env.API_TOKEN }}"}
          script: {needs: agent, run: 'echo "$API_TOKEN $PIN $COLOUR" >> "$OUT/ran"'}
    """)
    project.loom("up", env={"API_TOKEN": "first-token", "PIN": "7q4z", "COLOUR": "red"})
    lock = project.read("loom.lock")
    rotated = {"API_TOKEN": "second-token", "PIN": "8r5y", "COLOUR": "red"}
    project.loom("up", env=rotated)
    assert project.read("loom.lock") == lock
    assert project.json("plan", env=rotated | {"COLOUR": "blue"})["stages"]["script"]["action"] == "run"
    assert project.new_calls() == ["agent"]
    assert (project.outside / "ran").read_text() == "first-token 7q4z red\nsecond-token 8r5y red\n"


def test_a_long_secret_that_another_program_cuts_shows_less_than_one_piece():
    secret = "".join(f"{number:02}-Kk" for number in range(20))
    mask = Mask([secret])
    for cut in range(len(secret)):
        assert all(len(mask(part).replace("*", "")) < PIECE for part in (secret[:cut], secret[cut:]))


def test_which_variables_are_secrets():
    env = dict.fromkeys(("GH_TOKEN", "db_pass", "OPENAI_API_KEY", "KEYBOARD", "BYPASS", "PLAIN"), "")
    env = {name: f"value-of-{name}" for name in env} | {"SHORT_TOKEN": "1234567", "KEY_FILE": "/etc/some.pem"}
    assert set(secrets_in(env, ["PLAIN"]).values()) == {"GH_TOKEN", "db_pass", "OPENAI_API_KEY", "PLAIN"}


def test_text_that_is_not_unicode_is_masked_too():
    assert Mask(["hunter2-x"]).within(["\ud800 hunter2-x", "\udcff hunter2-x"]) == ["? ***", "\udcff ***"]


@examples(150)
@given(st.data(), st.lists(st.text('abé"\n', min_size=1, max_size=40).filter(str.strip), min_size=1, max_size=3))
def test_where_the_chunks_end_makes_no_difference(data, secrets):
    text = "".join(data.draw(st.lists(st.sampled_from(secrets) | st.text("abé\n ", max_size=50), max_size=8)))
    whole, mask = text.encode(), Mask(secrets)
    edges = [0, *sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=12))), len(whole)]
    chunks = [whole[begin:end] for begin, end in pairwise(edges)]
    masked = b"".join(mask.stream(chunks)).decode()
    assert masked == mask(text)
    assert not any(secret.strip() in masked for secret in secrets)
    assert mask.finds(chunks) == (masked != text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", "export API_TOKEN='{}' # staging\n"),
        ("local.json", '{{"db": {{"adminPassword": "{}"}}}}'),
        ("local.toml", 'token = """{}"""\n'),
        ("local.yml", "api_token: >-\n  {}\n"),
        ("local.env", "DSN=Server=db;Password={};\n"),
        ("local.yaml", "url: postgres://shop:{}@localhost/shop\n"),
    ],
)
def test_a_secret_in_a_copied_file_is_masked_and_kept_out_of_exports(project, name, text):
    secret = "k3Jx9QwPz7Lm"
    project.write(".gitignore", f"{name}\n")
    project.write(name, text.format(secret))
    project.pipeline(f"workspace: {{copy: [{name}]}}\nstages: {{dump: {{run: cat {name}}}}}")
    done = project.loom("up")
    assert "***" in done.stdout and secret not in done.stdout + done.stderr + project.loom("logs").stdout
    assert "dump" in project.loom("export", project.home / "run.zip", code=1).stderr


@pytest.mark.parametrize("name", ["PIN", "DB_PASS", "DEPLOY_KEY"])
def test_the_lock_is_the_same_whatever_the_secret(project, name):
    project.pipeline(f"""
        secrets: PIN
        stages:
          agent: {{cli: fake, env: {{CODE: "{{{{ env.{name} }}}}"}}, prompt: "Use {{{{ env.{name} }}}}"}}
          script: {{run: "echo {{{{ env.{name} }}}}"}}
          after: {{needs: script, run: "true"}}
    """)
    locks = []
    for value in ("7q4z", "8r5y") if name == "PIN" else ("hunter-7q4z", "hunter-8r5y"):
        project.loom("up", "--force", env={name: value})
        locks.append(project.read("loom.lock"))
    assert locks[0] == locks[1]


@pytest.mark.parametrize("how", ["artifacts: [conf]", "merge: false"])
def test_the_lock_is_the_same_whatever_secret_a_side_file_holds(project, how):
    project.pipeline(f"stages: {{conf: {{run: echo $DB_PASS > conf, {how}}}, use: {{needs: conf, run: ls}}}}")
    locks = set()
    for value in ("hunter-7q4z", "hunter-8r5y"):
        project.loom("up", env={"DB_PASS": value})
        locks.add(project.read("loom.lock"))
    assert len(locks) == 1
