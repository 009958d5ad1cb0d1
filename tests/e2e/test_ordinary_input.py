"""Input that is odd but honest gives the right result, or a message that names the cause."""

import json
import os
import shutil
import signal
import subprocess
import sys

import editables
import pytest

from tests.e2e.project import LOOM, PATIENCE, until
from tests.e2e.test_repositories import sh

pytestmark = pytest.mark.slow

linux = pytest.mark.skipif(sys.platform != "linux", reason="macOS allows neither such names nor a cap on memory")


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")
def test_lfs_files_are_whole_in_stages_and_the_checkout_and_pointers_on_a_branch(project):
    sh(project, "git lfs install; git lfs track '*.big'; echo one > a.big; git add -A; git commit -qm big")
    project.write("mine.big", "mine\n")
    project.pipeline("""
        stages:
          edit: {run: echo two >> a.big}
          add: {run: printf 'new\\n' > b.big}
          see: {needs: [edit, add], run: cat a.big b.big mine.big}
    """)
    assert project.loom("up").stdout == "one\ntwo\nnew\nmine\n"
    project.loom("apply", "--branch", "result")
    assert project.git("show", "result:b.big").startswith("version https://git-lfs")
    project.loom("apply")
    assert (project.read("a.big"), project.read("b.big")) == ("one\ntwo\n", "new\n")
    project.loom("check")


@linux
def test_names_that_are_not_utf8_pass_through_every_command(project):
    old, new = os.fsdecode(b"caf\xe9 old"), os.fsdecode(b"d\xff/n\xe9w")
    project.write(old, "old\n")
    project.commit()
    project.pipeline(r"""
        stages:
          make: {run: 'echo more | tee -a caf* > /dev/null; mkdir $''d\xff''; echo new > $''d\xff/n\xe9w'''}
          use: {needs: make, run: "cat {% for path in stages.make.files %} {{ path }}{% endfor %}"}
    """)
    assert project.loom("up").stdout == "old\nmore\nnew\n"
    assert project.show("make")["files"] == [old, new]
    assert f"+++ b/{new}" in project.loom("diff").stdout
    for command in (["status"], ["show", "make"], ["report"]):
        assert "make" in project.loom(*command).stdout
    assert project.json("apply")["files"] == [old, new]
    assert project.read(new) == "new\n"
    assert "caf" in project.read("loom.lock")


@linux
def test_a_lock_that_holds_such_a_name_can_be_checked(project):
    project.pipeline(r"""stages: {make: {run: 'touch $''caf\xe9'''}}""")
    project.loom("up", "--apply")
    project.loom("check")


@pytest.mark.parametrize("fault", ["broken", "No space left on device"])
def test_an_apply_that_fails_half_way_is_undone(project, fault):
    sh(project, "mkdir was-folder; echo x | tee was-folder/x was-file gone z; chmod 700 z; ln -s z link")
    sh(project, "echo 'z filter=x' > .gitattributes; git add -A; git commit -qm more; echo mine >> README.md")
    project.pipeline("""
        stages:
          edit:
            run: |
              rm -r gone was-*; mkdir -p new/deep was-file; ln -sfn gone link
              echo more | tee -a README.md new/deep/file was-folder was-file/x z
    """)
    project.loom("up")
    listing = "find . -name .git -prune -o -name .loom -prune -o -exec ls -dF {} + | sort; git diff; ls .git"
    before = sh(project, listing)
    sh(project, f"git config filter.x.clean cat; git config filter.x.smudge 'echo {fault} >&2; false'")
    project.git("config", "filter.x.required", "true")

    assert fault in project.loom("apply", code=1).stderr
    assert sh(project, listing) == before

    project.git("config", "filter.x.smudge", "cat")
    project.loom("apply")
    assert project.read("README.md") == "hello\nmine\nmore\n"
    assert not list(project.root.glob(".git/loom-apply*"))


