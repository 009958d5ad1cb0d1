"""The installed dependencies and env files that git ignores in the checkout, and the commands that make them."""

import posixpath
import re
from collections.abc import Iterable

from loomfile.workspace.repo import Repo

_FOLDER = re.compile(r"(?:.*?/)??(?:node_modules|bower_components|\.?venv|vendor|\.bundle|Pods|\.terraform)(?=/|$)")
_ENV_FILE = re.compile(r"(^|/)(\.env(\.[^/]+|rc)?|[^/]+\.env|\.dev\.vars)$")
_PYTHON_INSTALLS = {
    "uv.lock": "uv sync --frozen",
    "poetry.lock": "POETRY_VIRTUALENVS_IN_PROJECT=true poetry install",
    "requirements.txt": "python3 -m venv {folder} && {folder}/bin/pip install -r requirements.txt",
    "pyproject.toml": "python3 -m venv {folder} && {folder}/bin/pip install -e .",
}
# For each folder: a file beside it, and the command that makes the folder from that file.
_INSTALLS = {
    "node_modules": {
        "pnpm-lock.yaml": "pnpm install --frozen-lockfile",
        "yarn.lock": "yarn install --frozen-lockfile",
        "bun.lock": "bun install --frozen-lockfile",
        "package-lock.json": "npm ci",
        "package.json": "npm install --no-package-lock",
    },
    ".venv": _PYTHON_INSTALLS,
    "venv": _PYTHON_INSTALLS,
    "vendor": {"composer.json": "composer install", "go.mod": "go mod vendor"},
    "Pods": {"Podfile": "pod install"},
}


def dependencies_among(repo: Repo, ignored: Iterable[str]) -> list[str]:
    """Returns the dependency folders, each ending in `/`, and the env files among the checkout's ignored paths."""
    found = []
    for path in ignored:
        # A virtual environment may ignore its own content, and git then lists what is inside it.
        if folder := _FOLDER.match(path):
            if path.rstrip("/") == folder[0] or (repo.root / folder[0] / ".gitignore").exists():
                found.append(f"{folder[0]}/")
        elif _ENV_FILE.search(path):
            found.append(path)
    return list(dict.fromkeys(found))


def install_command(repo: Repo, folder: str) -> str | None:
    """Returns a command that makes the dependency folder when it is run beside it, if one is known."""
    parent, name = posixpath.split(folder.rstrip("/"))
    known = _INSTALLS.get(name, {})
    return next((known[file].format(folder=name) for file in known if (repo.root / parent / file).exists()), None)
