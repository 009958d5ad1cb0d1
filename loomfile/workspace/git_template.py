"""What a worktree's git directory gets from the user's: settings, refs, hooks, excludes and the keys of filters."""

import os
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from loomfile.workspace.git import Git
from loomfile.workspace.objects import format_settings
from loomfile.workspace.repo import Repo

Setting = tuple[str, str | None]  # a key with no value is true

COPIED_REFS = ("refs/heads", "refs/tags", "refs/remotes", "refs/notes", "refs/replace")
NO_REMOTE = "name-the-remote-to-push-this-branch"  # git prints it when it refuses
# These describe the user's own folders, were applied by git in listing the rest, or say where a bare push goes.
_NOT_COPIED = re.compile(
    r"core\.(repositoryformatversion|bare|worktree)|(extensions|include|includeif|maintenance)\..*|lfs\.storage"
    r"|remote\..*\.(push|mirror)"
)
_FIXED: list[Setting] = [
    ("gc.auto", "0"),
    ("maintenance.auto", "false"),
    *((f"core.{key}", "false") for key in ("sparseCheckout", "splitIndex", "fsmonitor", "ignoreStat")),
    ("index.sparse", "false"),
    ("lfs.storage", "lfs"),
]
_FILTER = re.compile(r"filter\.(?!lfs\.).*\.(clean|smudge|process)")
_GITS_OWN = re.compile(
    r"[A-Z_]+|config.*|index|sharedindex\..*|packed-refs|shallow|description|commondir|gitdir|locked|gc\..*|.*\.lock"
    r"|objects|refs|reftable|logs|hooks|info|branches|remotes|worktrees|modules|lfs|rr-cache|rebase-.*|sequencer"
    r"|fsmonitor.*|loom.*"
)
MOST_KEY_FILES = 100


class GitTemplate:
    """The user's repository as it is when this is made."""

    def __init__(self, repo: Repo) -> None:
        self._repo = repo
        self.refs, self._symbolic = read_refs(repo.user_git)
        listed = _list_settings(repo.user_git)
        self._values = {key: value for _, key, value in listed}
        self.hooks_folder = ""  # where `core.hooksPath` leads, from the top of the checkout, if it stays inside
        self.settings = [*self._copied_settings(listed), *_FIXED, *self._push_settings(), *self._hook_settings()]

    def _copied_settings(self, listed: list[tuple[str, str, str | None]]) -> Iterable[Setting]:
        """Yields the settings that git would not find by itself in a worktree."""
        own = [(key, value) for scope, key, value in listed if scope in ("local", "worktree")]
        shared = [(key, value) for scope, key, value in listed if scope in ("system", "global")]
        if any(key.startswith("includeif.") for key, _ in shared):  # as for an identity that goes by the folder
            outside = _list_settings(self._repo.user_git.with_env(GIT_DIR=os.devnull))
            conditional = set(shared).difference((key, value) for _, key, value in outside)
            keys = {key for key, _ in conditional}
            own = [*(setting for setting in shared if setting[0] in keys), *own]
        for key, value in own:
            if key == "extensions.partialclone":
                yield f"remote.{value}.promisor", "true"
            elif value and re.fullmatch(r"remote\..*\.(push)?url", key) and _is_relative_path(value, self._repo.root):
                yield key, os.path.normpath(self._repo.root / value)
            elif is_copied(key):
                yield key, value

    def _push_settings(self) -> Iterable[Setting]:
        """Yields what keeps a bare `git push` from reaching a branch of the user's."""
        if self._values.get("push.default") in ("matching", "upstream", "tracking"):
            yield "push.default", "simple"
        names = (ref.split("/", 3) for ref in self.refs if ref.startswith("refs/remotes/"))
        branches = {name[-1] for name in names if name[-1] in ("main", "master")}
        branches.update(ref.removeprefix("refs/heads/") for ref in self.refs if ref.startswith("refs/heads/"))
        branches.update(target.split("/", 3)[-1] for target in self._symbolic.values())  # each remote's default
        yield from ((f"branch.{name}.pushRemote", NO_REMOTE) for name in sorted(branches) if not is_private(name))

    def _hook_settings(self) -> Iterable[Setting]:
        self._hooks = self._repo.common_dir / "hooks"
        if written := self._values.get("core.hookspath"):
            path = (self._repo.root / os.path.expanduser(written)).resolve()
            if path.is_relative_to(self._repo.common_dir):
                self._hooks = path
                yield "core.hooksPath", "../loom.git/hooks"
            elif path.is_relative_to(self._repo.root):
                self.hooks_folder = str(path.relative_to(self._repo.root))
                yield "core.hooksPath", self.hooks_folder
            else:
                yield "core.hooksPath", str(path)

    def config(self, more: Iterable[Setting] = ()) -> bytes:
        """Returns the config file."""
        lines = [format_settings(self._repo.object_format, bare=False)]
        lines += [_config_entry(key, value) for key, value in (*self.settings, *more)]
        return os.fsencode("".join(lines))

    def copy_files(self, git_dir: Path, root: Path) -> None:
        """Copies hooks, excludes and keys into the empty git directory of the worktree at `root`."""
        users = self._repo.common_dir
        for folder in ("hooks", "info"):
            (git_dir / folder).mkdir()
        for name in ("info/exclude", "info/attributes"):
            with suppress(FileNotFoundError):
                shutil.copyfile(users / name, git_dir / name)
        for hook in self._hooks.glob("*"):
            if hook.suffix != ".sample":
                self._copy_hook(hook, git_dir / "hooks" / hook.name, root)
        for name, target in self._symbolic.items():
            write_ref(git_dir, name, f"ref: {target}")
        if any(map(_FILTER.fullmatch, self._values)):  # git-crypt and its like keep their keys in git's directory
            for entry in (entry for folder in {users, self._repo.git_dir or users} for entry in folder.iterdir()):
                if not _GITS_OWN.fullmatch(entry.name) and not any(islice(entry.rglob("*"), MOST_KEY_FILES, None)):
                    _copy(entry, git_dir / entry.name)

    def _copy_hook(self, hook: Path, copy: Path, root: Path) -> None:
        target = hook.resolve()
        if hook.is_symlink() and target.is_relative_to(self._repo.root) and ".git" not in target.parts:
            in_worktree = root / target.relative_to(self._repo.root)
            if in_worktree.exists():
                copy.symlink_to(in_worktree)
                return
        _copy(hook, copy)


