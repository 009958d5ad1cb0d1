"""What agent calls consumed."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple


class Usage(NamedTuple):
    """Tokens and cost. None means that the CLI did not say; loom never estimates."""

    input_tokens: int | None = None  # cached ones included
    output_tokens: int | None = None
    cached_tokens: int | None = None
    usd: float | None = None

    @property
    def tokens(self) -> int:
        return (self.input_tokens or 0) + (self.output_tokens or 0)

    def plus(self, other: "Usage") -> "Usage":
        return self._combine(other, 1)

    @classmethod
    def total(cls, usages: "Iterable[Usage]") -> "Usage":
        return reduce(cls.plus, (usage for usage in usages if usage != cls()), cls())

    def minus(self, other: "Usage") -> "Usage":
        return self._combine(other, -1)

    def _combine(self, other: "Usage", sign: int) -> "Usage":
        return Usage._make(
            None if a is None and b is None else round((a or 0) + sign * (b or 0), 9)
            for a, b in zip(self, other, strict=True)
        )


def unpriced(calls: Iterable[tuple[str | None, Usage]]) -> list[str]:
    """Returns the CLIs whose calls a total of these leaves out, given each job's CLI and usage.

    A call that reported nothing at all, by a CLI that does report costs, is taken to have been refused.
    """
    usages = [(cli, usage) for cli, usage in calls if cli]
    priced = {cli for cli, usage in usages if usage.usd is not None}
    return sorted({cli for cli, usage in usages if usage.usd is None and (usage.tokens or cli not in priced)})
