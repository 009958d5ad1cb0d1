"""The view at a terminal, read off a real pty through a terminal emulator."""

import signal

import pexpect
import pyte

from tests.e2e.project import LOOM, PATIENCE, until


class Terminal:
    def __init__(self, project, *arguments, **env):
        self.screen = pyte.HistoryScreen(80, 24)
        self.raw = b""
        self._stream = pyte.ByteStream(self.screen)
        env = project.env | {"TERM": "xterm-256color"} | env
        self.process = pexpect.spawn(LOOM, list(arguments), cwd=project.root, env=env, dimensions=(24, 80))

    def _read(self):
        try:
            while True:
                data = self.process.read_nonblocking(65536, timeout=0.02)
                self.raw += data
                self._stream.feed(data)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False

    def row(self, *words):
        def find():
            self._read()
            return next((row for row in self.screen.display if all(word in row for word in words)), None)

        return until(find, f"a row with {words}")

    def finish(self):
        until(lambda: not self._read(), "the end")
        self.process.expect(pexpect.EOF, timeout=PATIENCE)
        return self.process.wait()


def test_stages_show_what_they_are_doing_and_an_approval_is_asked_in_place(project):
    project.pipeline("""
        clis: {fake: {command: [fake-agent, "{{ model }}"]}}
        stages:
          build:
            cli: fake
            model: big
            prompt: |
              [[2:sh:printf 'editing \\033[2J\\033]0;title\\007[red]app.py\\n'; touch app.py]]
              [[2:sh:until [ -e $OUT/go ]; do sleep 0.02; done]] [[1:say:first]]
            verify: test -e app.py
          ship: {needs: build, approve: Ship it?}
          last: {needs: ship, run: echo shipped}
    """)
    terminal = Terminal(project, "up")
    terminal.row("build", "running", "fake big", "round 2: editing [red]app.py")
    terminal.row("last", "pending")
    terminal.row("sending it back")
    (project.outside / "go").touch()
    terminal.row("[y]es")
    terminal.process.sendline("d")
    terminal.row("diff --git a/app.py")
    terminal.process.sendline("y")
    assert terminal.finish() == 0
    terminal.row("✓", "ship", "by tester")
    terminal.row("shipped")
    assert terminal.screen.title == ""
    assert b"\x1b[2J" not in terminal.raw
    assert not terminal.screen.cursor.hidden


def test_two_hundred_stages_fit_the_screen_and_a_fan_out_is_a_bar(folder):
    many = "".join(f"  s{number}: {{run: 'true'}}\n" for number in range(200))
    hold = "test {{ item }} != 3; while [ {{ item }} = 7 -a ! -e $OUT/go ]; do sleep 0.02; done"
    folder.pipeline(f"stages:\n{many}  each: {{for_each: range(40), run: '{hold}'}}\n")
    terminal = Terminal(folder, "up", NO_COLOR="1")
    terminal.row("each", "━", "39/40, 1 failed")
    terminal.row("each[3]", "failed")
    terminal.row("each[7]", "running")
    terminal.row("and 18", "succeeded")

    attached = Terminal(folder, "attach")
    attached.row("each[7]", "running")
    attached.process.sendintr()
    assert attached.finish() == 130
    assert not attached.screen.cursor.hidden

    # A typed Ctrl-C would make the pty drop what has not been read yet, and with it half a redraw.
    terminal.process.kill(signal.SIGINT)
    assert terminal.finish() == 130
    assert not terminal.screen.history.top or len(terminal.screen.history.top) < 10
    assert {cell.fg for row in terminal.screen.buffer.values() for cell in row.values()} == {"default"}


def test_plain_lines_can_be_had_at_a_terminal(project):
    project.pipeline("stages: {talk: {run: echo one; echo two >&2}}")
    terminal = Terminal(project, "up", "--plain")
    assert terminal.finish() == 0
    terminal.row("talk | two")


def test_attach_asks_in_place_and_gives_way_to_an_answer_from_elsewhere(project):
    project.pipeline("""
        stages:
          first: {approve: One?, choices: [a b, c]}
          second: {needs: first, approve: Two?}
          last: {needs: second, run: "echo {{ stages.first.outputs.choice }}"}
    """)
    assert "  loom approve first --choice 'a b'\n  loom approve first --choice c\n" in project.loom("up", code=3).stderr
    engine = project.start("up", "--wait")
    until(lambda: "waiting for a person" in engine.log.read_text())
    leaving = Terminal(project, "attach")
    leaving.row("a b / c")
    leaving.process.sendintr()
    assert leaving.finish() == 130
    leaving.row("Detached; the run goes on")

    terminal = Terminal(project, "attach")
    terminal.row("a b / c")
    project.loom("approve", "--choice", "a b")
    terminal.row("[y]es")
    terminal.process.sendline("y")
    assert (terminal.finish(), engine.wait()) == (0, 0)
    assert project.json("show")["text"] == "a b"
