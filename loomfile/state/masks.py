"""The secrets that this process knows of. Whatever it prints, reports or sends goes through MASK."""

import json
import os
from collections.abc import Iterable
from functools import cache

from loomfile.model.secrets import Fingerprint, Mask, secrets_in
from loomfile.state.line import Line
from loomfile.state.log import write_whole

MASK = Mask(secrets_in(os.environ))


@cache
def _stored(file: str, changed: int) -> frozenset[Fingerprint]:
    with open(file, "rb") as stored:
        return frozenset(Fingerprint(*entry) for entry in json.load(stored))


def recall_secrets(line: Line) -> frozenset[Fingerprint]:
    """Those that its runs have had."""
    file = f"{line.folder}/masks.json"
    try:
        known = _stored(file, os.stat(file).st_mtime_ns)
    except (FileNotFoundError, NotADirectoryError):
        return frozenset()
    MASK.add(known)
    return known


def learn_secrets(line: Line, values: Iterable[str]) -> None:
    if new := Mask(values).fingerprints:
        MASK.add(new)
        if not new <= (known := recall_secrets(line)):
            write_whole(line.folder / "masks.json", json.dumps(sorted(known | new)).encode())
