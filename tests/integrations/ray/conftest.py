import textwrap

import pytest

from tests.e2e.project import Project, tools_folder, until
from tests.integrations.ray.nodes import Cluster
from tests.real_clis.conftest import model_requests  # noqa: F401  Importing it also refuses to run outside the lab.


class ClusterProject(Project):
    """The nodes cannot see its folders, but for $OUT and the fake agent's log."""

    def __init__(self, home, tools, shared):
        super().__init__(home, tools)
        self.outside = shared
        (home / "calls.jsonl").symlink_to(shared / "calls.jsonl")
        self.env |= {"OUT": str(shared), "FAKE_AGENT_CALLS": str(shared / "calls.jsonl"), **Cluster.settings}
        self.write(".git/info/exclude", "marks.env\n")
        self.write("marks.env", f"OUT={shared}\nFAKE_AGENT_CALLS={shared}/calls.jsonl\n")

    def pipeline(self, text, name="loom.yaml"):
        return super().pipeline(textwrap.dedent(text) + "env_file: marks.env\n", name)

    def mark(self, name):
        """What a stage has written to $OUT/name."""
        path = self.outside / name
        return until(lambda: path.exists() and path.read_text().strip(), name)


@pytest.fixture(scope="session")
def tools(tmp_path_factory):
    return tools_folder(tmp_path_factory.mktemp("tools") / "bin")


@pytest.fixture(scope="session")
def projects(tmp_path_factory):
    return tmp_path_factory.mktemp("projects").resolve()


@pytest.fixture(scope="session")
def _cluster(tmp_path_factory, tools, projects):
    cluster = Cluster(tmp_path_factory.mktemp("nodes").resolve(), tools, projects)
    try:
        cluster.start_head()
        for name in ("one", "two"):
            cluster.add(name, env={"NODES_OWN_TOKEN": f"only-{name}-knows-this"})
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def cluster(_cluster):
    """A head that takes no stage, and the workers `one` and `two`, with two CPUs each."""
    yield _cluster
    until(lambda: not _cluster.stages_at_work(), "the cluster to be left as it was found")
    if added := set(_cluster.nodes) - {"head", "one", "two"}:
        _cluster.remove(added)


@pytest.fixture
def alone(tmp_path, tools, projects):
    """A project with no RAY_ADDRESS."""
    project = ClusterProject(projects / tmp_path.name, tools, tmp_path.resolve())
    yield project
    project.close()


@pytest.fixture
def project(cluster, alone):
    alone.env["RAY_ADDRESS"] = cluster.address
    yield alone
    alone.close()
