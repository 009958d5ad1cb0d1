"""Globs in gitignore syntax, and which paths of a tree they read through symbolic links and submodules.

They are written from the pipeline's folder, and matched from the top of the workspace.
"""

import posixpath
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache

from loomfile.model.errors import TemplateError
from loomfile.workspace.repo import Indirections

MOST_HOPS = 40  # as in Linux


class Globs:
    """A list of patterns. The last that matches decides, and a list that opens with `!` starts from everything."""

    def __init__(self, patterns: Sequence[str], prefix: str) -> None:
        self.patterns = [_from_top(pattern, prefix) for pattern in patterns if pattern.strip()]
        if self.patterns and self.patterns[0].startswith("!"):
            self.patterns.insert(0, "*")
        # A listed file may have brackets in its name, such as app/[id]/page.tsx.
        self._exact = {posixpath.normpath(prefix + pattern) for pattern in patterns}
        self._written = (patterns, prefix)
        self._spec = None
        if self.patterns:
            from pathspec import PathSpec

            try:
                with warnings.catch_warnings(action="ignore"):  # pathspec 1 renames this syntax
                    self._spec = PathSpec.from_lines("gitwildmatch", self.patterns)
            except ValueError as error:
                raise TemplateError(f"not a valid glob: {error}") from None

    def __contains__(self, path: str) -> bool:
        return self._spec is not None and (path in self._exact or self._spec.match_file(path))

    def reaches(self, folder: str) -> bool:
        """Whether a pattern could match something inside the folder."""
        return any(_reaches(pattern, folder) for pattern in self.patterns if not pattern.startswith("!"))

    def singles_out(self, path: str) -> bool:
        """Whether it matches by more than a pattern for everything, such as `**`."""
        return path in self and path in self._specific

    def names(self, path: str, committed: Collection[str]) -> bool:
        """Whether a pattern is that very path, or one for files that are never committed, such as `tmp/**`.

        A pattern such as `src/**` only gives a stage its scope.
        """
        if not self.singles_out(path):
            return False
        written, prefix = self._written
        matching = (one for pattern in written if (one := globs((pattern,), prefix)).singles_out(path))
        return any(
            f"/{path}" in one.patterns or path in one._exact or not one._matches_any(committed) for one in matching
        )

    def _matches_any(self, paths: Collection[str]) -> bool:
        return any(path in self for path in paths)

    @cached_property
    def _specific(self) -> "Globs":
        written, prefix = self._written
        return Globs([pattern for pattern in written if pattern.strip("*./") and not pattern.startswith("!")], prefix)

    def as_excludes(self) -> list[str]:
        """Returns the options that make `git ls-files --ignored` list at least what matches."""
        return [f"--exclude={pattern}" for pattern in self.patterns if not pattern.startswith("!")]


@lru_cache(maxsize=256)
def globs(patterns: tuple[str, ...], prefix: str) -> Globs:
    return Globs(patterns, prefix)


def _reaches(pattern: str, folder: str) -> bool:
    for step, name in zip(pattern.strip("/").split("/"), folder.split("/"), strict=False):
        if step == "**":
            return True
        if not fnmatchcase(name, step) and name != step.replace("\\", ""):
            return False
    return True


def _from_top(pattern: str, prefix: str) -> str:
    """Returns a pattern written from the pipeline's folder as one anchored at the top."""
    sign, body = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
    if "/" not in body.rstrip("/") and body.rstrip("/") not in (".", ".."):
        body = f"**/{body}"
    folder = "".join(f"\\{char}" if char in "[]*?\\" else char for char in prefix)
    path = posixpath.normpath(folder + body.lstrip("/"))
    if path == ".":
        return f"{sign}*"
    return f"{sign}/{path}{'/' if body.endswith('/') else ''}"


class ReadSet:
    """The paths that globs match under their own names, or under one that a link gives them."""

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
        """Returns the links and the submodule that a link passes through, and last the path where it ends."""
        route, path = list[str](), link
        while len(route) < MOST_HOPS:
            hop = next((start for start in _prefixes(path) if start in self._links), None)
            if not hop:
                break
            route.append(hop)
            path = posixpath.normpath(posixpath.join(posixpath.dirname(hop), self._links[hop]) + path[len(hop) :])
        return [*route[1:], *(start for start in _prefixes(path) if start in self._submodules), path]


def _prefixes(path: str) -> Iterator[str]:
    """Yields `a`, `a/b` and `a/b/c`, for `a/b/c`."""
    parts = path.split("/")
    return ("/".join(parts[:end]) for end in range(1, len(parts) + 1))
