"""The parts that need no process."""

import json

import pytest

from loomfile.integrations.cursor_cloud import ADAPTER
from loomfile.integrations.cursor_cloud.api import from_response, private_url
from loomfile.integrations.cursor_cloud.secrets import refuse_secrets
from loomfile.integrations.cursor_cloud.source import https_url
from loomfile.model.errors import StageError
from loomfile.model.usage import Usage


@pytest.mark.parametrize(
    "address",
    [
        "git@host.invalid:team/app.git",
        "ssh://git@host.invalid:2222/team/app",
        "https://user:hunter2@HOST.invalid/team/app.git/",
        "host.invalid/team/app",
    ],
)
def test_a_remote_is_named_without_its_credentials(address):
    assert https_url(address) == "https://host.invalid/team/app"


@pytest.mark.parametrize("address", ["/srv/app.git", "../app", "file:///srv/app.git", "origin", "--upload-pack=x:y"])
def test_a_local_remote_has_no_url(address):
    assert https_url(address) is None


def test_plain_http_is_for_loopback_alone():
    assert all(map(private_url, ["https://host.invalid", "http://localhost:1", "http://[::1]:1"]))
    assert not any(map(private_url, ["http://host.invalid", "http://localhost@host.invalid", "localhost", "http://["]))


@pytest.mark.parametrize(
    ("status", "body", "reason", "words"),
    [
        (403, {"code": "role_forbidden", "message": "no"}, "auth", "admin"),
        (401, {"error": "Unauthorized", "message": "bad key"}, "auth", "bad key"),
        (400, {"error": {"code": "integration_not_connected", "helpUrl": "the-help"}}, "auth", "See the-help"),
        (422, {"error": "no access"}, "exit", "has access"),
        (504, "<html>", "server", "status page"),
    ],
)
def test_every_shape_of_error_is_read(status, body, reason, words):
    error = from_response(status, json.dumps(body).encode(), None)
    assert error.reason == reason
    assert words in str(error)


@pytest.mark.parametrize("token", ["crsr_" + "a" * 30, "AKIA" + "A" * 16, "xoxb-1" + "2" * 20, "sk-ant-" + "a" * 40])
def test_a_token_is_refused_and_not_repeated(token):
    with pytest.raises(StageError) as caught:
        refuse_secrets("its prompt", f"Use {token}.", {})
    assert token not in str(caught.value)


def test_commit_ids_and_long_names_are_no_secrets():
    refuse_secrets("its prompt", f"Revert {'3fa9c' * 8} on task-{'a' * 40}", {"MY_TOKEN": "on"})


@pytest.mark.parametrize(
    "settings",
    [
        {"flags": ["--ref"]},
        {"flags": ["main"]},
        {"flags": ["--auto-create-pr=no"]},
        {"flags": ["--work-on-current-branch"]},
        {"flags": ["--mode", "ask"]},
        {"flags": ["--auto-create-pr"], "permissions": "read-only"},
    ],
)
def test_objections(settings):
    assert [key for key, _ in ADAPTER.objections(settings)] == ["flags"]


def test_a_driver_that_gives_no_verdict_leaves_the_run_in_doubt():
    reader = ADAPTER.reader(Usage())
    assert reader.feed(b'{"type": "verd') == []
    reply = reader.finish(0, "")
    assert reply.failure
    assert reply.in_doubt
