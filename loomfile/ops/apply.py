"""`loom apply`: what it would do to the checkout, doing that, and taking it back."""

import os
import shlex
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import PurePosixPath
from stat import S_IMODE
from typing import NamedTuple

from loomfile.cache.states import has_passed
from loomfile.model.errors import LoomError, UsageError
from loomfile.model.names import containers_of
from loomfile.model.snapshot import Snapshot, ref_in_words, some_of
from loomfile.model.status import Status
from loomfile.ops.inspect import relative
from loomfile.state.applied import Applied, add_applied, read_applied, read_applied_log, rewrite_applied
from loomfile.state.journal import RunState, find_run
from loomfile.state.project import Project
from loomfile.state.store import JobStore
from loomfile.state.visits import waiting_revisions
from loomfile.workspace import checkout
from loomfile.workspace.base import Say
from loomfile.workspace.git_template import read_refs
from loomfile.workspace.losses import lost_work
from loomfile.workspace.pins import Pins
from loomfile.workspace.repo import Repo
from loomfile.workspace.scan import snapshot_checkout
from loomfile.workspace.steps import Step, steps_of
from loomfile.workspace.undo import Undo

SHOWN_FILES = 20


class Preview(NamedTuple):
    """What an apply would do. After a conflict the trees are the run's own, since there is no merge to show."""

    old: str
    new: str
    refusal: LoomError | None = None
    may_force: bool = False


def result_of(project: Project, state: RunState) -> Snapshot:
    if result := state.result:
        return result
    why = state.end.error or f"it is {state.status}"
    raise LoomError(
        f"run {state.id} has no result: {why}", f"`{project.command('diff STAGE')}` shows one stage's changes."
    )


def preview(project: Project, state: RunState, repo: Repo, now: Snapshot | None = None) -> Preview:
    now, result = now or _checkout(project, repo), result_of(project, state)
    on_branch = f"put the run's changes on a branch with `{_command(project, state)} --branch NAME`"
    merge = checkout.merge_into(repo, now, state.base, state.origin, result)
    if not merge.clean:
        message = f"the run and your checkout both changed {', '.join(merge.conflicts)}"
        return Preview(state.base.tree, result.tree, LoomError(message, f"Undo yours and apply again, or {on_branch}."))
    if obstacle := checkout.obstacle(repo, now.tree, merge.tree):
        return Preview(now.tree, merge.tree, LoomError(obstacle, f"Clear that and apply again, or {on_branch}."))
    paths = list(repo.differences(now.tree, merge.tree))
    checks = (_takes_back_applied, _leaves_history, _loses_work) if paths else ()
    if refusals := [refusal for check in checks if (refusal := check(project, state, repo, paths))]:
        hint = f"{refusals[0].hint} `{_command(project, state)} --force` applies it all the same."
        return Preview(now.tree, merge.tree, LoomError("\n".join(one.message for one in refusals), hint), True)
    return Preview(now.tree, merge.tree)


def _takes_back_applied(project: Project, state: RunState, repo: Repo, paths: list[str]) -> LoomError | None:
    """Refuses a run that began from before an applied result and has not made all of that again."""
    base, origin, result = state.base, state.origin, result_of(project, state)
    is_whole = state.status is Status.SUCCEEDED and not _left_out(state, state.names())
    if base.tree == origin.tree or (state.invocation.replaces and is_whole):
        return None
    applied = state.invocation.applied
    if applied is not None and {Step(*step) for step in applied} <= steps_of(repo, result):
        return None
    if not (taken := [path for path in paths if path in repo.differences(base.tree, origin.tree)]):
        return None
    return LoomError(
        f"the checkout holds an earlier run's result, and this run would take part of it back: {_named(state, taken)}",
        f"`{project.command('up --restart')}` builds on it."
        if is_whole
        else f"Finish it with `{project.command('up')}`.",
    )


def _leaves_history(project: Project, state: RunState, repo: Repo, paths: list[str]) -> LoomError | None:
    strayed = state.end.left_history
    if not strayed and repo.leaves_history(state.base.head, result_of(project, state).head):
        strayed = {"a stage": paths}
    theirs = {path for changed in strayed.values() for path in changed}
    if not (named := [path for path in paths if path in theirs]):
        return None
    return LoomError(
        f"{some_of(list(strayed))} left the history that the run began on, as by switching to another branch, "
        f"so its changes may undo commits of yours: {_named(state, named)}",
        "Tell it to stay on the commit that it is given.",
    )


