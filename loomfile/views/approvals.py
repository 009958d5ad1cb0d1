"""Showing an approval, and taking its answer at a terminal."""

import os
import shlex
import sys
import termios

from loomfile.model.digest import decode
from loomfile.model.items import ItemNames
from loomfile.state.answers import Answer, leave_answer, read_answer, this_user
from loomfile.state.events import Asked
from loomfile.state.journal import RunState
from loomfile.state.project import Project
from loomfile.views.console import paint, say, tell
from loomfile.views.progress import Progress
from loomfile.views.text import committed_warning, indented, inert
from loomfile.workspace.repo import Repo

SHOWN_HANDOFF = 16 * 1024


def _diff(project: Project, ask: Asked, *options: str) -> str:
    assert ask.trees
    return decode(Repo.open(project.pipeline.parent).diff_to_show(*ask.trees, *options)).rstrip()


def describe(project: Project, ask: Asked, items: ItemNames) -> str:
    if ask.from_inside:
        return f"{items.shown(ask.stage)} asks: {ask.question}"
    sections = [
        f"From {items.shown(h.stage)}:\n{indented(project.blobs.cut(h.text, SHOWN_HANDOFF))}"
        for h in ask.handoffs or ()
    ]
    if stat := _diff(project, ask, "--stat=78", "--stat-count=30"):
        whole = project.command(f"diff {items.argument(ask.stage)}")
        sections.append(f"Changes so far (in full: {whole}):\n{indented(stat)}")
    else:
        sections.append("No file has changed so far.")
    if warning := committed_warning(ask.committed):
        sections[-1] += f"\n{warning}"
    if ask.folder:
        sections[-1] += f"\nTry it in {ask.folder}\nWhat you change or add there is kept."
    return "\n\n".join([*sections, f"{items.shown(ask.stage)} asks: {ask.question.strip()}"])


def how_to_answer(project: Project, ask: Asked, items: ItemNames) -> str:
    """Returns a command line for each possible answer, safe to paste."""
    name = items.argument(ask.stage)
    plain_yes = f"approve {name}" + (" -m 'your answer'" if ask.from_inside else "")
    yeses = [f"approve {name} --choice {shlex.quote(choice)}" for choice in ask.choices] or [plain_yes]
    no = f"reject {name}" + (" -m 'what to change'" if ask.revise else "")
    return "\n".join(f"  {project.command(words)}" for words in (*yeses, no))


class TerminalAsker:
    def __init__(self, project: Project, progress: Progress) -> None:
        self._project = project
        self._progress = progress
        self._offered: set[str] = set()

    def offer_open_asks(self, state: RunState) -> None:
        """Asks the first open question that this terminal has not asked yet. For `loom attach`."""
        import trio

        async def race(ask: Asked) -> None:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(until_moot, ask, nursery.cancel_scope)
                answer = await self(ask)
                if answer and not leave_answer(self._project, state.id, ask.id, answer):
                    say("Someone else answered first.")
                nursery.cancel_scope.cancel()

        async def until_moot(ask: Asked, asking: trio.CancelScope) -> None:
            while self._project.is_live() and not read_answer(self._project, state.id, ask.id):
                await trio.sleep(0.2)
            asking.cancel()

        for ask in list(state.open_asks.values()):
            if ask.id not in self._offered and not read_answer(self._project, state.id, ask.id):
                self._offered.add(ask.id)
                try:
                    trio.run(race, ask)
                except* KeyboardInterrupt:
                    raise KeyboardInterrupt from None
                return  # what the others show may have changed meanwhile

    async def __call__(self, ask: Asked) -> Answer | None:
        """Asks the question, and returns the answer or None for later. Only an explicit yes or a choice is a yes."""
        choices = {choice.lower(): choice for choice in ask.choices}
        yes = " / ".join(ask.choices) or "[y]es"
        with self._progress.paused():
            # What was typed before the question appeared was not an answer to it.
            termios.tcflush(sys.stdin, termios.TCIFLUSH)
            say(f"\n{describe(self._project, ask, self._progress.items)}")
            if ask.from_inside and not choices:
                typed = await _read("Your answer (`no` refuses; nothing leaves it for later)")
                return Answer(typed.lower() != "no", typed * (typed.lower() != "no"), by=this_user()) if typed else None
            while (typed := await _read(f"{yes} / [n]o{' / [d]iff' * bool(ask.trees)} / [l]ater")) is not None:
                word, _, message = typed.partition(" ")
                if typed.lower() in choices:
                    return Answer(True, "", choices[typed.lower()], this_user())
                if word.lower() in choices:
                    return Answer(True, message.strip(), choices[word.lower()], this_user())
                if typed.lower() in ("y", "yes") and not choices:
                    return Answer(True, by=this_user())
                if word.lower() in ("n", "no"):
                    return await _rejection(ask, message.strip())
                if typed.lower() in ("d", "diff") and ask.trees:
                    say(_diff(self._project, ask, "-p") or "No file has changed so far.")
                elif typed.lower() in ("l", "later"):
                    break
                elif typed:
                    say(f"That is none of the answers. To pass, type only: {' or '.join(ask.choices) or 'y'}")
        return None


async def _rejection(ask: Asked, message: str) -> Answer | None:
    if ask.revise and not message:
        typed = await _read(f"What should {ask.revise} change? (nothing rejects it for good)")
        if typed is None:
            return None
        message = typed
    return Answer(False, message, by=this_user())


async def _read(prompt: str) -> str | None:
    import trio

    sys.stderr.write(paint(f"{inert(prompt)}: ", None, bold=True))
    sys.stderr.flush()
    typed = b""
    try:
        await trio.lowlevel.wait_readable(sys.stdin)
        typed = os.read(sys.stdin.fileno(), 65536)
    finally:
        if not typed:
            tell()
    return typed.decode(errors="replace").strip() if typed else None
