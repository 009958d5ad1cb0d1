"""`runs_on`: this machine, or a Ray cluster and what the stage needs of a node."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from pydantic import ByteSize, TypeAdapter, ValidationError

from loomfile.documents.locations import SpecError, choose_from, did_you_mean
from loomfile.documents.values import as_text
from loomfile.spec.fields import TEXT, Rule, must_be, seconds
from loomfile.templates.syntax import is_template


class Demands(NamedTuple):
    """What a stage needs of a Ray node."""

    cpus: float = 1
    memory: int = 0
    resources: Mapping[str, float] = {}
    wait: float = 10  # seconds, for a node that has them to join the cluster

    @property
    def by_rays_names(self) -> dict[str, float]:
        """Returns the amounts under the names that Ray gives its resources."""
        return {"CPU": self.cpus, **({"memory": self.memory} if self.memory else {}), **self.resources}

    def __str__(self) -> str:
        memory = [f"{ByteSize(self.memory).human_readable(separator=' ')} of memory"] if self.memory else []
        own = [f"{amount:g} {name}" for name, amount in self.resources.items()]
        return ", ".join([f"{self.cpus:g} {'CPUs' if self.cpus > 1 else 'CPU'}", *memory, *own])


RunsOn = Demands | Literal["local"]


def _quantity(value: Any) -> float:
    """Returns an amount of a resource. Ray takes fractions of one, and whole numbers."""
    if re.fullmatch(r"[1-9][0-9]{0,8}(\.0+)?|0?\.[0-9]{1,4}", written := as_text(value).strip()) and float(written):
        return float(written)
    raise must_be("given a whole number, or a fraction of 1 such as 0.25", value)


def _memory(value: Any) -> int:
    written = re.sub(r"(?i)(?<=[mgt]i)$", "B", as_text(value).strip())  # Kubernetes writes 4Gi
    try:
        if re.fullmatch(r"(?i)[0-9.]{1,9} ?[mgt](i?b)?", written):
            return int(TypeAdapter(ByteSize).validate_python(written))
    except ValidationError:
        pass
    raise must_be("given its `memory` with a unit, such as 500MB or 4GiB", value)


def _resources(value: Any) -> dict[str, float]:
    if not isinstance(value, dict):
        raise must_be("given its `resources` as a map, such as {GPU: 1}", value)
    for name, key in (("CPU", "cpus"), ("memory", "memory")):
        if name in value:
            raise SpecError(f"must not have `{name}` under `resources`", f"Set `{key}`, beside `resources`.")
    return {str(name): _quantity(amount) for name, amount in value.items() if not is_template(amount)}


_READERS: dict[str, Callable[[Any], Any]] = {
    "cpus": _quantity,
    "memory": _memory,
    "resources": _resources,
    "wait": seconds,
}


def _read(value: Any) -> RunsOn:
    """Returns the value of `runs_on`. A template inside it is skipped, and checked once it is rendered."""
    if value in ("local", "ray"):
        return "local" if value == "local" else Demands()
    if not isinstance(value, dict) or list(value) != ["ray"]:
        raise must_be("local, ray or {ray: {…}}", value, did_you_mean(as_text(value), ("local", "ray")))
    given = {} if value["ray"] is None or is_template(value["ray"]) else value["ray"]
    if not isinstance(given, dict):
        raise must_be("given a map under `ray`", given, "For example: `runs_on: {ray: {cpus: 2, memory: 4GiB}}`.")
    for name in given:
        if name not in _READERS:
            raise SpecError(f"unknown key `{name}`", choose_from(name, _READERS), getattr(name, "location", None))
    return Demands(**{k: _READERS[k](v) for k, v in given.items() if v is not None and not is_template(v)})


_NODE = {
    "type": ["object", "null"],
    "additionalProperties": False,
    "properties": {
        "cpus": {**TEXT, "description": "CPUs to reserve. Default: 1."},
        "memory": {"type": "string", "description": "Memory to reserve, such as 4GiB."},
        "resources": {"type": ["object", "string"], "description": "Other resources by name, such as {GPU: 1}."},
        "wait": {**TEXT, "description": "How long to wait for a node that has them to join. Default: 10s."},
    },
}
_ON_RAY = {"type": "object", "properties": {"ray": _NODE}, "required": ["ray"], "additionalProperties": False}
RUNS_ON = Rule(_read, {"anyOf": [{"enum": ["local", "ray"]}, _ON_RAY]})
