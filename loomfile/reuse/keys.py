"""A work's key: one digest for each thing that it depends on, so that loom can say which changed."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from loomfile.model.digest import digest_bytes
from loomfile.model.secrets import SECRET_LENGTH
from loomfile.model.text import without_places

Key = Mapping[str, str]

# These tell where a stage runs, not what it does.
VOLATILE = re.compile(r"PWD|OLDPWD|SHLVL|_|TMPDIR|LOOM_(RUN|STAGE|INPUTS|MAILBOX|CHECKOUT|WORKTREE)")
# Narrower than what is masked: ISSUE_KEY may as well be hidden, but it says what the work is.
CREDENTIAL = re.compile(
    r"(TOKEN|SECRET|PASS(WORD|WD|PHRASE)|CREDENTIALS?|(API_?|ACCESS_|AUTH_|PRIVATE_|SIGNING_)KEY)(_|$)", re.IGNORECASE
)
WORD = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
NEED = "need:"
EXPLANATIONS = {
    "run": "its script changed",
    "head": "HEAD or the index changed, and it uses git",
    "inherited": "an environment variable that it names changed",
    "ignored files": "an ignored file that it reads changed",
    "after": "it always runs",
    "reply": "there is a new reply to check",
    "named files": "a file of the pipeline's that it names changed",
    "setup": "workspace.setup changed",
}


def credentials_in(env: Mapping[str, str], declared: Collection[str]) -> set[str]:
    """The variables that count by name only, so that a new token outdates nothing."""
    return {
        name
        for name, value in env.items()
        if name in declared or (len(value) >= SECRET_LENGTH and CREDENTIAL.search(name))
    }


def by_name_only(env: Mapping[str, str], declared: Collection[str]) -> dict[str, str | None]:
    return {**env, **dict.fromkeys(credentials_in(env, declared))}


def make_key(parts: Mapping[str, object], stand_ins: Mapping[str, str]) -> dict[str, str]:
    """`stand_ins` replaces text that must not count, such as a secret's value, by a name for it."""
    key = {}
    for part, value in parts.items():
        if value:
            text = json.dumps(value, sort_keys=True)
            for real, name in stand_ins.items():
                text = text.replace(json.dumps(real)[1:-1], f"${name}")
            key[part] = digest_bytes(without_places(text.encode()))[:16]
    return key


def words_in(scripts: Iterable[str]) -> set[str]:
    return {word for script in scripts for word in WORD.findall(script)}


def named_variables(words: set[str], env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in words if name in env and not VOLATILE.fullmatch(name)}


def differences(old: Key, new: Key) -> list[str]:
    """In words. Files are compared one by one elsewhere, so as to name them."""
    parts = [part for part in {**new, **old} if part != "files" and old.get(part) != new.get(part)]
    return [_explain(part, part in old and part in new) for part in parts]


def _explain(part: str, in_both: bool) -> str:
    if part.startswith(NEED):
        need = part.removeprefix(NEED)
        return f"{need}'s result changed" if in_both else f"its needs changed ({need})"
    return EXPLANATIONS.get(part, f"{part} changed")


def files_changed(paths: Sequence[str]) -> str:
    more = f" and {len(paths) - 3} more" if paths[3:] else ""
    return f"{', '.join(paths[:3])}{more} changed"
