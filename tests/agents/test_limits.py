"""How refusals are sorted, and when a limit resets. The wordings are those in the CLIs' own programs."""

import time
from datetime import UTC, datetime

import pytest

from loomfile.agents.resets import reset_time
from loomfile.agents.stream import classify
from loomfile.model.status import Reason

NOW = datetime(2027, 1, 4, 17, 22, 30, tzinfo=UTC).timestamp()
WORDINGS = {
    Reason.QUOTA: [
        "You hit your spend cap set by the owner of your workspace. Ask an owner to increase your spend cap",
        "Your workspace is out of credits. Add credits to continue.",
        "You've hit your 5-hour limit · resets 7:22pm (UTC)",
        "You've hit your channel's monthly spend limit",
        "You're out of extra usage",
        "Your org is out of usage · contact your admin",
        "Your seat type doesn't include usage credits",
        "Your usage allocation has been disabled by your admin",
        "You have exhausted your capacity on this model.",
        "You've reached your weekly rate limit.",
        "Free usage exceeded, subscribe to Go",
    ],
    Reason.AUTH: [
        "Your access token could not be refreshed because your refresh token was already used.",
        "To use Codex with your ChatGPT plan, upgrade to Plus",
        "OAuth token revoked. Set CLAUDE_CODE_OAUTH_TOKEN to a new token",
        "AWS credentials expired or invalid",
        "Your organization has been disabled.",
        "Please re-authenticate with Coding Plan.",
    ],
    Reason.EXIT: [
        "Reached maximum budget ($0.5)",
        "OS file watch limit reached.",
        "Agent stopped: time limit reached.",
    ],
}


@pytest.mark.parametrize(("reason", "words"), [(reason, words) for reason in WORDINGS for words in WORDINGS[reason]])
def test_a_refusal_is_sorted_by_its_words(reason, words):
    assert classify(words) is reason


@pytest.fixture
def in_tokyo(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("words", "minutes"),
    [
        ("You've hit your usage limit. Try again at 2:22 AM.", 0.5),
        ("or try again at 12:00 PM.", 578.5),
        ("or try again at Jan 7th, 2027 12:55 AM.", 2793.5),
        ("You've hit your limit · resets 1pm (UTC)", 1178.5),
        ("You've hit your weekly limit · resets Jan 5, 5:21pm (UTC)", 1439.5),
        ("Your quota will reset after 2h0m30s.", 120.5),
        ("Usage limit reached. It will reset in 1 day 2 hours.", 1560),
        ("You have hit your ChatGPT usage limit (plus plan). Try again in ~45 min.", 45),
        ("Rate limit reached. Please try again in 2s.", None),
        ("try again at Feb 31st, 2027 1:00 AM", None),
        ("resets 1pm (No/Where)", None),
    ],
)
def test_the_time_at_which_a_limit_resets(in_tokyo, words, minutes):
    assert reset_time(words, NOW) == (minutes and NOW + minutes * 60)
