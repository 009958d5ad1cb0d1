"""Reachability in a directed graph."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> dict[T, None]:
    """Returns everything that one step or more leads to, in the order found. It does not recurse."""
    found: dict[T, None] = {}
    unvisited = list(starts)
    while unvisited:
        for neighbour in neighbours(unvisited.pop()):
            if neighbour not in found:
                found[neighbour] = None
                unvisited.append(neighbour)
    return found
