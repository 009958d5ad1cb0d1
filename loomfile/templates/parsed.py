"""What parsing a template yields, and how the paths in it, such as `stages.plan.text`, are looked up."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from loomfile.documents.locations import SourceLocation, SpecError, choose_from, did_you_mean
from loomfile.documents.values import describe

Step = str | int | None  # None stands for a subscript that is worked out when rendering


class Reference(NamedTuple):
    """A name from the context and the fields taken from it, such as `stages.plan.text`."""

    path: tuple[Step, ...]
    line: int = 0


class Include(NamedTuple):
    """An `{% include %}` tag: the file's name, and the line in the template."""

    name: str
    line: int


class Parsed(NamedTuple):
    """A parsed template."""

    references: tuple[Reference, ...] = ()
    includes: tuple[Include, ...] = ()
    lone: bool = False  # one expression and nothing else but white space
    parts: tuple[str | Reference, ...] = ()  # the whole template, if it does not need Jinja
    tree: Any = None  # Jinja's, if it does


class TemplateParseError(SpecError):
    """Raised when a template cannot be parsed. `line` and the pattern `near` say where in the template."""

    def __init__(self, message: str, hint: str = "", line: int = 0, near: str = r"\{[{%#]") -> None:
        super().__init__(message, hint)
        self.line = line
        self.near = near

    def location_in(self, location: SourceLocation) -> SourceLocation:
        """Returns the error's location in the file, given the template's."""
        return location.find(self.near, self.line) or location


def dotted(path: tuple[Step, ...]) -> str:
    """Returns a path as it is written, such as `a.b[0]`."""
    steps = (f".{step}" if isinstance(step, str) else f"[{'…' if step is None else step}]" for step in path)
    return "".join(steps).removeprefix(".")


def field(value: Any, step: Any) -> Any:
    """Returns one field or element of a value, or None for a null value. Raises LookupError if there is none."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        try:
            return value[step]
        except KeyError:
            if isinstance(step, int):  # a stage or a field may be named `1`
                return value[str(step)]
            raise
    if isinstance(value, list | tuple | str) and isinstance(step, int):
        return value[step]
    raise KeyError(step)


def missing_field(owner: str, value: Any, step: Any) -> SpecError:
    """Returns the error that says why `field` failed. `owner` is the path to the value, where that is known."""
    if owner == "env":
        hint = did_you_mean(str(step), value) or f"Set it, or write `env.{step} | default('…')`."
        return SpecError(f"the environment has no variable `{step}`", hint)
    if isinstance(value, Mapping):
        subject = f"`{owner}`" if owner else "the map"
        return SpecError(f"{subject} has no `{step}`", name_hint(str(step), value))
    subject = f"`{owner}` is {describe(value)}, which" if owner else describe(value)
    return SpecError(f"{subject} has no {'element' if isinstance(step, int) else 'field'} `{step}`")


def unknown_name(name: str, known: Any) -> SpecError:
    """Returns the error for a name that is not in the context."""
    return SpecError(f"`{name}` is not known here", choose_from(name, (n for n in known if n[:1] != "_")))


def name_hint(name: str, known: Any) -> str:
    """Returns the hint for an unknown name, which may be a subtraction written without spaces."""
    left, minus, right = name.partition("-")
    if minus and left in known:
        return f"To subtract, put spaces around the minus: `{left} - {right}`."
    return choose_from(name, known)
