"""Each mistake is reported once, at its place, with its cause and cure."""

from pathlib import Path

import pytest

from loomfile.model.diagnostics import FileError
from loomfile.model.errors import UsageError
from loomfile.spec.load import load
from tests.spec.support import BUILTIN, load_file, mistakes, pointed_at, write

PLAN = "stages:\n  plan: {cli: claude, prompt: p, outputs: {verdict: [a, b], rows: [{id: integer}]}}\n"
ONE = "\nstages: {a: {run: x}}"

# The file, what the caret points at, and words of the message or hint.
FILES = [
    ("", "", "has no `stages`"),
    ("- a", "- a", "must be a map"),
    ("stages: {}", "{}", "holds no stage"),
    ("stages:\n  - run: x", "- run", "with no `-` before it"),
    ("version: 2\nnovelty: 1", "2", "version 2"),
    ("varz: {}" + ONE, "varz", "Did you mean `vars`?"),
    ("cli: claude" + ONE, "cli", "under `defaults`"),
    ("stages:\n\ta: {run: x}", "\ta", "tabs"),
    ("```yaml" + ONE, "```", "Markdown fence"),
    ("stages:\n  a:\n    run:\xa0x\n    cwd: y", "", "no-break space"),
    ("stages:\n  a:\n    run: echo a: b", ": b", "needs quotes"),
    ("stages:\n  a:\n    run: {{ env.X }}", "{{ env", "needs quotes"),
    ("stages:\n  a:\n    run: {{ env.X }} --all", "{{ env", "Put the whole value in quotes"),
    ("stages:\n  a:\n    run: 'echo\n  b: {run: x}", "'echo", "never closed"),
    ("stages:\n  a:\n    run: “echo hi”", "“echo", "Typographic"),
    ("stages:\n  a:\n    run: [ -f x ]", "[ -f", "shell test"),
    ("stages:\n  a:\n    run: x\n    writes: *.py", ".py", "glob in quotes"),
    ("stages:\n  a:\n    run: x\n    writes:\n    - !tests/**", "!tests", "put it in quotes"),
    ("stages:\n  a:\n    run: x\n    outputs: {a: list[string]}", "[string]", '"list[string]"'),
    ("stages:\n  a:\n    run: x\n    run: y", "run: y", "also on line 3"),
    ("stages:\n  a:\n    run: \x07", "\x07", "control character"),
    ("stages:\n  a:\n    run:", "run:", "`run` is empty"),
    ("stages:\n  a:", "a:", "is empty"),
    ("stages:\n  a.b: {run: x}", "a.b", "cannot be a stage's name"),
    ("stages: {a: {run: x}}\n---\nb: 1", "---", "second YAML document"),
    ("x-a: &a [*a]" + ONE, "*a", "no anchor"),
    ("vars: {n: {type: integer, default: x}}" + ONE, "x}", "must be an integer"),
    ("vars: {n: {choices: [a, b], default: c}}" + ONE, "c}", "one of a, b"),
    ("vars: {n: {host: h}}" + ONE, "host", "put it under `default`"),
    ("vars: {a: '{{ vars.b }}', b: 1}" + ONE, "b }}", "no var `b`"),
    ("env: {A: '{{ stages.a.text }}'}" + ONE, "stages.a", "not known here"),
    ("env_file: '{{ env.X }}'" + ONE, "'{{", "cannot be a template"),
    ("defaults: {needs: a}" + ONE, "needs", "cannot be a default"),
    ("defaults: {timeout: soon}\nstages: {a: {run: x}, b: {run: y}}", "soon", "1h30m"),
    ("workspace: {mode: inplace}" + ONE, "inplace", "Did you mean `in-place`?"),
    ("workspace: {resolve: {cli: clod}}" + ONE, "clod", "no CLI `clod`"),
    ("clis: {mine: {}}" + ONE, "mine", "needs a `command`"),
    ("clis: {mine: {like: cluade}}" + ONE, "cluade", "Did you mean `claude`?"),
    ("clis: {mine: {command: [x, '{{ promt }}']}}" + ONE, "promt", "Did you mean `prompt`?"),
]
STAGES = [
    ("run: x, depends_on: plan", "depends_on", "Did you mean `needs`?"),
    ("command: ls", "command", "Did you mean `run`?"),
    ("needs: plan", "a:", "nothing to do"),
    ("run: x, prompt: y", "prompt: y", "both `run` and `prompt`"),
    ("run: x, needs: plam", "plam", "Did you mean `plan`?"),
    ("run: x, needs: a", "a}", "cannot wait for itself"),
    ("run: x, needs: '{{ env.X }}'", "'{{", "cannot be a template"),
    ("run: x, model: opus", "model", "a shell stage does not take `model`"),
    ("run: x, runs_in: y", "runs_in", "unknown key"),
    ("run: x, timeout: 1:30", "1:30", "must be a duration"),
    ("run: x, timeout: 0", "0", "longer than zero"),
    ("run: x, cache: maybe", "maybe", "true or false"),
    ("run: x, retry: -1", "-1", "0 or more"),
    ("run: x, retry: {delay: 3}", "{delay", "`retry` needs `times`"),
    ("run: x, retry: {times: 3, dely: 1}", "dely", "Did you mean `delay`?"),
    ("run: x, env: [A=b]", "[A", "NAME: value"),
    ("run: x, services: {web: {ready: y}}", "{ready", "needs `run`"),
    ("run: x, services: {my.web: y}", "my.web", "service's name"),
    ("run: x, for_each: 3", "3", "range(3)"),
    ("run: x, parallel: 2", "parallel", "without `for_each`"),
    ("run: x, for_each: [1], parallel: 2, sequential: true", "parallel", "one item at a time"),
    ("run: x, for_each: [1], parallel: '{{ item }}'", "item", "before the items are"),
    ("run: x, for_each: item.all", "item.all", "before the items are"),
    ("run: x, outputs: {n: int}", "int}", "Did you mean `integer`?"),
    ("run: x, outputs: {n: [string]}", "[string]", "list[string]"),
    ("run: x, outputs: {n: string}, schema: {type: object}", "schema", "both"),
    ("run: x, schema: {properties: {n: {type: strin}}}", "strin", "not a valid JSON Schema"),
    ("run: x, schema: {$ref: other.json}", "other.json", "fetches nothing"),
    ("run: x, if: \"{{ env.A }} == 'b'\"", "{{ env", "single expression"),
    ("run: x, if: env.A == prod", "prod", "text needs quotes"),
    ("run: x, if: env.A && env.B", "&&", "`and`"),
    ("run: '{{ vars.nope }}'", "nope", "no var `nope`"),
    ("run: '{{ plan.text }}'", "plan.text", "Did you mean `stages.plan`?"),
    ("run: '{{ stages.plan.txt }}'", "txt", "Did you mean `text`?"),
    ("run: '{{ stages.plan.verdict }}'", "verdict", "Did you mean `outputs.verdict`?"),
    ("run: '{{ stages.plan.outputs.verdikt }}'", "verdikt", "Did you mean `verdict`?"),
    ("run: '{{ stages.plan.outputs.rows[0].idd }}'", "idd", "Did you mean `id`?"),
    ("run: '{{ stages.plan.each }}'", "each", "Only a stage with `for_each`"),
    ("run: '{{ stages.plan.text | trimm }}'", "trimm", "Did you mean `trim`?"),
    ("run: '{{ previous.plan.text }}'", "previous", "`until`"),
    ("run: 'docker inspect -f {{.Id}}'", "{{.Id", "Go template"),
    ("run: '{% if true %}'", "{% if", "endif"),
    ("run: '{% include env.X %}'", "{% include", "name in quotes"),
    ("run: x, handoff: '{{ outputs.n }}'", "n }}", "has no outputs"),
    ("prompt: x", "a:", "which `cli`"),
    ("prompt: x, cli: clade", "clade", "Did you mean `claude`?"),
    ("prompt: x, cli: claude, model: “opus”", "“opus", "Typographic"),
    ("prompt: x, cli: claude, flags: --fast", "--fast", "a list or a map"),
    ("prompt: x, cli: claude, permissions: readonly", "readonly", "`read-only`"),
    ("prompt: Read, then write, cli: claude", "then", "comma needs quotes"),
    ("prompt_file: nope.md, cli: claude", "nope.md", "there is no file"),
    ("approve: x, allow_failure: true", "allow_failure", "an approval does not take"),
    ("approve: x, revise: plan", "plan}", "does not come after `plan`"),
    ("approve: x, revise: other", "other", "no stage `other` beside"),
    ("stages: {b: {run: x}}, rounds: 2", "rounds", "without `until`"),
    ("stages: {b: {run: x, needs: a}}", "a}", "is inside `a`"),
    ("stages: {b: {run: x}}, until: previous.c.ok", "c.ok", "no stage `c`"),
    ("uses: loom.yaml", "loom.yaml", "loom.yaml → loom.yaml"),
    ("uses: nope.yaml, until: stages.inner.ok", "nope.yaml", "there is no file"),
]
CASES = FILES + [(f"{PLAN}  a: {{{stage}}}", at, words) for stage, at, words in STAGES]


