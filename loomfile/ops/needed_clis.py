"""Which agent CLIs a pipeline calls, as far as that can be known before any stage has run."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from loomfile.engine.clis import Cli
from loomfile.model.errors import TemplateError
from loomfile.spec.pipeline import Node, Pipeline, Source


def needed_clis(pipeline: Pipeline, names: Mapping[str, Any]) -> Iterator[tuple[Node, list[Cli]]]:
    """Each agent stage on this machine, with its CLI and then its fallbacks; once for each CLI that its items name."""
    known: dict[tuple[Source, str], Cli] = {}
    for node in pipeline.nodes.values():
        if node.kind != "agent" or pipeline.runs_on_cluster(node.path):
            continue
        source, fallbacks = node.source, [str(one.cli) for one in getattr(node.stage, "fallback", ())]
        # A used file's vars come from `with`, which may depend on earlier stages.
        own = names if source is pipeline.graph.source else {**names, "vars": {}}
        for first in _first_choices(node, own):
            with suppress(TemplateError):
                chosen = [first, *(source.templates.text(name, own) for name in fallbacks)]
                for name in chosen:
                    known[source, name] = known.get((source, name)) or Cli(pipeline, source, name, own)
                yield node, [known[source, name] for name in chosen]


def _first_choices(node: Node, names: Mapping[str, Any]) -> list[str]:
    templates, items = node.source.templates, [dict[str, Any]()]
    with suppress(TemplateError):
        if node.stage.for_each is not None and "item" in node.written["cli"]:
            items = [{"item": item} for item in templates.items(node.stage.for_each, names)]
    with suppress(TemplateError):
        return list({templates.text(node.written["cli"], {**names, **item}): None for item in items})
    return []
