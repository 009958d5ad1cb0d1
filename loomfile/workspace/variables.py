"""The variables that would lead a stage out of its worktree, and what they are set to instead."""

import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path

from loomfile.model.digest import digest
from loomfile.workspace.pool_entry import PoolEntry

# A tool keeps its login or its temporary files there, wherever that is.
HOMES = re.compile(
    r"HOME|TMPDIR|XDG_\w+|(CODEX|GEMINI_CLI|COPILOT|KIMI_CODE|QWEN|CARGO|RUSTUP|GRADLE_USER)_HOME"
    r"|(CLAUDE|OPENCODE|CURSOR|GH)_CONFIG_DIR|PI_CODING_AGENT_DIR"
)
_UNCHANGED = re.compile(rf"{HOMES.pattern}|_|PWD|OLDPWD|LOOM_\w+|DIRENV_\w+|GIT_CEILING_DIRECTORIES")
_SEARCH_PATHS = re.compile(r"(|PYTHON|NODE_|CLASS|(DY)?LD_LIBRARY_)PATH|PERL5LIB|RUBYLIB")
_BUILD_FOLDERS = ("CARGO_TARGET_DIR", "CARGO_BUILD_TARGET_DIR")
_PYTHON_HOOK = str(Path(__file__).with_name("python_hook"))


def is_ci(env: Mapping[str, str]) -> bool:
    return env.get("CI", "").lower() not in ("", "0", "false")


def for_worktree(
    entry: PoolEntry,
    checkout: Path,
    inherited: Mapping[str, str],
    own: Mapping[str, str],
    is_tracked: Callable[[str], bool],
) -> dict[str, str]:
    """Returns the variables that a process gets on top of the inherited ones, given the pipeline's `own`."""
    env = dict(own)
    for name, value in {**inherited, **own}.items():
        if _leads_into(name, value, checkout):
            env[name] = _redirected(name, value, checkout, entry.root, is_tracked)
    shared = {
        name for name in ("COMPOSE_PROJECT_NAME", *_BUILD_FOLDERS) if own.get(name) in (None, inherited.get(name))
    }
    env |= {name: str(entry.build_folder) for name in _BUILD_FOLDERS if name in shared and inherited.get(name)}
    if "COMPOSE_PROJECT_NAME" in shared:
        env["COMPOSE_PROJECT_NAME"] = _compose_name(entry.root)
    python_path = env.get("PYTHONPATH", inherited.get("PYTHONPATH", ""))
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (_PYTHON_HOOK, python_path)))  # for editable installs
    return env | {"LOOM_CHECKOUT": str(checkout), "LOOM_WORKTREE": str(entry.root)}


@lru_cache(maxsize=1024)
def _leads_into(name: str, value: str, checkout: Path) -> bool:
    return not _UNCHANGED.fullmatch(name) and any(_within(checkout, path) for path in value.split(os.pathsep))


def _within(checkout: Path, path: str) -> str | None:
    """Returns an absolute path from the top of the checkout, or None if it leads elsewhere."""
    if not path.startswith("/"):
        return None
    real = Path(os.path.realpath(path))
    return str(real.relative_to(checkout)) if real.is_relative_to(checkout) else None


def _redirected(name: str, value: str, checkout: Path, root: Path, is_tracked: Callable[[str], bool]) -> str:
    paths = []
    for path in value.split(os.pathsep):
        inside = _within(checkout, path)
        if inside is None:
            paths.append(path)
        elif inside == "." or is_tracked(inside):
            paths.append(str(root / inside) + "/" * path.endswith("/"))
        elif _SEARCH_PATHS.fullmatch(name):  # an ignored folder, which `setup` or the stage may build here too
            paths += [str(root / inside), path]
        else:
            paths.append(path)
    return os.pathsep.join(paths)


@lru_cache(maxsize=256)
def _compose_name(root: Path) -> str:
    return f"loom-{re.sub(r'[^a-z0-9_-]', '', root.name.lower())[:30]}-{digest(str(root))[:8]}"