@pytest.mark.parametrize(("text", "at", "words"), CASES)
def test_one_mistake(tmp_path: Path, text: str, at: str, words: str) -> None:
    (mistake,) = mistakes(tmp_path, text)
    assert words in f"{mistake.message} {mistake.hint}"
    assert pointed_at(mistake).startswith(at)


def test_all_mistakes_come_at_once_in_file_order(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    found = mistakes(
        tmp_path,
        """
        stages:
          a:
            run: |
              echo nope
              echo {{ vars.nope }}
            timeout: soon
            outputs: {x: strng, y: numbr}
          b: {run: x, needs: c}
          c: {run: "echo {{ stages.d.text }}"}
          d: {run: x, needs: b}
        """,
    )
    assert [(m.line, m.column) for m in found] == [(5, 20), (6, 14), (7, 18), (7, 28), (8, 22)]
    assert str(found[-1]).splitlines()[:3] == [
        "loom.yaml:8:22: these stages wait for each other: b → c → d → b",
        "  |   b: {run: x, needs: c}",
        "  |                      ^",
    ]


def test_positions_are_in_the_file_that_holds_the_mistake(tmp_path: Path) -> None:
    found = mistakes(
        tmp_path,
        "stages:\n  a: {cli: claude, prompt_file: p/a.md}\n  g: {uses: p/used.yaml, with: {m: 1, k: x}}",
        {
            "loom.override.yaml": "# mine\nstages:\n  a: {cli: codx}",
            "p/a.md": 'One\n{{ vars.x }}\n{% include "b.md" %}',
            "p/b.md": '1\n2\n3 {{ stages.z.text }}\n{% include "a.md" %}',
            "p/used.yaml": "vars: {n: , k: {type: integer}}\nstages:\n  x: {run: y, needs: a}",
        },
    )
    assert {(Path(m.file).name, m.line, m.message) for m in found} == {
        ("loom.yaml", 3, "used.yaml has no var `m`"),
        ("loom.yaml", 3, "used.yaml needs a value for its var `n`"),
        ("loom.yaml", 3, "`k` must be an integer, not `x`"),
        ("loom.override.yaml", 3, "there is no CLI `codx`"),
        ("a.md", 2, "there is no var `x`"),
        ("b.md", 3, "there is no stage `z`"),
        ("b.md", 4, "these files include each other: a.md → b.md → a.md"),
        ("used.yaml", 3, "there is no stage `a`"),
    }


def test_a_cli_objects_to_literal_settings_only(tmp_path: Path) -> None:
    stage = "{cli: claude, prompt: p, model: '{{ env.M }}', effort: wild, flags: {n: 010}}"
    write(tmp_path, {"loom.yaml": f"stages:\n  a: {stage}"})
    seen = []

    def objections(settings: object) -> list[tuple[str, str]]:
        seen.append(settings)
        return [("effort", "claude has no such effort")]

    with pytest.raises(FileError) as caught:
        load([tmp_path / "loom.yaml"], lambda name, definition: objections, BUILTIN)
    assert seen == [{"effort": "wild", "flags": ["-n", "010"]}]
    assert pointed_at(caught.value.diagnostics[0]).startswith("wild")


def test_unreadable_files(tmp_path: Path) -> None:
    with pytest.raises(UsageError, match="There is no file"):
        load_file(tmp_path / "loom.yaml")
    with pytest.raises(UsageError, match="Is a directory"):
        load_file(tmp_path)
    (tmp_path / "loom.yaml").write_bytes("stages:\n  a: {run: café}".encode("latin-1"))
    with pytest.raises(FileError, match=r"loom.yaml:2:15: .*not UTF-8"):
        load_file(tmp_path / "loom.yaml")


def _aliases() -> str:
    levels = [f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 12)]
    return "\n".join(["x-0: &a0 lol", *levels])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        pytest.param("a: " + "[" * 100_000, "nested more than 100 deep", id="brackets"),
        pytest.param(
            "x-0: &a0 x\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 200)),
            "nested more",
            id="deep aliases",
        ),
        pytest.param(_aliases(), "aliases expanded", id="wide aliases"),
        pytest.param("stages: {g: {" * 30 + "run: x" + "}}" * 30, "groups are nested", id="groups"),
        pytest.param("stages: {a: {run: '{{ " + "(" * 5000 + " }}'}}", "template", id="template"),
        pytest.param("".join(f"k{n}: 1\n" for n in range(500)), "stopped after 100", id="mistakes"),
    ],
)
def test_limits(tmp_path: Path, text: str, words: str) -> None:
    assert words in mistakes(tmp_path, text)[-1].message


def test_too_large_a_file(tmp_path: Path) -> None:
    (tmp_path / "loom.yaml").write_bytes(b"#" * 9_000_000)
    with pytest.raises(UsageError, match="limit of 8 MiB"):
        load_file(tmp_path / "loom.yaml")
