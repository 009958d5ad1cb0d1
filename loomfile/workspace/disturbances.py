"""What has changed in the user's checkout and repository while stages ran elsewhere."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from loomfile.model.snapshot import Snapshot, from_folder, ref_in_words
from loomfile.workspace.git_template import read_refs
from loomfile.workspace.repo import Repo
from loomfile.workspace.scan import is_looms_own, snapshot_checkout


class Watch:
    """Remembers what a snapshot of the checkout does not hold: refs, stash, config, hooks, and some ignored files."""

    def __init__(self, repo: Repo, refs: Mapping[str, str], copied: Sequence[str]) -> None:
        self._repo, self._refs, self._copied = repo, refs, copied
        self._files = self._read_files()

    def _read_files(self) -> dict[str, object]:
        repo, shared = self._repo, self._repo.common_dir
        named = {
            "HEAD": (repo.git_dir or shared) / "HEAD",
            "the stash": shared / "logs/refs/stash",
            "git's config": shared / "config",
            "git's info/exclude": shared / "info/exclude",
            **{f"the hook {hook.name}": hook for hook in shared.glob("hooks/*") if hook.suffix != ".sample"},
        }
        found: dict[str, object] = {}
        for name, file in named.items():
            with suppress(OSError):
                found[name] = file.read_bytes(), file.stat().st_mode
        return found | {from_folder(path, repo.prefix): _stamp(repo.root / path) for path in self._copied}

    def changes(self, then: Snapshot, ignored: Collection[str]) -> list[str]:
        """Names all that differs, given the checkout as it was."""
        repo, files = self._repo, self._read_files()
        now, (refs, _) = snapshot_checkout(repo, ignored), read_refs(repo.user_git)
        found = [
            from_folder(path, repo.prefix) for path in repo.differences(then.tree, now.tree) if not is_looms_own(path)
        ]
        found += ["HEAD"] * (then.head != now.head) + ["the index"] * (
            then.head == now.head and then.staged != now.staged
        )
        moved = (name for name in sorted({*refs, *self._refs}) if refs.get(name) != self._refs.get(name))
        found += filter(None, map(ref_in_words, moved))
        found += (name for name in {**self._files, **files} if files.get(name) != self._files.get(name))
        return list(dict.fromkeys(found))


def _stamp(file: Path) -> object:
    with suppress(OSError):
        stat = file.stat()
        return stat.st_size, stat.st_mtime_ns
    return None
