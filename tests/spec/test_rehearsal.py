from pathlib import Path
from typing import Any

import pytest

from loomfile.model.diagnostics import FileError
from loomfile.spec.rehearsal import Scripted, load_rehearsal
from tests.spec.support import load_text, pointed_at

PIPELINE = """
stages:
  plan: {cli: claude, prompt: p}
  gate: {approve: q, choices: [ship, no]}
  g: {for_each: [1, 2], stages: {x: {run: x}, h: {stages: {y: {run: y}}}}}
"""


def rehearse(folder: Path, text: str) -> Any:
    return load_rehearsal(folder / "r.yaml", load_text(folder, PIPELINE, {"r.yaml": text}))


def test_replies(tmp_path: Path) -> None:
    text = """
        plan:
          - "{{ not a template }}"
          - {outputs: {n: 1, v: no}, files: {a/b.txt: 3.10, old: null}, fail: quota}
        gate: [{approve: false, text: Again}, {approve: no}]
        g[1].x: {fail: true}
        g: real
    """
    assert rehearse(tmp_path, text) == {
        "plan": (
            Scripted("{{ not a template }}"),
            Scripted("", {"n": 1, "v": "no"}, {"a/b.txt": "3.10", "old": None}, "quota"),
        ),
        "gate": (Scripted("Again", approve=False), Scripted(approve="no")),
        "g.x": "real",
        "g.h.y": "real",
        "g[1].x": Scripted(fail=True),
    }


@pytest.mark.parametrize(
    ("entries", "at", "words"),
    [
        ({"plan": None}, "gate", "what to do for `plan`"),
        ({"plam": "x"}, "plam", "Did you mean `plan`?"),
        ({"y": "x"}, "y", "Did you mean `g.h.y`?"),
        ({"plan[0]": "x"}, "plan[0]", "not an instance"),
        ({"g.h": "x"}, "g.h", "is a group"),
        ({"plan": ""}, "plan", "has no reply"),
        ({"plan": "[real]"}, "real", "cannot be in a list"),
        ({"plan": "{txt: x}"}, "txt", "Did you mean `text`?"),
        ({"plan": "{files: {../x: y}}"}, "../x", "inside the workspace"),
        ({"plan": "{files: {/x: y}}"}, "/x", "inside the workspace"),
        ({"plan": "{approve: true}"}, "approve", "not an approval"),
        ({"gate": "fine"}, "fine", "gives no answer"),
        ({"gate": "{approve: true}"}, "true", "must be ship or no or false"),
    ],
)
def test_mistakes(tmp_path: Path, entries: dict[str, str | None], at: str, words: str) -> None:
    lines = {"plan": "real", "gate": "real", "g": "real", **entries}
    with pytest.raises(FileError) as caught:
        rehearse(tmp_path, "\n".join(f"{name}: {reply}" for name, reply in lines.items() if reply is not None))
    (mistake,) = caught.value.diagnostics
    assert words in f"{mistake.message} {mistake.hint}"
    assert pointed_at(mistake).startswith(at)
