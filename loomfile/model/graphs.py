"""Graph traversal."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> dict[T, None]:
    """Returns everything reached from `starts` by one step or more, in the order found.

    A start is included only if some step leads to it. It does not recurse, so a chain may be of any length.
    """
    found: dict[T, None] = {}
    queue = deque(starts)
    while queue:
        for neighbour in neighbours(queue.popleft()):
            if neighbour not in found:
                found[neighbour] = None
                queue.append(neighbour)
    return found
