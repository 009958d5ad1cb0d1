import signal
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

from loomfile.model.errors import TemplateError
from loomfile.templates.render import Templates

CONTEXT: dict[str, Any] = {
    "vars": {
        "my-var": "v",
        "items": [1, True, None],
        "n": 3,
        "keys": {"values": "é"},
        "evil": "a'; $(b) \"c",
    },
    "env": {"HOME": "/home", "API_TOKEN": "secret"},
    "stages": {"code-review": {"text": "{{ x }}"}, "step-1": {"ok": True}, "1": {"ok": False}, "gone": None},
    "previous": None,
    "__file__": lambda text: f"/files/{len(text)}",
}
HUGE = [
    "'a' | center(10**8)",
    "'a' | indent(10**8)",
    "'%99999999s' | format('a')",
    "'%*s' % (10**8, 'a')",
    "'{:>99999999}'.format('a')",
    "'{:>{}}'.format('a', 10**8)",
    "'a'.ljust(10**8)",
    "'a'.zfill(10**8)",
    "('a' * 10**4) | replace('a', 'b' * 10**4)",
    "('a' * 10**4).join('b' * 10**4)",
    "[1] | batch(10**8, 0)",
    "[1] | slice(10**8)",
    "[1] | tojson(indent=10**8)",
    "'a'.encode() * 10**8",
    "('a' * 10**4).translate({97: 'b' * 10**4})",
    "('a' * 10**4).join(range(10**4) | map('string'))",
    "('{0}' * 10**4).format('a' * 10**4)",
    "('%(a)s' * 10**4) % {'a': 'a' * 10**4}",
    "('a ' * 10**4) | wordwrap(1, wrapstring='b' * 10**4)",
    "([{}] * 10**4) | map(attribute='a', default='a' * 10**4) | tojson",
    "1.5 | round(10**8, 'ceil')",
]
templates = Templates()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("vars.my-var", "v"),
        ("stages.code-review.text", "{{ x }}"),
        ("stages.step-1.ok", "true"),
        ("stages.1.ok", "false"),
        ("vars.items", "[1, true, null]"),
        ("vars.items.0", "1"),
        ("vars.keys", '{"values": "é"}'),
        ("vars.keys.values", "é"),
        ("stages.gone.outputs.verdict", ""),
        ("previous.x.text", ""),
    ],
)
def test_plain_paths_mean_the_same_with_and_without_jinja(expression: str, expected: str) -> None:
    assert templates.text(f"<{{{{ {expression} }}}}>\n", CONTEXT) == f"<{expected}>\n"
    assert templates.text(f"<{{{{ ({expression}) }}}}>\n", CONTEXT) == f"<{expected}>\n"
    assert templates.value(f"{{{{ {expression} }}}}", CONTEXT) == templates.value(f"{{{{ ({expression}) }}}}", CONTEXT)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ true }} {{ [1, 'a'] }} {{ none }}{{ null }}", 'true [1, "a"] '),
        ("{{ 'is ' ~ true ~ [none] }} {{ vars.items | join('/') }}", "is true[null] 1/true/"),
        ("{{ vars.n - 1 }}{% for x in 'ab' %}{{ loop.index-1 }}{% endfor %}", "201"),
        ("{% for k, v in env.items() %}{{ k[0] }}{% endfor %}{{ env.get('X', '!') }}", "HA!"),
        ("{{ env.NOPE | default('d') }} {{ env.NOPE is defined }}", "d false"),
        ("{% for x in previous.a.files %}x{% else %}none{% endfor %}", "none"),
        ("{{ previous.a.files | join(',') }}{{ previous.a.files | length }}{{ previous.a | int }}", "00"),
        ("{{ previous.a.text | default('first') }}{{ previous.a.text | trim | upper | indent }}", "first"),
        ("{{ previous.a is none }} {{ previous.a == none }} {{ 'x' in previous.a.text }}", "true true false"),
        ("{{ previous.a.text.strip() }}{{ previous.a | tojson }}{{ previous.a | lines }}", "null[]"),
        (
            "{{ '{\"a\": [1]}' | from_json }} {{ 'a: [no, 3.10, 2]' | from_yaml }}",
            '{"a": [1]} {"a": ["no", "3.10", 2]}',
        ),
        ("{{ 'a\\r\\n\\nb\\n' | lines }} {{ vars.items | file }}", '["a", "b"] /files/15'),
        ("{{ stages.values() | select | map(attribute='ok', default=0) }}", "[0, true, false]"),
        ("${#a[@]} {#anchor} {# note #}{{ (1) }} ${#}", "${#a[@]} {#anchor} 1 ${#}"),
        (
            "{{ '%03d' % 7 }} {{ 7 % 4 }} {{ '{:>2}'.format(1) }} {{ 'a' | replace('a', 'b') | center(3) }}",
            "007 3  1  b ",
        ),
        ("{% raw %}{{.Id}} a.b-c{% endraw %} {{ 'a.b-c' }}", "{{.Id}} a.b-c a.b-c"),
    ],
)
def test_text(template: str, expected: str) -> None:
    assert templates.text(template, CONTEXT) == expected


