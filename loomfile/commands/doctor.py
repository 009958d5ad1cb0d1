"""`loom doctor`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from loomfile.commands.options import command, json_option

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("doctor")
@json_option
def doctor(target: Target, as_json: bool) -> int:
    """Show git and each agent CLI, and what the pipeline lacks. Spends nothing."""
    from loomfile.ops.doctor import examine
    from loomfile.views.console import emit_json, emit_text
    from loomfile.views.text import table

    report = examine(target)
    if as_json:
        emit_json(report)
    else:
        rows = [_row(name, cli) for name, cli in report["clis"].items()]
        fine = "This pipeline has all that it needs." if report["pipeline"] else "There is no pipeline here to check."
        verdict = "\n".join(f"Problem: {problem}" for problem in report["problems"]) or fine
        verdict = "".join(f"Note: {note}\n" for note in report["notes"]) + verdict
        clis = table(rows, ("CLI", "VERSION", "LOGIN", "NEEDED BY", "PATH"))
        emit_text(f"git {report['git']['version'] or 'is not installed'}\n\n{clis}\n\n{verdict}")
    return 0 if report["ok"] else 1


def _row(name: str, cli: dict[str, Any]) -> tuple[str, ...]:
    stages = list(dict.fromkeys(cli["needed_by"]))
    needed = ", ".join(stages[:3]) + (f" and {len(stages) - 3} more" if stages[3:] else "")
    if not cli["path"]:
        return name, "not installed", "", needed, ""
    other = f"tested with {cli['tested_version']}" if cli["tested_version"] else "never tested"
    version = f"{cli['version']} ({'tested' if cli['tested'] else other})" if cli["version"] else "unknown"
    return (
        name,
        version,
        {True: "logged in", False: "logged out", None: "unknown"}[cli["logged_in"]],
        needed,
        cli["path"],
    )
