"""Downloads the agent's artifacts that match the stage's globs."""

import os
from itertools import count
from pathlib import Path, PurePosixPath

import httpx

from loomfile.integrations.cursor_cloud.api import ApiError, is_loopback, private_url
from loomfile.integrations.cursor_cloud.request import say
from loomfile.integrations.cursor_cloud.runs import CloudRun
from loomfile.workspace.globs import globs


def download(run: CloudRun, patterns: list[str], root: Path, cwd: Path) -> None:
    """Downloads the matching artifacts. Each keeps its path, from the stage's folder or else from the top."""
    wanted, root, matched = globs(tuple(patterns), ""), root.resolve(), False
    for item in run.api.get(f"{run.agent_path}/artifacts").each("items"):
        path = item.text("path")
        if not _is_plain(path):
            say(f"refused the artifact {path!r}: its path leads outside the stage's files")
            continue
        targets = (folder / path for folder in (cwd.resolve(), root))
        if target := next(
            (candidate for candidate in targets if candidate.relative_to(root).as_posix() in wanted), None
        ):
            matched = True
            if target.parent.resolve() == target.parent:
                _save(run, path, target)
                say(f"downloaded {path}")
            else:
                say(f"refused the artifact {path!r}: its path leads through a symbolic link")
    if not matched:
        say("none of the agent's artifacts matches `artifacts`; their paths start with artifacts/")


def _is_plain(path: str) -> bool:
    parts = PurePosixPath(path.lower()).parts
    return bool(parts) and path.isprintable() and path[0] != "/" and {"..", ".git", ".loom"}.isdisjoint(parts)


def _save(run: CloudRun, path: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    part = target.with_name(f".loom-{os.getpid()}.part")
    for attempt in count(1):
        url = private_url(run.api.get(f"{run.agent_path}/artifacts/download", path=path).text("url"))
        if url is None or (is_loopback(url) and not run.api.local):
            raise ApiError(f"Cursor gave no https address for {path}")
        try:
            _fetch(url, part)
            part.replace(target)  # replaces a symbolic link, where writing would follow it
            return
        except httpx.HTTPError as error:
            # The error's own words hold the presigned URL, which is a credential.
            why = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else type(error).__name__
            run.api.wait_to_retry(ApiError(f"{path} could not be downloaded ({why})"), attempt)
        finally:
            part.unlink(missing_ok=True)


def _fetch(url: httpx.URL, file: Path) -> None:
    """Downloads a URL without the API's client, which would send the key to this other host."""
    with httpx.stream("GET", url, timeout=60, trust_env=not is_loopback(url)) as response, file.open("xb") as out:
        out.writelines(response.raise_for_status().iter_bytes())
