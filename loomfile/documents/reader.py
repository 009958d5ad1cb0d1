"""Parses YAML into Map, Seq and Scalar.

This reads libyaml's events. Its composer recurses in C, so deep nesting would crash the process, and it cannot count
what aliases expand to.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from loomfile.documents import limits
from loomfile.documents.locations import (
    SMART_QUOTES,
    SMART_QUOTES_HINT,
    File,
    Map,
    Report,
    Scalar,
    Seq,
    SourceLocation,
    SpecError,
    did_you_mean,
    location_of,
    map_at,
    read_file,
    scalar_at,
)
from loomfile.documents.values import plain
from loomfile.model.diagnostics import FileError

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_UNQUOTED = "a value that starts with `{{` needs quotes"
_QUOTE_TEMPLATE = 'YAML reads a bare `{` as the start of a map. Put the whole value in quotes: "{{ … }}".'
_TOO_DEEP = f"this is nested more than {limits.YAML_DEPTH} deep"
_QUOTE_STAR = 'YAML reads a leading `*` as an alias. Put a glob in quotes: "*.py".'

# What the line looks like, and the likely fix; the first match wins.
_SYNTAX_HINTS = (
    (r"^ *\t", "YAML is indented with spaces. Replace the tabs."),
    (r"^```", "Remove the Markdown fence around the YAML."),
    (f"[:,\\[-] *[{SMART_QUOTES}]", SMART_QUOTES_HINT),
    (r"(^ *-|:|[\[,]) *\{[{%]|: [\[{][^\"']*\{\{", _QUOTE_TEMPLATE),
    (r"[:,\[-] *\*", _QUOTE_STAR),
    (r"[{,].*: *list\[", 'Inside `{ }`, put the type in quotes: "list[string]".'),
    (r": +\".*\\", "In double quotes a backslash starts an escape. Use single quotes, or a `|` block."),
    (r": +[^\s\"'\[{].*:( |$)", "A value that holds `: ` needs quotes around it, or a `|` block."),
    (r": +([`@%!]|[\"'].*[\"'] *[^\s#]|\[.*\] *[^\s#])", "Put the whole value in quotes, or in a `|` block."),
)


def read_document(path: Path, report: Report) -> Any:
    return parse_document(read_file(path), report)


def parse_document(file: File, report: Report) -> Any:
    """Returns the file's one YAML document. Raises SpecError if it is not YAML; lesser errors go to the report."""
    builder = _Builder(file, report)
    try:
        return builder.document()
    except yaml.MarkedYAMLError as error:
        if builder.unquoted and error.problem_mark and error.problem_mark.line == builder.unquoted.line:
            raise SpecError(_UNQUOTED, _QUOTE_TEMPLATE, builder.unquoted) from error  # the same error
        raise _syntax_error(file, error) from error
    except (yaml.YAMLError, UnicodeError) as error:
        whole = SourceLocation(file, last_line=len(file.lines))
        at = whole.find(yaml.reader.Reader.NON_PRINTABLE.pattern) or whole
        raise SpecError("YAML does not allow this control character", "Remove it.", at) from error


def parse_data(text: str) -> Any:
    """Returns YAML as plain data, for a var's value or what `from_yaml` is given. Raises SpecError."""
    report = Report()
    try:
        value = parse_document(File(Path("value"), text), report)
        report.raise_any()
    except SpecError as error:
        raise SpecError(f"{error.message} (line {error.at.line + 1 if error.at else 1})") from error
    except FileError as error:
        raise SpecError(f"{error.diagnostics[0].message} (line {error.diagnostics[0].line})") from error
    return plain(value)


def merged(base: Any, over: Any) -> Any:
    """Returns `over` merged into `base`: maps merge at every depth, and any other value replaces."""
    if not (isinstance(base, Map) and isinstance(over, Map)):
        return over
    result = map_at(base.location, base)
    for key, value in over.items():
        result[key] = merged(base.get(key), value)
    return result


def _syntax_error(file: File, error: yaml.MarkedYAMLError) -> SpecError:
    """Returns libyaml's error with the likeliest location and hint."""
    marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
    locations = [SourceLocation(file, mark.line, mark.column) for mark in marks] or [SourceLocation(file)]
    message = f"this is not valid YAML: {error.problem}"
    if "nesting depth" in message:  # libyaml reads ahead, so it may meet its own limit first
        return SpecError(_TOO_DEEP, at=locations[0])
    if "quoted scalar" in (error.context or "") and "escape" not in (error.problem or ""):
        return SpecError("this quote is never closed", "Add the closing quote.", locations[-1])
    if any(
        re.search(r"(^|[:-]) *\xa0", line)
        for line in file.lines[max(locations[-1].line - 1, 0) : locations[0].line + 1]
    ):
        return SpecError(
            message, "Replace the no-break space on this line or the one before with a plain one.", locations[0]
        )
    if "simple key" in (error.context or ""):
        return SpecError(message, "Write `key: value`, or indent the line to continue a value.", locations[-1])
    in_brackets = "flow" in (error.context or "")
    for location in locations if in_brackets else locations[:1]:
        for pattern, hint in _SYNTAX_HINTS:
            if re.search(pattern, location.source[:500]):
                return SpecError(message, hint, location)
    if in_brackets:
        return SpecError(message, "Close the bracket, and quote values that hold any of `,[]{}`.", locations[-1])
    return SpecError(message, "Check the indentation here and on the line before.", locations[0])