def _loses_work(project: Project, state: RunState, repo: Repo, paths: list[str]) -> LoomError | None:
    allowed = set(state.end.named_by_writes)
    lost = lost_work(repo, state.base, result_of(project, state), (path for path in paths if path not in allowed))
    if not lost:
        return None
    rows = [f"  {path}: it {how}" for path, how in zip(relative(state, list(lost)), lost.values(), strict=True)]
    more = [f"  and {len(rows) - SHOWN_FILES:,} more"] if rows[SHOWN_FILES:] else []
    return LoomError(
        "\n".join(["the result would take away uncommitted work of yours:", *rows[:SHOWN_FILES], *more]),
        "If that is meant, name the files in the stage's `writes`.",
    )


def apply(
    project: Project,
    run: str | None,
    *,
    branch: str | None = None,
    unfinished: bool = False,
    force: bool = False,
    say: Say = lambda said: None,
) -> list[str]:
    """Merges a run's result into the checkout or a new branch.

    Returns the changed paths, from the pipeline's folder.
    """
    find_run(project, run)
    with project.locked(), closing(JobStore(project.results, writable=True)) as store:
        state = find_run(project, run)
        if state.invocation.in_place:
            raise UsageError("this run worked in place, so its changes are in the folder already")
        if state.status is not Status.SUCCEEDED and not unfinished:
            partly = ", or take what its successful stages did with --unfinished" if state.result else ""
            raise LoomError(
                f"run {state.id} has not succeeded: it is {state.status}",
                f"Finish it with `{project.command('up')}`{partly}.",
            )
        if waiting := waiting_revisions(project, state.id, state.used):
            lacks = f"the result lacks an edit or a message for {state.items.shown(waiting[0].stage)}"
            if not (force or unfinished):
                raise LoomError(lacks, f"`{project.command('up')}` takes it up. --force applies the result without it.")
            say(f"Note that {lacks}.")
        result = result_of(project, state)
        repo = Repo.containing(project.pipeline.parent, state.origin.tree, result.tree)
        replies = [job_id for job_id in replies_in(state, store) if not store.marked("applied", store.jobs[job_id])]
        applied = Applied(
            state.id, result.tree, ignored=ignored_applied(project, repo), replies=replies, time=time.time()
        )
        if result.tree != state.base.tree:
            digest, variables = state.end.digest or "", state.invocation.vars_digest
            applied = applied._replace(base=state.base, result=result, digest=digest, vars=variables)
        if branch is None:
            applied, paths = _to_checkout(project, state, repo, applied, force=force, say=say)
        else:
            changed = list(repo.differences(state.base.tree, result.tree))
            if not force and (refusal := _leaves_history(project, state, repo, changed)):
                raise LoomError(f"{refusal.message}; nothing was committed", f"{refusal.hint} --force overrides this.")
            message = f"{state.invocation.name or project.pipeline.name}: {', '.join(_writers(state))}\n"
            if paths := checkout.commit_to_branch(repo, state.base, result, branch, message, say):
                applied = applied._replace(branch=branch, commit=repo.git("rev-parse", f"refs/heads/{branch}"))
        rewrite_applied(project, [*(one for one in read_applied(project) if not one.started), applied])
        store.mark("applied", (store.jobs[job_id] for job_id in replies))
        _tell_of_gaps(state, say)
        _tell_of_refs(repo, state.base, result, say)
        return relative(state, paths)


def _to_checkout(
    project: Project, state: RunState, repo: Repo, applied: Applied, *, force: bool, say: Say
) -> tuple[Applied, list[str]]:
    with _writing(project, repo, say) as lock:
        now = _checkout(project, repo)
        old, new, refusal, may_force = preview(project, state, repo, now)
        if refusal and not (force and may_force):
            gap = "\nNothing" if "\n" in refusal.message else "; nothing"
            raise LoomError(f"{refusal.message}{gap} was applied", refusal.hint)
        changes = repo.differences(old, new)
        if not changes:  # an apply that was killed may have written them all
            killed = [one for one in read_applied(project) if one.started and one.after and one.after.tree == now.tree]
            return (killed[-1] if killed else applied)._replace(started=False), []
        deleted = [path for path, entry in changes.items() if entry.endswith("D")]
        folders = {str(folder) for path in deleted for folder in PurePosixPath(path).parents[:-1]}
        modes = {path: S_IMODE(os.lstat(repo.root / path).st_mode) for path in (*deleted, *folders)}
        before, after = Snapshot(old, now.commit), Snapshot(new, repo.commit(new, "applied"))
        added = [path for path, entry in changes.items() if entry.endswith("A")]
        applied = applied._replace(before=before, after=after, modes=modes, forced=refusal is not None)
        Pins(repo, project.folder).add([before, after])
        add_applied(project, applied._replace(started=True, ignored=[*applied.ignored, *added]))
        checkout.write(repo, lock, old, new, _command(project, state) + " --force" * force)
    if state.invocation.replaces and state.base.tree != state.origin.tree:
        say("This replaces the result that was applied before.")
    if ignored := checkout.ignored_in_checkout(repo, added):
        say(f"git ignores {_named(state, ignored)}: to commit the whole result, add that with `git add -f`.")
    return applied._replace(ignored=sorted({*applied.ignored, *ignored})), list(changes)


