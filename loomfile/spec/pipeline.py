"""A loaded pipeline, as the engine sees it: checked, with shorthand and defaults expanded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from loomfile.templates.syntax import braced, parse

if TYPE_CHECKING:
    from loomfile.documents.locations import Map
    from loomfile.spec.models import PipelineFile, Stage
    from loomfile.templates.render import Templates

Kind = Literal["agent", "shell", "approval", "group"]
Permissions = Literal["read-only", "edit", "full"]


@dataclass(frozen=True, eq=False)
class Source:
    """One pipeline file: the root, with its overrides merged, or one that a group `uses`."""

    path: Path
    file: PipelineFile
    templates: Templates
    written: Map  # its keys as typed, with their locations


@dataclass(frozen=True, eq=False)
class Node:
    """A stage in its graph. Its values are still templates; `spec.settings` renders them."""

    name: str
    path: str  # with its groups' names: "group.stage"
    kind: Kind
    stage: Stage
    source: Source
    needs: tuple[str, ...]  # as written: siblings, or stages of an enclosing graph
    waits: tuple[str, ...]  # siblings that it, or a stage inside it, needs or names in a template
    quotes: frozenset[str]  # stages whose text or handoff its prompt uses itself
    written: Map  # its keys as typed, defaults included, with their locations
    revise: str | None = None
    continues: str | None = None  # a sibling, or a stage of an enclosing graph
    graph: Graph | None = None  # a group's stages
    asks_after_skipped_needs: bool = False  # an approval whose `if` alone decides; see `spec.approvals`

    @cached_property
    def item_sources(self) -> set[object]:
        """Returns the stages that `for_each` names."""
        return {path[1] for path in _named_in(self.stage.for_each) if path[0] == "stages" and path[1:]}

    @cached_property
    def asks_each_item(self) -> bool:
        """Whether its `if` is about the item, rather than about the stage as a whole."""
        return self.stage.for_each is not None and any(path[0] == "item" for path in _named_in(self.stage.if_))


def _named_in(expression: object) -> list[tuple[object, ...]]:
    return [found.path for found in parse(braced(expression)).references] if isinstance(expression, str) else []


@dataclass(frozen=True, eq=False)
class Graph:
    """The stages at the top of a file, or in one group."""

    source: Source  # differs from the group's own under `uses`
    nodes: Mapping[str, Node]  # every stage after those it waits for, else in file order

    @cached_property
    def order(self) -> dict[str, int]:
        """Returns each stage's position in `nodes`."""
        return {name: position for position, name in enumerate(self.nodes)}


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A loaded and checked pipeline."""

    path: Path  # absolute, of the first file
    graph: Graph
    nodes: Mapping[str, Node]  # at every depth, by path
    own_files: frozenset[Path]  # absolute: YAML, override, prompt and included files
    prompt_files: frozenset[Path]  # those of them that `prompt_file` names
    included_files: frozenset[Path]
    digest: str  # of the definition, less an override file's personal choices of CLI and model
    config: Mapping[str, Any]  # what `loom config` prints

    @cached_property
    def secret_names(self) -> set[str]:
        return {name for source in {node.source for node in self.nodes.values()} for name in source.file.secrets}

    def runs_on_cluster(self, path: str) -> bool:
        """Whether the stage may run on a cluster, by its own `runs_on` or that of the nearest group that has one."""
        while path and "runs_on" not in self.nodes[path].written:
            path = path.rpartition(".")[0]
        return bool(path) and self.nodes[path].written["runs_on"] != "local"
