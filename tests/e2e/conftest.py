import pytest

from tests.e2e.project import Project, tools_folder


@pytest.fixture(scope="session")
def tools(tmp_path_factory):
    return tools_folder(tmp_path_factory.mktemp("tools") / "bin")


def _project(tmp_path, tools, git):
    made = Project(tmp_path.resolve(), tools, git=git)
    yield made
    made.close()


@pytest.fixture
def project(tmp_path, tools):
    """A git repository with one commit, so stages run in worktrees."""
    yield from _project(tmp_path, tools, git=True)


@pytest.fixture
def folder(tmp_path, tools):
    """A folder outside git, so stages run in place."""
    yield from _project(tmp_path, tools, git=False)


@pytest.fixture(params=["worktree", "in-place"])
def either(request, tmp_path, tools):
    yield from _project(tmp_path, tools, git=request.param == "worktree")
