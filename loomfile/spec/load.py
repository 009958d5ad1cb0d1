"""Loading a pipeline. In order: parse, merge overrides, check the top level, read each stage with its
defaults (following `uses`), check names and templates, check the graph's shape, build it.

Every phase goes on past an error, so that the user sees them all at once.
"""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from loomfile.documents import limits
from loomfile.documents.locations import Map, Report, Scalar, SourceLocation, SpecError, choose_from, map_at
from loomfile.documents.reader import merged, read_document
from loomfile.model.errors import UsageError
from loomfile.spec.approvals import check_approvals
from loomfile.spec.digest import config, digest
from loomfile.spec.fields import flattened
from loomfile.spec.find import yaml_named
from loomfile.spec.models import CliDef
from loomfile.spec.notify import check_via
from loomfile.spec.pipeline import Pipeline, Source
from loomfile.spec.references import check_stage
from loomfile.spec.sources import EXAMPLE, as_map, read_source, read_user_config, report_unknown_cli
from loomfile.spec.stages import (
    ParsedStage,
    all_nodes,
    build_graph,
    check_cycles,
    check_revise,
    link_continues,
    link_needs,
    read_stage,
    written_names,
)
from loomfile.spec.variables import is_required, typed
from loomfile.templates.syntax import is_literal

Objections = Callable[[Mapping[str, Any]], list[tuple[str, str]]]
FindObjections = Callable[[str, CliDef | None], Objections | None]

_CLI_SETTINGS = ("allow", "model", "effort", "system", "permissions", "flags", "continues")


def load(
    files: Sequence[Path], objections: FindObjections, builtin: Collection[str], user_config: Path | None = None
) -> Pipeline:
    """Loads a pipeline, of which the first file is the main one. Raises FileError with every error found.

    `objections` finds the function that checks a stage's settings for a CLI; `builtin` names the built-in CLIs.
    """
    paths = [Path(os.path.abspath(file)) for file in files]
    if len(paths) == 1 and (override := yaml_named(paths[0].parent, f"{paths[0].stem}.override")):
        paths.append(override)
    report = Report()
    documents = _read_documents(paths, report)
    written = reduce(merged, documents)
    if user_config:
        written = read_user_config(user_config, builtin).merged_into(written)
    root = read_source(paths[0], written, builtin, report)
    loader = _Loader(root, objections, builtin, report)
    chain = (root.path.resolve(),)
    loader.count_ahead(root.file.stages, chain)
    stages = loader.read_graph(root.file.stages, root, None, chain)
    loader.check_workspace()
    loader.check_limits()
    loader.check_graph(stages)
    report.raise_any()

    graph = build_graph(stages, root)
    used = [source for source in loader.used.values() if source]
    texts = {path: text for source in (root, *used) for path, text in source.templates.files.items()}
    nodes = all_nodes(graph)
    prompt_files = frozenset(
        node.source.templates.locate(name, node.source.templates.origin(node.written["prompt_file"]))
        for node in nodes.values()
        if (name := getattr(node.stage, "prompt_file", None)) and is_literal(name)
    )
    return Pipeline(
        path=root.path,
        graph=graph,
        nodes=nodes,
        own_files=frozenset({*paths, *(source.path for source in used), *texts}),
        prompt_files=prompt_files,
        included_files=frozenset(texts) - prompt_files,
        digest=digest(documents, [source.written for source in used], texts.values(), root.file.secrets),
        config=config(root.written, stages),
    )


def _read_documents(paths: Sequence[Path], report: Report) -> list[Map]:
    documents = []
    for path in paths:
        try:
            documents.append(as_map(read_document(path, report), path))
        except SpecError as error:
            if error.at is None:
                raise UsageError(error.sentence, error.hint) from error
            report.add_error(error, error.at)
    if len(documents) < len(paths):
        report.raise_any()
    return documents