class _Builder:
    """Builds a document from libyaml's events, within the limits on size and depth."""

    def __init__(self, file: File, report: Report) -> None:
        self.file = file
        self.report = report
        self.next_event: Any = _Loader(file.text).get_event
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # value, size, height
        self.unquoted: SourceLocation | None = None  # the last template that lacked quotes
        self.size = 0
        self.deepest = 0

    def document(self) -> Any:
        self.next_event()
        if isinstance(self.next_event(), yaml.StreamEndEvent):
            return None
        value = self.value(self.next_event(), 0)
        self.next_event()
        while not isinstance(event := self.next_event(), yaml.StreamEndEvent):
            if self.value(self.next_event(), 0) is not None:
                raise SpecError("a second YAML document starts here", "Remove the `---`.", self.location(event))
            self.next_event()
        return value

    def location(self, event: Any) -> SourceLocation:
        return SourceLocation(self.file, event.start_mark.line, event.start_mark.column, event.end_mark.line)

    def value(self, event: Any, depth: int) -> Any:
        """Returns the value that starts at this event, resolving an alias or recording an anchor."""
        if type(event) is yaml.AliasEvent:
            return self.alias(event, depth)
        if event.anchor is None:
            return self.node(event, depth)
        size, deepest, self.deepest = self.size, self.deepest, depth
        value = self.node(event, depth)
        self.anchors[event.anchor] = (value, self.size - size, self.deepest - depth)
        self.deepest = max(deepest, self.deepest)
        return value

    def alias(self, event: Any, depth: int) -> Any:
        location = self.location(event)
        if event.anchor not in self.anchors:
            hint = did_you_mean(event.anchor, self.anchors) or _QUOTE_STAR
            raise SpecError(f"no anchor `&{event.anchor}` is complete before this alias", hint, location)
        value, size, height = self.anchors[event.anchor]
        self.count(size, depth + height, location)
        return value

    def count(self, size: int, depth: int, location: SourceLocation) -> None:
        """Adds to the document's expanded size. Raises SpecError if it is now too large or too deep."""
        self.size += size
        if self.size > limits.YAML_SIZE:
            limit = limits.YAML_SIZE // limits.MIB
            raise SpecError(f"with its aliases expanded, the YAML is over the limit of {limit} MiB", at=location)
        if depth > self.deepest:
            self.deepest = depth
            if depth > limits.YAML_DEPTH:
                raise SpecError(_TOO_DEEP, at=location)

    def node(self, event: Any, depth: int) -> Any:
        """Returns the scalar, sequence or mapping that starts at this event."""
        location = self.location(event)
        if event.tag and event.tag != "tag:yaml.org,2002:str":
            hint = "If the value starts with `!`, put it in quotes. In an expression, write `not`."
            self.report.add(location, "YAML reads this as a tag, and loom has no tags", hint)
            if type(event) is yaml.ScalarEvent:
                return scalar_at(location, event.value or "true")  # a placeholder that any key takes
        if type(event) is yaml.ScalarEvent:
            self.count(max(len(event.value), limits.VALUE_SIZE), depth, location)
            bare = event.implicit[0]
            return None if bare and event.value in _NULLS else scalar_at(location, event.value, bare)
        self.count(limits.VALUE_SIZE, depth, location)
        if type(event) is yaml.MappingStartEvent:
            return self.mapping(location, depth + 1)
        elements = Seq()
        elements.location = location
        while type(event := self.next_event()) is not yaml.SequenceEndEvent:
            elements.append(self.value(event, depth + 1))
        return elements

    def mapping(self, location: SourceLocation, depth: int) -> Map | Scalar:
        mapping = map_at(location)
        inherited: list[Any] = []
        is_template = False
        while type(event := self.next_event()) is not yaml.MappingEndEvent:
            key = self.value(event, depth)
            if key is None:
                key = scalar_at(self.location(event), getattr(event, "value", ""))
            value = self.value(self.next_event(), depth)
            if not isinstance(key, Scalar):
                is_template = location.source.startswith("{{", location.column)
                if not is_template:
                    self.report.add(key.location, "a key must be a name, not a list or a map")
            elif key == "<<" and key.bare:
                inherited += value if isinstance(value, Seq) else [value]
            elif key in mapping:
                hint = f"It is also on line {mapping.key_location(key).line + 1}. Keep one of them."
                self.report.add(key.location, f"`{key}` is given twice", hint)
            else:
                mapping[key] = value
        if is_template:
            self.unquoted = location
            self.report.add(location, _UNQUOTED, _QUOTE_TEMPLATE)
            return scalar_at(location, "{{ none }}")  # a placeholder that any key takes
        for other in inherited:
            if not isinstance(other, Map):
                self.report.add(location_of(other, location), "`<<` takes a map, or a list of maps")
                continue
            for key, value in other.items():
                mapping.setdefault(key, value)
        return mapping