def test_values_conditions_and_items() -> None:
    raw = {"a": ["{{ vars.n }}", "n={{ vars.n }}", "{{ vars.items }}\n", 5]}
    assert templates.value(raw, CONTEXT) == {"a": [3, "n=3", [1, True, None], 5]}
    assert templates.condition("vars.n > 2", CONTEXT) and templates.condition("{{ stages.step-1.ok }}", CONTEXT)
    assert not templates.condition("previous.a.outputs.verdict == 'pass'", CONTEXT)
    assert templates.items("range(vars.n)", CONTEXT) == [0, 1, 2]
    assert templates.items(["{{ vars.n }}", "x"], CONTEXT) == [3, "x"]
    assert templates.items("stages.gone.outputs.tasks", CONTEXT) == []
    with pytest.raises(TemplateError, match="true or false, but gives 3"):
        templates.condition("vars.n", CONTEXT)
    with pytest.raises(TemplateError, match='needs a list, but this gives the text "v"'):
        templates.items("vars.my-var", CONTEXT)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ nope }}", "`nope` is not known here"),
        ("{{ [nope] }}", "`nope` is not known here"),
        ("{{ env.HOM }}", "Did you mean `HOME`?"),
        ("{{ env.ZZZ | trim }}", "the environment has no variable `ZZZ`"),
        ("{{ vars.n-1 }}", "put spaces around the minus"),
        ("{{ vars.n.x }}", "`vars.n` is 3, which has no field `x`"),
        ("{{ vars.items[7] }}", "no element `7`"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ previous.a > 1 }}", "is null"),
        ("{{ 'x' | from_json }}", "not JSON"),
        ("{{ 'a: [' | from_yaml }}", "not valid YAML"),
        ("{{ vars.my-var.upper }}", "has no field `upper`"),
        ("{{ ''.__class__ }}", "may not use `__class__`"),
        ("{{ vars.__class__ }}", "has no `__class__`"),
        ("{{ __file__('x') }}", "not known here"),
        ("{{ vars.items.append(1) }}", "may not use `append`"),
        ("{{ 'a' * 10**10 }}", "limit of 64 MiB"),
        *((f"{{% set unused = {each} %}}", "limit of 64 MiB") for each in HUGE),
        ("{% set x %}{% for n in range(99) %}{{ 'a' * 10**6 }}{% endfor %}{% endset %}", "limit of 64 MiB"),
        ("{{ range(10**30) }}", "limit of 100,000"),
        ("{{ '{0.__class__}'.format(1) }}", "may not use `__class__`"),
        ("{{ '' | attr('__class__') }}", "may not use `__class__`"),
        ("{{ [''] | map(attribute='__class__') }}", "may not use `__class__`"),
        ("{{ (range).__globals__ | trim }}", "may not use `__globals__`"),
        ("{{ dict.mro() }}", "may not use `mro`"),
        ("{{ ([1] | select).gi_frame }}", "has no field `gi_frame`"),
        ("{{ 9 ** (9 ** 9) }}", "too large a number"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "loops turn"),
        ("{% macro m() %}{{ m(varargs, varargs) }}{% endmacro %}{{ m() }}", "limit of 64 MiB"),
        ("{% macro m(a) %}{{ m([a]) }}{% endmacro %}{{ m(('[' * 99 ~ ']' * 99) | from_json) }}", "than 100 deep"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
    ],
)
def test_failures(template: str, words: str) -> None:
    with pytest.raises(TemplateError) as caught:
        templates.text(template, CONTEXT)
    assert words in str(caught.value)
    assert "API_TOKEN" not in str(caught.value)


