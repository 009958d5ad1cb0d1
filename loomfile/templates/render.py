"""Rendering one pipeline file's templates. Values are rendered once: what comes out is never a template."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loomfile.documents import limits
from loomfile.documents.locations import Scalar, SourceLocation, SpecError, read_file, scalar_at
from loomfile.documents.values import as_text, describe, plain
from loomfile.model.errors import LoomError, TemplateError
from loomfile.templates.parsed import Reference, dotted, field, missing_field, unknown_name
from loomfile.templates.resource_limits import check_output_size, run_within_limits, size_checked
from loomfile.templates.syntax import braced, has_markup, parse

if TYPE_CHECKING:
    from loomfile.templates.sandbox import Sandbox
    from loomfile.templates.shell import Script, ScriptBuilder

Context = Mapping[str, Any]


class Templates:
    """Renders the templates of one pipeline file.

    The methods that render raise TemplateError, with the file and line if the template came from a file.
    """

    def __init__(self, pipeline: Path = Path("loom.yaml")) -> None:
        self._pipeline = pipeline
        self.files: dict[Path, Scalar] = {}  # read once, so that an edit cannot change a run under way

    def text(self, template: str, context: Context) -> str:
        """Renders a template as text."""
        if not has_markup(template):
            return str(template)
        with _explained(template):
            return self._render(template, context)

    def value(self, raw: Any, context: Context) -> Any:
        """Renders the templates in a value, at any depth. A lone expression keeps its type."""
        if isinstance(raw, Mapping):
            return {str(key): self.value(element, context) for key, element in raw.items()}
        if isinstance(raw, list | tuple):
            return [self.value(element, context) for element in raw]
        if not (isinstance(raw, str) and has_markup(raw)):
            return plain(raw)
        with _explained(raw):
            return self._evaluate(raw, raw, context) if parse(raw).lone else self._render(raw, context)

    def condition(self, raw: Any, context: Context) -> bool:
        """Evaluates a condition, written with or without braces. It must give a boolean."""
        with _explained(raw):
            value = self._evaluate(braced(raw), raw, context) if isinstance(raw, str) else raw
            if isinstance(value, bool):
                return value
            hint = "Add `| default(false)`." if value is None else "Compare it with something, as in `x != ''`."
            raise SpecError(f"the condition must give true or false, but gives {describe(value)}", hint)

    def items(self, raw: Any, context: Context) -> list[Any]:
        """Returns the items of a `for_each`: a list, or an expression that gives one."""
        if isinstance(raw, list | tuple):
            return [self.value(element, context) for element in raw]
        with _explained(raw):
            value = self._evaluate(braced(raw), raw, context) if isinstance(raw, str) else raw
            if value is None:
                return []
            if not isinstance(value, list):
                hint = "Make a list of it with `| lines` or `| from_json`." if isinstance(value, str) else ""
                raise SpecError(f"`for_each` needs a list, but this gives {describe(value)}", hint)
            if len(value) > limits.ITEMS:
                raise SpecError(f"`for_each` has {len(value):,} items; the limit is {limits.ITEMS:,}")
            return value

    def script(self, template: str, context: Context) -> Script:
        """Renders a bash script, with its values kept apart from its code."""
        from loomfile.templates.shell import ScriptBuilder

        builder = ScriptBuilder()
        with _explained(template):
            code = self._render(template, context, builder) if has_markup(template) else str(template)
            return builder.finish(code)

    def locate(self, name: str, origin: Path) -> Path:
        """Returns the path of a file named in `origin`: beside that, or else beside the pipeline file."""
        paths = [Path(os.path.abspath(file.parent / name)) for file in (origin, self._pipeline)]
        return next((path for path in paths if path in self.files or os.path.exists(path)), paths[0])

    def read(self, path: Path) -> Scalar:
        """Returns the text of a prompt file or an included one. Raises SpecError."""
        if path not in self.files:
            file = read_file(path)
            self.files[path] = scalar_at(SourceLocation(file, last_line=len(file.lines)), file.text)
        return self.files[path]

    def origin(self, raw: Any) -> Path:
        """Returns the file that a value was written in, or else the pipeline file."""
        return raw.location.file.path if isinstance(raw, Scalar) else self._pipeline

    @cached_property
    def _sandbox(self) -> Sandbox:
        from loomfile.templates.sandbox import Sandbox

        return Sandbox(self.locate, self.read)

    def _render(self, template: str, context: Context, builder: ScriptBuilder | None = None) -> str:
        parsed = parse(template)
        if parsed.tree is not None:
            return run_within_limits(partial(self._sandbox.text, template, self.origin(template), context, builder))
        pieces, size = [], 0
        for part in parsed.parts:
            text = part if isinstance(part, str) else as_text(_follow(part, context))
            size += len(text)
            check_output_size(size)
            pieces.append(text if isinstance(part, str) or not builder else builder.mark(text))
        return "".join(pieces)

    def _evaluate(self, template: str, raw: str, context: Context) -> Any:
        parsed = parse(template)
        if parsed.tree is not None:
            return run_within_limits(partial(self._sandbox.value, template, self.origin(raw), context))
        return plain(size_checked(_follow(parsed.references[0], context)))  # one var may hold another many times


def _follow(reference: Reference, context: Context) -> Any:
    """Returns the value that a reference names. Raises SpecError if there is none."""
    value: Any = context
    for depth, step in enumerate(reference.path):
        try:
            value = field(value, step)
        except LookupError:
            if depth == 0:
                raise unknown_name(str(step), context) from None
            raise missing_field(dotted(reference.path[:depth]), value, step) from None
    return value


@contextmanager
def _explained(raw: Any) -> Iterator[None]:
    """Turns a failure to render `raw` into a TemplateError with its location."""
    try:
        yield
    except (SpecError, TemplateError) as error:
        raise failure(raw, error.message, error.hint) from error
    except (LoomError, OSError):
        raise  # from the context, while it fetched a value: no fault of the template's
    except Exception as error:  # an expression can raise whatever Python can
        raise failure(raw, f"the template failed: {str(error) or type(error).__name__}") from error


def failure(raw: Any, message: str, hint: str = "") -> TemplateError:
    """Returns a TemplateError whose message starts with the location of `raw`, if it has one."""
    return TemplateError(f"{raw.location}: {message}" if hasattr(raw, "location") else message, hint)
