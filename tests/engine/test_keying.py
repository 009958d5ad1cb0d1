"""Every key of a stage declares its part in the cache key, and the engine follows that."""

import pytest
import yaml

from loomfile.spec.models import STAGES, Keying, keys_of
from tests.e2e.conftest import project, tools  # noqa: F401

# For each key of an agent stage: another value than it has in `AGENT`, which leaves its own result as it is.
AGENT = {"cli": "claude", "prompt": "Go."}
OTHER_VALUES = {
    "description": "Words.",
    "needs": "earlier",
    "if": "true",
    "for_each": "[1]",
    "handoff": "Done.",
    "timeout": "5m",
    "writes": [],
    "require": "ok",
    "merge": False,
    "allow_failure": True,
    "env": {"A": "b"},
    "cwd": ".git/..",
    "runs_on": "local",
    "outputs": {"n": "integer"},
    "schema": {"type": "object"},
    "artifacts": ["dist"],
    "services": {"web": "sleep 9"},
    "retry": 1,
    "idle_timeout": "1m",
    "sandbox": False,
    "allow": ["pnpm *"],
    "prompt": "Stop.",
    "cli": "codex",
    "continues": "first",
    "model": "opus",
    "effort": "high",
    "system": "Be brief.",
    "flags": ["--verbose"],
    "permissions": "full",
    "verify": "true",
    "fallback": "codex",
    "recheck": False,
    "rounds": 5,
}
# These act only with others, or decide whether any key is looked up. Each has end-to-end tests of its own.
NOT_BY_ITSELF = {"parallel", "sequential", "always", "cache", "reads", "prompt_file"}
CLAUDE = """#!/bin/sh
echo '{"type": "result", "subtype": "success", "is_error": false, "result": "done"}'
"""


def declared(model, key):
    return [one for one in model.model_fields[keys_of(model)[key]].metadata if isinstance(one, Keying)]


@pytest.mark.parametrize("kind", STAGES)
def test_every_field_declares_its_part_once(kind):
    assert [key for key in keys_of(STAGES[kind]) if len(declared(STAGES[kind], key)) != 1] == []


def test_an_agents_field_outdates_it_unless_it_is_declared_not_to(project):  # noqa: F811
    assert OTHER_VALUES.keys() | NOT_BY_ITSELF == keys_of(STAGES["agent"]).keys()
    (project.bin / "claude").write_text(CLAUDE)
    (project.bin / "claude").chmod(0o755)
    earlier = {"earlier": {"run": "true", "cache": True}, "first": AGENT}
    project.pipeline(yaml.safe_dump({"stages": earlier | {f"s-{key}": AGENT for key in OTHER_VALUES}}))
    project.loom("up")

    changed = {f"s-{key}": AGENT | {key: value} for key, value in OTHER_VALUES.items()}
    project.pipeline(yaml.safe_dump({"stages": earlier | changed}))
    actions = project.actions()
    reused = {key for key in OTHER_VALUES if actions[f"s-{key}"] == "reuse"}
    assert reused == {key for key in OTHER_VALUES if declared(STAGES["agent"], key) == [Keying.NOT_IN_KEY]}
