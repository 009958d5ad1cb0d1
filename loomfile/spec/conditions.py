"""The conditions under which stages run, as formulas, and what follows when one of them is false.

A formula is an index into one table, in which equal formulas share an entry and each comes after its parts.
Nothing is evaluated: two tests count as the same only if they are written alike and name the same things.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from loomfile.documents.values import plain
from loomfile.spec.draft import Draft
from loomfile.templates.syntax import Step, braced, parse

Formula = int
Path = tuple[Step, ...]


class _Entry(NamedTuple):
    kind: Literal["all", "any", "test", "not"]
    parts: frozenset[Formula] = frozenset()
    test: Hashable = None


class Formulas:
    def __init__(self) -> None:
        self._numbers: dict[_Entry, Formula] = {}
        self.true = self._add(_Entry("all"))
        self.false = self._add(_Entry("any"))

    def _add(self, entry: _Entry) -> Formula:
        return self._numbers.setdefault(entry, len(self._numbers))

    def test(self, test: Hashable, *, negated: bool = False) -> Formula:
        return self._add(_Entry("not" if negated else "test", test=test))

    def all_of(self, formulas: Iterable[Formula]) -> Formula:
        parts = frozenset(formulas) - {self.true}
        return next(iter(parts)) if len(parts) == 1 else self._add(_Entry("all", parts))

    def any_of(self, formulas: Iterable[Formula]) -> Formula:
        parts = frozenset(formulas) - {self.false}
        if self.true in parts:
            return self.true
        return next(iter(parts)) if len(parts) == 1 else self._add(_Entry("any", parts))

    def consequences(self, assumed_false: Mapping[Formula, int]) -> tuple[list[int], int]:
        """Works through many cases at once, each a bit in a mask, given the formulas that each assumes false.

        Returns the cases in which each formula is surely false, and the cases that contradict themselves.
        """
        entries = list(self._numbers)
        false_in = [assumed_false.get(number, 0) for number in range(len(entries))]
        for number, entry in reversed(list(enumerate(entries))):
            if entry.kind == "any":
                for part in entry.parts:
                    false_in[part] |= false_in[number]
        impossible = false_in[self.true]
        for number, entry in enumerate(entries):
            if entry.kind == "all":
                for part in entry.parts:
                    false_in[number] |= false_in[part]
            elif entry.kind == "any":
                every = -1
                for part in entry.parts:
                    every &= false_in[part]
                false_in[number] |= every
            elif entry.kind == "not" and (opposite := self._numbers.get(entry._replace(kind="test"))):
                impossible |= false_in[number] & false_in[opposite]
        return false_in, impossible


def formula_of_if(draft: Draft, formulas: Formulas, runs: Mapping[Draft, Formula]) -> Formula:
    """Returns a formula that is false when the stage's `if` is. `runs` has one for each earlier stage."""
    condition = draft.stage.if_
    if condition is None:
        return formulas.true
    if isinstance(constant := plain(condition), bool):
        return formulas.true if constant else formulas.false
    parsed = parse(braced(condition))
    paths = [reference.path for reference in parsed.references]
    if draft.stage.for_each is not None and any(path[0] == "item" for path in paths):
        # It stands for "some item passes", which cannot be taken apart at `and` and `not`.
        items = repr(plain(draft.stage.for_each))
        return formulas.test((" ".join(condition.split()), items, id(draft.siblings)))
    reader = _Reader(draft, formulas, runs)
    if parsed.tree is None:
        return reader.name(paths[0], negated=False)

    from loomfile.templates.jinja_syntax import lone_expression

    try:
        return reader.expression(lone_expression(parsed.tree), negated=False)
    except RecursionError:
        return formulas.test(draft)


