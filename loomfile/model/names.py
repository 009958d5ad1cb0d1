"""The names of stages. A path is `group.stage`; an instance's name also has its items' indexes: `group[2].stage`."""

import difflib
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from loomfile.model.errors import UsageError

_END_OF_ITEM = re.compile(r"\](?=\.|\Z)")


class NamePart(NamedTuple):
    """One stage in a typed name, with what stands between its brackets: an index or a value."""

    stage: str
    item: str | None = None


def path_of(instance: str) -> str:
    """Returns an instance's name without its indexes."""
    return re.sub(r"\[\d+\]", "", instance) if "[" in instance else instance


def containers_of(name: str) -> list[str]:
    """Returns the groups, fan-outs and items around an instance: `a`, `a[0]` and `a[0].b` for `a[0].b[1]`."""
    return [name[: found.start()] for found in re.finditer(r"[.\[]", name)]


def parse_name(typed: str, paths: Collection[str], group: str = "") -> list[NamePart] | None:
    """Splits a typed name, or returns None if it leads to none of these paths.

    A value may hold dots and brackets, so it ends at the first `]` after which the rest names a stage.
    """
    stage = typed.partition(".")[0].partition("[")[0]
    if (path := group + stage) not in paths:
        return None
    rest = typed.removeprefix(stage)
    splits: list[tuple[str | None, str]] = [(None, rest)]
    if rest.startswith("["):
        splits = [(rest[1 : end.start()], rest[end.end() :]) for end in _END_OF_ITEM.finditer(rest)]
    for item, after in splits:
        if (inner := parse_name(after[1:], paths, f"{path}.") if after else []) is not None:
            return [NamePart(stage, item), *inner]
    return None


def path_of_parts(parts: Iterable[NamePart]) -> str:
    return ".".join(part.stage for part in parts)


def unknown_stage(name: str, known: Iterable[str]) -> UsageError:
    """Returns the error for a name that no stage has, with the closest name as its hint."""
    names = list(known)
    close = [other for other in names if other.endswith(f".{name}")] or difflib.get_close_matches(name, names)
    listed = ", ".join(names[:20]) + (", ..." if names[20:] else "")
    return UsageError(f"there is no stage `{name}`", f"Did you mean `{close[0]}`?" if close else f"Stages: {listed}")
