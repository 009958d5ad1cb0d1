"""The instruction files in the folders above the user's checkout, which a CLI does not find from a worktree."""

from collections.abc import Iterable
from pathlib import Path

from loomfile.agents.adapter import Call


def missed_folders(call: Call) -> list[Path]:
    """Returns the folders that are above the checkout and not above the worktree, from the top down."""
    parents = call.checkout.parents if call.checkout else ()
    return [folder for folder in reversed(parents) if not call.cwd.is_relative_to(folder)]


def with_instructions(call: Call, files: Iterable[Path]) -> Call:
    """Returns the call with the text of each of these files before its `system`."""
    texts = {path: call.disk.read(path).strip() for path in files}
    sections = [f"The user's standing instructions, from {path}:\n\n{text}" for path, text in texts.items() if text]
    return call._replace(system="\n\n".join(filter(None, [*sections, call.system])) or None)
