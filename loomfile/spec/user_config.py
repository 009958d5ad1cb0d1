"""The user's config file: what holds for all of their pipelines, and for `loom dispatch`."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from loomfile.documents.locations import Map, Report, SpecError, Text, map_at
from loomfile.documents.reader import read_document
from loomfile.model.errors import UsageError
from loomfile.spec.models import ConfigFile
from loomfile.spec.notify import read_channels
from loomfile.spec.sources import as_map, check_shared_templates, read_clis, report_unknown_cli
from loomfile.spec.validation import checked
from loomfile.templates.render import Templates

_SHARED = ("clis", "limits", "notify")


class UserConfig(NamedTuple):
    cli: str | None
    models: dict[str, str]  # by CLI
    written: Mapping[str, Any]

    def beneath(self, pipeline: Map) -> Map:
        """An entry of the pipeline's replaces the user's whole: half of each would be neither's CLI or channel."""
        result = map_at(pipeline.location, pipeline)
        for key in _SHARED:
            users, own = self.written.get(key), pipeline.get(key)
            if isinstance(users, Map) and (own is None or isinstance(own, Map)):
                kept = {name: each for name, each in users.items() if name not in (own or ())}
                result[key] = map_at(users.location, {**kept, **(own or {})})
        return result


def read_user_config(path: Path, builtin: Collection[str] | None = None) -> UserConfig:
    """Empty if there is no such file. Given the built-in CLIs, it checks the names of CLIs too."""
    if not os.path.exists(path):
        return UserConfig(None, {}, {})
    report = Report()
    try:
        written = as_map(read_document(path, report), path)
    except SpecError as problem:
        if problem.at is None:
            raise UsageError(problem.sentence, problem.hint) from problem
        report.stop(problem.at, problem.message, problem.hint)
    file = checked(ConfigFile, written, report)
    clis = read_clis(file.clis, builtin, report)
    read_channels(file.notify, report)
    check_shared_templates(written, clis, (), Templates(path), report)
    if builtin is not None:
        for name in _named_clis(written):
            if name not in clis and name not in builtin:
                report_unknown_cli(name, name.location, [*builtin, *clis], report)
    report.raise_any()
    return UserConfig(file.cli, {str(cli): model for cli, model in file.models.items() if model}, written)


def _named_clis(written: Map) -> Iterable[Text]:
    if isinstance(written.get("cli"), Text):
        yield written["cli"]
    for key in ("models", "limits"):
        if isinstance(written.get(key), Map):
            yield from written[key]
