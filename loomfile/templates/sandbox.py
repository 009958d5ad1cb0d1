"""Rendering with Jinja, for the templates that hold more than plain paths."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import BuiltinMethodType
from typing import Any

from jinja2 import BaseLoader, Environment, Template, Undefined, nodes
from jinja2.compiler import CodeGenerator
from jinja2.environment import TemplateExpression
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import missing

from loomfile.documents.locations import SpecError
from loomfile.documents.values import plain
from loomfile.templates.filters import (
    FILTERS,
    GLOBALS,
    NULL,
    RENDERING,
    TESTS,
    Rendering,
    Unknown,
    unknown,
    written,
)
from loomfile.templates.jinja_syntax import lone_expression, parse_with_jinja
from loomfile.templates.parsed import field, missing_field, unknown_name
from loomfile.templates.resource_limits import (
    FILTER_SIZES,
    METHOD_SIZES,
    check_estimate,
    check_output_size,
    expanded_size,
    size_checked,
)
from loomfile.templates.shell import ScriptBuilder
from loomfile.templates.syntax import parse

_MAP_METHODS = frozenset({"get", "items", "keys", "values"})
_LARGEST_NUMBER = 100_000  # bits
_BUILDER: ContextVar[ScriptBuilder | None] = ContextVar("builder", default=None)  # Jinja gives `concat` no context


class _LazyContext(Context):
    """Asks loom's context only for the names that are used, since some run git to find their value."""

    def resolve_or_missing(self, key: str) -> Any:
        value = super().resolve_or_missing(key)
        if value is not missing:
            return value
        context = self.parent[RENDERING].context
        value = missing if key.startswith("_") else context.get(key, missing)
        if value is missing:
            return unknown(lambda: unknown_name(key, context))
        if key == "env":
            return _Environ(value)
        return NULL if value is None else value


class _Environ(Mapping[str, str]):
    """Marks the environment, so that a miss does not list its variables."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables

    def __getitem__(self, name: str) -> str:
        return self._variables[name]

    def __iter__(self) -> Any:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)


def _joined(pieces: Iterable[str]) -> str:
    """Joins the pieces of output. Raises SpecError past the limit on its size."""
    kept, size = [], 0
    for piece in pieces:
        size += len(piece)
        check_output_size(size)
        kept.append(ScriptBuilder.marked(piece))
    return "".join(kept)


def _captured(pieces: Iterable[str]) -> str:
    """Returns the text that a macro or a block wrote."""
    builder = _BUILDER.get()
    return builder.block(_joined(pieces)) if builder else _joined(pieces)


class _Includes(BaseLoader):
    def __init__(self, read: Callable[[Path], str]) -> None:
        self.read = read

    def load(self, environment: Environment, name: str, globals: MutableMapping[str, Any] | None = None) -> Template:
        return _compile(environment, parse_with_jinja(str(self.read(Path(name)))).tree, Path(name))


class _SizeCheckingGenerator(CodeGenerator):
    """Checks the size of lists and maps that no filter or call makes: literals, and a macro's spare arguments."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> None:
        spare = isinstance(node, nodes.Name) and node.name in ("varargs", "kwargs")
        is_made = spare or isinstance(node, nodes.List | nodes.Tuple | nodes.Dict)
        if is_made and getattr(node, "ctx", "load") == "load":
            self.write("environment.size_checked(")
            super().visit(node, *args, **kwargs)
            self.write(")")
        else:
            super().visit(node, *args, **kwargs)


def _compile(environment: Environment, tree: nodes.Template, origin: Path) -> Template:
    code = environment.compile(tree.set_environment(environment), str(origin))  # type: ignore[call-overload]
    return Template.from_code(environment, code, environment.make_globals(None))


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox with loom's filters, its null and its limits on size."""

    context_class = _LazyContext
    code_generator_class = _SizeCheckingGenerator
    size_checked = staticmethod(size_checked)
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_captured)

    def __init__(self, locate: Callable[[str, Path], Path], read: Callable[[Path], str]) -> None:
        super().__init__(undefined=Unknown, finalize=written, optimized=False, loader=_Includes(read))
        self.filters, self.tests, self.globals = FILTERS, TESTS, GLOBALS
        self._locate = cache(lambda name, parent: str(locate(name, Path(parent))))
        self._compiled: dict[tuple[str, Path, bool], Template] = {}

    def text(self, template: str, origin: Path, context: Mapping[str, Any], builder: ScriptBuilder | None) -> str:
        """Renders a template as text, with placeholders for its values if there is a `builder`."""
        token = _BUILDER.set(builder)
        try:
            return _joined(self._template(template, origin, False).generate({RENDERING: Rendering(context, builder)}))
        finally:
            _BUILDER.reset(token)

    def value(self, template: str, origin: Path, context: Mapping[str, Any]) -> Any:
        """Evaluates a template that is one expression, and returns plain data."""
        expression = TemplateExpression(self._template(template, origin, True), undefined_to_none=False)
        return size_checked(plain(expression({RENDERING: Rendering(context)})))

    def _template(self, template: str, origin: Path, as_value: bool) -> Template:
        key = (template, origin, as_value)
        if key not in self._compiled:
            tree = parse(template).tree
            if as_value:
                assign = nodes.Assign(nodes.Name("result", "store"), lone_expression(tree), lineno=1)
                tree = nodes.Template([assign], lineno=1)
            self._compiled[key] = _compile(self, tree, origin)
        return self._compiled[key]

    def join_path(self, template: str, parent: str) -> str:
        return self._locate(template, parent)

    def getattr(self, obj: Any, attribute: Any) -> Any:
        """Returns a field or else a method. A map shows nothing of the Python object behind it."""
        if isinstance(obj, Undefined):
            return obj
        try:
            value = field(obj, attribute)
        except LookupError:
            has_method = attribute in _MAP_METHODS if isinstance(obj, Mapping) else isinstance(attribute, str)
            if has_method and hasattr(obj, attribute):
                return super().getattr(obj, attribute)
            return unknown(lambda: missing_field("env" if isinstance(obj, _Environ) else "", obj, attribute))
        return NULL if value is None else value

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(argument, Undefined):
            return argument
        return self.getattr(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `format`
        if isinstance(method, BuiltinMethodType) and method.__name__ in METHOD_SIZES:
            args = tuple(list(each) if isinstance(each, Iterator) else each for each in args)  # to be measured
            own = {name: value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")}
            check_estimate(METHOD_SIZES[method.__name__], method.__self__, *args, **own)
        return NULL if function is NULL else size_checked(super().call(context, function, *args, **kwargs))

    def unsafe_undefined(self, obj: Any, attribute: str) -> Undefined:
        return unknown(lambda: SpecError(f"a template may not use `{attribute}`"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and isinstance(left, str | bytes) and isinstance(right, str | bytes):
            check_output_size(len(left) + len(right))
        elif operator == "+" and isinstance(left, list | tuple) and isinstance(right, list | tuple):
            # Only the part that is added: measuring a whole list at each iteration of a loop would be slow.
            context[RENDERING].grow(expanded_size(min(right, left, key=len)))
        elif operator == "%" and isinstance(left, str | bytes):
            check_estimate(FILTER_SIZES["format"], left, *(right if isinstance(right, tuple) else [right]))
        elif operator in ("*", "**") and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _LARGEST_NUMBER:
                raise SpecError("the template calculates too large a number")
        elif operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, str | bytes | list | tuple) and isinstance(times, int):
                    check_output_size(
                        (len(repeated) if isinstance(repeated, str | bytes) else expanded_size(repeated)) * times
                    )
        return super().call_binop(context, operator, left, right)
