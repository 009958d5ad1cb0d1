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
from loomfile.ops.apply import replies_in
from loomfile.reuse.environment import forget_environments
from loomfile.state.applied import Applied, read_applied, rewrite_applied
from loomfile.state.journal import RunState, read_run
from loomfile.state.line import Line, is_live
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
    unapplied = _unapplied(line, store, states, recent)
    spared = [] if unapplied and may_lose(unapplied) else unapplied
    kept = [state for state in states if state.id in recent or state.id in spared]
    if line.current() not in {state.id for state in kept}:
        (line.folder / "current").unlink(missing_ok=True)

    works = _works_to_keep(store, kept, replies) if kept else []
    store.keep_only(works)
    applied = _applies_to_keep(line, {*recent, *spared}) if kept else []
    if line.applied.exists():
        rewrite_applied(line, applied)

    # A result that is still current keeps its logs, in the folder of the run that made it.
    logs = {work for state in kept if state.id in recent for work in state.used}
    for run in set(line.run_folders()) - recent:
        _empty(line, run, logs, journal=run in spared)
    snapshots = [files for work in works for files in _snapshots_of_work(store, work)]
    snapshots += [files for state in kept for files in _snapshots_of_run(state)]
    snapshots += [files for one in applied for files in one.snapshots]
    Pins(repo, line.folder).keep_only(snapshots)
    _drop_blobs(line, kept)
    forget_environments(line.environments, (store.key_of(work).get("environment") for work in works))
    if not kept:
        remove(line.folder / "copied")
    _drop_objects(line, repo)
    remove_abandoned_pools()
    return Cleaned([state.id for state in states if state not in kept], spared)


def _applies_to_keep(line: Line, recent: set[str]) -> list[Applied]:
    """Those of the recent runs, the last one, and the last that can serve as a base or be taken back."""
    log = read_applied(line)
    lasts = [log[-1:], [one for one in log if one.base][-1:], [one for one in log if one.after or one.branch][-1:]]
    return [one for one in log if one.run in recent or [one] in lasts]


def _unapplied(line: Line, store: Store, states: list[RunState], recent: set[str]) -> list[str]:
    """Runs with an agent's changes, checked or not, that are in no newer run, no checkout and no branch.

    A run whose apply was forced counts too, since it holds what that took from the user.
    """
    log = [one for one in read_applied(line) if not one.started]
    states = [state for state in states if state.sitting and state.sitting["mode"] != "in-place" and not line.rehearsal]
    unmarked = {one.tree for one in log if one.replies is None}  # version 1 marked no reply as applied
    for state in states:
        if state.result and state.result.tree in unmarked:
            store.mark("applied", (store.works[work] for work in replies_in(state, store)))
    elsewhere = {work.change.digest for work in store.works.values() if store.marked("applied", work)}
    forced = {one.run for one in log if one.forced}
    found = []
    for state in reversed(states):
        works = (store.works[work] for work in state.used if work in store.works)
        changes = {work.change.digest for work in works if work.kind == "agent" and work.change.paths}
        # A script's changes can be had again for nothing, so they count only in the last run.
        result = state.result.tree if state.result and state.id == line.current() else None
        is_last = result not in (None, state.base.tree, state.origin.tree, *(one.tree for one in log))
        if state.id not in recent and (changes - elsewhere or is_last or state.id in forced):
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
