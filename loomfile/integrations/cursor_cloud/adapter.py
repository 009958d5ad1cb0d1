"""The engine's side: settings in, the driver's argv out; the driver's lines in, a reply out."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from loomfile.agents.adapter import Call, Circumstances, Launch, Reader, Reply, Schema
from loomfile.agents.base import Builtin, flags_of, instructed
from loomfile.agents.stream import Fields, last_words, one_line, parse
from loomfile.integrations.cursor_cloud.request import CloudRequest, parse_options
from loomfile.model.secrets import MASK
from loomfile.model.status import Reason
from loomfile.model.usage import Usage
from loomfile.process.python import isolated_arguments

_REQUEST_FILE = "cloud-order.json"
# The parent is noted first, before it has time to die.
_BOOT = (
    "import os; parent = os.getppid(); "
    "from loomfile.integrations.cursor_cloud.driver import main; main(sys.argv[1], parent)"
)
_READ_ONLY = "This task is read-only: change no file, and commit and push nothing."


class CursorCloud(Builtin):
    name = "cursor-cloud"
    executable = sys.executable
    tested = None
    install = "it is part of loom; set CURSOR_API_KEY"

    def objections(self, settings: Mapping[str, Any]) -> list[tuple[str, str]]:
        chosen, wrong = parse_options(flags_of(settings))
        if settings.get("permissions") == "read-only" and (chosen.auto_create_pr or chosen.work_on_current_branch):
            wrong.append("cannot be given --auto-create-pr or --work-on-current-branch in a read-only stage")
        found = [("flags", f"{self.name} {why}") for why in wrong]
        if settings.get("effort"):
            found.append(
                ("effort", f"{self.name} has no effort; set the model's own with `flags: {{param: ID=VALUE}}`")
            )
        return found

    def launch(self, call: Call) -> Launch:
        root = call.root or call.cwd
        request = CloudRequest(
            str(root),
            call.ticket,
            call.repeated,
            call.abandoned,
            call.session,
            call.model,
            list(call.flags),
            list(call.artifacts),
            list(call.own_files),
            [str(folder) for folder in call.readable],
        )
        # The API has no field for either.
        notes = [_READ_ONLY] if call.permissions == "read-only" else []
        if (folder := os.path.relpath(call.cwd, root)) != ".":
            notes.append(f"Work in the repository's folder {folder}; relative paths below start there.")
        prompt = instructed(call._replace(system="\n\n".join(filter(None, [call.system, *notes]))))
        argv = (self.executable, *isolated_arguments(_BOOT), str(call.scratch / _REQUEST_FILE))
        return Launch(argv, stdin=prompt, files={_REQUEST_FILE: json.dumps(request._asdict())}, is_driver=True)

    def reader(self, earlier: Usage, schema: Schema | None = None) -> Reader:
        return _Reader()


class _Reader:
    retries_in_vain = has_verdict = False
    seconds_to_exit = 0.0
    circumstances = Circumstances()
    side_file: str | None = None

    def __init__(self) -> None:
        self._verdict: Fields | None = None
        self.usage = Usage()

    def feed(self, line: bytes) -> list[str]:
        event = Fields(parse(line))
        match event.text("type"):
            case "activity":
                return [shown] if (shown := one_line(MASK(event.text("text")))) else []
            case "usage":
                counts = map(event.count, ("input_tokens", "output_tokens", "cached_tokens"))
                self.usage = Usage(*counts)._replace(usd=event.number("usd"))
            case "verdict":
                self._verdict = event
        return []

    def feed_side_file(self, line: bytes) -> list[str]:
        return []

    def finish(self, exit_code: int, stderr: str) -> Reply:
        verdict = self._verdict
        if verdict is None or (exit_code and not verdict.text("failure")):
            error = f"cursor-cloud's driver exited with code {exit_code} before it finished\n{last_words(stderr)}"
            hint = "Run `loom up` again: it takes over the cloud run, if one was started."
            return Reply(failure=Reason.LOST, error=error.strip(), hint=hint, in_doubt=True)
        in_doubt = verdict.raw.get("in_doubt") is True
        return Reply(
            text=verdict.text("text"),
            session=verdict.text("session") or None,
            usage=Usage() if in_doubt else self.usage,  # the call that takes the run over counts it
            failure=Reason(verdict.text("failure")) if verdict.text("failure") else None,
            error=verdict.text("error"),
            hint=verdict.text("hint"),
            in_doubt=in_doubt,
            session_lost=verdict.raw.get("session_lost") is True,
        )
