"""Finds exposed approvals: those that could be skipped through their needs while a later stage still runs.

A stage is skipped when all its needs were, but one need that ran is enough to start it. So a later stage with a
second need would run with nobody asked. A group that holds an approval counts as an approval here, since skipping the
group skips the approval.

The condition under which each stage runs becomes a boolean formula. Nothing is evaluated: two tests count as the same
only if they are written alike and name the same things. For each approval there is one case, "all its needs were
skipped", and the analysis works out which formulas are then false. Each case is a bit in a mask, so one pass over the
stages serves many approvals.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from loomfile.documents.locations import Report
from loomfile.documents.values import plain
from loomfile.spec.stages import ParsedStage, in_order
from loomfile.templates.parsed import Step
from loomfile.templates.syntax import braced, parse

_APPROVALS_PER_PASS = 4096  # bounds the size of a mask
_MAX_REPEATS = 4

Formula = int
ReferencePath = tuple[Step, ...]


def check_approvals(stages: Mapping[str, ParsedStage], report: Report) -> None:
    """Reports each exposed approval. The graph must have no other errors.

    An exposed approval with an `if` of its own is not reported, but marked to ask even when its needs were skipped.
    """
    groups = dict(_walk(stages, None))
    approvals = [stage for stage in groups if stage.model.needs and _counts_as_approval(stage)]
    if not approvals or all(stage.model.if_ is None for stage in groups):
        return
    for repeat in range(_MAX_REPEATS + 1):
        analysis = _Analysis(groups, set(approvals))
        exposed = analysis.exposed([approval for approval in approvals if not approval.asks_after_skipped_needs])
        conditional = [approval for approval in exposed if _has_own_if(approval)]
        if not conditional:
            break
        # An approval that asks lets its dependents run, which may expose another. If that goes on, all of them ask.
        if repeat >= _MAX_REPEATS - 1:
            conditional = [approval for approval in approvals if _has_own_if(approval)]
        for approval in conditional:
            approval.asks_after_skipped_needs = True
    for approval in exposed:
        _report(approval, analysis.stage_that_runs_after(approval), report)


def _walk(
    stages: Mapping[str, ParsedStage], group: ParsedStage | None
) -> Iterator[tuple[ParsedStage, ParsedStage | None]]:
    """Yields each stage with its group, after that group and after the stages that it waits for."""
    for stage in in_order(stages):
        yield stage, group
        if stage.inner:
            yield from _walk(stage.inner, stage)


def _has_own_if(approval: ParsedStage) -> bool:
    return approval.kind == "approval" and approval.model.if_ is not None


def _counts_as_approval(stage: ParsedStage) -> bool:
    """Whether the stage is an approval, or a group that holds one and is not marked `always`."""
    return stage.kind == "approval" or (not _is_always(stage) and _approval_in(stage) is not None)


def _approval_in(group: ParsedStage) -> ParsedStage | None:
    """Returns an approval in the group that no `if` inside the group makes optional."""
    for stage in group.inner.values():
        if stage.model.if_ is not None:
            continue
        if stage.kind == "approval":
            return stage
        if found := _approval_in(stage):
            return found
    return None


def _is_always(stage: ParsedStage) -> bool:
    return getattr(stage.model, "always", False)


def _report(approval: ParsedStage, later: ParsedStage, report: Report) -> None:
    needs = approval.model.needs
    skipped = f"`{needs[0]}` is" if len(needs) == 1 else "all its needs are"
    condition = " or ".join(f"stages.{name}.ok" for name in needs[:5])
    if len(needs) > 5:
        condition += " or …"
    subject, own_if = f"the approval `{approval.name}`", "an `if` of its own"
    if inner := _approval_in(approval):
        # A group stays skipped with its needs whatever its `if` says, so that `if` has to say as much.
        subject = f"the group `{approval.name}`, with its approval `{inner.name}`,"
        own_if = "an `if` that is false when it is meant to be skipped"
    report.add(
        approval.written.key_location("needs"),
        f"{subject} is skipped when {skipped}, and `{later.name}` would still run, with nobody asked",
        f"Add a need that is never skipped, so that it always asks; or give it {own_if}, such as `if: {condition}`.",
    )


class _Analysis:
    """The formulas for when each stage runs, and the queries on them."""

    def __init__(self, groups: Mapping[ParsedStage, ParsedStage | None], approvals: Collection[ParsedStage]) -> None:
        """Builds the formulas. `groups` gives every stage's group, in the order of `_walk`."""
        self.groups = groups
        self.formulas = formulas = _Formulas()
        self.a_need_ran: dict[ParsedStage, Formula] = {}
        self.is_reached: dict[ParsedStage, Formula] = {}  # its groups run and its `if` is true
        self.counts: dict[ParsedStage, Formula] = {}  # it runs, and a person's yes was meant to come first
        runs: dict[ParsedStage, Formula] = {}  # given that its group does
        for stage, group in groups.items():
            needs = [runs[need] for need in map(stage.find, stage.model.needs) if need]
            depends_on_needs = needs and not _is_always(stage) and not stage.asks_after_skipped_needs
            self.a_need_ran[stage] = formulas.any_of(needs) if depends_on_needs else formulas.true
            condition = _formula_of_if(stage, formulas, runs)
            # An `if` that tests how an approval ended has provided for its being skipped, so it is taken not to run.
            checked_approvals = [self._asked(named) for named in _stages_tested_by_if(stage) if named in approvals]
            runs[stage] = formulas.all_of([condition, self.a_need_ran[stage], *checked_approvals])
            around = [self.is_reached[group], self.a_need_ran[group]] if group else []
            self.is_reached[stage] = formulas.all_of([condition, *around])
            in_counted_group = self.counts[group] if group else formulas.true
            counted = formulas.all_of([runs[stage], in_counted_group])
            self.counts[stage] = formulas.false if _is_always(stage) else counted

    def _asked(self, approval: ParsedStage) -> Formula:
        """Returns the formula for "this approval was asked"."""
        return self.formulas.test(("asked", approval))

    def exposed(self, approvals: Sequence[ParsedStage]) -> list[ParsedStage]:
        """Returns those of the approvals that could be skipped through their needs while a later stage runs."""
        skippable = [approval for approval in approvals if self.a_need_ran[approval] != self.formulas.true]
        found = []
        for first in range(0, len(skippable), _APPROVALS_PER_PASS):
            cases = skippable[first : first + _APPROVALS_PER_PASS]
            false_in, impossible = self._consequences(cases)
            running_after = self._running_after(false_in)
            for bit, approval in enumerate(cases):
                ruled_out = impossible | false_in[self.is_reached[approval]]
                if running_after[approval] & ~ruled_out & (1 << bit):
                    found.append(approval)
        return found

    def _consequences(self, approvals: Collection[ParsedStage]) -> tuple[list[int], int]:
        """Returns `_Formulas.consequences`, where case n is that all the needs of the nth approval were skipped."""
        assumed_false: dict[Formula, int] = defaultdict(int)
        for bit, approval in enumerate(approvals):
            assumed_false[self.a_need_ran[approval]] |= 1 << bit
            assumed_false[self._asked(approval)] |= 1 << bit
        return self.formulas.consequences(assumed_false)

    def _running_after(self, false_in: Sequence[int]) -> dict[ParsedStage, int]:
        """Returns, for each stage, the cases in which some stage that waits for it, or for its group, may run."""
        running: dict[ParsedStage, int] = defaultdict(int)  # for a group: some stage inside it
        after: dict[ParsedStage, int] = defaultdict(int)
        for stage, group in reversed(list(self.groups.items())):
            if not stage.inner:
                running[stage] = ~false_in[self.counts[stage]]
            if group:
                running[group] |= running[stage]
            for dependency in stage.dependencies():
                after[dependency] |= running[stage] | after[stage]
        for stage, group in self.groups.items():
            if group:
                after[stage] |= after[group]
        return after

    def stage_that_runs_after(self, approval: ParsedStage) -> ParsedStage:
        """Returns the first stage that could still run after an exposed approval is skipped."""
        false_in, _ = self._consequences([approval])
        holders, holder = {approval}, self.groups[approval]
        while holder:
            holders.add(holder)
            holder = self.groups[holder]
        later: set[ParsedStage] = set()
        for stage, group in self.groups.items():
            if group in later or any(other in later or other in holders for other in stage.dependencies()):
                if not stage.inner and not false_in[self.counts[stage]] & 1:
                    return stage
                later.add(stage)
        raise AssertionError(f"`{approval.name}` is not exposed")


