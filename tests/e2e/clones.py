"""A second CI job: another clone, at another path, with a home of its own."""

import shutil

from tests.e2e.project import Project


def clone_of(project, name="second", *options):
    """Shallow, unless `options` say otherwise."""
    other = Project(project.home / name, project.env["PATH"].rpartition(":")[2], git=False)
    shutil.rmtree(other.root)
    other.root = other.home / "elsewhere"
    project.git("clone", "-q", *(options or ["--depth=1"]), f"file://{project.root}", str(other.root))
    return other


def everything_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
