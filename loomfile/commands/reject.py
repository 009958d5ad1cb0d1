"""`loom reject`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from loomfile.commands.approve import answer_options, give_answer
from loomfile.commands.options import command

if TYPE_CHECKING:
    from loomfile.ops.target import Target


@command("reject")
@answer_options
def reject(target: Target, stage: str | None, message: str, as_json: bool) -> None:
    """Say no to a waiting approval. With -m, a gate's `revise` sends the work back."""
    give_answer(target, stage, False, message, None, as_json)
