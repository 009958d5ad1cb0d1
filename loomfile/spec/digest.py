"""A pipeline's definition as plain data: for `loom config`, and for its digest."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

from loomfile.documents.locations import Map, map_at
from loomfile.documents.reader import merged
from loomfile.documents.values import plain
from loomfile.model.secrets import secrets_in
from loomfile.spec.stages import ParsedStage

_PERSONAL = ("cli", "model", "fallback", "runs_on")
_PERSONAL_SECTIONS = ("clis", "limits", "budget", "notify")
_NESTING_KEYS = ("defaults", "stages", "workspace", "resolve")


def config(written: Map, stages: Mapping[str, ParsedStage]) -> dict[str, Any]:
    """Returns a pipeline file that means the same, with overrides, anchors and defaults worked in."""
    top = {k: v for k, v in _without_extensions(written).items() if k not in ("defaults", "stages")}
    return {**plain(top), "stages": _stages(stages)}


def _stages(stages: Mapping[str, ParsedStage]) -> dict[str, Any]:
    return {
        name: {
            str(key): _stages(stage.inner) if key == "stages" else plain(value) for key, value in stage.written.items()
        }
        for name, stage in stages.items()
    }


def digest(documents: Sequence[Map], used: Iterable[Map], texts: Iterable[str], secrets: Collection[str]) -> str:
    """Returns the digest of a pipeline's definition.

    Comments, layout and the machine's paths do not count; nor does an override's CLI, model, `runs_on` or secrets.
    """
    overrides = (_without_personal(override, _PERSONAL_SECTIONS, secrets) for override in documents[1:])
    shared = reduce(merged, overrides, documents[0])
    files = [plain(_without_extensions(each)) for each in (shared, *used)]
    return hashlib.sha256(json.dumps([files, list(texts)]).encode()).hexdigest()


def _without_extensions(written: Map) -> dict[str, Any]:
    return {key: value for key, value in written.items() if value is not None and not key.startswith("x-")}


def _without_personal(written: Map, dropped: Sequence[str], secrets: Collection[str]) -> Map:
    """Returns the map less the dropped keys, and less whatever held only personal choices.

    `dropped` is empty for a map of stages, whose keys are names.
    """
    result = map_at(written.location)
    for key, value in written.items():
        if key in dropped:
            continue
        if key in ("env", "vars") and dropped and isinstance(value, Map):
            # Secrets are left out because the digest is committed, and an override is not.
            value = map_at(value.location, {n: v for n, v in value.items() if not secrets_in({n: str(v)}, secrets)})
            if not value:
                continue
        elif isinstance(value, Map) and value and (not dropped or key in _NESTING_KEYS):
            value = _without_personal(value, () if dropped and key == "stages" else _PERSONAL, secrets)
            if not value:
                continue
        result[key] = value
    return result
