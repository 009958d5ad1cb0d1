"""Finding a folder's files on a remote, in the less usual repositories."""

import os
from unittest import mock

import pytest

from loomfile.model.errors import StageError
from loomfile.workspace.remotes import Remote


@pytest.fixture
def remote(project, cloud):
    with mock.patch.dict(os.environ, project.env, clear=True):
        yield lambda folder=project.root: Remote(folder, "origin", ())


def test_a_tag_or_a_pushed_commit_can_be_the_start(project, remote):
    pushed = project.git("rev-parse", "HEAD")
    project.git("tag", "-am", "first", "v1")
    project.git("push", "-q", "origin", "v1")
    project.commit()
    assert remote().start_at("v1") == (pushed, "v1", [])
    assert remote().start_at(pushed) == (pushed, pushed, [])
    assert remote().start_at(project.git("rev-parse", "HEAD")) is None
    assert remote().start_at("absent") is None


def test_an_empty_remote_has_no_start(project, cloud, remote):
    project.git("--git-dir", str(cloud.bare), "update-ref", "-d", "refs/heads/main")
    assert remote().closest_start() is None


def test_a_shallow_clone_takes_changes_beside_its_own_and_refuses_a_conflict(project, cloud, remote):
    project.commit()
    project.git("push", "-q", "origin", "main")
    clone = project.home / "clone"
    project.git("clone", "-q", "--depth=1", f"file://{cloud.bare}", str(clone))
    project.write("README.md", "theirs\n")
    project.write("loom.lock", "theirs\n")
    project.commit()
    project.git("push", "-q", "origin", "main:work")
    base, tip = remote(clone).closest_start().commit, remote(clone).fetch_branch("work")

    (clone / "README.md").write_text("ours\n")
    with pytest.raises(StageError, match="README"):
        remote(clone).apply_changes(base, tip)
    (clone / "README.md").write_text("hello\n")
    (clone / "notes").write_text("ours\n")
    assert remote(clone).base_of(tip) == base
    assert remote(clone).apply_changes(base, tip) == ["README.md"]
    assert {path.name for path in clone.iterdir()} == {".git", "README.md", "notes"}
