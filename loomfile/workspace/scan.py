"""Turns a folder into a tree, through an index of loom's own."""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from loomfile.model.errors import UsageError
from loomfile.model.snapshot import Snapshot
from loomfile.workspace.clutter import is_editors_file, is_linked_worktree
from loomfile.workspace.git import Git, nul_joined
from loomfile.workspace.repo import Repo
from loomfile.workspace.undo import Undo

LOOMS_OWN = re.compile(r"(^|/)(\.loom/|([^/]*\.)?loom\.lock$)")
MAX_UNTRACKED_FILES = 100_000
MAX_UNTRACKED_BYTES = 2 << 30
LARGE_INDEX_BYTES = 200_000  # some 2,500 files, where two git processes drew level with one on two cores


def is_looms_own(path: str) -> bool:
    """Whether the path is in a .loom/ folder, or is a lock file of loom's."""
    return "loom" in path and bool(LOOMS_OWN.search(path))


def is_among(path: str, paths: Collection[str]) -> bool:
    """Whether `path` is one of `paths`. Those that end in `/` stand for all that is inside them."""
    return bool(paths) and (path in paths or any(f"{up}/" in paths for up in Path(path).parents))


def unrecorded(git: Git, *options: str) -> tuple[list[str], list[str]]:
    """Returns the files that differ from the index, and the paths that are not in it."""
    index = Path(git.env["GIT_INDEX_FILE"])
    if index.exists() and index.stat().st_size > LARGE_INDEX_BYTES and (found := _unrecorded_in_parallel(git, options)):
        return found
    entries = git.fields("ls-files", "-z", "-t", *options, "--modified", "--others")
    changed = dict.fromkeys(entry[2:] for entry in entries if entry[0] != "?")
    return list(changed), [entry[2:] for entry in entries if entry[0] == "?"]


def _unrecorded_in_parallel(git: Git, options: tuple[str, ...]) -> tuple[list[str], list[str]] | None:
    """Returns the same as `unrecorded`, or None if git skipped a file that it cannot see.

    `diff` looks at files on every core, which `ls-files` does not.
    """
    from concurrent.futures import ThreadPoolExecutor

    by_content = ("-c", "diff.autoRefreshIndex=true")  # or a file that was only touched would count
    plain = ("--no-renames", "--no-relative", "--ignore-submodules=dirty", f"-O{os.devnull}")
    with ThreadPoolExecutor(1) as beside:
        others = beside.submit(git.fields, "ls-files", "-z", *options, "--others")
        diff = git.attempt(*by_content, "diff", "-z", "--name-only", *plain)
    if diff.returncode or diff.stderr:
        return None
    return list(dict.fromkeys(os.fsdecode(diff.stdout).split("\0")[:-1])), others.result()


def not_ignored(git: Git, untracked: list[str]) -> list[str]:
    """Returns the files at or below these paths that git does not ignore."""
    return _untracked_among(git, ("ls-files", "-z", "--others", "--exclude-standard"), untracked)


def ignored_among(git: Git, untracked: list[str]) -> list[str]:
    """Returns the ignored files at or below these paths."""
    return _untracked_among(git, ("ls-files", "-z", "--others", "--ignored", "--exclude-standard"), untracked)


def _untracked_among(git: Git, listing: tuple[str, ...], untracked: list[str]) -> list[str]:
    """Returns what `listing` finds at or below these paths.

    A few paths need no index, which in a large repository is slow to read.
    """
    if len(untracked) > 100:
        among = set(untracked)
        return [path for path in git.fields(*listing) if is_among(path, among)]
    no_index = git.with_env(GIT_INDEX_FILE=f"{git.env['GIT_INDEX_FILE']}.none")
    return no_index.fields(*listing, "--", *untracked) if untracked else []


def empty_folders(git: Git, untracked: list[str]) -> tuple[str, ...]:
    """Returns the empty folders at or below these untracked ones that are not ignored."""
    options = ("ls-files", "-z", "--others", "--directory", "--exclude-standard")
    tops = _untracked_among(git, options, untracked)
    walked = (entry for top in tops if top.endswith("/") for entry in os.walk(git.cwd / top))
    empty = [os.path.relpath(folder, git.cwd) for folder, folders, files in walked if not folders and not files]
    ignored = set(ignored_paths(git)[0]) if empty else set()
    return tuple(sorted(path for path in empty if ".git" not in path.split("/") and not is_among(f"{path}/", ignored)))


def files_within(root: Path, paths: list[str]) -> Iterator[str]:
    """Yields the paths, with the files of each nested repository, which git lists as one folder.

    Another worktree holds none of this one's work, so it is left out.
    """
    for path in paths:
        if not path.endswith("/"):
            yield path
        elif not is_linked_worktree(root / path):
            inner = Git(root / path).fields("ls-files", "-z", "--cached", "--others", "--exclude-standard")
            yield from files_within(root, [path + name for name in inner if not _is_submodule(root / path, name)])


def _is_submodule(folder: Path, name: str) -> bool:
    return not name.endswith("/") and is_folder(folder, name)


