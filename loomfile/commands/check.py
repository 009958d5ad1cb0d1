"""`loom check`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from loomfile.commands.options import command, json_option
from loomfile.model.errors import UsageError

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("check")
@json_option
def check(target: Target, as_json: bool) -> int:
    """Exit 0 if the lock file shows this checkout to be a run's result."""
    from loomfile.ops.check import check as compare
    from loomfile.views.console import emit_json, emit_text, say

    if target.project_name:
        raise UsageError("a line of runs named with -p writes no lock file, so there is nothing to check")
    problem = compare(target)
    if as_json:
        emit_json({"ok": problem is None, "why": problem})
    elif problem:
        say(f"loom: {problem}")
    else:
        emit_text(f"{target.open_project().lock_file.name} records a successful run, and this checkout is its result")
    return 1 if problem else 0
