"""Which of a plan's stages call an agent, and what they cost last time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from loomfile.engine.approvals import PlanEntry
from loomfile.model.job import JobRecord
from loomfile.model.names import containers_of, path_of
from loomfile.model.usage import Usage, unpriced
from loomfile.spec.pipeline import Pipeline
from loomfile.state.store import JobStore

CallsAgent = bool | None  # None if that depends on what runs first


class Forecast(NamedTuple):
    action: str
    why: str
    calls_agent: CallsAgent
    last_usage: Usage  # of the calls that it may make
    cost_leaves_out: list[str]  # the CLIs among those that reported no cost


class Calls:
    """What the walk has found out about each agent stage. One in a loop is met once in each round."""

    def __init__(self) -> None:
        self._by_stage: dict[str, dict[str, CallsAgent]] = defaultdict(dict)

    def note(self, stage: str, instance_id: str, calls: CallsAgent) -> None:
        known = self._by_stage[stage]
        known[instance_id] = _costliest([known.get(instance_id, False), calls])

    def forecasts(self, entries: Mapping[str, PlanEntry], pipeline: Pipeline, store: JobStore) -> dict[str, Forecast]:
        """Returns each entry with its calls. A group or a fan-out has those of the stages inside it."""
        containers = {container for name in entries for container in containers_of(name)}
        calls: dict[str, list[CallsAgent]] = defaultdict(list)
        replies: dict[str, list[JobRecord]] = defaultdict(list)
        for name, entry in entries.items():
            node = pipeline.nodes.get(path_of(name))  # an agent that mends a merge has none
            if name in containers or entry.action == "reuse" or (node and node.kind != "agent"):
                continue
            # The walk does not reach a stage that waits for one without a recorded result.
            instances = self._by_stage.get(name) or {name: entry.action == "run" or None}
            for instance_id, verdict in instances.items():
                earlier = _last_replies(store, instance_id) if verdict is not False else []
                for one in (name, *containers_of(name)):
                    calls[one].append(verdict)
                    replies[one] += earlier
        return {
            name: Forecast(
                *entry,
                _costliest(calls[name]),
                Usage.total(reply.outcome.usage for reply in replies[name]),
                unpriced((reply.call.cli, reply.outcome.usage) for reply in replies[name]),
            )
            for name, entry in entries.items()
        }


def _costliest(verdicts: Iterable[CallsAgent]) -> CallsAgent:
    return max(verdicts, key=(False, None, True).index, default=False)


def _last_replies(store: JobStore, instance_id: str) -> list[JobRecord]:
    """Returns the instance's last conversation that got as far as a reply."""
    last = next((job for job in store.of_instance(instance_id) if job.kind == "agent" and not job.outcome.reason), None)
    return [job for job in store.conversation(last) if job.instance_id == instance_id] if last else []
