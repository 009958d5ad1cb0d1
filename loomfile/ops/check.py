"""`loom check`: does the lock file record a successful run of this pipeline, whose result is this checkout?"""

from loomfile.ops.own_files import own_files
from loomfile.ops.target import Target
from loomfile.state.lockfile import read_lock
from loomfile.workspace.in_place import InPlace
from loomfile.workspace.repo import Repo
from loomfile.workspace.scan import with_files


def check(target: Target) -> str | None:
    """Returns why the lock file does not match the checkout, or None if it does."""
    pipeline, project = target.load(), target.open_project()
    lock, name = read_lock(project.lock_file), project.lock_file.name
    if lock is None:
        return f"there is no {name}"
    if not lock:
        return f"{name} is not a lock file; a merge may have left conflict markers in it"
    if lock.get("pipeline") != pipeline.digest:
        return f"the pipeline has changed since {name} was written"
    if lock.get("status") != "succeeded":
        return f"the run in {name} is {lock.get('status')}"
    repo = Repo.open(project.pipeline.parent)
    if repo.git_dir is None:
        project.create()
    workspace = InPlace(repo, project.folder, own_files(pipeline), writer=False)
    tree = workspace.checkout().tree
    # A stage may have added files that git ignores, which a look at the checkout passes over.
    written = {path for stage in lock.get("stages", {}).values() for path in stage.get("files", ())}
    trees = {tree, with_files(repo, tree, written)}
    digests = {digest(one) for one in trees for digest in (workspace.content_digest, workspace.version_1_digest)}
    if lock.get("result") in digests:
        return None
    if lock.get("base") in digests:
        return "the run's result has not been applied to this checkout"
    return f"the checkout is not the result of the run in {name}"
