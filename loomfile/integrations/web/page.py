"""The page as one document, with a policy under which only its own script and style can act."""

import base64
import hashlib
import json
from importlib.resources import files
from pathlib import Path

from loomfile.integrations.web.details import Details
from loomfile.integrations.web.overview import WHOLE_RUN, overview, stage_id
from loomfile.model.errors import UsageError
from loomfile.state.journal import RunState, read_events
from loomfile.state.project import Project

SCRIPTS = ("dom.js", "graph.js", "timeline.js", "panel.js", "main.js")
TEXT_BYTES = 128_000
LEAST_TEXT_BYTES = 4_000
SHARED_BYTES = 2_000_000  # among a report's stages, for each kind of text


def _asset(name: str) -> str:
    return (files("loomfile.integrations.web") / "assets" / name).read_text("utf-8")


def _hashed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def document(report: object = None) -> tuple[bytes, str]:
    """Returns the page and its content security policy. With no report in it, it asks the server for runs."""
    style, script = _asset("page.css"), "\n".join(map(_asset, SCRIPTS))
    reach = "none" if report else "self"
    policy = (
        f"default-src 'none'; script-src {_hashed(script)}; style-src {_hashed(style)}; img-src data:; "
        f"connect-src '{reach}'; base-uri 'none'; form-action 'none'; "
        "require-trusted-types-for 'script'"
    )
    data = json.dumps(report, separators=(",", ":"), ensure_ascii=False).replace("<", "\\u003c")
    page = _asset("page.html").format(policy=policy, style=style, script=script, report=data)
    return page.encode(), policy


def write_report(project: Project, run: str, path: Path) -> None:
    events = read_events(project, run)
    state = RunState(run, events)
    limit = max(LEAST_TEXT_BYTES, min(TEXT_BYTES, SHARED_BYTES // max(1, len(state.stages))))
    details = Details(project, state, events, limit)
    stages = {stage_id(name): details.of_stage(name) for name in state.names()}
    page, _ = document({"run": overview(project, state, events), "details": stages | {WHOLE_RUN: details.of_run()}})
    try:
        path.write_bytes(page)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