class Lazy(Mapping[str, Any]):
    def __init__(self, **values: Any) -> None:
        self.given, self.asked = values, set[str]()

    def __getitem__(self, name: str) -> Any:
        self.asked.add(name)
        return self.given[name]

    def __iter__(self) -> Iterator[str]:
        raise AssertionError("iterated")

    def __len__(self) -> int:
        return len(self.given)


@pytest.mark.parametrize(
    "step",
    [
        "[X, X]",
        "(X, X)",
        "{1: X, 2: X}",
        "dict(a=X, b=X)",
        "dict.fromkeys('ab', X)",
        "[X] * 2",
        "X + [X]",
        "X + X",
        "(X + X) | batch(2) | list",
        "[0] | batch(3, X) | first",
        "{1: X, 2: X}.items()",
    ],
)
def test_every_way_to_nest_a_list_in_itself_is_weighed(step: str) -> None:
    loop = "{% set ns = namespace(a=[1, 2]) %}{% for n in range(40) %}{% set ns.a = STEP %}{% endfor %}"
    with pytest.raises(TemplateError, match="limit of 64 MiB"):
        templates.text(loop.replace("STEP", step.replace("X", "ns.a")), {})


@pytest.mark.parametrize(
    "template",
    [
        "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(60) }}",
        "{{ ([[1]] * 400000) | sum(start=[]) }}",
        "{{ (['1'] * 99999) | map('center', 10**6) | map('int') | max }}",  # `int` catches exceptions
    ],
)
def test_a_slow_template_is_stopped_and_the_next_is_not(template: str, monkeypatch: pytest.MonkeyPatch) -> None:
    # Given much longer, the last template can reach the limit on memory first.
    monkeypatch.setattr("loomfile.documents.limits.TEMPLATE_SECONDS", 0.05)
    with pytest.raises(TemplateError, match="takes more than the limit"):
        templates.text(template, {})
    assert templates.text("{{ 1 + 1 }}", {}) == "2"
    assert signal.getitimer(signal.ITIMER_PROF) == (0, 0)


def test_a_long_list_can_be_built_up_in_a_loop() -> None:
    loop = "{% for n in range(5000) %}{% set ns.all = ns.all + [{'n': n}] %}{% endfor %}"
    assert templates.text("{% set ns = namespace(all=[]) %}" + loop + "{{ ns.all | length }}", {}) == "5000"


def test_only_the_names_used_are_fetched(tmp_path: Path) -> None:
    (tmp_path / "part.md").write_text("{{ stages.a.text }}{{ n }}")
    stage = Lazy(text="t", diff="slow")
    context = Lazy(stages=Lazy(a=stage), diff="slow")
    template = '{% for n in [1] %}{% include "part.md" %}{% endfor %}'
    assert Templates(tmp_path / "loom.yaml").text(template, context) == "t1"
    assert (context.asked, stage.asked) == ({"stages"}, {"text"})


