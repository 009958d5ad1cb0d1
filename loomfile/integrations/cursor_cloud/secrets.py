"""Keeps secrets out of what is sent: the service stores a prompt, and may quote it in a pull request."""

import re
from collections.abc import Mapping

from loomfile.model.errors import StageError
from loomfile.model.secrets import MASK, secrets_in
from loomfile.model.status import Reason

# No rule for random-looking text: prompts are full of commit ids and digests.
_SHAPES = {
    "a Cursor key": r"\bcrsr_\w{20}",
    "an AWS key id": r"\b(?:AKIA|ASIA)[0-9A-Z]{16}\b",
    "a GitHub token": r"\b(?:gh[pousr]_[A-Za-z0-9]{36}|github_pat_\w{22})",
    "a GitLab token": r"\bglpat-[\w-]{20}",
    "a Slack token": r"\b(?:xox[abeprs]|xapp)-\d[\w-]{10}",
    "a Stripe key": r"\b[sr]k_live_\w{16}",
    "an OpenAI or Anthropic key": r"(?<![\w-])sk-(?:(?:ant|proj|svcacct)-[\w-]{32}|[A-Za-z0-9]{32})",
    "a Google key": r"\bAIza[\w-]{35}",
    "an npm or PyPI token": r"\b(?:npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{40})",
    "a JSON web token": r"(?<![\w-])eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8}",
    "a private key": r"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----",
    "a webhook's URL": r"hooks\.slack\.com/services/\w+/\w+/\w{16}|/open-apis/bot/v2/hook/[\w-]{20}",
}


def refuse_secrets(what: str, text: str, env: Mapping[str, str]) -> None:
    """Raises StageError if the text holds a known secret, or what looks like one."""
    known = [f"the value of {name}" for value, name in secrets_in(env).items() if value in text]
    if not known and MASK(text) != text:
        known = ["one of the pipeline's secrets"]
    found = known or [f"what looks like {kind}" for kind, shape in _SHAPES.items() if re.search(shape, text)]
    if found:
        raise StageError(
            Reason.DENIED,
            f"nothing was sent, because {what} holds {' and '.join(found)}",
            "Take it out, of its needs' handoffs too. Give a cloud agent its secrets in Cursor's dashboard.",
        )