def stages_tested_by_if(draft: Draft) -> list[Draft]:
    """Returns the stages whose `ok` or `status` its `if` reads: for `stages.a.stages.b.ok`, both of them."""
    if not isinstance(draft.stage.if_, str):
        return []
    named = []
    for reference in parse(braced(draft.stage.if_)).references:
        stage = _stage_in(reference.path, draft)
        if stage and reference.path[-1] in ("ok", "status"):
            named.append(stage)
            for before, step in zip(reference.path[2:], reference.path[3:], strict=False):
                if before == "stages" and str(step) in stage.inner:
                    stage = stage.inner[str(step)]
                    named.append(stage)
    return named


def _stage_in(path: Path, viewer: Draft) -> Draft | None:
    return viewer.find(str(path[1])) if path[0] == "stages" and path[1:] else None


class _Reader:
    """Turns one stage's `if` into a formula. Jinja's nodes are told apart by name, which spares its slow import."""

    def __init__(self, draft: Draft, formulas: Formulas, runs: Mapping[Draft, Formula]) -> None:
        self.draft = draft
        self.formulas = formulas
        self.runs = runs

    def expression(self, node: Any, *, negated: bool) -> Formula:
        kind = type(node).__name__
        if kind == "Not":
            return self.expression(node.node, negated=not negated)
        if kind in ("And", "Or"):
            parts = self.expression(node.left, negated=negated), self.expression(node.right, negated=negated)
            needs_both = (kind == "And") != negated
            return self.formulas.all_of(parts) if needs_both else self.formulas.any_of(parts)
        if kind == "Const" and isinstance(node.value, bool):
            return self.formulas.true if node.value != negated else self.formulas.false
        if kind == "Compare" and len(node.ops) == 1 and node.ops[0].op in ("eq", "ne"):
            return self._equality(node.expr, node.ops[0].expr, negated=negated != (node.ops[0].op == "ne"))
        if path := _path(node):
            return self.name(path, negated=negated)
        return self.formulas.test(self._identity(node), negated=negated)

    def name(self, path: Path, *, negated: bool) -> Formula:
        test = self.formulas.test((path, self._owner(path)), negated=negated)
        return test if negated else self._only_if_it_ran(test, path)

    def _equality(self, left: Any, right: Any, *, negated: bool) -> Formula:
        test = self.formulas.test(frozenset({self._identity(left), self._identity(right)}), negated=negated)
        path, value = _path(left), getattr(right, "value", None)
        if negated or not path or not value or value == "skipped":
            return test
        return self._only_if_it_ran(test, path)

    def _only_if_it_ran(self, test: Formula, path: Path) -> Formula:
        """A skipped stage's fields are null or false, so a test of one holds only if that stage ran."""
        stage = _stage_in(path, self.draft)
        return self.formulas.all_of([test, self.runs[stage]]) if stage else test

    def _identity(self, node: Any) -> Hashable:
        if isinstance(node, list):
            return tuple(map(self._identity, node))
        if not hasattr(node, "iter_fields"):
            return repr(node)
        if path := _path(node):
            return path, self._owner(path)
        return type(node).__name__, tuple(self._identity(value) for _, value in node.iter_fields())

    def _owner(self, path: Path) -> Hashable:
        """What the name belongs to: `vars.x` in a used file is not the `vars.x` of the file that uses it."""
        draft = self.draft
        if path[0] in ("vars", "env"):
            outermost = [draft, *draft.enclosing()][-1]
            return id(outermost.siblings)
        if path[0] in ("item", "round", "previous"):
            key = "for_each" if path[0] == "item" else "until"
            return next((group for group in draft.enclosing() if key in group.written), draft)
        return _stage_in(path, draft) or draft


def _path(node: Any) -> Path:
    """Returns the steps of a plain name such as `vars.a.b`, or nothing for any other expression."""
    steps: list[Step] = []
    while (kind := type(node).__name__) != "Name":
        if kind == "Getattr":
            steps.append(node.attr)
        elif kind == "Getitem" and type(node.arg).__name__ == "Const":
            steps.append(node.arg.value)
        else:
            return ()
        node = node.node
    return (node.name, *reversed(steps))
