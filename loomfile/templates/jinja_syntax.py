"""Parsing the templates that need Jinja, with loom's two changes to its syntax."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from jinja2 import Environment, TemplateSyntaxError, nodes
from jinja2.lexer import Lexer

from loomfile.documents.locations import SMART_QUOTES, SMART_QUOTES_HINT, SpecError, did_you_mean
from loomfile.templates.filters import FILTERS, GLOBALS, TESTS
from loomfile.templates.parsed import Include, Parsed, Reference, Step, TemplateParseError
from loomfile.templates.resource_limits import run_within_limits

Token = tuple[int, str, str]

_NOT_A_COMMENT = re.compile(r"(?<=\$\{)#|(?<=\{)#(?![-\s])")
_HIDDEN_HASH = "\udc23"  # a lone surrogate, which no file can hold
_IMPLICIT = frozenset({"loop", "caller", "varargs", "kwargs", *GLOBALS})
_GIVEN = frozenset({"vars", "env", "stages", "previous", "item", "round", "diff"})
_RAW = "If the braces are meant as text, put them between {% raw %} and {% endraw %}."
_SYNTAX_HINTS = (
    (r"\{\{-?\s*(\w+ +)?[.$]", f"This looks like a Go template. {_RAW}"),
    (f"[{SMART_QUOTES}]", SMART_QUOTES_HINT),
    (r"&&|\|\||!(?!=)", "Write `and`, `or` and `not` in an expression."),
)


class _Lexer(Lexer):
    def tokeniter(self, source: str, *args: Any, **kwargs: Any) -> Iterator[Token]:
        tokens = super().tokeniter(_NOT_A_COMMENT.sub(_HIDDEN_HASH, source), *args, **kwargs)
        return _join_hyphens([(line, kind, text.replace(_HIDDEN_HASH, "#")) for line, kind, text in tokens])


def _join_hyphens(tokens: list[Token]) -> Iterator[Token]:
    """Yields the tokens with `.code-review` turned into `['code-review']`. `loop.index-1` stays a subtraction."""

    def is_word(index: int) -> bool:
        return index < len(tokens) and tokens[index][1] in ("name", "integer", "float")

    index = 0
    while index < len(tokens):
        line, kind, text = tokens[index]
        end = index + 1
        if (kind, text) == ("operator", ".") and tokens[index - 1][2] != "loop" and is_word(end):
            while is_word(end) or (is_word(end + 1) and tokens[end][1:] == ("operator", "-")):
                end += 1
        if end - index > 2:
            name = "".join(token[2] for token in tokens[index + 1 : end])
            yield from ((line, "operator", "["), (line, "string", f"'{name}'"), (line, "operator", "]"))
            index = end
        else:
            yield tokens[index]
            index += 1


class _Parser(Environment):
    @property
    def lexer(self) -> Lexer:
        return _lexer()


@cache
def _parser() -> _Parser:
    return _Parser(keep_trailing_newline=True)


@cache
def _lexer() -> Lexer:
    return _Lexer(_parser())


def parse_with_jinja(template: str) -> Parsed:
    """Parses a template into a new tree. Raises TemplateParseError."""
    try:
        return run_within_limits(lambda: _read(template))
    except TemplateParseError:
        raise
    except SpecError as error:
        raise TemplateParseError(f"{error.message}, just to be read", "Give it fewer tags.") from error


def _read(template: str) -> Parsed:
    reader = _Reader()
    try:
        tree = _parse(template)
        reader.read(tree)
    except TemplateSyntaxError as error:
        raise _syntax_error(template, error) from error
    except RecursionError as error:
        raise TemplateParseError("this template is nested too deeply") from error
    references = tuple(found for found in reader.references if found.path[0] not in reader.locals)
    return Parsed(references, tuple(reader.includes), lone_expression(tree) is not None, (), tree)


def _parse(template: str) -> nodes.Template:
    try:
        return _parser().parse(template)
    except ValueError as error:  # from int()
        raise TemplateParseError("this template holds too long a number") from error


def lone_expression(tree: nodes.Template) -> nodes.Expr | None:
    """Returns the template's one expression, or None if it holds anything else but white space."""
    if len(tree.body) != 1 or not isinstance(tree.body[0], nodes.Output):
        return None
    shown = [n for n in tree.body[0].nodes if not (isinstance(n, nodes.TemplateData) and n.data.isspace())]
    return shown[0] if len(shown) == 1 and not isinstance(shown[0], nodes.TemplateData) else None