class _Entry(NamedTuple):
    kind: Literal["all", "any", "test", "not"]
    parts: frozenset[Formula] = frozenset()
    test: Hashable = None


class _Formulas:
    """A table of boolean formulas, each known by its index.

    Equal formulas share an entry, and each comes after its parts.
    """

    def __init__(self) -> None:
        self._numbers: dict[_Entry, Formula] = {}
        self.true = self._add(_Entry("all"))
        self.false = self._add(_Entry("any"))

    def _add(self, entry: _Entry) -> Formula:
        return self._numbers.setdefault(entry, len(self._numbers))

    def test(self, test: Hashable, *, negated: bool = False) -> Formula:
        """Returns the formula for an opaque test, or for its negation."""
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
        """Returns the cases in which each formula is surely false, and the cases that contradict themselves.

        A set of cases is a mask with a bit for each. `assumed_false` gives the cases that assume each formula false.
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
                every = -1  # all bits set
                for part in entry.parts:
                    every &= false_in[part]
                false_in[number] |= every
            elif entry.kind == "not" and (opposite := self._numbers.get(entry._replace(kind="test"))):
                impossible |= false_in[number] & false_in[opposite]
        return false_in, impossible


def _formula_of_if(stage: ParsedStage, formulas: _Formulas, runs: Mapping[ParsedStage, Formula]) -> Formula:
    """Returns a formula that is false when the stage's `if` is. `runs` has one for each earlier stage."""
    condition = stage.model.if_
    if condition is None:
        return formulas.true
    if isinstance(constant := plain(condition), bool):
        return formulas.true if constant else formulas.false
    parsed = parse(braced(condition))
    paths = [reference.path for reference in parsed.references]
    if stage.model.for_each is not None and any(path[0] == "item" for path in paths):
        # It stands for "some item passes", which cannot be taken apart at `and` and `not`.
        items = repr(plain(stage.model.for_each))
        return formulas.test((" ".join(condition.split()), items, id(stage.siblings)))
    reader = _ConditionReader(stage, formulas, runs)
    if parsed.tree is None:
        return reader.name(paths[0], negated=False)

    from loomfile.templates.jinja_syntax import lone_expression

    try:
        return reader.expression(lone_expression(parsed.tree), negated=False)
    except RecursionError:
        return formulas.test(stage)


