import pytest

from tests.e2e.conftest import project, tools  # noqa: F401
from tests.integrations.cursor_cloud.service import KEY, Service


@pytest.fixture
def cloud(project):  # noqa: F811
    """The fake service, with the project's `origin` pushed to its bare repository."""
    service = Service(project.home, dict(project.env))
    with (project.home / ".gitconfig").open("a") as config:
        config.write(f'[url "{service.bare}"]\ninsteadOf = {service.repo}\n')
        config.write('[protocol]\nallow = never\n[protocol "file"]\nallow = always\n')
    project.git("init", "-q", "--bare", str(service.bare))
    project.git("remote", "add", "origin", service.repo)
    project.git("push", "-q", "origin", "main")
    project.env |= {"CURSOR_API_KEY": KEY, "LOOM_CURSOR_URL": f"http://{service.host}", "LOOM_CURSOR_POLL": "0.05"}
    yield service
    project.close()
    service.close()
