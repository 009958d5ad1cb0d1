"""The ignored files that worktrees get: which they are, one fixed copy for a command, and the secrets in them."""

import configparser
import json
import os
import re
import shutil
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import StringIO
from pathlib import Path

import yaml

from loomfile.model.secrets import URL_LOGIN, secrets_in
from loomfile.workspace.folders import is_cache_or_dependency
from loomfile.workspace.repo import Repo
from loomfile.workspace.scan import untracked_matching

LARGEST_SETTINGS_FILE = 1 << 20
_AGENTS_FOLDER = re.compile(r"(^|/)\.(agents|claude|codex|cursor|gemini|github|kimi|kimi-code|opencode|pi|qwen)/")
# Not all that is in those folders, which may also hold logins, conversations and whole worktrees.
_READ_BY_AGENTS = re.compile(
    r"(^|/)((AGENTS|CLAUDE|GEMINI|QWEN)(\.local|\.override)?\.md|\.mcp\.json|\.cursorrules|opencode\.jsonc?)$"
    rf"|{_AGENTS_FOLDER.pattern}(copilot/)?((settings|mcp|hooks|cli|config)[\w.-]*\.(jsonc?|toml)$|[^/]*\.md$"
    r"|(agents?|commands?|extensions|hooks|instructions|output-styles|plugins?|policies|prompts|rules|skills?|tools?)(/|$))"
)
# `name = value`, `"name": "value"` and the like, as in JSON, YAML, TOML, INI and .npmrc.
_SETTING = re.compile(
    r"""(?<![\w-])([\w-]{1,100})["']?[ \t]*[:=][ \t]*(?=("(?:[^"\\\n]|\\.)*")|'([^'\n]*)'|([^\s"'(),;]+)(?!\S))"""
)
_CONNECTION_PASSWORD = re.compile(r"(?i)[;=\"'](password)=([^;\n\"']+)")  # Server=db;Password=…;
_NETRC = re.compile(r"\bpassword[ \t]+(\S+)")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----([\w\s+/=:,]*)-")


def included(repo: Repo) -> list[str]:
    """Returns the untracked files that `.worktreeinclude` lists, as patterns like those of a .gitignore."""
    listed = repo.root / ".worktreeinclude"
    if not listed.is_file():
        return []
    found = untracked_matching(repo.git, [f"--exclude-from={listed}"])
    return [path for path in found if not path.startswith(".claude/worktrees/")]


def read_by_tools(root: Path, ignored: Sequence[str], hooks_folder: str) -> list[str]:
    """Returns the instructions and settings of agents, and the hooks of git, among these ignored files and folders."""
    hooks = f"{hooks_folder}/" if hooks_folder not in ("", ".") else None
    paths = [path for path in ignored if not path.endswith("/")]
    linked = [f"{path}/" for path in paths if _AGENTS_FOLDER.search(f"{path}/") and (root / path).is_dir()]
    paths = [path for path in paths if f"{path}/" not in linked]
    for folder in (*linked, *(path for path in ignored if path.endswith("/"))):
        if hooks and (hooks.startswith(folder) or folder.startswith(hooks)):
            paths += _files_below(root, max(hooks, folder, key=len))
        elif _AGENTS_FOLDER.search(folder):
            paths += _files_below(root, folder)
    return [path for path in paths if _READ_BY_AGENTS.search(path) or (hooks and path.startswith(hooks))]


def _files_below(root: Path, folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(root / folder):
        links = [name for name in folders if os.path.islink(f"{parent}/{name}")]
        yield from (os.path.relpath(f"{parent}/{name}", root) for name in (*files, *links))
        folders[:] = [name for name in folders if name not in ("worktrees", ".git", "node_modules", "__pycache__")]


def freeze(checkout: Path, paths: Sequence[str], folder: Path, keep: Sequence[str] = ()) -> None:
    """Makes `folder` hold these files as they are now, so that an edit during the run changes no key and no copy.

    Those in `keep` stay as they are there.
    """
    wanted = {*paths, *keep}
    for parent, folders, files in os.walk(folder, topdown=False):
        for old in (Path(parent, name) for name in (*files, *folders)):
            if old.is_dir() and not old.is_symlink():
                with suppress(OSError):  # it is not empty
                    old.rmdir()
            elif str(old.relative_to(folder)) not in wanted:
                old.unlink()
    for path in paths:
        with suppress(FileNotFoundError):  # the user has just deleted it
            original = _original(checkout, path)
            if not _is_copy(folder / path, original):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).unlink(missing_ok=True)
                if original.is_symlink() and not _stays_inside(checkout, path):
                    (folder / path).symlink_to(original.resolve())  # a relative one would lead nowhere
                else:
                    shutil.copy2(original, folder / path, follow_symlinks=False)