@pytest.mark.parametrize(
    "template",
    [
        "printf %s {{ vars.evil }}",
        'a=(1); printf %s "{{ vars.evil | trim }}"; : ${#a[@]}',
        "printf %s {{ 'a\\'; $(b) \"c' }}",
        "{% set x %}{{ vars.evil }}{% endset %}printf %s '{{ x }}'",
        "{{ 'printf %s' | shell }} {{ vars.evil }}",
        "{% macro say(x) %}printf %s {{ x }}{% endmacro %}{{ say(vars.evil) | shell }}",
        "{% macro say() %}printf %s {{ caller() }}{% endmacro %}{% call say() %}{{ vars.evil }}{% endcall %}",
        "{% for x in [vars.evil] recursive %}printf %s {{ x }}{% endfor %}",
        "{% filter shell %}printf %s {{ vars.evil }}{% endfilter %}",
        "printf %s {% filter trim %} {{ vars.evil }} {% endfilter %}",
        "printf %s {% filter replace('x', vars.evil) %}x{% endfilter %}",
        "{% set x %} {{ vars.evil }} {% endset %}{{ vars.nope | default('printf') | shell }} %s {{ x | trim }}",
    ],
)
def test_a_value_in_a_script_stays_text(tmp_path: Path, template: str) -> None:
    for name, content in templates.script(template, CONTEXT).files(tmp_path, "script").items():
        (tmp_path / name).write_bytes(content)
    assert subprocess.check_output(["bash", "-e", tmp_path / "script"], text=True) == CONTEXT["vars"]["evil"]


@pytest.mark.parametrize(
    "template",
    [
        "{% set note %}a {{ vars.x }}{% endset %}cat {{ note | file }}",
        "{% macro note(x) %}a {{ x }}{% endmacro %}cat {{ note(vars.x) | file }}",
        "cat {% filter file %}a {{ vars.x }}{% endfilter %}",
    ],
)
def test_in_a_script_file_gets_the_values_of_a_block(template: str) -> None:
    written: list[str] = []
    templates.script(template, {"vars": {"x": "it's"}, "__file__": lambda text: written.append(text) or "/file"})
    assert written == ["a it's"]


@pytest.mark.parametrize(
    "use",
    [
        "{{ x | length }}",
        "{{ m() | upper }}",
        "{{ x | tojson }}",
        "{{ x == '<' ~ vars.evil }}",
        "{{ '$(b)' in m() }}",
        "{{ x is lower }}",
        "{{ x[1:4] }}",
        "{{ x.split(';') }}",
        "{{ [x, m()] | unique | list }}",
        "{{ x | shell | length }}",
        "{% filter length %}{{ m() }}{% endfilter %}",
        "{% set n | length %}{{ x }}{% endset %}{{ n }}",
    ],
)
def test_a_block_reads_the_same_in_a_script_as_anywhere(use: str) -> None:
    template = "{% set x %}<{{ vars.evil }}{% endset %}{% macro m() %}{{ x }}{% endmacro %}" + use
    assert templates.script(template, CONTEXT).values == (templates.text(template, CONTEXT),)


@pytest.mark.parametrize(
    "use", ["{{ x | trim | shell }}", "{{ (x ~ ';') | shell }}", "{% filter trim | shell %}{{ x }}{% endfilter %}"]
)
def test_the_values_of_a_rewritten_block_never_become_code(use: str) -> None:
    with pytest.raises(TemplateError, match="cannot tell its values from code"):
        templates.script("{% set x %}echo {{ vars.evil }} {% endset %}" + use, CONTEXT)


@pytest.mark.parametrize("value", [[{"z": "no", "a": "3.10", "é": "two\nlines 😀"}], "010", "text", None, {}])
def test_to_yaml_reads_back(value: object) -> None:
    assert templates.value("{{ x | to_yaml | from_yaml }}", {"x": value}) == value
