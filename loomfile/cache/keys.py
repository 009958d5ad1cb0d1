"""A job's key: one digest for each thing that it depends on, so that loom can say which changed."""

import json
import re
from collections.abc import Mapping, Sequence

from loomfile.model.digest import digest_bytes
from loomfile.model.snapshot import some_of
from loomfile.model.text import normalize_paths

Key = Mapping[str, str]

# These tell where a stage runs, not what it does.
VOLATILE = re.compile(r"PWD|OLDPWD|SHLVL|_|TMPDIR|LOOM_(RUN|STAGE|INPUTS|MAILBOX|CHECKOUT|WORKTREE)")
VERSION = 2  # of the rules by which keys are made; `version_1` has the earlier ones
# Within one run these may change, as between two CI jobs, and finished scripts do not run again.
NEW_RUN_PARTS = ("environment", "secrets", "refs")
NEED = "need:"
# A digest of a reply's inputs less what scripts wrote. It outdates nothing, and may keep a reply on a moved checkout.
TOLD = "told"
EXPLANATIONS = {
    "run": "its script changed",
    "head": "HEAD or the index changed, and it uses git",
    "inherited": "an environment variable that it names changed",
    "ignored files": "an ignored file that it reads changed",
    "after": "it always runs",
    "continues": "the conversation that it continues changed",
    "reply": "there is a new reply to check",
    "named files": "a file of the pipeline's that it names changed",
    "setup": "workspace.setup changed",
    "linked files": "the target of a link that it reads changed",
    "prompt files": "a prompt file that it may read changed",
    "submodules": "files inside a submodule changed",
    "withheld": "the variables that it is not given changed",
    "stages' refs": "a branch or tag that a stage made changed, and it uses git",
    "shown text": "the text that it shows changed",
}


def make_key(parts: Mapping[str, object], stand_ins: Mapping[str, str]) -> dict[str, str]:
    return digest_texts(part_texts(parts, stand_ins))


def part_texts(parts: Mapping[str, object], stand_ins: Mapping[str, str]) -> dict[str, str]:
    """Returns each part as JSON. `stand_ins` replaces text that must not count, such as a secret, by a name for it."""
    texts = {}
    for part, value in parts.items():
        if value:
            texts[part] = json.dumps(value, sort_keys=True)
            for real, name in stand_ins.items():
                texts[part] = texts[part].replace(json.dumps(real)[1:-1], f"${name}")
    return texts


def digest_texts(texts: Mapping[str, str]) -> dict[str, str]:
    return {part: digest_bytes(normalize_paths(text.encode()))[:16] for part, text in texts.items()}


def named_variables(words: set[str], env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that are among a script's words."""
    return {name: env[name] for name in words if name in env and not VOLATILE.fullmatch(name)}


def differences(old: Key, new: Key, ignored: Sequence[str] = ()) -> list[str]:
    """Says in words which parts differ. Files and a script's surroundings are compared elsewhere, to name them."""
    ignored = ("files", TOLD, *NEW_RUN_PARTS, *ignored)
    parts = [part for part in {**new, **old} if part not in ignored and old.get(part) != new.get(part)]
    return [_explain(part, part in old and part in new) for part in parts]


def _explain(part: str, in_both: bool) -> str:
    if part.startswith(NEED):
        need = part.removeprefix(NEED)
        return f"{need}'s result changed" if in_both else f"its needs changed ({need})"
    return EXPLANATIONS.get(part, f"{part} changed")


def files_changed(paths: Sequence[str]) -> str:
    return f"{some_of(paths)} changed"