def undo(project: Project, run: str | None, say: Say) -> tuple[Applied, list[str]]:
    """Takes back the last apply that changed anything, or that of `run`. Returns it, and the paths that changed."""
    state = find_run(project, run)
    with project.locked(), closing(JobStore(project.results, writable=True)) as store:
        log = [one for one in read_applied(project) if not one.started]
        changing = (one for one in reversed(log) if one.after or one.branch or (one.replies is None and one.result))
        last = next((one for one in changing if not run or one.run == state.id), None)
        if last is None:
            raise LoomError(f"there is no apply {f'of run {state.id} ' * bool(run)}to take back")
        if not run and (other := _later_apply(project, last)):
            raise LoomError(
                f"the last apply here was that of run {other.run}, in another line of runs",
                f"Take it back with `loom apply --undo --run {other.run}`, or this line's with `--run {last.run}`.",
            )
        repo = Repo.open(project.pipeline.parent)
        paths = _delete_branch(repo, last) if last.branch else _revert(project, repo, last, say)
        # Later applies of the same result changed nothing, yet they say that it is applied.
        undone = [last, *(one for one in log[log.index(last) :] if not (one.after or one.branch))]
        rewrite_applied(project, (one for one in log if one not in undone))
        replies = [store.jobs[job_id] for one in undone for job_id in one.replies or () if job_id in store.jobs]
        store.mark("applied", replies, None)
        return last, relative(state, paths)


def _later_apply(project: Project, applied: Applied) -> Applied | None:
    """Returns the last apply of another project in this folder, if it came after this one."""
    others = (one for log in project.home.glob(f"*/{project.applied.name}") for one in read_applied_log(log))
    later = [one for one in others if one.time > applied.time and (one.after or one.branch) and not one.started]
    return max(later, key=lambda one: one.time, default=None)


def _revert(project: Project, repo: Repo, applied: Applied, say: Say) -> list[str]:
    before, after = applied.before, applied.after
    if not (before and after):
        raise LoomError(f"run {applied.run} was applied by an earlier loom, which kept no way back")
    if not all(map(Pins(repo, project.folder).holds, (before, after))):
        raise LoomError("the files from before that apply are gone from the repository")
    with _writing(project, repo, say) as lock:
        now = _checkout(project, repo)
        merge = repo.rebase_tree(after.tree, before.tree, now.tree)
        if not merge.clean:
            raise LoomError(
                f"you have changed the same lines of {', '.join(merge.conflicts)} since; nothing was taken back",
                f"`{repo.store.command} diff {after.commit[:12]} {before.commit[:12]}` shows what an undo would do.",
            )
        if merge.tree == now.tree:
            raise LoomError(
                f"the checkout holds nothing of the apply of run {applied.run}, so nothing was taken back",
                "Switch to the branch that has it, or name an earlier apply with --run.",
            )
        if obstacle := checkout.obstacle(repo, now.tree, merge.tree):
            raise LoomError(f"{obstacle}; nothing was taken back", "Clear that and try again.")
        new_folders = {path for path in applied.modes if not os.path.lexists(repo.root / path)}
        checkout.write(repo, lock, now.tree, merge.tree, project.command("apply --undo"))
    changes = repo.differences(now.tree, merge.tree)
    for path in applied.modes:
        if (path in changes or path in new_folders) and not (repo.root / path).is_symlink():
            with suppress(FileNotFoundError):
                (repo.root / path).chmod(applied.modes[path])
    return list(changes)


