"""Dropping old runs, with the recorded work, text and snapshots that only they needed."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from loomfile.cluster.node import forget
from loomfile.model.files import Change, Files
from loomfile.model.work import Work
from loomfile.state.journal import RunState, read_run
from loomfile.state.line import Line, is_live
from loomfile.state.log import read_log, rewrite_log
from loomfile.state.store import Store
from loomfile.workspace.folders import remove
from loomfile.workspace.git import GitError
from loomfile.workspace.pins import Pins
from loomfile.workspace.pool import Pool, remove_abandoned_pools
from loomfile.workspace.repo import Repo

KEPT_REPLIES = 100  # of each instance, besides those that a kept run used
BLOB = re.compile(rb'"blob":"([0-9a-f]+)"')


class Cleaned(NamedTuple):
    dropped: list[str]
    spared: list[str]  # runs that hold the only copy of unapplied work


def clean(line: Line, *, keep: int, may_lose: Callable[[list[str]], bool]) -> Cleaned:
    with line.locked(), closing(Store(line.results, writable=True)) as store:
        return prune(line, Repo.open(line.pipeline.parent), store, keep=keep, replies=0, may_lose=may_lose)


def remove_worktrees(line: Line) -> int:
    repo = Repo.open(line.pipeline.parent)
    return Pool(repo).remove_idle() + forget(repo.root)


def prune(
    line: Line,
    repo: Repo,
    store: Store,
    *,
    keep: int,
    replies: int = KEPT_REPLIES,
    may_lose: Callable[[list[str]], bool] = lambda runs: False,
) -> Cleaned:
    """Keeps the newest `keep` runs, and the last one while it has processes open."""
    states = [read_run(line, run) for run in line.run_ids()]
    recent = {state.id for state in states[::-1][:keep]}
    recent |= {state.id for state in states if state.id == line.current() and (keep or state.open_jobs)}
    unapplied = _unapplied(line, states, recent)
    spared = [] if unapplied and may_lose(unapplied) else unapplied
    kept = [state for state in states if state.id in recent or state.id in spared]
    if line.current() not in {state.id for state in kept}:
        (line.folder / "current").unlink(missing_ok=True)

    works = _works_to_keep(store, kept, replies) if kept else []
    store.keep_only(works)
    applied = read_log(line.applied)
    standing = [record for record in applied if "base" in record][-1:] if kept else []
    if applied:
        rewrite_log(line.applied, [r for r in applied if r in standing or r["run"] in recent])

    # A result that is still current keeps its logs, in the folder of the run that made it.
    logs = {work for state in kept if state.id in recent for work in state.used}
    for run in set(line.run_folders()) - recent:
        _empty(line, run, logs, journal=run in spared)
    snapshots = [files for work in works for files in _snapshots_of_work(store, work)]
    snapshots += [files for state in kept for files in _snapshots_of_run(state)]
    snapshots += [Files.from_json(record[side]) for record in standing for side in ("base", "result")]
    Pins(repo, line.folder).keep_only(snapshots)
    _drop_blobs(line, kept)
    _drop_objects(line, repo)
    remove_abandoned_pools()
    return Cleaned([state.id for state in states if state not in kept], spared)


def _unapplied(line: Line, states: list[RunState], recent: set[str]) -> list[str]:
    """Runs with an agent's changes that are in no newer run, and were neither applied nor put on a branch."""
    landed = {record["tree"] for record in read_log(line.applied)}
    elsewhere: set[str] = set()
    found = []
    for state in reversed(states):
        if not state.sitting or state.sitting["mode"] == "in-place" or line.rehearsal:
            continue
        changes = {stage["change"].get("digest") for stage in state.stages.values() if stage.get("cli")} - {
            None,
            "",
        }
        if state.id not in recent and not (state.result and state.result.tree in landed):
            # A script's changes can be had again for nothing, so they count only in the last run.
            last = state.id == line.current() and state.result and state.result.tree != state.base.tree
            if changes - elsewhere or last:
                found.append(state.id)
        elsewhere |= changes
    return found[::-1]


def _works_to_keep(store: Store, kept: list[RunState], replies: int) -> list[Work]:
    used = {work for state in kept for work in state.used}
    newer: Counter[str] = Counter()
    chosen: set[str] = set()
    for work in reversed(store.works.values()):
        room = replies if work.kind != "shell" else 0
        latest = not newer[work.slot] and not store.marked("retired", work)
        if work.id in used or work.logs in used or latest or newer[work.slot] < room:
            chosen.update(one.id for one in store.conversation(work))
        newer[work.slot] += 1
    return [work for work in store.works.values() if work.id in chosen]


def _empty(line: Line, run: str, logs: set[str], *, journal: bool) -> None:
    folder = line.runs / run
    for name in os.listdir(folder):
        if f"{run}/{name}" not in logs and not (journal and folder / name == line.journal(run)):
            remove(folder / name)
    if not os.listdir(folder):
        folder.rmdir()


def _snapshots_of_work(store: Store, work: Work) -> Iterator[Files]:
    yield from (work.change.before, work.change.after)
    if left := store.marked("left", work):
        yield Files.from_json(left)


def _snapshots_of_run(state: RunState) -> Iterator[Files]:
    if state.sitting:
        yield from filter(None, (state.base, state.origin, state.result))
    for record in (*state.stages.values(), *state.jobs.values()):
        if "change" in record:
            yield from Change.from_json(record["change"])[:2]
        if "files" in record:
            yield Files.from_json(record["files"])


def _drop_blobs(line: Line, kept: list[RunState]) -> None:
    if not line.blobs.folder.is_dir() or any(state.open_jobs for state in kept):
        return
    holders = [line.results, *(line.journal(state.id) for state in kept)]
    named = {name.decode() for path in holders if path.exists() for name in BLOB.findall(path.read_bytes())}
    for name in set(os.listdir(line.blobs.folder)) - named:
        remove(line.blobs.folder / name)


def _drop_objects(line: Line, repo: Repo) -> None:
    """Outside git the object store is loom's own, shared by the folder's lines, and no `git gc` ever comes by."""
    if repo.git_dir or any(is_live(folder) for folder in line.home.glob("*/") if folder != line.folder):
        return
    with suppress(GitError):  # the next time will do
        repo.drop_unreachable(line.home.glob("*/index"))
