"""Which agent CLIs a pipeline calls, as far as that can be known before any stage has run."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from loomfile.agents.adapter import Call
from loomfile.engine.clis import Cli
from loomfile.engine.config import RunConfig
from loomfile.engine.disks import LocalDisk
from loomfile.model.errors import TemplateError
from loomfile.spec.pipeline import Node, Pipeline, Source
from loomfile.spec.settings import given_variables, rendered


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


def outline(config: RunConfig, root: Path, node: Node, names: Mapping[str, Any], index: int) -> tuple[Call, set[str]]:
    """Returns what is known of a stage's call to its CLI of that index, and the variables that `env` sets for it."""
    own: dict[str, str | None] = {}
    with suppress(TemplateError):
        own |= config.file_env
    parts, cwd = node.path.split("."), None
    for around in filter(None, (config.pipeline.nodes.get(".".join(parts[: end + 1])) for end in range(len(parts)))):
        own |= _known(around, "env", names) or {}
        cwd = _known(around, "cwd", names) or cwd
    given = given_variables(own)
    folder = config.pipeline.path.parent / (cwd or "")
    fallback = _known(node, "fallback", names) if index else ()
    flags = fallback[index - 1].flags if fallback else () if index else _known(node, "flags", names)
    call = Call(
        "",
        folder,
        folder,
        _known(node, "permissions", names) or ("read-only" if _known(node, "writes", names) == () else "edit"),
        flags=tuple(flags or ()),
        root=root,
        env={name: value for name, value in config.env.items() if name not in own} | given,
        disk=LocalDisk(),
        sandbox=_known(node, "sandbox", names) is not False,
    )
    return call, set(given)


def _known(node: Node, key: str, names: Mapping[str, Any]) -> Any:
    """Returns the value of one of a stage's keys, or None if it has none or that depends on other stages."""
    if key in node.written:
        with suppress(TemplateError):
            return getattr(rendered(type(node.stage), node.written, [key], node.source.templates, names), key)
    return None


def _first_choices(node: Node, names: Mapping[str, Any]) -> list[str]:
    templates, items = node.source.templates, [dict[str, Any]()]
    with suppress(TemplateError):
        if node.stage.for_each is not None and "item" in node.written["cli"]:
            items = [{"item": item} for item in templates.items(node.stage.for_each, names)]
    with suppress(TemplateError):
        return list({templates.text(node.written["cli"], {**names, **item}): None for item in items})
    return []