def _original(checkout: Path, path: str) -> Path:
    """Returns the file to copy. For a link to a small file elsewhere it is that one, or a stage would write to it."""
    file = checkout / path
    if not file.is_symlink() or _stays_inside(checkout, path) or is_cache_or_dependency(path):
        return file
    return file.resolve() if file.is_file() and file.stat().st_size <= LARGEST_SETTINGS_FILE else file


def _stays_inside(checkout: Path, link: str) -> bool:
    target = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(checkout / link)))
    return not target.startswith(("/", "../"))


def _is_copy(copy: Path, original: Path) -> bool:
    if not os.path.lexists(copy):
        return False
    ours, theirs = copy.lstat(), original.lstat()
    same = (ours.st_size, ours.st_mtime_ns, ours.st_mode) == (theirs.st_size, theirs.st_mtime_ns, theirs.st_mode)
    return same and ours.st_ctime_ns > theirs.st_ctime_ns


def secrets_in_files(root: Path, paths: Sequence[str], declared: set[str]) -> set[str]:
    """Returns the values that would be secrets in a variable of the same name. Dependencies' code is skipped."""
    found: set[str] = set()
    for path in paths:
        with suppress(OSError):
            if not is_cache_or_dependency(path) and (root / path).stat().st_size <= LARGEST_SETTINGS_FILE:
                text = (root / path).read_text("utf-8-sig", errors="replace")
                for name, value in _settings(Path(path).name, text):
                    variable = re.sub(r"[-.]|(?<=[a-z])(?=[A-Z])", "_", name)
                    found.update(secrets_in({variable: value}, declared))
    return found


def _settings(file: str, text: str) -> Iterator[tuple[str, str]]:
    """Yields names and values. A file's name need not tell its format, so the usual shapes are looked for in each."""
    if "env" in file.split(".") or file.startswith(".env"):
        from dotenv import dotenv_values

        yield from ((name, value) for name, value in dotenv_values(stream=StringIO(text)).items() if value)
    elif re.search(r"(?i)token|secret|password|key", file) and len(text.split()) == 1:  # a file that is one value
        yield "SECRET", text.strip()
    if file.endswith("netrc"):
        yield from (("PASSWORD", value) for value in _NETRC.findall(text))
    if file.endswith("pgpass"):
        yield from (("PASSWORD", line.split(":", 4)[-1]) for line in text.splitlines() if line.count(":") >= 4)
    yield from (("PRIVATE_KEY", body.strip()) for body in _PRIVATE_KEY.findall(text))
    yield from (("URL", login[0]) for login in URL_LOGIN.finditer(text))
    yield from _CONNECTION_PASSWORD.findall(text)
    yield from _fields(_parsed(file, text), "", set())
    for name, quoted, single_quoted, bare in _SETTING.findall(text):
        with suppress(ValueError):
            yield name, json.loads(quoted) if quoted else single_quoted or bare


def _parsed(file: str, text: str) -> object:
    with suppress(ValueError, RecursionError, yaml.YAMLError, configparser.Error):
        match Path(file).suffix:
            case ".json":
                return json.loads(text)
            case ".yaml" | ".yml":
                return list(yaml.load_all(text, Loader=yaml.BaseLoader))
            case ".toml":
                return tomllib.loads(text)
            case ".ini" | ".cfg" | ".conf" | ".cnf" | ".properties":
                parser = configparser.RawConfigParser(strict=False, allow_no_value=True)
                parser.read_string(f"[top]\n{text}")
                return [dict(section) for section in parser.values()]
    return None


def _fields(data: object, name: str, seen: set[int]) -> Iterator[tuple[str, str]]:
    """Yields each string in parsed data with its key. `seen` keeps YAML's aliases from being walked twice."""
    if isinstance(data, str):
        yield name, data
    elif isinstance(data, dict | list) and id(data) not in seen:
        seen.add(id(data))
        for inner_name, inner in data.items() if isinstance(data, dict) else ((name, one) for one in data):
            yield from _fields(inner, str(inner_name), seen)
