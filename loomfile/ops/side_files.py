"""Looking for secrets in the files that stages made and that the run's result lacks, such as artifacts."""

from loomfile.model.secrets import MASK
from loomfile.state.journal import RunState
from loomfile.workspace.repo import SUBMODULE, Repo

LARGEST_GUESSABLE = 1 << 16  # a guess at a secret has to match all of its file


def secret_in_side_files(repo: Repo, state: RunState) -> bool:
    if not MASK.fingerprints:
        return False
    landed = repo.differences(state.base.tree, state.result.tree) if state.result else {}
    blobs: set[str] = set()
    for change in (stage.result.change for stage in state.stages.values()):
        blobs.update(change.after.artifacts[path].blob for path in change.artifacts if path in change.after.artifacts)
        if any(path not in landed for path in change.paths):
            entries = repo.differences(change.before.tree, change.after.tree).values()
            blobs.update(entry.split()[1] for entry in entries if entry[-1] != "D" and not entry.startswith(SUBMODULE))
    if not blobs:
        return False
    sizes = repo.git.output("cat-file", "--batch-check=%(objectsize)", stdin="\n".join(blobs).encode()).splitlines()
    small = [blob for blob, size in zip(blobs, sizes, strict=True) if size.isdigit() and int(size) <= LARGEST_GUESSABLE]
    return any(map(MASK.spans, repo.contents(small)))
