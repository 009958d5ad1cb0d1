"""Ordering stages and checking the graph's shape. Nothing here recurses along a chain of stages."""

from collections import deque
from collections.abc import Mapping
from heapq import heappop, heappush

from loomfile.documents.locations import Report, SpecError, choose_from
from loomfile.spec.draft import Draft, written_names
from loomfile.spec.pipeline import Graph, Node, Source


def link_needs(draft: Draft, report: Report) -> None:
    for name in written_names(draft, "needs", report):
        try:
            draft.wait_for(name.strip(), lambda name=name: name.location)  # type: ignore[misc]
        except SpecError as problem:
            report.add_problem(problem, name.location)


def in_order(drafts: Mapping[str, Draft]) -> list[Draft]:
    """Each stage after those it waits for, else in file order. Those in or after a cycle are left out."""
    listed = list(drafts.values())
    unmet = [len(draft.waits) for draft in listed]
    waiters: dict[str, list[int]] = {}
    for index, draft in enumerate(listed):
        for name in draft.waits:
            waiters.setdefault(name, []).append(index)
    ready = [index for index, count in enumerate(unmet) if not count]
    order = []
    while ready:
        order.append(listed[heappop(ready)])
        for index in waiters.get(order[-1].name, ()):
            unmet[index] -= 1
            if not unmet[index]:
                heappush(ready, index)
    return order


def check_cycles(drafts: Mapping[str, Draft], report: Report) -> None:
    ordered = {draft.name for draft in in_order(drafts)}
    visited: set[str] = set()
    for name in drafts:
        trail = []
        while name not in ordered and name not in visited:
            visited.add(name)
            trail.append(name)
            name = next(other for other in drafts[name].waits if other not in ordered)
        if name in trail:
            cycle = [*trail[trail.index(name) :], name]
            shown = cycle if len(cycle) <= 20 else [*cycle[:10], "…", *cycle[-9:]]
            hint = "Naming `stages.x` in a template waits for x too. To repeat stages, use a group with `until`."
            message = f"these stages wait for each other: {' → '.join(shown)}"
            report.add(drafts[name].waits[cycle[1]](), message, hint)


def check_revise(gate: Draft, report: Report) -> None:
    for name in written_names(gate, "revise", report):
        target = gate.siblings.get(name.strip())
        if target is None:
            hint = choose_from(name, (key for key, each in gate.siblings.items() if each.kind in ("agent", "group")))
            report.add(name.location, f"there is no stage `{name}` beside `{gate.name}`", hint)
        elif target.kind in ("shell", "approval"):
            hint = "Name an agent stage or a group."
            report.add(name.location, f"`{name}` cannot act on a rejection's message", hint)
        elif not _comes_after(gate, target):
            hint = f"Add `{name}` to its `needs`."
            report.add(name.location, f"`{gate.name}` does not come after `{name}`, so cannot send it back", hint)


def _comes_after(later: Draft, earlier: Draft) -> bool:
    seen, queue = {later}, deque([later])
    while queue and earlier not in seen:
        found = {later.siblings[name] for name in queue.popleft().waits} - seen
        seen |= found
        queue += found
    return earlier in seen


def build_graph(drafts: Mapping[str, Draft], source: Source, prefix: str = "") -> Graph:
    """Only for drafts in which no mistake was found."""
    nodes = {}
    for draft in in_order(drafts):
        assert draft.kind
        name = str(draft.name)
        inner = build_graph(draft.inner, draft.inner_source, f"{prefix}{name}.") if draft.inner_source else None
        nodes[name] = Node(
            name=name,
            path=prefix + name,
            kind=draft.kind,
            stage=draft.stage,
            source=source,
            needs=draft.stage.needs,
            waits=tuple(draft.waits),
            quotes=frozenset(draft.quotes),
            written=draft.written,
            revise=draft.stage.revise if draft.kind == "approval" else None,
            graph=inner,
            asks_after_skipped_needs=draft.asks_after_skipped_needs,
        )
    return Graph(source, nodes)


def all_nodes(graph: Graph) -> dict[str, Node]:
    nodes = {}
    for node in graph.nodes.values():
        nodes[node.path] = node
        if node.graph:
            nodes.update(all_nodes(node.graph))
    return nodes
