"""Scripts are run by the `bash` on PATH; put another version first there to try that one."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jinja2.sandbox import SandboxedEnvironment

from loomfile.model.errors import TemplateError
from loomfile.templates.shell import Code, Script, ScriptBuilder
from tests.fuzzing import examples

# ◆ is where the value goes, and `p` prints each of its arguments followed by a NUL.
PRINTER = """p() { printf '%s\\0' "$@"; }; c() { cat; printf '\\0'; }; empty=; word=abc\n"""
INTACT = {
    "p ◆": "◆",
    "p a◆b◆": "a◆b◆",
    'p "a ◆ b"': "a ◆ b",
    "p 'a $word ◆ \\'": "a $word ◆ \\",
    "p $'a\\t◆\\'\\n'": "a\t◆'\n",
    'p $"a ◆"': "a ◆",
    'p "it\'s ◆"': "it's ◆",
    "p '\"◆'": '"◆',
    'p "\\"◆"': '"◆',
    "p \\'◆": "'◆",
    "p \"$'◆'\"": "$'◆'",
    "p \\◆": "◆",
    "p \\\\◆": "\\◆",
    'p "\\◆"': "\\◆",
    "p '\\◆'": "\\◆",
    "p $'\\◆'": "\\◆",
    "p $◆": "$◆",
    "p $\\◆": "$◆",
    'p "$◆"': "$◆",
    'p "\\$◆"': "$◆",
    "p '$◆'": "$◆",
    "p $word◆": "abc◆",
    'p "$word◆"': "abc◆",
    "p a#'◆'": "a#◆",
    "p ${#word}'◆'": "3◆",
    "p $#'◆'": "0◆",
    "p \\\n◆": "◆",
    "p a[◆]=1": "a[◆]=1",
    'x=◆; p "$x"': "◆",
    'x=(a ◆ # it\'s\n b); p "${x[1]}"': "◆",
    'x=([1]=◆); p "${x[1]}"': "◆",
    'x[1 << 1]=◆; p "${x[2]}"': "◆",
    'f() { local x=◆; p "$x"; }; f': "◆",
    'for x in ◆; do p "$x"; done': "◆",
    "# it's ◆\np ◆ # \"◆": "◆",
    "c <<<◆": "◆\n",
    "c <<E\n'◆' \"◆\" $word \\◆ $◆\nE": "'◆' \"◆\" abc \\◆ $◆\n",
    "c <<'E'\n◆ $word `a` \\◆ $◆ \\\nE": "◆ $word `a` \\◆ $◆ \\\n",
    'c <<"a $b"\n◆\nLOOM_END_\na $b': "◆\nLOOM_END_\n",
    "c <<\\E\n$◆\nE": "$◆\n",
    "c <<''\n◆\n": "◆\n",
    "c <<-E\n\t◆\n\tE": "◆\n",
    "c <<- 'E'\n\t◆$\n\tE": "◆$\n",
    "c <<E\na\\\nE\n'◆'\nE": "aE\n'◆'\n",
    "{ cat; c <&3; } <<A 3<<'B' # it's\n◆$word\nA\n◆$word\nB": "◆abc\n◆$word\n",
    ": <<E\nit's\nE\np ◆": "◆",
    "c <<E\n$(printf %s. '◆') `printf %s. ◆` ${empty:-◆}\nE": "◆. ◆. ◆\n",
    'p "$(printf %s. ◆)"': "◆.",
    'p "$(printf %s. "$(printf %s. \'◆\')")◆"': "◆..◆",
    "p \"$(cat <<'E'\n$◆.\nE\n)\"": "$◆.",
    'p "$( (:); printf %s. ◆)"': "◆.",
    'p "$(case a in (b|c) ;; (a) printf %s. ◆;; esac)◆"': "◆.◆",
    'p "$(echo case)◆"': "case◆",
    "c < <(printf %s ◆)": "◆",
    'p "`printf %s. ◆`"': "◆.",
    'p "`printf %s. \\"a ◆\\"`"': "a ◆.",
    'x=`printf %s. "\\◆" \\$◆`; p "$x"': "\\◆.$◆.",
    'x=`y=\\`printf %s. $◆\\`; printf %s "$y"`; p "$x"': "$◆.",
    "x=`cat <<'E'\n\\$word \\`◆.\nE\n`; p \"$x\"": "$word `◆.",
    "p ${empty:-◆}": "◆",
    "p ${empty:-'}◆'}": "}◆",
    'p "${empty:-◆}"': "◆",
    'p "${empty:-"a ◆"}"': "a ◆",
    "p \"${empty:-'◆'}\"": "'◆'",
    'p "${word:+${empty:-◆}}"': "◆",
    'x=◆a; p "${x#◆}"': "a",
    "x=a◆; p \"${x%'◆'}\"": "a",
    'p "${word/b/◆}"': "a◆c",
    'x=${word//b/◆}; p "$x"': "a◆c",
    'x=.◆; p "${x/.◆/b}"': "b",
    "[[ ◆ == ◆ && abc != ◆. ]] && p ◆": "◆",
    "[[ a◆ =~ ^(#|a)◆$ ]] && p '◆'": "◆",
    "[[ $(printf %s ◆ | wc -c) -ge 0 ]] && p ◆": "◆",
    "case .◆ in\n# it's\n.◆) p ◆;;\nesac": "◆",
    "((:); p ◆)": "◆",
    "((1 << 2))\np ◆": "◆",
    "p $((1 << 2))◆": "4◆",
    "p $(( $(: ◆; echo 1) + 1 ))": "2",
    "echo let ◆ >/dev/null; p ◆": "◆",
}
INTEGERS_ONLY = {
    "echo $((◆ + 1))": "3",
    'echo "$(( (1 + ◆) * 2 ))"': "6",
    "echo $(( ${empty:-◆} ))": "2",
    "cat <<E\n$((◆))\nE": "2",
    "echo `echo $((◆))`": "2",
    "echo $[◆ + 1]": "3",
    "if ((◆ > 1)); then echo yes; fi": "yes",
    "for ((i = 1; i < ◆; i++)); do echo $i; done": "1",
    "a=(x y z); echo ${a[◆]}": "z",
    'a=(x y z); echo "${#a[◆]}"': "1",
    "a[◆]=z; echo ${!a[@]}": "2",
    "a[1 + ◆]+=z; echo ${!a[@]}": "3",
    "a=([◆]=z); echo ${!a[@]}": "2",
    "declare -a a=([◆]=z); echo ${!a[@]}": "2",
    "declare a[◆]=z; echo ${!a[@]}": "2",
    "a=(x y z); unset 'a[◆]'; echo ${a[@]}": "x y",
    "read 'a[◆]' <<<z; echo ${a[2]}": "z",
    "echo ${word:◆}": "c",
    'echo "${word:0:◆}"': "ab",
    "let x=◆+1; echo $x": "3",
    "y=1 builtin let 'x = ◆'; echo $x": "2",
    "function f { let x=◆; }; f; echo $x": "2",
    "case a in a) let x=◆;; esac; echo $x": "2",
    "declare -i x=◆; echo $x": "2",
    "[[ ◆ -eq 2 ]] && echo yes": "yes",
    'if ! [[ a && ( 1 -gt "◆" ) ]]; then echo no; fi': "no",
    "{ echo a >&◆; } 2>&1": "a",
}

FRAGMENTS = [*"\\'\"`$(){}[]*?~#&;|<>!= \t\n\r\x01\x7f\udcff\udcc3é-", "$(echo x)", "\nE\n", "${word}", "\\n"]
values = st.lists(st.sampled_from(FRAGMENTS) | st.text(st.characters(codec="utf-8", min_codepoint=1))).map("".join)
seeded = examples(30)


def weave(template: str, value: str) -> Script:
    weaver = ScriptBuilder()
    return weaver.finish(re.sub("◆", lambda _: weaver.mark(value), template))


def bash(script: Script, **env: str) -> subprocess.CompletedProcess[bytes]:
    with tempfile.TemporaryDirectory(prefix="it's a\nfolder") as folder:
        for name, content in script.files(Path(folder), "run.sh").items():
            Path(folder, name).write_bytes(content)
        argv = ["bash", "-e", "-o", "pipefail", f"{folder}/run.sh"]
        return subprocess.run(argv, cwd=folder, env=os.environ | env, capture_output=True, input=b"")


def output(script: Script, **env: str) -> str:
    done = bash(script, **env)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(errors="surrogateescape")


def render(template: str, **names: object) -> Script:
    weaver = ScriptBuilder()
    jinja = SandboxedEnvironment(finalize=lambda x: weaver.mark(x if isinstance(x, str) else str(x)))
    jinja.filters["shell"] = Code
    return weaver.finish(jinja.from_string(template).render(names))


def assert_intact(script: Script, value: str, **env: str) -> None:
    value = value.encode(errors="surrogateescape").decode(errors="surrogateescape")
    got = dict(zip(INTACT, output(script, **env).split("\0"), strict=False))
    assert got == {template: text.replace("◆", value) for template, text in INTACT.items()}


@pytest.mark.parametrize("env", [{"LC_ALL": "C"}, {"LC_ALL": "C.UTF-8"}, {"BASH_COMPAT": "32"}], ids=str)
@seeded
@given(value=values)
@example(value="")
@example(value="*")
@example(value=" a  b\n\n")
@example(value="".join(FRAGMENTS))
def test_any_value_arrives_intact_in_any_context(env: dict[str, str], value: str) -> None:
    # BASH_COMPAT leaves this option on, though no old bash has it.
    options = "shopt -u patsub_replacement 2>/dev/null || :\n" if "BASH_COMPAT" in env else ""
    assert_intact(weave(options + PRINTER + "\n".join(INTACT), value), value, **env)


def test_a_case_pattern_does_not_close_a_command_substitution() -> None:
    script = weave('x="$(case a in b) ;; a) p ◆;; esac) ◆"', "v")
    assert script.code == 'x="$(case a in b) ;; a) p "${__loom_1}";; esac) ${__loom_1}"'


@pytest.mark.parametrize("template", INTEGERS_ONLY)
def test_arithmetic_takes_only_integers(template: str) -> None:
    assert output(weave(PRINTER + template, "2")) == INTEGERS_ONLY[template] + "\n"
    for value in ("", "word", "1.5", "1\n", "1+1", "٢", "a[$(echo 1)]"):
        with pytest.raises(TemplateError, match="must be an integer"):
            weave(template, value)


def test_a_negative_offset_is_not_a_default() -> None:
    assert output(weave("x=abc; echo ${x:◆}", "-1")) == "c\n"


def test_an_integer_can_bound_a_sequence() -> None:
    assert output(weave("echo a{1..◆}", "3")) == "a1 a2 a3\n"
    assert output(weave("echo {1..◆}", "$(echo 3)")) == "{1..$(echo 3)}\n"


@pytest.mark.parametrize("template", ["unset ◆", "declare ◆=1", "read -r ◆", "printf -v ◆ x", "[[ -v ◆ ]]"])
def test_a_value_may_name_a_variable_but_not_an_element(template: str) -> None:
    weave(template, "name")
    with pytest.raises(TemplateError, match="subscript"):
        weave(template, "a[$(echo 1)]")


@pytest.mark.parametrize(
    ("template", "value", "message"),
    [
        ("echo ◆", "a\0b", "NUL"),
        ("echo \0", "", "NUL"),
        ("echo ◆", "\ud83d", "U\\+D83D"),
        ("cat <<◆\na\n◆", "E", "delimiter"),
        ("cat <<-'a◆'\n", "E", "delimiter"),
        ("echo ${a◆}", "b", "variable's name"),
        ("$(" * 5000 + "◆", "a", "too deeply"),
    ],
    ids=range(7),
)
def test_what_bash_cannot_take_is_refused(template: str, value: str, message: str) -> None:
    with pytest.raises(TemplateError, match=message):
        weave(template, value)


@examples(1000)
@given(st.lists(st.sampled_from([*FRAGMENTS, *"◆◆◆◆E/:", "<<", "((", "${", "$'", "[[ ", "case ", "a[", "=~ "])))
def test_a_malformed_script_is_left_for_bash_to_judge(parts: list[str]) -> None:
    try:
        script = weave("".join(parts), "SECRET")
    except TemplateError:
        return
    assert "\0" not in script.code
    assert "SECRET" not in script.code


def test_a_script_without_values_is_untouched() -> None:
    text = "cat <<'E'\n$(( it's\nE"
    script = ScriptBuilder().finish(text)
    assert script == Script(text, (), text)
    assert script.files(Path("/nowhere"), "run.sh") == {"run.sh": text.encode()}


def test_long_scripts_take_no_more_than_linear_time() -> None:
    for piece in ("echo ◆ 'a' \"$(b ◆)\"\n", "◆", "x=◆ ", "[[ ◆ ]]; ", "cat <<'E'\n◆\nE\n", "1"):
        assert weave(piece * 10_000 + "◆", "v").values == ("v",)
    assert weave("$((" * 30 + "◆" + ") )" * 30, "v").values == ("v",)


def test_a_large_value_is_read_from_a_file() -> None:
    value = "é '$x' \\\n" * 100_000 + "\udcc3"
    assert output(weave("printf %s ◆", value), LC_ALL="C.UTF-8") == value


def test_a_missing_value_file_fails_the_script(tmp_path: Path) -> None:
    script = weave("echo ran ◆", "x" * 10_000).files(tmp_path, "run.sh")["run.sh"]
    done = subprocess.run(["bash"], input=script, capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"")


@pytest.mark.parametrize("value", ["a\nb\n", "a\n" * 10_000], ids=["small", "large"])
def test_lines_keep_their_numbers_and_values_are_not_exported(value: str) -> None:
    script = weave("#!/bin/bash\n: ◆ <<'E'\n◆\nE\necho $LINENO; env | grep -c __loom_ || :", value)
    assert output(script) == "5\n0\n"


def test_code_is_spliced_in_and_sets_the_context() -> None:
    assert output(render("{{ code | shell }}{{ v }}'", code="echo a; echo '", v="$b'")) == "a\n$b'\n"


def test_a_value_cannot_pose_as_a_placeholder() -> None:
    with pytest.raises(TemplateError, match="NUL"):
        render("echo {{ secret }} {{ v }}", secret="a", v=ScriptBuilder().mark("b"))


def test_the_same_script_gives_the_same_code() -> None:
    assert weave("echo ◆", "a") == weave("echo ◆", "a")


def test_shown_reads_as_a_person_would_write_it() -> None:
    assert weave("pytest ◆ -k '◆'", "tests/a.py").shown == "pytest tests/a.py -k 'tests/a.py'"
    assert weave('echo ◆ "◆" # ◆', "a\n$b").shown == "echo 'a\n$b' \"a\n\\$b\" # a $b"


@seeded
@given(value=values.filter(lambda text: not {"\x01", "\x7f"} & set(text)))
def test_shown_means_the_same_as_the_code(value: str) -> None:
    script = weave(PRINTER + "p ◆ \"◆\" '◆' $'◆' \"$(printf %s. ◆)\" # ◆", value)
    assert output(Script(script.shown, (), ""), LC_ALL="C") == output(script, LC_ALL="C")