def is_copied(key: str) -> bool:
    return not _NOT_COPIED.fullmatch(key)


def is_private(branch: str) -> bool:
    """Whether loom gave a stage this branch."""
    return bool(re.fullmatch(r"loom-task-[0-9a-f]{10}", branch))


def read_refs(git: Git) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the ids of the refs that are copied, and apart from them the targets of the symbolic ones."""
    plain, symbolic = {}, {}
    for line in git("for-each-ref", "--format=%(refname) %(objectname) %(symref)", *COPIED_REFS).split("\n"):
        match line.split(" "):
            case name, _, target if target:
                symbolic[name] = target
            case name, commit, _:
                plain[name] = commit
    return plain, symbolic


def packed_refs(refs: Mapping[str, str]) -> bytes:
    return os.fsencode("".join(f"{commit} {name}\n" for name, commit in refs.items() if commit))


def write_ref(git_dir: Path, name: str, value: str) -> None:
    (git_dir / name).parent.mkdir(parents=True, exist_ok=True)
    (git_dir / name).write_bytes(os.fsencode(f"{value}\n"))


def settings_in(git: Git, file: Path) -> list[Setting]:
    return [(key, value) for _, key, value in _list_settings(git, "--file", str(file))]


def _list_settings(git: Git, *options: str) -> list[tuple[str, str, str | None]]:
    """Returns each setting's scope, key and value, without those that loom gives its own git commands."""
    fields = git.fields("config", *options, "--list", "--show-scope", "-z")
    entries = ((scope, *entry.partition("\n")) for scope, entry in zip(fields[::2], fields[1::2], strict=True))
    return [
        (scope, key, value if has_value else None)
        for scope, key, has_value, value in entries
        if options or scope != "command"
    ]


def _config_entry(key: str, value: str | None) -> str:
    section, _, rest = key.partition(".")
    subsection, has_subsection, name = rest.rpartition(".")
    heading = f"{section} {_quoted(subsection)}" if has_subsection else section
    return f"[{heading}]\n\t{name}\n" if value is None else f"[{heading}]\n\t{name} = {_quoted(value)}\n"


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _is_relative_path(url: str, root: Path) -> bool:
    return ":" not in url and not url.startswith(("/", "~")) and (root / url).exists()


def _copy(source: Path, target: Path) -> None:
    """Copies a file or a folder, and for a link what it leads to, so that a write cannot reach the original."""
    if source.is_dir():
        shutil.copytree(source, target, ignore_dangling_symlinks=True, dirs_exist_ok=True)
    elif source.is_file():
        shutil.copy2(source, target)
