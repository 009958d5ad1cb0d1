"""An approval that could be skipped through its needs while a later stage still runs."""

import itertools
import random
from pathlib import Path

import pytest

from loomfile.model.diagnostics import FileError
from tests.spec.support import load_text, mistakes, pointed_at

HEAD = """\
vars: {a: false, b: false, mode: quick}
stages:
  build: {run: x}
  review: {needs: build, if: vars.a, run: x, outputs: {verdict: [pass, revise]}}
"""
GATE = "ok: {needs: review, approve: Go}"
DEPLOY = "deploy: {needs: [build, ok], run: x}"
USED = {
    "gated.yaml": """
        vars: {a: false}
        stages:
          look: {if: vars.a, run: x}
          ok: {needs: look, approve: Go}
    """
}


def pipeline(*stages: str) -> str:
    return HEAD + "".join(f"  {stage}\n" for stage in stages)


def deploy_if(condition: str) -> str:
    return f'deploy: {{needs: [build, ok], if: "{condition}", run: x}}'


EXPOSED = {
    "a second need": [GATE, DEPLOY],
    "a chain": ["c: {needs: review, run: x}", "d: {needs: c, run: x}", "ok: {needs: d, approve: Go}", DEPLOY],
    "two skippable needs": ["c: {if: vars.b, run: x}", "ok: {needs: [review, c], approve: Go}", DEPLOY],
    "further on": [GATE, "pack: {needs: ok, run: x}", "deploy: {needs: [build, pack], run: x}"],
    "only a template": [GATE, "deploy: {run: 'echo {{ stages.ok.text }}'}"],
    "every item": ["c: {for_each: [1], if: item > 1, run: x}", "ok: {needs: c, approve: Go}", DEPLOY],
    "an outer need": [f"g: {{stages: {{{GATE}, {DEPLOY}}}}}"],
    "after its group": [f"g: {{stages: {{h: {{stages: {{{GATE}}}}}}}}}", "deploy: {needs: g, run: x}"],
    "after a used file": ["g: {uses: gated.yaml}", "deploy: {needs: g, run: x}"],
    "another file's var": ["g: {uses: gated.yaml}", "deploy: {needs: g, if: vars.a, run: x}"],
    "only its group is named": ["g: {uses: gated.yaml}", "deploy: {if: stages.g.ok, run: x}"],
    "in a later group": [GATE, "g: {stages: {pack: {needs: ok, run: x}, deploy: {run: x}}}"],
    "its group's needs": ["g: {needs: review, stages: {ok: {approve: Go}}}", "deploy: {needs: [build, g], run: x}"],
    "another condition": [GATE, deploy_if("vars.b")],
    "a wider condition": [GATE, deploy_if("vars.a or vars.b")],
    "the opposite condition": [GATE, deploy_if("not vars.a")],
    "true of a skipped need": [GATE, deploy_if("stages.review.outputs.verdict != 'revise'")],
    "true of the skipped gate": [GATE, deploy_if("stages.ok.text != 'dry-run'")],
    "one of two causes": ["c: {needs: review, if: vars.b, run: x}", "ok: {needs: c, approve: Go}", deploy_if("vars.b")],
    "after an always stage": [GATE, "c: {needs: ok, always: true, run: x}", "deploy: {needs: c, run: x}"],
    "after a gate that asks": [
        *(GATE, "other: {needs: review, if: vars.b, approve: Go}", "c: {needs: [build, other], run: x}"),
        "deploy: {needs: [ok, other], run: x}",
    ],
}
SAFE = {
    "a need that is never skipped": ["ok: {needs: [build, review], approve: Go}", DEPLOY],
    "the hint's condition": ["ok: {needs: review, if: stages.review.ok, approve: Go}", DEPLOY],
    "nothing after it": [GATE, "deploy: {needs: build, run: x}"],
    "all skipped after it": [GATE, "c: {needs: [review, ok], run: x}", "deploy: {needs: [c, ok], run: x}"],
    "a skipped side branch": [GATE, "c: {needs: review, run: x}", "deploy: {needs: [c, ok], run: x}"],
    "a branch on the same condition": [GATE, "c: {if: vars.a, run: x}", "deploy: {needs: [c, ok], run: x}"],
    "the gate is named": [GATE, deploy_if("stages.ok.ok or vars.b"), "c: {needs: deploy, run: x}"],
    "an inner gate is named": ["g: {uses: gated.yaml}", "deploy: {if: stages.g.stages.ok.ok, run: x}"],
    "the same condition": [GATE, deploy_if("{{ vars.a }}")],
    "a narrower condition": [GATE, deploy_if("vars.b and (vars['a'])")],
    "both causes": [
        "c: {needs: review, if: vars.b, run: x}",
        "ok: {needs: c, approve: Go}",
        deploy_if("vars.b and vars.a"),
    ],
    "the need's verdict": [GATE, deploy_if("stages.review.outputs.verdict == 'pass'")],
    "the condition on a group": [GATE, f"g: {{if: vars.a, stages: {{{DEPLOY}}}}}"],
    "always": [GATE, "c: {needs: ok, always: true, run: x}", f"g: {{always: true, stages: {{{DEPLOY}}}}}"],
    "an always need": ["c: {needs: review, always: true, run: x}", "ok: {needs: c, approve: Go}", DEPLOY],
    "a group is not skipped": ["c: {stages: {d: {if: vars.a, run: x}}}", "ok: {needs: c, approve: Go}", DEPLOY],
    "if and else": ["c: {if: not vars.a, run: x}", "ok: {needs: [review, c], approve: Go}", DEPLOY],
    "equal and unequal": [
        *("c: {if: vars.mode == 'quick', run: x}", 'd: {if: vars.mode!="quick", run: x}'),
        *("ok: {needs: [c, d], approve: Go}", DEPLOY),
    ],
    "a constant": ["c: {if: true, run: x}", "ok: {needs: c, approve: Go}", DEPLOY],
    "a group with the condition": [
        f"g: {{needs: review, if: vars.a, stages: {{{GATE}}}}}",
        "deploy: {needs: [build, g], run: x}",
    ],
}