class _Loader:
    """Reads and checks the stages of a pipeline file, and of the files that it uses."""

    def __init__(self, root: Source, objections: FindObjections, builtin: Collection[str], report: Report) -> None:
        self.root = root
        self.objections = objections
        self.builtin = builtin
        self.report = report
        self.used: dict[Path, Source | None] = {}
        self.counted: dict[int, int] = {}  # by the id of a map of stages
        self.count = 0

    def count_ahead(self, written_stages: Any, chain: tuple[Path, ...]) -> int:
        """Returns how many stages these expand to, so that too many are refused before they are read.

        Each map is looked at once, however often `uses` or an alias repeats it.
        """
        if not isinstance(written_stages, Map) or len(chain) > limits.GROUP_DEPTH + 1:
            return 0
        if id(written_stages) in self.counted:
            return self.counted[id(written_stages)]
        count = 0
        for name, written in written_stages.items():
            if not isinstance(written, Map) or name.startswith("x-"):
                continue
            count += 1 + self.count_ahead(written.get("stages"), (*chain, chain[-1]))
            uses = written.get("uses")
            names_a_file = isinstance(uses, Scalar) and uses.strip() and is_literal(uses)
            if names_a_file and (source := self.read_used(written["uses"], chain)):
                count += self.count_ahead(source.file.stages, (*chain, source.path.resolve()))
            self.check_count(count, name)
        self.counted[id(written_stages)] = count
        return count

    def check_count(self, count: int, name: Scalar) -> None:
        if count > limits.STAGES:
            hint = "A file's stages count each time that it is used."
            self.report.stop(name.location, f"the pipeline has more than {limits.STAGES:,} stages", hint)

    def read_graph(
        self, written_stages: Map | None, source: Source, group: ParsedStage | None, chain: tuple[Path, ...]
    ) -> dict[str, ParsedStage]:
        """Reads a map of stages, by name. `chain` holds the file of each enclosing graph, and of this one."""
        stages: dict[str, ParsedStage] = {}
        if written_stages is None:
            return stages
        for name, written in written_stages.items():
            if name.startswith("x-"):
                continue
            self.count += 1
            self.check_count(self.count, name)  # counting ahead falls short where files use each other
            stage = stages[str(name)] = read_stage(name, written, source, stages, group, self.report)
            if stage.kind == "group":
                self.read_group(stage, chain)
        if not stages:
            self.report.add(written_stages.location, "`stages` holds no stage", EXAMPLE)
        return stages

    def read_group(self, group: ParsedStage, chain: tuple[Path, ...]) -> None:
        if len(chain) > limits.GROUP_DEPTH:
            self.report.stop(group.name.location, f"groups are nested more than {limits.GROUP_DEPTH} deep")
        if "stages" in group.written:
            group.inner_source = group.source
            group.inner = self.read_graph(group.model.stages, group.source, group, (*chain, chain[-1]))
        if not group.model.uses:
            return
        for name in written_names(group, "uses", self.report):
            if source := self.read_used(name, chain):
                group.inner_source = source
                group.inner = self.read_graph(source.file.stages, source, None, (*chain, source.path.resolve()))
                self.check_with(group, source)

    def read_used(self, name: Scalar, chain: tuple[Path, ...]) -> Source | None:
        """Returns the file that `uses` names, read once. Reports it and returns None if it cannot be used."""
        path = Path(os.path.abspath(name.location.file.path.parent / name))
        if (real := Path(os.path.realpath(path))) in chain:
            circle = " → ".join(each.name for each in (*dict.fromkeys(chain[chain.index(real) :]), real))
            self.report.add(name.location, f"these files use each other: {circle}", "To repeat, use `until`.")
            return None
        if path not in self.used:
            self.used[path] = None
            try:
                written = as_map(read_document(path, self.report), path)
                self.used[path] = read_source(path, written, self.builtin, self.report)
            except SpecError as error:
                self.report.add_error(error, name.location)
        return self.used[path]

    def check_with(self, group: ParsedStage, used: Source) -> None:
        """Checks a group's `with` against the vars of the file that it uses."""
        given = group.written.get("with", map_at(group.written.value_location("uses")))
        if not isinstance(given, Map):
            return
        definitions = used.file.vars
        for name, value in given.items():
            if name not in definitions:
                self.report.add(name.location, f"{used.path.name} has no var `{name}`", choose_from(name, definitions))
            elif is_literal(value):
                try:
                    typed(definitions[name], value)
                except SpecError as error:
                    self.report.add(given.value_location(name), f"`{name}` {error.message}", error.hint)
        for name in definitions:
            if name not in given and is_required(used, name):
                message = f"{used.path.name} needs a value for its var `{name}`"
                self.report.add(given.location, message, f"Add `with: {{{name}: …}}`.")

    def check_graph(self, stages: Mapping[str, ParsedStage]) -> None:
        self.check_stages(stages)
        if self.report.is_empty:  # what may be skipped cannot be told while a name or a condition is wrong
            check_approvals(stages, self.report)

    def check_stages(self, stages: Mapping[str, ParsedStage]) -> None:
        for stage in stages.values():
            link_needs(stage, self.report)
            check_stage(stage, self.report)
            if stage.kind == "agent":
                link_continues(stage, self.report)
                self.check_cli(stage.written, stage.model, stage.source)
                self.check_fallbacks(stage)
            if stage.inner:
                self.check_stages(stage.inner)
        check_cycles(stages, self.report)
        for stage in stages.values():
            if stage.kind == "approval":
                check_revise(stage, self.report)
                check_via(stage, self.root, self.report)

    def check_fallbacks(self, stage: ParsedStage) -> None:
        entries = [entry for entry in flattened(stage.written.get("fallback")) if entry is not None]
        # A fallback has to honour the stage's system prompt and permissions too.
        shared = {key: stage.written[key] for key in ("system", "permissions") if key in stage.model.model_fields_set}
        for written, fallback in zip(entries, stage.model.fallback, strict=False):
            model = stage.model.model_copy(update={key: getattr(fallback, key) for key in fallback.model_fields_set})
            self.check_cli(map_at(written.location, {**shared, **_named_cli(written)}), model, stage.source)

    def check_workspace(self) -> None:
        workspace = self.root.file.workspace
        if workspace and workspace.resolve:
            self.check_cli(_named_cli(self.root.written["workspace"]["resolve"]), workspace.resolve, self.root)

    def check_limits(self) -> None:
        if isinstance(limited := self.root.written.get("limits"), Map):
            own = [name for source in (self.root, *self.used.values()) if source for name in source.file.clis]
            for name in limited:
                if name not in own and name not in self.builtin:
                    self.report_unknown_cli(name, name.location, own)

    def report_unknown_cli(self, name: str, location: SourceLocation, own: Iterable[str]) -> None:
        report_unknown_cli(name, location, [*self.builtin, *own], self.report)

    def check_cli(self, written: Map, model: Any, source: Source) -> None:
        """Reports a CLI that is unknown, or that cannot honour the settings that are not templates."""
        if model.cli is None or not is_literal(written["cli"]):
            return
        definition = source.file.clis.get(model.cli) or self.root.file.clis.get(model.cli)
        if definition is None and model.cli not in self.builtin:
            self.report_unknown_cli(model.cli, written.value_location("cli"), [*self.root.file.clis, *source.file.clis])
            return
        if definition and not _is_valid(definition, self.builtin):
            return
        literal = {
            key: list(model.flags) if key == "flags" else getattr(model, key)
            for key in _CLI_SETTINGS
            if key in model.model_fields_set and key in written and is_literal(written[key])
        }
        if check := self.objections(model.cli, definition):
            for key, why in check(literal):
                self.report.add(written.value_location(key if key in written else "cli"), why)


def _named_cli(written: Any) -> Map:
    """Returns a CLI's settings as a map, for which its name alone is short."""
    return written if isinstance(written, Map) else map_at(written.location, {"cli": written})


def _is_valid(definition: CliDef, builtin: Collection[str]) -> bool:
    """Whether a CLI's definition is free of errors. One that is not cannot be asked what it supports."""
    try:
        definition.uses  # noqa: B018
    except SpecError:
        return False
    return definition.like in builtin if definition.like else bool(definition.command)
