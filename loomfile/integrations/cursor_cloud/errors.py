"""The API's errors, each with what the user can do about it."""

from loomfile.agents.stream import Fields, classify, failure_hint, one_line, parse
from loomfile.integrations.cursor_cloud.request import KEY_VARIABLE
from loomfile.model.errors import StageError
from loomfile.model.secrets import MASK
from loomfile.model.status import Reason

_LOGIN = f"Set {KEY_VARIABLE} to a current key from Cursor's dashboard"
_AFRESH = "`loom run --stage STAGE` starts a new agent."
_CODES = {
    "validation_error": (Reason.EXIT, "Check the stage's `model` and `flags`, the machine's or pool's name too."),
    "missing_body": (Reason.EXIT, "The request arrived empty; check any proxy between here and Cursor."),
    "unauthorized": (Reason.AUTH, ""),
    "api_key_not_found": (Reason.AUTH, ""),
    "plan_required": (Reason.AUTH, "Use the key of an account whose Cursor plan includes cloud agents."),
    "role_forbidden": (Reason.AUTH, "Ask the team's admin for a role that may start agents, or use another key."),
    "feature_unavailable": (Reason.AUTH, "Ask the team's admin to turn the feature on, or drop its flag."),
    "integration_not_connected": (Reason.AUTH, "Connect the repository's host to Cursor, and give it the repository."),
    "agent_not_found": (Reason.EXIT, f"The agent was deleted, or belongs to another key. {_AFRESH}"),
    "run_not_found": (Reason.EXIT, f"The run was deleted, or belongs to another key. {_AFRESH}"),
    "agent_busy": (Reason.SERVER, "Wait for the agent's other run, or cancel it in Cursor, then run `loom up` again."),
    "agent_archived": (Reason.EXIT, f"Unarchive the agent in Cursor. Or {_AFRESH}"),
    "agent_id_conflict": (Reason.EXIT, f"The agent belongs to another key: use that one. Or {_AFRESH}"),
    "rate_limit_exceeded": (Reason.QUOTA, "Run fewer cloud stages at once, or wait and run `loom up` again."),
    "internal_error": (Reason.SERVER, ""),
    "upstream_error": (Reason.SERVER, ""),
}
_HINT_FOR_422 = "Check that Cursor's app on the repository's host has access to the repository."


class ApiError(StageError):
    def __init__(self, message: str, code: str = "", status: int = 0, wait: float | None = None) -> None:
        """`status` is 0 if there was no answer, or none that could be read."""
        reason, hint = sort(code, message, status or 503)
        super().__init__(reason, message, _HINT_FOR_422 if status == 422 and code not in _CODES else hint)
        self.code = code
        self.status = status
        self.wait = wait  # as Retry-After asks
        self.refused = 400 <= status < 500 and status != 408  # so the request had no effect

    @property
    def passing(self) -> bool:
        return self.status in (0, 408, 429) or self.status >= 500


def sort(code: str, message: str, status: int | None = None) -> tuple[Reason, str]:
    reason, hint = _CODES.get(code) or (classify(f"{code} {message}", status), "")
    return reason, hint or failure_hint(reason, _LOGIN)


def from_response(status: int, body: bytes, wait: float | None) -> ApiError:
    """The documents show three shapes of body, and a gateway may answer in HTML."""
    top = Fields(parse(body))
    inner = top["error"] if top["error"].raw else top
    code = inner.text("code")
    words = MASK(inner.text("message") or top.text("error")) or one_line(MASK(body.decode(errors="replace")))
    message = f"Cursor answered {status} {code}".rstrip() + (f": {words[:1000]}" if words else "")
    message += f" (it asks for a wait of {wait:.0f} s)" if wait else ""
    error = ApiError(message, code, status, wait)
    if link := inner.text("helpUrl") or top.text("helpUrl"):
        error.hint += f" See {link}"
    return error