def record(git: Git, changed: list[str], added: list[str]) -> str:
    """Updates the index with these files, and returns its tree."""
    # A file that became a folder, or lies beyond a new symlink, has to leave before others can enter.
    gone = [path for path in changed if is_gone(git.cwd, path)]
    if gone:
        git("update-index", "-z", "--force-remove", "--stdin", stdin=nul_joined(gone))
    if paths := [*set(changed).difference(gone), *added]:
        git("update-index", "-z", "--add", "--remove", "--replace", "--stdin", stdin=nul_joined(paths))
    if (tree := git.optional("write-tree")) is None:
        # In the middle of a conflict, a file that equals its one side is unmerged without being modified.
        unmerged = {entry.partition("\t")[2] for entry in git.fields("ls-files", "-z", "--unmerged")}
        git("update-index", "-z", "--add", "--remove", "--stdin", stdin=nul_joined(unmerged))
    return tree or git("write-tree")


def is_folder(root: Path, path: str) -> bool:
    return os.path.isdir(root / path) and not os.path.islink(root / path) and not is_gone(root, path)


def is_gone(root: Path, path: str) -> bool:
    """Whether the path is missing, or lies beyond a symbolic link."""
    parent = (root / path).parent
    return not os.path.lexists(root / path) or parent.resolve() != parent


@contextmanager
def index_copy(repo: Repo) -> Iterator[Git]:
    """Yields a `Git` with a copy of the user's index, which is only ever read.

    The copy keeps its mtime, since git judges fresh edits by it.
    """
    Undo(repo).refuse_if_interrupted()
    with repo.scratch_index() as git:
        if repo.git_dir:
            with suppress(FileNotFoundError):
                shutil.copy2(repo.git_dir / "index", git.env["GIT_INDEX_FILE"])
            _unhide_edits(git)
        yield git


def _unhide_edits(git: Git) -> None:
    """Clears assume-unchanged and skip-worktree, since an edit to such a file is still part of the checkout."""
    marked = [entry[2:] for entry in git.fields("ls-files", "-z", "-v") if entry[0] in "hSs"]
    if present := nul_joined(path for path in marked if os.path.lexists(git.cwd / path)):
        for option in ("--no-assume-unchanged", "--no-skip-worktree"):
            git("update-index", "-z", option, "--stdin", stdin=present)


def scan(git: Git, hidden: Collection[str] = ()) -> str:
    """Returns the user's own folder as a tree, less untracked clutter."""
    changed, untracked = unrecorded(git, "--exclude-standard", "--exclude=.loom/")
    files = (path for path in files_within(git.cwd, untracked) if not is_editors_file(path))
    added = [path for path in files if not is_looms_own(path) and not is_among(path, hidden)]
    _refuse_bulk(git.cwd, added)
    return record(git, [path for path in changed if not is_looms_own(path)], added)


def _refuse_bulk(root: Path, paths: list[str]) -> None:
    sizes: dict[str, int] = {}
    for path in paths[:MAX_UNTRACKED_FILES]:
        with suppress(OSError):
            top = path.partition("/")[0]
            sizes[top] = sizes.get(top, 0) + os.lstat(root / path).st_size
    if len(paths) > MAX_UNTRACKED_FILES or sum(sizes.values()) > MAX_UNTRACKED_BYTES:
        largest = ", ".join(sorted(sizes, key=lambda top: -sizes[top])[:3])
        raise UsageError(
            f"{root} holds over {MAX_UNTRACKED_FILES:,} files or {MAX_UNTRACKED_BYTES >> 30} GiB "
            f"that git neither tracks nor ignores (most of it in {largest})",
            "loom keeps a copy of such files. List the bulky ones in .gitignore.",
        )


def with_files(repo: Repo, tree: str, paths: Collection[str]) -> str:
    """Returns the tree with those of these files that it lacks and the checkout has, ignored though they are."""
    absent = [path for path in paths if path not in repo.listing(tree) and ".." not in path.split("/")]
    present = [path for path in absent if not is_gone(repo.root, path) and not is_folder(repo.root, path)]
    return repo.edit_tree(tree, repo.read_artifacts(repo.git, present, {})) if present else tree


def snapshot_checkout(repo: Repo, ignored: Collection[str] = ()) -> Snapshot:
    """Returns a snapshot of HEAD, the index, and the files on disk: untracked ones too, and these ignored ones."""
    head = repo.head()
    with index_copy(repo) as git:
        staged = git.optional("write-tree")  # there is none in the middle of a conflict
        tree = with_files(repo, scan(git), ignored)
    return Snapshot(tree, repo.commit(tree, "checkout"), head, staged)


def ignored_paths(git: Git) -> tuple[list[str], list[str]]:
    """Returns what is not in the index: (ignored files and whole folders, other files)."""
    options = ("--porcelain", "-z", "--no-renames", "--ignored=matching", "--untracked-files=all")
    entries = git.fields("status", *options, "--ignore-submodules=all")
    return [e[3:] for e in entries if e.startswith("!!")], [e[3:] for e in entries if e.startswith("??")]


def untracked_matching(git: Git, excludes: list[str]) -> list[str]:
    """Returns the files outside the index, ignored or not, that one of these `--exclude` options matches."""
    found = git.fields("ls-files", "-z", "--others", "--ignored", *excludes) if excludes else []
    return [path for path in found if not is_looms_own(path) and not path.endswith("/")]