def _delete_branch(repo: Repo, applied: Applied) -> list[str]:
    tip = repo.git.optional("rev-parse", "--quiet", "--verify", f"refs/heads/{applied.branch}")
    if tip and tip != applied.commit:
        raise LoomError(f"the last apply made the branch {applied.branch}, which has moved since; it is left as it is")
    if tip and repo.git.optional("branch", "-D", applied.branch) is None:
        raise LoomError(f"the last apply made the branch {applied.branch}, which is checked out; it is left as it is")
    return []


@contextmanager
def _writing(project: Project, repo: Repo, say: Say) -> Iterator[int]:
    """Takes the checkout's lock, and first puts back what an interrupted apply left."""
    undo_log = Undo(repo)
    (link := project.folder / "applying").unlink(missing_ok=True)
    link.symlink_to(undo_log.plan)  # for `loom status`, which does not open the repository
    with undo_log.locked() as lock:
        if undo_log.recover():
            say("An earlier apply was interrupted half-way, so your files were first put back as they were.")
        yield lock


def _checkout(project: Project, repo: Repo) -> Snapshot:
    return snapshot_checkout(repo, ignored_applied(project, repo))


def ignored_applied(project: Project, repo: Repo) -> list[str]:
    """Returns the files that applies have written although git ignores them. They count as part of the checkout."""
    if not (log := read_applied(project)):
        return []
    last = log[-1]
    if last.replies is None and last.base and last.result and Pins(repo, project.folder).holds(last.result):
        changes = repo.differences(last.base.tree, last.result.tree)  # version 1 did not record them
        return checkout.ignored_in_checkout(repo, [path for path, entry in changes.items() if entry.endswith("A")])
    return checkout.ignored_in_checkout(repo, list(last.ignored)) if last.started else list(last.ignored)


def replies_in(state: RunState, store: JobStore) -> list[str]:
    """Returns the agent jobs whose changes are in the run's result; for version 1, all that passed."""
    if state.end.replies is not None:
        return [job_id for job_id in state.end.replies if job_id in store.jobs]
    used = (store.jobs[job_id] for job_id in sorted(state.used) if job_id in store.jobs)
    return [one.id for job in used if has_passed(store, job) for one in store.conversation(job)]


def _tell_of_gaps(state: RunState, say: Say) -> None:
    if left := _left_out(state, state.children("")):
        say(f"This is without the stages that have not run: {', '.join(left[:10])}")
    failed = [name for name in state.names() if state.stages[name].failed]
    around = {container for name in failed for container in containers_of(name)}
    if state.status is not Status.SUCCEEDED and (failed := [name for name in failed if name not in around]):
        say(f"This is without the stages that failed: {some_of([state.items.shown(name) for name in failed], 10)}")
    if state.end.unchecked:
        say("Its stages passed their checks one by one; the merge of their changes has not passed them.")


def _tell_of_refs(repo: Repo, base: Snapshot, result: Snapshot, say: Say) -> None:
    """Names the branches and tags that stages made, moved or deleted in their own repositories."""
    if not (refs := {name: commit for name, commit in result.refs.items() if ref_in_words(name)}):
        return
    users, _ = read_refs(repo.user_git)
    differing = [(name, commit) for name, commit in refs.items() if users.get(name, "") != commit]
    for name, commit in differing[:SHOWN_FILES]:
        if not commit:
            say(f"A stage deleted {ref_in_words(name)}. Yours is left as it is.")
            continue
        mine = repo.committed_work(base, commit)
        holding = f", which holds uncommitted work of yours ({some_of(mine)})" if mine else ""
        take = f"git fetch {repo.store.shown} {shlex.quote(f'{commit}:{name}')}"
        say(f"A stage {'moved' if name in users else 'made'} {ref_in_words(name)}{holding}. To take it: {take}")
    if more := differing[SHOWN_FILES:]:
        say(f"Stages changed {len(more):,} more branches and tags.")


def _left_out(state: RunState, names: Iterable[str]) -> list[str]:
    return [name for name in names if state.stages[name].status == Status.PENDING]


def _writers(state: RunState) -> list[str]:
    stages = [(name, state.stages[name]) for name in state.children("")]
    return [name for name, stage in stages if stage.status == Status.SUCCEEDED and stage.result.change.paths]


def _command(project: Project, state: RunState) -> str:
    words = "apply" + f" --run {state.id}" * (state.id != project.current())
    return project.command(words + " --unfinished" * (state.status is not Status.SUCCEEDED))


def _named(state: RunState, paths: list[str]) -> str:
    return some_of(relative(state, paths), SHOWN_FILES)
