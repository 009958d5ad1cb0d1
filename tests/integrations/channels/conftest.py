import pytest

from tests.e2e.conftest import folder, project, tools  # noqa: F401
from tests.integrations.channels.servers import Lark, Slack


def _serving(kind):
    server = kind()
    yield server
    server.close()
    assert server.complaints == []


@pytest.fixture
def lark():
    yield from _serving(Lark)


@pytest.fixture
def slack():
    yield from _serving(Slack)


@pytest.fixture(params=[Lark, Slack])
def chat(request):
    yield from _serving(request.param)