@pytest.mark.parametrize("case", EXPOSED)
def test_an_exposed_approval_is_a_mistake(tmp_path: Path, case: str) -> None:
    (mistake,) = mistakes(tmp_path, pipeline(*EXPOSED[case]), USED)
    assert "approval `ok`" in mistake.message
    assert "`deploy` would still run, with nobody asked" in mistake.message
    assert pointed_at(mistake).startswith("needs")


def test_the_hint_has_both_cures(tmp_path: Path) -> None:
    (mistake,) = mistakes(tmp_path, pipeline(GATE, DEPLOY))
    assert mistake.message.startswith("the approval `ok` is skipped when `review` is")
    assert mistake.hint == (
        "Add a need that is never skipped, so that it always asks; "
        "or give it an `if` of its own, such as `if: stages.review.ok`."
    )


@pytest.mark.parametrize("case", SAFE)
def test_what_is_no_mistake(tmp_path: Path, case: str) -> None:
    nodes = load_text(tmp_path, pipeline(*SAFE[case]), USED).nodes
    assert not any(node.asks_after_skipped_needs for node in nodes.values())


def test_an_approval_with_an_if_asks_only_where_it_is_exposed(tmp_path: Path) -> None:
    gate = "ok: {needs: review, if: vars.b, approve: Go}"
    assert load_text(tmp_path, pipeline(gate, DEPLOY)).nodes["ok"].asks_after_skipped_needs
    assert not load_text(tmp_path, pipeline(gate, "deploy: {needs: ok, run: x}")).nodes["ok"].asks_after_skipped_needs


def test_no_exposed_approval_passes_in_random_graphs(tmp_path: Path) -> None:
    """The analysis is compared with trying every value of the vars."""
    chance, exposed_count, refused_though_safe = random.Random(1), 0, 0
    for _ in range(1000):
        gate = chance.randint(2, 4)
        needs = [chance.sample(range(n), min(n, chance.choice([1, 2] if n <= gate else [1, 2, 2]))) for n in range(7)]
        conditions = [None if n == gate else chance.choice([None, None, "a", "b"]) for n in range(7)]
        later = {gate}
        for n in range(7):
            later |= {n} if later & set(needs[n]) else set()
        exposed = False
        for a, b in itertools.product([False, True], repeat=2):
            ran: set[int] = set()
            for n in range(7):
                if {None: True, "a": a, "b": b}[conditions[n]] and (not needs[n] or ran & set(needs[n])):
                    ran.add(n)
            exposed |= gate not in ran and bool(ran & later)

        text = "vars: {a: true, b: true}\nstages:\n"
        for n in range(7):
            condition = f"vars.{conditions[n]}" if conditions[n] else "null"
            kind = "approve" if n == gate else "run"
            text += f"  s{n}: {{needs: {[f's{need}' for need in needs[n]]}, if: {condition}, {kind}: x}}\n"
        try:
            load_text(tmp_path, text)
        except FileError:
            exposed_count += exposed
            refused_though_safe += not exposed
        else:
            assert not exposed, text
    assert exposed_count > 20
    assert refused_though_safe < 10  # conditions are compared as written, so a few safe graphs are refused too
