"""The changes that a snapshot is made of, stage by stage, as its ancestry records them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from loomfile.model.digest import digest
from loomfile.model.snapshot import Snapshot
from loomfile.workspace.repo import Repo


class Step(NamedTuple):
    """One stage's change, whichever item, round or run made it."""

    stage: str
    content: str

    @classmethod
    def of(cls, instance: str, differences: Mapping[str, str]) -> "Step":
        return cls(re.sub(r"\[\d+\]", "", instance), digest(differences))


def steps_of(repo: Repo, snapshot: Snapshot) -> set[Step]:
    """Returns the stages' changes in a snapshot's ancestry."""
    options = ("--min-parents=1", "--no-merges", "--format=%s", "--raw", "-z", "--no-abbrev", "--no-renames")
    plain = ("--no-relative", "--ignore-submodules=none", "--no-color")
    fields = iter(repo.git.fields("log", *options, *plain, snapshot.commit, "--"))
    changes: list[tuple[str, dict[str, str]]] = []
    for field in fields:
        if entry := re.fullmatch(r"\n?:\d{6} (\d{6}) \w+ (\w+ \w)", field):
            changes[-1][1][next(fields)] = " ".join(entry.groups())
        else:
            changes.append((field, {}))
    return {Step.of(stage, differences) for stage, differences in changes}
