"""These tests start real agent CLIs, which outside `with-real-clis` would spend the user's own money."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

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