def capped(project, *arguments):
    command = ["bash", "-c", 'ulimit -v 1000000 -t 20; exec "$@"', "bash", LOOM, *arguments]
    done = subprocess.run(command, cwd=project.root, env=project.env, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode in (1, 2) and "Traceback" not in done.stderr, done.stderr
    return done.stderr


ALIASES = "x-0: &a0 x\n" + "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(12))
FILES = {
    "limit of 8 MiB": "stages: {a: {cli: claude, prompt_file: /dev/zero}}",
    "nested more than 100": "a: " + "[" * 100_000,
    "aliases expanded": ALIASES,
    "nested more than 20": "stages: {a: {uses: 0.yaml}}",
    "more than 1,000 includes": "stages: {a: {cli: claude, prompt_file: 0.md}}",
}


@linux
@pytest.mark.parametrize("words", FILES)
def test_a_file_past_a_limit_is_refused_in_little_memory(folder, words):
    for n in range(30):
        folder.write(f"{n}.yaml", f"stages: {{a: {{uses: {n + 1}.yaml}}}}")
    for n in range(10):
        folder.write(f"{n}.md", f"{{% include '{n + 1}.md' %}}" * 10 * (n < 9))
    folder.write("loom.yaml", FILES[words])
    assert words in capped(folder, "validate")


@linux
def test_uses_that_multiply_are_refused_before_a_stage_is_read(folder):
    for n in range(10):
        folder.write(f"{n}.yaml", "stages:\n" + "".join(f"  s{k}: {{uses: {n + 1}.yaml}}\n" for k in range(10)))
    folder.write("10.yaml", "stages: {a: {run: 'true', colour: red}}")
    folder.write("loom.yaml", "stages: {a: {uses: 0.yaml}}")
    said = capped(folder, "validate")
    assert "more than 50,000 stages" in said
    assert "colour" not in said


@linux
def test_vars_that_multiply_are_refused(folder):
    variables = {"v0": "x" * 1000} | {f"v{n + 1}": [f"{{{{ vars.v{n} }}}}"] * 10 for n in range(12)}
    folder.write("loom.yaml", json.dumps({"vars": variables, "stages": {"a": {"run": "true"}}}))
    assert "limit of 64 MiB" in capped(folder, "up")


@linux
def test_a_template_past_a_limit_is_refused_in_little_memory(folder):
    folder.pipeline("""
        stages:
          items: {for_each: "[1] * 200000", run: "true"}
          repeat: {run: "echo {{ 'x' * 10**9 }}"}
          pad: {run: "echo {{ 'x' | center(10**10) }}"}
          power: {run: "echo {{ 9 ** (9 ** 9) }}"}
          range: {run: "echo {{ range(10**10) | list }}"}
          loops: {run: "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"}
          values: {run: "echo {% for n in range(99999) %}{{ 'x' * 10**6 }}{% endfor %}"}
    """)
    said = capped(folder, "up")
    assert set(folder.statuses().values()) == {"failed"}
    assert "MemoryError" not in said
    for words in ("200,000 items", "limit of 64 MiB", "too large a number", "100,000 numbers", "loops turn"):
        assert words in said


@linux
def test_a_list_nested_in_itself_is_refused_however_it_is_used(folder):
    nested = "{% set a = [1] %}{% set b = [1] %}" + "{% set a = [a, a] %}{% set b = [b, b] %}" * 60
    uses = ["a", "a | tojson", "a | to_yaml", "a | string", "a | join", "a ~ ''", "a == b", "a | upper", "[a, b] | max"]
    stages = {f"s{n}": {"run": f"{nested}echo {{{{ {use} }}}}"} for n, use in enumerate(uses)}
    folder.write("loom.yaml", json.dumps({"stages": stages}))
    capped(folder, "up")
    assert all("about a million values" in folder.show(name)["error"] for name in stages)


@linux
def test_a_template_is_stopped_at_its_memory_and_gives_it_back(folder):
    folder.pipeline("""
        stages:
          pad:
            for_each: [1, 2, 3]
            run: "echo {{ range(100000) | map('string') | map('center', 10000000) | list }}"
          words: {run: "echo {{ ('ab ' * 2 * 10**7).split() }}"}
          lines: {run: "echo {{ ('ab\\n' * 2 * 10**7) | lines }}"}
          fine: {run: "echo {{ 'a' | center(10**7) | length }}"}
    """)
    capped(folder, "up")
    assert all("limit of 512 MiB of memory" in folder.show(f"pad[{n}]")["error"] for n in range(3))
    assert all("limit of 64 MiB" in folder.show(name)["error"] for name in ("words", "lines"))
    assert folder.show("fine")["text"] == "10000000"


ENDLESS = "{% for n in range(100000) %}{{ n | center(10**7) | upper | length }}{% endfor %}"


@linux
def test_a_step_that_nothing_could_interrupt_is_refused_beforehand(folder):
    chained = "{% set ns = namespace(a=[1]) %}{% for n in range(100000) %}{% set ns.a = ns.a | batch(1) %}{% endfor %}"
    stages = {
        "chained": {"run": chained + "{{ ns.a | list }}"},
        "strip": {"run": "{{ ('a' * 10**7).strip('b' * 10**6 ~ 'a') }}"},
    }
    folder.write("loom.yaml", json.dumps({"stages": stages}))
    capped(folder, "up")
    assert "deep" in folder.show("chained")["error"]
    assert "limit of 64 MiB" in folder.show("strip")["error"]


@linux
def test_a_template_is_stopped_at_its_time(folder):
    folder.write("loom.yaml", json.dumps({"stages": {"a": {"run": ENDLESS}}}))
    assert "takes more than the limit of 3 s" in capped(folder, "up")


@linux
def test_a_template_with_too_many_tags_to_read_is_refused(folder):
    folder.write("tags.md", "{{ 1+1 }}" * 900_000)
    folder.pipeline("stages: {a: {cli: claude, prompt_file: tags.md}}")
    assert "just to be read" in capped(folder, "validate")


def test_ctrl_c_ends_a_run_whose_template_would_never_finish(folder):
    stages = {"waits": {"run": "sleep 600"}, "a": {"run": "{{ 'rendering' | file }}" + ENDLESS}}
    folder.write("loom.yaml", json.dumps({"stages": stages}))
    engine = folder.start("up")
    files = (folder.root / ".loom").rglob
    until(lambda: any(path.is_file() and path.stat().st_size == len("rendering") for path in files("*")))
    engine.send_signal(signal.SIGINT)
    assert engine.wait(PATIENCE) == 130


@pytest.mark.parametrize("written", ["real.", "Real", "ｒｅａｌ", "“real”", "real\u200b", "[Real]", "|\n  real\n"])
def test_a_near_miss_of_real_in_a_rehearsal_is_not_taken_for_a_reply(folder, written):
    folder.pipeline("stages: {a: {run: echo ran}}")
    folder.write("rehearsal.yaml", f"a: {written}")
    assert "is not `real`" in folder.loom("up", "--rehearse", "rehearsal.yaml", code=2).stderr


def test_a_rehearsed_reply_may_be_the_word_real(folder):
    folder.pipeline("stages: {a: {run: echo ran}}")
    folder.write("rehearsal.yaml", "a: {text: Real.}")
    assert folder.loom("up", "--rehearse", "rehearsal.yaml").stdout == "Real.\n"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("NAME:hidden", "U+003A"),
        ("NAME＝hidden", "U+FF1D"),
        ("\u200bNAME=hidden", "U+200B"),
        ("$env:NAME='hidden'", "U+0024"),
        ("NAME=“hidden”", "Typographic quotes"),
    ],
)
def test_a_mistyped_line_of_an_env_file_is_named_but_not_shown(folder, line, words):
    folder.pipeline("{env_file: .env, stages: {a: {run: echo $NAME}}}")
    folder.write(".env", f"# note=“a”\nQUOTED='“a”'\n{line}\n")
    said = folder.loom("up", code=2).stderr
    assert ".env:3" in said and words in said and "hidden" not in said


