"""These tests start real agent CLIs, which outside `with-real-clis` would spend the user's own money."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import yaml

from tests.e2e.project import Project

CLIS = ("claude", "codex", "gemini", "copilot", "kimi", "opencode", "pi", "qwen")


def _in_the_lab() -> bool:
    lab = os.environ.get("LAB_DIR")
    if not lab or "SCRIPTED_MODEL_URL" not in os.environ or not Path.home().is_relative_to(lab):
        return False
    found = filter(None, map(shutil.which, CLIS))
    return all(Path(path).is_relative_to(lab) for path in found) and not _has_a_route_out()


def _has_a_route_out() -> bool:
    return len(Path("/proc/net/route").read_text().splitlines()) > 1


if not _in_the_lab():
    pytest.exit("tests/real_clis runs only inside with-real-clis: use `make test-agents`", returncode=2)


@pytest.fixture
def model_requests() -> Callable[[], list[dict[str, Any]]]:
    """What the scripted model has been asked since the test began; tests must not run side by side."""
    log = Path(os.environ["SCRIPTED_MODEL_LOG"])
    start = log.stat().st_size if log.exists() else 0
    return lambda: [json.loads(line) for line in log.read_bytes()[start:].splitlines()] if log.exists() else []


@pytest.fixture
def project():
    """Outside /tmp and $TMPDIR, where some CLIs let anything be written."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        made = Project(Path(home), os.environ["PATH"])
        made.env = {**os.environ, "OUT": str(made.outside), "XDG_CACHE_HOME": f"{home}/cache"}
        yield made
        made.close()


@pytest.fixture
def stage(project, cli):
    """Writes a pipeline whose agent stage is `it`."""

    def stage(prompt, others=None, **keys):
        stages = {**(others or {}), "it": {"cli": cli, "prompt": prompt, "retry": 0, **keys}}
        project.write("loom.yaml", yaml.safe_dump({"stages": stages}))

    return stage


@pytest.fixture
def users_home():
    """Adds to a file in HOME until the test ends: a map's keys to its JSON, or text."""
    before = {}

    def add(name, added):
        path = Path.home() / name
        old = path.read_text() if path.exists() else ""
        before.setdefault(path, old)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(added, dict):
            path.write_text(json.dumps(json.loads(old[old.find("{") :] if "{" in old else "{}") | added))
        else:  # in TOML, plain keys go before the first table
            path.write_text(old + added if added.startswith("[") else added + old)

    yield add
    for path, text in before.items():
        path.write_text(text) if text else path.unlink(missing_ok=True)
