"""Which paths of a tree a list of globs reads, following symbolic links and looking into submodules."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator

from loomfile.workspace.globs import Globs
from loomfile.workspace.repo import Indirections

MOST_HOPS = 40  # as in Linux


class ReadSet:
    """A path is read if the globs match it under its own name, or under one that a link gives it."""

    def __init__(self, globs: Globs, indirections: Indirections) -> None:
        self._globs = globs
        self._links, self._submodules = indirections
        self._aliases: dict[str, set[str]] = defaultdict(set)
        self.targets: dict[str, str] = {}  # where each link leads in the end
        routes = {link: self._route(link) for link in self._links}
        for _ in range(2):  # the second pass is for links inside a linked folder
            names = {link: list(self._names(link)) for link in routes}
            for link, route in routes.items():
                self.targets[link] = route[-1]
                for path in route:
                    self._aliases[path].update(names[link])

    def __contains__(self, path: str) -> bool:
        if not (self._aliases or self._submodules):
            return path in self._globs
        may_be_folder = path in self._submodules or path in self._links
        return any(name in self._globs or (may_be_folder and self._globs.reaches(name)) for name in self._names(path))

    def _names(self, path: str) -> Iterator[str]:
        yield path
        for start in _prefixes(path):
            for alias in self._aliases.get(start, ()):
                yield alias + path[len(start) :]

    def _route(self, link: str) -> list[str]:
        """The links and the submodule that it passes through, and last the path where it ends."""
        route, path = list[str](), link
        while len(route) < MOST_HOPS and (hop := next((p for p in _prefixes(path) if p in self._links), None)):
            route.append(hop)
            path = posixpath.normpath(posixpath.join(posixpath.dirname(hop), self._links[hop]) + path[len(hop) :])
        return [*route[1:], *(start for start in _prefixes(path) if start in self._submodules), path]


def _prefixes(path: str) -> Iterator[str]:
    """`a`, `a/b` and `a/b/c`, for `a/b/c`."""
    parts = path.split("/")
    return ("/".join(parts[:end]) for end in range(1, len(parts) + 1))
