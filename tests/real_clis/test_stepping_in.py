"""`loom revise` reaches each real CLI's conversation, and `loom chat` opens it at a terminal."""

import os
import re
import time

import pytest

from tests.e2e.project import PATIENCE
from tests.e2e.test_live_view import Terminal
from tests.real_clis.conftest import CLIS

YES_IS_CHOSEN = {"claude": "\u276f Yes, I trust", "codex": "\u203a 1. Trust"}
READY = {"claude": r"shift\+tab to cycle", "codex": "Worked for"}
QUIT = {"claude": "/exit", "codex": "/quit"}
CHATS = pytest.mark.parametrize("cli", list(QUIT))


@pytest.mark.parametrize("cli", CLIS)
def test_revise_reaches_the_same_conversation(project, stage, model_requests):
    stage("watchword-task [[write:a.txt:x]]")
    project.loom("up")
    project.loom("revise", "it", "-m", "watchword-message [[write:b.txt:x]] [[say:Revised.]]")

    last = model_requests()[-1]
    assert set(last["told"]) == {"watchword-task", "watchword-message"} and "watchword-task" not in last["prompt"]
    assert project.show("it")["text"] == "Revised."
    assert project.json("diff")["files"] == ["a.txt", "b.txt"]


class Chat(Terminal):
    """`loom chat it`, past the CLI's question whether to trust the folder."""

    def __init__(self, project, cli):
        super().__init__(project, "chat", "it", "--plain")
        self.cli = cli
        self.screen.write_process_input = self.process.send  # Codex asks where the cursor is
        self.wait_for("Trust this folder")
        self.press("\x1b[B", YES_IS_CHOSEN[cli])
        self.press("\r", READY[cli])

    def shown(self):
        self._read()
        return "\n".join(self.screen.display)

    def shows(self, pattern, seconds):
        deadline = time.monotonic() + seconds
        while not (found := re.search(pattern, self.shown(), re.M | re.S)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return bool(found)

    def wait_for(self, pattern):
        assert self.shows(pattern, PATIENCE), self.shown()

    def press(self, key, pattern):
        """Presses a key until the screen matches, since a dialog takes no keys in its first moments."""
        for _ in range(PATIENCE // 2):
            if self.shows(pattern, 2):
                return
            self.process.send(key)
        pytest.fail(self.shown())

    def enter(self, text):
        self.process.send(f"\x1b[200~{text}\x1b[201~")  # as a paste, or the Enter after it may be taken for part of one
        self.wait_for(re.escape(text[:20]))
        self.process.send("\r")

    def ask(self, text):
        """Sends a message, and waits for the end of the turn."""
        self.enter(f"{text} [[say:Chatted.]]")
        self.wait_for(r"\A(?!.*esc to interrupt).*^\W+Chatted\.\s*$")

    def leave(self):
        self.enter(QUIT[self.cli])
        assert self.finish() == 0, self.shown()


@pytest.fixture
def used_before(users_home):
    """Claude has been through its first-run questions."""
    approved = {"approved": [os.environ["ANTHROPIC_API_KEY"]]}
    users_home(".claude.json", {"hasCompletedOnboarding": True, "customApiKeyResponses": approved})


@CHATS
@pytest.mark.usefixtures("used_before")
def test_a_chat_becomes_the_result_and_the_conversation_goes_on_from_it(project, stage, cli, model_requests):
    flags = {"claude": {"max_turns": 9}, "codex": ["--color", "never"]}[cli]  # meant for a headless call
    after = {"after": {"needs": "it", "run": "echo {{ stages.it.text }} *.txt"}}
    stage("watchword-task [[write:a.txt:x]]", after, flags=flags, verify="test -e a.txt")
    project.loom("up")

    chat = Chat(project, cli)
    chat.ask(f"watchword-chat [[shell:touch b.txt {project.root}/stray]]")
    chat.leave()
    assert project.show("after")["text"] == "Chatted. a.txt b.txt"
    assert not (project.root / "stray").exists()
    # Codex makes one more request of its own, and does not report it.
    assert project.show("it")["usage"]["output_tokens"] == 20 * 4

    project.loom("revise", "it", "-m", "watchword-message")
    assert set(model_requests()[-1]["told"]) == {"watchword-task", "watchword-chat", "watchword-message"}
    assert project.show("it")["usage"]["output_tokens"] == 20 * 5


@CHATS
@pytest.mark.usefixtures("used_before")
def test_a_read_only_stage_stays_so_in_a_chat(project, stage, cli):
    stage("Look.", writes=[])
    project.loom("up")
    chat = Chat(project, cli)
    chat.ask("Change it. [[write:a.txt:x]]")
    chat.leave()
    assert (project.show("it")["text"], project.show("it")["files"]) == ("Chatted.", [])
