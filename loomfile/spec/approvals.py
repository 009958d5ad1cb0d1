"""Finding exposed approvals: those that could be skipped through their needs while a later stage still runs.

A stage is skipped when all its needs were, but one need that ran is enough to start it. So a later stage with a
second need would run with nobody asked. A group that holds an approval counts as a gate too, since skipping the
group skips the approval.

Each gate is a case, "all its needs were skipped", and a bit in a mask, so one pass over the stages serves many gates.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from loomfile.documents.locations import Report
from loomfile.spec.conditions import Formula, Formulas, formula_of_if, stages_tested_by_if
from loomfile.spec.draft import Draft
from loomfile.spec.graph import in_order

_GATES_IN_A_PASS = 4096  # bounds the size of a mask
_MOST_REPEATS = 4


def check_approvals(drafts: Mapping[str, Draft], report: Report) -> None:
    """Reports each exposed gate, or makes it ask if it is an approval with an `if`. Needs an otherwise sound graph."""
    groups = dict(_walk(drafts, None))
    gates = [stage for stage in groups if stage.stage.needs and _is_gate(stage)]
    if not gates or all(stage.stage.if_ is None for stage in groups):
        return
    for repeat in range(_MOST_REPEATS + 1):
        analysis = _Analysis(groups, set(gates))
        exposed = analysis.exposed([gate for gate in gates if not gate.asks_after_skipped_needs])
        conditional = [gate for gate in exposed if _has_own_if(gate)]
        if not conditional:
            break
        # A gate that asks lets its dependents run, which may expose another. If that goes on, all of them ask.
        for gate in conditional if repeat < _MOST_REPEATS - 1 else filter(_has_own_if, gates):
            gate.asks_after_skipped_needs = True
    for gate in exposed:
        _report(gate, analysis.stage_that_runs_after(gate), report)


def _walk(drafts: Mapping[str, Draft], group: Draft | None) -> Iterator[tuple[Draft, Draft | None]]:
    """Yields each stage with its group, after that group and after the stages that it waits for."""
    for draft in in_order(drafts):
        yield draft, group
        if draft.inner:
            yield from _walk(draft.inner, draft)


def _has_own_if(gate: Draft) -> bool:
    return gate.kind == "approval" and gate.stage.if_ is not None


def _is_gate(stage: Draft) -> bool:
    return stage.kind == "approval" or (not _is_always(stage) and _approval_in(stage) is not None)


def _approval_in(group: Draft) -> Draft | None:
    """Returns an approval in the group that no `if` inside the group makes optional."""
    for stage in group.inner.values():
        if stage.stage.if_ is None and (found := stage if stage.kind == "approval" else _approval_in(stage)):
            return found
    return None


def _is_always(stage: Draft) -> bool:
    return getattr(stage.stage, "always", False)


def _report(gate: Draft, later: Draft, report: Report) -> None:
    needs = gate.stage.needs
    skipped = f"`{needs[0]}` is" if len(needs) == 1 else "all its needs are"
    condition = " or ".join(f"stages.{name}.ok" for name in needs[:5]) + " or …" * (len(needs) > 5)
    subject, own_if = f"the approval `{gate.name}`", "an `if` of its own"
    if approval := _approval_in(gate):
        # A group stays skipped with its needs whatever its `if` says, so that `if` has to say as much.
        subject = f"the group `{gate.name}`, with its approval `{approval.name}`,"
        own_if = "an `if` that is false when it is meant to be skipped"
    report.add(
        gate.written.key_location("needs"),
        f"{subject} is skipped when {skipped}, and `{later.name}` would still run, with nobody asked",
        f"Add a need that is never skipped, so that it always asks; or give it {own_if}, such as `if: {condition}`.",
    )


class _Analysis:
    def __init__(self, groups: Mapping[Draft, Draft | None], gates: Collection[Draft]) -> None:
        """`groups` gives every stage's group, in the order of `_walk`."""
        self.groups = groups
        self.formulas = formulas = Formulas()
        self.a_need_ran: dict[Draft, Formula] = {}
        self.is_reached: dict[Draft, Formula] = {}  # its groups run and its `if` is true
        self.counts: dict[Draft, Formula] = {}  # it runs, and a person's yes was meant to come first
        runs: dict[Draft, Formula] = {}  # given that its group does
        for stage, group in groups.items():
            needs = [runs[need] for need in map(stage.find, stage.stage.needs) if need]
            heeds_needs = needs and not _is_always(stage) and not stage.asks_after_skipped_needs
            self.a_need_ran[stage] = formulas.any_of(needs) if heeds_needs else formulas.true
            condition = formula_of_if(stage, formulas, runs)
            # An `if` that tests how a gate ended has provided for its being skipped, so it is taken not to run.
            provisos = [self._asked(named) for named in stages_tested_by_if(stage) if named in gates]
            runs[stage] = formulas.all_of([condition, self.a_need_ran[stage], *provisos])
            around = [self.is_reached[group], self.a_need_ran[group]] if group else []
            self.is_reached[stage] = formulas.all_of([condition, *around])
            in_counted_group = self.counts[group] if group else formulas.true
            counted = formulas.all_of([runs[stage], in_counted_group])
            self.counts[stage] = formulas.false if _is_always(stage) else counted

    def _asked(self, gate: Draft) -> Formula:
        return self.formulas.test(("asked", gate))

    def exposed(self, gates: Sequence[Draft]) -> list[Draft]:
        skippable = [gate for gate in gates if self.a_need_ran[gate] != self.formulas.true]
        found = []
        for first in range(0, len(skippable), _GATES_IN_A_PASS):
            cases = skippable[first : first + _GATES_IN_A_PASS]
            false_in, impossible = self._consequences(cases)
            running_after = self._running_after(false_in)
            for bit, gate in enumerate(cases):
                ruled_out = impossible | false_in[self.is_reached[gate]]
                if (running_after[gate] & ~ruled_out) >> bit & 1:
                    found.append(gate)
        return found

    def _consequences(self, gates: Collection[Draft]) -> tuple[list[int], int]:
        assumed_false: dict[Formula, int] = defaultdict(int)
        for bit, gate in enumerate(gates):
            assumed_false[self.a_need_ran[gate]] |= 1 << bit
            assumed_false[self._asked(gate)] |= 1 << bit
        return self.formulas.consequences(assumed_false)

    def _running_after(self, false_in: Sequence[int]) -> dict[Draft, int]:
        """Returns, for each stage, the cases in which some stage that waits for it, or for its group, may run."""
        running: dict[Draft, int] = defaultdict(int)  # for a group: some stage inside it
        after: dict[Draft, int] = defaultdict(int)
        for stage, group in reversed(list(self.groups.items())):
            if not stage.inner:
                running[stage] = ~false_in[self.counts[stage]]
            if group:
                running[group] |= running[stage]
            for name in stage.waits:
                after[stage.siblings[name]] |= running[stage] | after[stage]
        for stage, group in self.groups.items():
            if group:
                after[stage] |= after[group]
        return after

    def stage_that_runs_after(self, gate: Draft) -> Draft:
        """Returns the first stage that shows an exposed gate to be so."""
        false_in, _ = self._consequences([gate])
        holders, holder = {gate}, self.groups[gate]
        while holder:
            holders.add(holder)
            holder = self.groups[holder]
        later: set[Draft] = set()
        for stage, group in self.groups.items():
            waited = [stage.siblings[name] for name in stage.waits]
            if group in later or any(other in later or other in holders for other in waited):
                if not stage.inner and not false_in[self.counts[stage]] & 1:
                    return stage
                later.add(stage)
        raise AssertionError(f"`{gate.name}` is not exposed")