def _stages_tested_by_if(stage: ParsedStage) -> list[ParsedStage]:
    """Returns the stages whose `ok` or `status` its `if` reads: for `stages.a.stages.b.ok`, both of them."""
    if not isinstance(stage.model.if_, str):
        return []
    named = []
    for reference in parse(braced(stage.model.if_)).references:
        target = _stage_in(reference.path, stage)
        if target and reference.path[-1] in ("ok", "status"):
            named.append(target)
            for before, step in zip(reference.path[2:], reference.path[3:], strict=False):
                if before == "stages" and str(step) in target.inner:
                    target = target.inner[str(step)]
                    named.append(target)
    return named


def _stage_in(path: ReferencePath, seen_from: ParsedStage) -> ParsedStage | None:
    """Returns the stage that a path such as `stages.a.ok` names, if any."""
    return seen_from.find(str(path[1])) if path[0] == "stages" and path[1:] else None


class _ConditionReader:
    """Turns one stage's `if` into a formula. Jinja's nodes are told apart by name, which spares its slow import."""

    def __init__(self, stage: ParsedStage, formulas: _Formulas, runs: Mapping[ParsedStage, Formula]) -> None:
        self.stage = stage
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

    def name(self, path: ReferencePath, *, negated: bool) -> Formula:
        test = self.formulas.test((path, self._owner(path)), negated=negated)
        return test if negated else self._only_if_it_ran(test, path)

    def _equality(self, left: Any, right: Any, *, negated: bool) -> Formula:
        test = self.formulas.test(frozenset({self._identity(left), self._identity(right)}), negated=negated)
        path, value = _path(left), getattr(right, "value", None)
        if negated or not path or not value or value == "skipped":
            return test
        return self._only_if_it_ran(test, path)

    def _only_if_it_ran(self, test: Formula, path: ReferencePath) -> Formula:
        """Returns the test combined with "the stage that it reads ran": a skipped stage's fields are null or false."""
        stage = _stage_in(path, self.stage)
        return self.formulas.all_of([test, self.runs[stage]]) if stage else test

    def _identity(self, node: Any) -> Hashable:
        """Returns a value that is equal for expressions that are written alike and name the same things."""
        if isinstance(node, list):
            return tuple(map(self._identity, node))
        if not hasattr(node, "iter_fields"):
            return repr(node)
        if path := _path(node):
            return path, self._owner(path)
        return type(node).__name__, tuple(self._identity(value) for _, value in node.iter_fields())

    def _owner(self, path: ReferencePath) -> Hashable:
        """Returns what the name belongs to: `vars.x` in a used file is not the `vars.x` of the file that uses it."""
        stage = self.stage
        if path[0] in ("vars", "env"):
            outermost = [stage, *stage.enclosing()][-1]
            return id(outermost.siblings)
        if path[0] in ("item", "round", "previous"):
            key = "for_each" if path[0] == "item" else "until"
            return next((group for group in stage.enclosing() if key in group.written), stage)
        return _stage_in(path, stage) or stage


def _path(node: Any) -> ReferencePath:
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