def _syntax_error(template: str, error: TemplateSyntaxError) -> TemplateParseError:
    line = error.lineno - 1
    text = "".join(template.split("\n")[line : line + 1])
    markup = " ".join(re.findall(r"\{[{%].*?(?:[%}]\}|$)", text[:1000]))
    cause = re.sub(r" at \d+$", "", error.message or "").rstrip(".")
    cause = cause.replace("end of print statement", "}}").replace("end of statement block", "%}")
    message = f"this template cannot be read: {cause}"
    for pattern, hint in _SYNTAX_HINTS:
        if re.search(pattern, markup):
            return TemplateParseError(message, hint, line, pattern)
    return TemplateParseError(message, _RAW, line)


class _Reader:
    """Walks a tree once, to collect the names and files that it uses and to insert loom's internal filters."""

    def __init__(self) -> None:
        self.references: list[Reference] = []
        self.includes: list[Include] = []
        self.locals = set(_IMPLICIT)

    def read(self, node: nodes.Node) -> None:
        if isinstance(node, nodes.Name | nodes.Getattr | nodes.Getitem):
            self.path(node)
            return
        children = list(node.iter_child_nodes())
        if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
            children[0] = node.node.node  # the last step is a method, not a field
        self.note(node)
        for child in children:
            self.read(child)
        # `~` would write a list or a boolean as Python does, and a loop must be counted.
        if isinstance(node, nodes.Concat):
            parts: Any = node.nodes[1:]
            node.nodes = [nodes.Filter(node.nodes[0], "_concatenated", parts, [], None, None, lineno=node.lineno)]
        elif isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_counted")
        elif isinstance(node, nodes.FilterBlock):  # Jinja would write its result unasked, so in a script as code
            node.filter = _filtered(node.filter, "_written")
        elif isinstance(node, nodes.Filter) and node.name == "shell" and self.is_given(node):
            node.kwargs.append(nodes.Keyword("_given", nodes.Const(True)))  # type: ignore[arg-type]

    def is_given(self, node: nodes.Filter) -> bool:
        """Whether the filter's input is made only of constants and of loom's own names."""
        in_block = any(each.node is None for each in (node, *node.find_all(nodes.Filter)))
        return not in_block and {name.name for name in node.find_all(nodes.Name)} <= _GIVEN - self.locals

    def path(self, node: nodes.Node) -> None:
        """Records the reference that a name and its fields make, or the local variable that it sets."""
        steps: list[Step] = []
        while isinstance(node, nodes.Getattr | nodes.Getitem):
            if isinstance(node, nodes.Getattr):
                steps.append(node.attr)
            elif isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str | int):
                steps.append(node.arg.value)
            else:
                steps.append(None)
                self.read(node.arg)
            node = node.node
        if not isinstance(node, nodes.Name):
            self.read(node)
        elif node.ctx == "load":
            self.references.append(Reference((node.name, *reversed(steps)), node.lineno - 1))
        else:
            self.locals.add(node.name)

    def note(self, node: nodes.Node) -> None:
        """Records an include or a macro. Raises TemplateParseError for a filter, test or tag that is not available."""
        line = (node.lineno or 1) - 1
        if isinstance(node, nodes.Filter | nodes.Test):
            kind, known = ("filter", FILTERS) if isinstance(node, nodes.Filter) else ("test", TESTS)
            if node.name not in known:
                hint = did_you_mean(node.name, known)
                raise TemplateParseError(f"there is no {kind} `{node.name}`", hint, line, rf"\b{node.name}\b")
        elif isinstance(node, nodes.Macro):
            self.locals.add(node.name)
        elif isinstance(node, nodes.Include):
            name = getattr(node.template, "value", None)
            if not isinstance(name, str) or node.ignore_missing or not node.with_context:
                hint = 'Write {% include "file.md" %}; choose between files with {% if %}.'
                raise TemplateParseError("`include` takes a file's name in quotes, and nothing else", hint, line)
            self.includes.append(Include(name, line))
        elif isinstance(node, nodes.Extends | nodes.Import | nodes.FromImport | nodes.EvalContextModifier):
            hint = 'To share text, use {% include "file.md" %}.'
            raise TemplateParseError("`extends`, `import` and `autoescape` are not available", hint, line)


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)
