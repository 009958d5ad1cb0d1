"""Which repository a cloud agent gets, and the pushed commit that it starts from."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from loomfile.integrations.cursor_cloud.request import CloudRequest, Options
from loomfile.model.errors import StageError
from loomfile.model.status import Reason
from loomfile.workspace.remotes import Remote, Start, is_repository, remote_urls

REPOS_VARIABLE = "LOOM_CURSOR_REPOS"
_HOST = r"(?P<host>\w[\w.-]*)"
_ADDRESSES = (
    rf"(?:ssh|git)://(?:[^/]*@)?{_HOST}(?::\d+)?/(?P<path>.+)",
    r"https?://(?:[^/]*@)?(?P<host>\w[\w.-]*(?::\d+)?)/(?P<path>.+)",
    r"(?P<host>\w[\w-]*\.[\w.-]+(?::\d+)?)/(?P<path>.+)",  # as the API reports one
    rf"(?:[^/]*@)?{_HOST}:(?!/[/])(?P<path>.+)",
)
_PULL_REQUEST = re.compile(r"(.+?)/(?:-/)?(pull|merge_requests)/(\d+)/?")
_MOST_NAMED = 10


class CloudRepo(NamedTuple):
    url: str  # https, and without the credentials that a remote's URL may hold
    remote: Remote


def https_url(address: str) -> str | None:
    """Returns a git address as an https URL, or None for a path on this machine."""
    for pattern in _ADDRESSES:
        if found := re.fullmatch(pattern, address):
            return f"https://{found['host'].lower()}/{found['path'].strip('/').removesuffix('.git')}"
    return None


def same_repository(one: str, other: str) -> bool:
    url = https_url(one)
    return url is not None and url.lower() == (https_url(other) or "").lower()


def choose(request: CloudRequest, options: Options, env: Mapping[str, str]) -> CloudRepo:
    """Returns the repository for the agent. Raises StageError unless it is a remote, or is listed as allowed."""
    root = Path(request.root)
    remotes = remote_urls(root) if is_repository(root) else None
    if remotes is None:
        raise _workspace_error(
            "a cloud agent works on a git repository, and this folder is in none", "Choose a local `cli`."
        )
    wanted = options.repo or (next(iter(remotes)) if len(remotes) == 1 else "origin")
    url = https_url(remotes.get(wanted, wanted))
    if url is None:
        state = "is not on a host that Cursor can reach" if wanted in remotes else "does not exist"
        raise _workspace_error(
            f"the remote `{wanted}` {state}", "Push to a hosted one, and name it with `flags: {repo: NAME}`."
        )
    own = [wanted] if wanted in remotes else [name for name, other in remotes.items() if same_repository(url, other)]
    # The flag may be a template that an agent filled in, so it cannot vouch for itself.
    listed = [one for one in env.get(REPOS_VARIABLE, "").replace(",", " ").split() if same_repository(url, one)]
    if not own and not listed:
        raise StageError(
            Reason.DENIED,
            f"nothing was sent, because {url} is not one of this repository's remotes",
            f"Add it with `git remote add`, or list it in {REPOS_VARIABLE}.",
        )
    if own:
        source = own[0]
    elif listed[0].startswith(("ssh://", "git@")):
        source = listed[0]
    else:
        source = url
    return CloudRepo(url, Remote(root, source, request.own_files))


def pushed_start(source: CloudRepo, options: Options) -> Start:
    """Returns the commit on the remote whose files are the stage's. Raises StageError if there is none."""
    ref = _ref_of_pull_request(source, options.pr_url) if options.pr_url else options.ref
    start = source.remote.start_at(ref) if ref else source.remote.closest_start()
    if start is None:
        raise _workspace_error(f"{source.url} has no {ref or 'branch'}", "Push it, then run `loom up` again.")
    if paths := start.differing:
        more = f" and {len(paths) - _MOST_NAMED} more" if paths[_MOST_NAMED:] else ""
        raise _workspace_error(
            f"a cloud agent sees only what is pushed, and these files differ from {start.name} "
            f"on {source.url}: {', '.join(paths[:_MOST_NAMED])}{more}",
            "Commit and push them, then run `loom up` again. If an earlier stage made them, "
            "push them in a stage between, or give this stage a local `cli`.",
        )
    return start


def _ref_of_pull_request(source: CloudRepo, url: str) -> str:
    found = _PULL_REQUEST.fullmatch(url)
    if not found or not same_repository(found[1], source.url):
        raise _workspace_error(f"{url} is not a pull request of {source.url}", "Correct `pr_url`, or name its `repo`.")
    return f"refs/{found[2].replace('_', '-')}/{found[3]}/head"


def _workspace_error(message: str, hint: str) -> StageError:
    return StageError(Reason.WORKSPACE, message, hint)
