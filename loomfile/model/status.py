"""How a stage or a run stands, and why."""

from enum import Enum, StrEnum


class Status(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    WAITING = "waiting"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    REJECTED = "rejected"
    SKIPPED = "skipped"
    BLOCKED = "blocked"
    CANCELLED = "cancelled"


class Mode(Enum):
    """How a command treats a stage."""

    NORMAL = "reused if current, else run"
    FRESH = "run whatever is recorded"
    RECORDED = "reused even if stale; run only if it has no result"
    PASSIVE = "reused if current, else left pending"
    OFF = "left pending"


class Reason(StrEnum):
    EXIT = "exit"
    TIMEOUT = "timeout"
    IDLE = "idle"
    VERIFY = "verify"
    OUTPUTS = "outputs"
    WRITES = "writes"
    UNTIL = "until"
    REQUIRE = "require"
    CONFLICT = "conflict"
    DENIED = "denied"
    AUTH = "auth"
    QUOTA = "quota"
    SERVER = "server"
    BUDGET = "budget"
    MISSING = "missing"
    TEMPLATE = "template"
    LOST = "lost"
    SETUP = "setup"
    SERVICE = "service"
    WORKSPACE = "workspace"
    CLUSTER = "cluster"
    CANCELLED = "cancelled"


# A verdict judges the work, so it would fall the same way again; any other failure is an outage.
VERDICTS = frozenset({Reason.EXIT, Reason.VERIFY, Reason.OUTPUTS, Reason.WRITES, Reason.UNTIL, Reason.REQUIRE})
