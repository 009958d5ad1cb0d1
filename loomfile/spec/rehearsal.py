"""Rehearsal files, which script each stage's replies so that a pipeline runs with no agent."""

import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from loomfile.documents.locations import (
    File,
    Map,
    Report,
    Scalar,
    SourceLocation,
    SpecError,
    choose_from,
    location_of,
    map_at,
)
from loomfile.documents.reader import read_document
from loomfile.documents.values import as_text, describe, plain
from loomfile.spec import fields as f
from loomfile.spec.models import Model, key
from loomfile.spec.pipeline import Node, Pipeline
from loomfile.spec.validation import checked
from loomfile.templates.syntax import is_literal

RESOLVER = "workspace.resolve"  # the entry of the agent that settles conflicts, which is no stage


@dataclass(frozen=True)
class Scripted:
    """One reply. Nothing in it is a template."""

    text: str = ""  # for an approval, the person's message
    outputs: dict[str, Any] | None = None
    files: dict[str, str | None] = field(default_factory=dict)  # None deletes
    fail: bool | str = False
    approve: bool | str | None = None  # text is a choice


Replies = Literal["real"] | Scripted | tuple[Scripted, ...]


def _files(value: Any) -> dict[str, str | None]:
    if not isinstance(value, Map):
        raise f.must_be("a map of paths to their content", value)
    for name in value:
        path = PurePosixPath(name)
        if path.is_absolute() or not path.parts or {"..", ".git"} & {*path.parts} or "\0" in name:
            raise SpecError(f"`{name}` is not a file inside the workspace", "Give a relative path.", name.location)
    return {str(name): None if content is None else f.text(content) for name, content in value.items()}


def _boolean_or_text(value: Any) -> bool | str:
    data = plain(value)
    return data if isinstance(data, bool) else f.text(value)


class _Reply(Model):
    fixed = frozenset({"text", "outputs", "files", "fail", "approve"})

    text: f.Prose = key("What the stage replies or prints.", "")
    outputs: f.AnyMap = key("Its typed outputs.")
    files: Annotated[dict[str, str | None], f.Rule(_files, {})] = key("What it writes, by path.", {})
    fail: Annotated[bool | str, f.Rule(_boolean_or_text, {})] = key("Fail, with this message.", False)
    approve: Annotated[bool | str | None, f.Rule(_boolean_or_text, {})] = key("An approval's answer.")


def load_rehearsal(path: Path, pipeline: Pipeline) -> dict[str, Replies]:
    """Returns a rehearsal file's replies. Raises FileError with every error found.

    They are keyed by stage path, such as `g.x`, or by instance, such as `g[0].x`. No key is a group's.
    """
    path = Path(os.path.abspath(path))
    report = Report()
    written = _read(path, report)
    entries: dict[str, Replies] = {}
    real_groups: dict[str, Replies] = {}
    for name, value in written.items():
        if name == RESOLVER and name not in pipeline.nodes:
            if value == "real":
                report.add(name.location, "a rehearsal calls no agent to settle a conflict", "Give it `files`.")
            entries[RESOLVER] = _replies(name, value, None, report)
            continue
        if name.startswith("x-") or not (node := _node(name, pipeline, report)):
            continue
        if node.kind != "group":
            entries[str(name)] = _replies(name, value, node, report)
        elif value == "real":
            real_groups |= {name + inner: "real" for inner in _inside(node)}
        else:
            hint = f"Write `real`, or script its stages one by one, as `{name}{next(iter(_inside(node)))}`."
            report.add(name.location, f"`{name}` is a group, which has no reply of its own", hint)
    entries = real_groups | entries
    missing = [name for name, node in pipeline.nodes.items() if node.kind != "group" and name not in entries]
    if missing:
        names = ", ".join(f"`{name}`" for name in missing[:30])
        if len(missing) > 30:
            names += ", …"
        hint = f"Give each a reply, or write `{missing[0]}: real` to run it for real."
        report.add(written.location, f"the rehearsal does not say what to do for {names}", hint)
    report.raise_any()
    return entries


def _read(path: Path, report: Report) -> Map:
    start = SourceLocation(File(path, ""))
    try:
        document = read_document(path, report)
    except SpecError as error:
        report.stop_at_error(error)
    if document is not None and not isinstance(document, Map):
        message = f"a rehearsal must be a map of stage names to replies, not {describe(document)}"
        report.stop(location_of(document, start), message)
    return document or map_at(start)


