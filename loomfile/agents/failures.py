"""Sorts a CLI's failure by what the user can do about it."""

import re

from loomfile.model.secrets import MASK
from loomfile.model.status import Reason

# A bare number proves nothing: it may be a port, a line or a count of tokens.
_STATUS = re.compile(r"(?:\b(?:status(?: code)?|API Error|HTTP)\"?:? ?|^(?=\d+[: ]))([45]\d\d)\b", re.I)
_QUOTA = re.compile(
    r"\bquota\b|insufficient_quota|usage.limit|rate.?limit|too many requests|hit your [\w ]*limit"
    r"|credit balance|out of credits|billing.error",
    re.I,
)
_AUTH = re.compile(
    r"unauthori[sz]ed|auth(?:entication)?.(?:failed|error|required)|failed to authenticate|not (?:logged|signed) in"
    r"|/login\b|no auth(?:entication)? (?:type|information)|set an auth method|no api key|no model configured"
    r"|(?:log|sign) in again|(?:invalid|incorrect|missing).api.key"
    r"|missing environment variable\W+\w*(?:KEY|TOKEN)",
    re.I,
)
_SERVER = re.compile(
    r"overloaded|high demand|at capacity|server.error|service unavailable|bad gateway|request timed out"
    r"|stream disconnected|error sending request|unable to connect|connection (?:error|failed|refused|reset)",
    re.I,
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def classify(message: str, status: int | None = None) -> Reason:
    """`message` must be the CLI's own words, not the model's; `status` is the HTTP status, if it gave one."""
    if status is None and (found := _STATUS.search(message)):
        status = int(found[1])
    # Words first: vendors report an empty account as 400 or 403.
    if status in (402, 429) or _QUOTA.search(message):
        return Reason.QUOTA
    if status in (401, 403) or _AUTH.search(message):
        return Reason.AUTH
    if status is not None:
        return Reason.SERVER if status >= 500 or status == 408 else Reason.EXIT
    return Reason.SERVER if _SERVER.search(message) else Reason.EXIT


def hint(reason: Reason, login: str) -> str:
    """What to do next. `login` says how to log in to this CLI."""
    return {
        Reason.AUTH: f"{login}, then run `loom up` again.",
        Reason.QUOTA: "Wait for the limit to reset or add credit, then run `loom up` again.",
        Reason.SERVER: "Check the network and the vendor's status page, then run `loom up` again.",
    }.get(reason, "Check the stage's model and flags; `loom logs` has the CLI's whole output.")


def last_words(stderr: str) -> str:
    """The end of stderr, where a CLI that died says why."""
    lines = _COLOUR.sub("", MASK(stderr)[-2000:]).splitlines()
    return "\n".join(line for line in lines if line.strip()).strip()
