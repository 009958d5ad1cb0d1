"""Makes folders read-only to a process: with bubblewrap on Linux, and Seatbelt on macOS.

It guards against accidents. The process keeps its user, its network and every other folder.
"""

import os
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from loomfile.executors.machine import ask
from loomfile.workspace.variables import HOMES

SEATBELT = "/usr/bin/sandbox-exec"
INSTALL = "Install it, as with `sudo apt install bubblewrap`"
ALLOW_NAMESPACES = (
    "It needs user namespaces: on Ubuntu, run `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`; "
    "in Docker, add `--security-opt seccomp=unconfined --security-opt apparmor=unconfined`"
)


def can_hold_a_sandbox() -> bool:
    """Whether a process under the guard can start a sandbox of its own."""
    return sys.platform != "darwin"


def prefix(folders: Mapping[Path, bool], env: Mapping[str, str]) -> list[str]:
    """Returns the words to put before a command. `folders` says which are writable; the innermost one counts."""
    rules = sorted(folders.items())
    if sys.platform == "darwin":
        profile = "".join(
            f'({"allow" if writable else "deny"} file-write* (subpath (param "F{number}")))'
            for number, (_, writable) in enumerate(rules)
        )
        names = [f"-DF{number}={folder}" for number, (folder, _) in enumerate(rules)]
        return [SEATBELT, "-p", f"(version 1)(allow default){profile}", *names, "--"]
    words = [shutil.which("bwrap", path=env.get("PATH")) or "bwrap", "--dev-bind", "/", "/"]
    for folder, writable in rules:
        words += ["--bind-try" if writable else "--ro-bind-try", str(folder), str(folder)]
    # Not --die-with-parent, under which a process would get no time to end after SIGTERM.
    return [*words, "--"]


async def why_unavailable(env: Mapping[str, str]) -> str:
    """Returns why the guard cannot start here, with the cure, or nothing if it can."""
    words = prefix({Path(__file__).parent: False}, env)
    match await ask([*words, "/bin/sh", "-c", ":"], env):
        case 0, _:
            return ""
        case _, said if sys.platform == "darwin":
            return f"Seatbelt cannot start ({said.strip()}). Run loom outside any other sandbox"
        case _, said:
            return f"bubblewrap cannot start ({said.strip().removeprefix('bwrap: ')}). {ALLOW_NAMESPACES}"
    return f"{SEATBELT} is missing" if sys.platform == "darwin" else f"bubblewrap is not installed. {INSTALL}"


def folders_for(read_only: Iterable[Path], writable: Iterable[Path], env: Mapping[str, str]) -> dict[Path, bool]:
    """Returns the folders for `prefix`, with the active virtualenv, and the homes and caches that `env` names."""
    guarded = {folder.resolve() for folder in (*read_only, *virtualenvs(env))}
    guarded.discard(Path(env.get("HOME", "/")).resolve())  # a checkout of dotfiles; no CLI works without its home
    named = (value for name, value in env.items() if HOMES.fullmatch(name) or "CACHE" in name.upper())
    homes = {Path(value).resolve() for value in named if os.path.isabs(value)} - guarded
    inside = {home for home in homes if not guarded.isdisjoint(home.parents)}  # as in many CI systems
    own = {folder.resolve() for folder in writable}
    outside_own = {folder for folder in guarded if own.isdisjoint(folder.parents)}
    return dict.fromkeys(outside_own, False) | dict.fromkeys(inside | own, True)


def virtualenvs(env: Mapping[str, str]) -> Sequence[Path]:
    named = [env.get(name, "") for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
    on_path = (os.path.dirname(folder) for folder in env.get("PATH", "").split(os.pathsep))
    found = [*named, *(folder for folder in on_path if os.path.exists(f"{folder}/pyvenv.cfg"))]
    return [Path(folder) for folder in found if os.path.isabs(folder)]
