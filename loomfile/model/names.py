"""The names of stages. A path is `group.stage`; an instance's name also has its items' indexes: `group[2].stage`."""

import difflib
import re
from collections.abc import Iterable

from loomfile.model.errors import UsageError


def path_of(instance: str) -> str:
    """Returns an instance's name without its indexes."""
    return re.sub(r"\[\d+\]", "", instance) if "[" in instance else instance


def containers_of(name: str) -> list[str]:
    """Returns the groups, fan-outs and items around an instance: `a`, `a[0]` and `a[0].b` for `a[0].b[1]`."""
    return [name[: found.start()] for found in re.finditer(r"[.\[]", name)]


def unknown_stage(name: str, known: Iterable[str]) -> UsageError:
    """Returns the error for a name that no stage has, with the closest name as its hint."""
    names = list(known)
    close = [other for other in names if other.endswith(f".{name}")] or difflib.get_close_matches(name, names)
    listed = ", ".join(names[:20]) + (", ..." if names[20:] else "")
    return UsageError(f"there is no stage `{name}`", f"Did you mean `{close[0]}`?" if close else f"Stages: {listed}")