def test_fan_outs_within_a_fan_out_share_one_limit(folder):
    folder.pipeline("""
        stages:
          outer:
            for_each: [2, 99999]
            parallel: 1
            stages:
              inner: {for_each: "range(item) | list", run: "true"}
    """)
    assert "100,001 items over all the items around it" in folder.loom("up", code=1).stderr


@pytest.mark.parametrize("method", ["import_hook", "self_replace", "subpackage"])
def test_the_editables_of_hatch_and_pdm_lead_to_the_worktree(project, method):
    project.write("src/pkg/__init__.py", "WHERE = 'checkout'\n")
    venv = project.home / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    site = next(venv.glob("lib/*/site-packages"))
    shutil.copytree(os.path.dirname(editables.__file__), site / "editables")
    install = editables.EditableProject("pkg", project.root)
    if method == "subpackage":
        install.add_to_subpackage("pkg", "src/pkg")
    else:
        install.map_method = method
        install.map("pkg", "src/pkg")
    for name, text in install.files():
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(text)
    project.write("src/pkg/inner.py", "WHERE = 'checkout'\n")
    show = f"{venv}/bin/python -c 'import pkg.inner; print(pkg.inner.WHERE)'"
    project.pipeline(f"""
        stages:
          edit: {{run: "echo 'WHERE = 42' > src/pkg/inner.py"}}
          test: {{needs: edit, run: "{show}; {show}"}}
    """)
    assert project.loom("up").stdout == "42\n42\n"  # from the stub's source, then from its bytecode
    assert sh(project, show).strip() == "checkout"