def _node(name: Scalar, pipeline: Pipeline, report: Report) -> Node | None:
    """Returns the stage that an entry names, or reports that there is none."""
    path, node = "", None
    for step in name.split("."):
        stage, bracket, index = step.partition("[")
        path += f".{stage}" if node else stage
        node = pipeline.nodes.get(path)
        if node is None:
            inner = [each for each in pipeline.nodes if each.endswith(f".{name}")]
            hint = f"Did you mean `{inner[0]}`?" if inner else choose_from(name, pipeline.nodes)
            report.add(name.location, f"the pipeline has no stage `{name}`", hint)
            return None
        if bracket and not ("for_each" in node.written and index.endswith("]") and index[:-1].isdecimal()):
            hint = "A stage with `for_each` has the instances NAME[0], NAME[1] and so on."
            report.add(name.location, f"`{step}` is not an instance of a stage", hint)
            return None
    return node


def _inside(group: Node) -> list[str]:
    """Returns what follows the group's path in the path of each stage that runs in it."""
    nodes = group.graph.nodes.values() if group.graph else ()
    return [f".{node.name}{rest}" for node in nodes for rest in _inside(node) or [""]]


def _replies(name: Scalar, value: Any, node: Node | None, report: Report) -> Replies:
    if value == "real":
        return "real"
    if value is None or value == []:
        report.add(name.location, f"`{name}` has no reply", "Write `real`, its text, or `{}` for an empty reply.")
        return Scripted()
    if isinstance(value, list):
        return tuple(_reply(each, location_of(each, name.location), node, report) for each in value)
    return _reply(value, value.location, node, report)


def _resembles_real(value: Any) -> bool:
    """Whether the value is `real` but for case, accents or punctuation.

    Taking it for `real` could cost money, and taking it for a reply would skip the stage unnoticed.
    """
    letters = filter(str.isalnum, unicodedata.normalize("NFKD", value)) if isinstance(value, str) else ()
    return "".join(letters).lower() == "real"


def _reply(value: Any, location: SourceLocation, node: Node | None, report: Report) -> Scripted:
    if value is None or value == "real" or isinstance(value, list):
        hint = "`real` stands for all of a stage's calls, so it cannot be in a list." if value == "real" else ""
        report.add(location, f"a reply must be text or a map, not {describe(value)}", hint)
        return Scripted()
    if _resembles_real(value):
        hint = "Write `real` in plain lower-case letters and nothing else, or `{text: …}` for a reply."
        report.add(location, f"{describe(value)} is not `real`", hint)
        return Scripted()
    written = value if isinstance(value, Map) else map_at(location, {"text": value})
    reply = checked(_Reply, written, report)
    path = node.path if node else RESOLVER
    is_approval = node is not None and node.kind == "approval"
    for name in ("outputs", "files", "fail") if is_approval else ("approve",):
        if name in written:
            message = f"`{path}` is {'' if is_approval else 'not '}an approval, so it cannot have `{name}`"
            hint = "To reject, write `approve: false`." if is_approval else ""
            report.add(written.key_location(name), message, hint)
    approve = _answer(reply.approve, written, node, report) if node and is_approval else None
    return Scripted(reply.text or "", plain(reply.outputs), dict(reply.files), reply.fail, approve)


def _answer(answer: bool | str | None, written: Map, approval: Node, report: Report) -> bool | str | None:
    """Returns an approval's scripted answer, and reports one that it does not allow."""
    choices: tuple[str, ...] = getattr(approval.stage, "choices", ())
    if answer is None:
        hint = "Add `approve: true`, `approve: false` or a choice; or write `real` to be asked."
        report.add(written.location, f"the reply for `{approval.path}` gives no answer", hint)
        return None
    if as_text(answer) in choices:
        return as_text(answer)
    if answer in ("yes", "no"):
        answer = answer == "yes"
    allowed: list[bool | str] = [*(choices or [True]), False]
    if answer not in allowed and is_literal(approval.written.get("choices")):
        message = f"`approve` must be {' or '.join(map(as_text, allowed))}, not `{as_text(answer)}`"
        report.add(written.value_location("approve"), message)
    return answer
