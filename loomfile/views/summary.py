"""What a command prints last: the command to type next, the final handoffs, or what was applied."""

from collections.abc import Sequence

from loomfile.model.status import Status
from loomfile.state.applied import Applied
from loomfile.state.journal import RunState
from loomfile.state.project import Project
from loomfile.views.console import emit, say
from loomfile.views.text import count

SHOWN_ASKS = 5


def next_steps(project: Project, state: RunState, *, applying: bool) -> None:
    left = [name for name in state.children("") if state.stages[name].status == Status.PENDING]
    if left and state.status is Status.SUCCEEDED:
        say(f"Not current: {', '.join(left[:10])}{', ...' * (len(left) > 10)}. `{project.command('up')}` runs them.")
    if asks := list(state.open_asks.values()):
        from loomfile.views.approvals import describe, how_to_answer

        for ask in asks[:SHOWN_ASKS]:
            say(f"\n{describe(project, ask, state.items)}\n{how_to_answer(project, ask, state.items)}")
        if more := asks[SHOWN_ASKS:]:
            say(f"\n{count(len(more), 'more approval')} waiting: see `{project.command('status')}`.")
        say(f"Then go on with `{project.command(state.resume_command)}`.")
    elif state.status is not Status.SUCCEEDED:
        again = project.command("up --replace" if state.invocation.replaces else "up")
        say(f"`{again}` continues it; finished work is kept.")
    elif not state.invocation.in_place and state.result and state.result.tree != state.origin.tree and not applying:
        take = "" if project.rehearsal else f", and take them with `{project.command('apply')}`"
        untouched = "Your checkout is untouched. " if state.end.untouched else ""
        say(f"{untouched}See the changes with `{project.command('diff')}`{take}.")


def handoffs(project: Project, state: RunState, names: Sequence[str]) -> None:
    told = [(name, text) for name in map(state.stored_name, names) if (text := state.handoff_of(name))]
    for number, (name, text) in enumerate(told):
        if told[1:]:
            emit([b"\n" * bool(number), f"## {state.items.shown(name)}\n\n".encode()])
        emit(project.blobs.chunks(text))
        emit([b"\n"])


def applied(paths: Sequence[str], branch: str | None = None, *, whole: bool = True) -> None:
    if not paths:
        say(
            "There is nothing to apply: the checkout has it all."
            if whole and not branch
            else "There is nothing to apply."
        )
    elif branch:
        say(f"Committed {count(len(paths), 'changed file')} to the new branch {branch}.")
    else:
        say(f"Applied {count(len(paths), 'changed file')} to the checkout, uncommitted.")


def undone(apply: Applied, paths: Sequence[str]) -> None:
    if apply.branch:
        say(f"Took back the apply of run {apply.run}: deleted the branch {apply.branch}, at {apply.commit[:12]}.")
    else:
        say(f"Took back the apply of run {apply.run}: {count(len(paths), 'file')} changed in the checkout.")
