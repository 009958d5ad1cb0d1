"""What the engine asks of the site of a stage, on this machine or on a cluster's."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from loomfile.model.errors import MissingExtra
from loomfile.model.job import JobRecord
from loomfile.model.snapshot import Change, Snapshot
from loomfile.process.jobs import End
from loomfile.templates.shell import Script, Service

T = TypeVar("T")

OWN_CLUSTER = "local"  # the address of the one that loom starts on this machine


class Command(NamedTuple):
    argv: Sequence[str]
    files: Mapping[str, bytes] = {}  # for the job's folder
    stdin: str | None = None  # one of them
    env: Mapping[str, str] = {}
    real: bool = True  # a rehearsed reply needs no services
    is_cli: bool = False  # a relative program may also be found from the pipeline's folder
    has_mailbox: bool = False  # from the start, for a sandbox that is opened to it


class Setup(NamedTuple):
    """`workspace.setup`."""

    scripts: Sequence[Script]
    digest: str
    env: Mapping[str, str]
    run: str


class ExecRequest(NamedTuple):
    """One process, with all that it needs around it."""

    job_id: str
    command: Command
    cwd: Path
    env: Mapping[str, str]
    services: Mapping[str, Service]
    merge_stderr: bool
    direct_stdout: bool


class CaptureGlobs(NamedTuple):
    """Globs of the files to take from a process although git may ignore them."""

    artifacts: Sequence[str]
    writes: Sequence[str] | None  # None for a script, whose ignored files are dropped without a notice


class ExecutorLost(Exception):
    """The machine went away, and what it was doing for the stage is safe to do again."""


class Executor(Protocol):
    """A stage has it to itself, and runs one process there at a time. Paths are those of its machine."""

    root: Path
    where: tuple[str, ...]  # what finds it again, starting with its cluster's address; nothing on this machine
    host: str  # for people; nothing on this machine

    @property
    def gone(self) -> bool:
        """It can run no further process."""

    @property
    def homes(self) -> Mapping[str, str]:
        """Its HOME, and the variables that give a tool a home of its own."""

    def ran(self, job: JobRecord) -> bool: ...

    def here(self, value: T) -> T:
        """With the paths of the line's state made valid there."""

    async def has(self, executable: str, env: Mapping[str, str]) -> bool: ...

    async def ask(self, argv: Sequence[str], env: Mapping[str, str]) -> tuple[int, str] | None:
        """A program's exit code and output, if it answers soon."""

    async def materialize(self, snapshot: Snapshot, setup: Setup | None) -> Snapshot:
        """Returns what the stage will find there."""

    async def working_folder(self, cwd: str | None) -> Path: ...

    async def prepare(self, request: ExecRequest, time_left: float) -> None:
        """Writes its files and starts its services. Then comes `start`, or `abandon`."""

    async def start(self, timeout: float | None) -> None:
        """Like `done`, it is not cancelled half-way."""

    async def abandon(self) -> None:
        """Stops the services of a process that has not started."""

    async def wait(self, job_id: str) -> End:
        """If cancelled, the process runs on."""

    async def stop(self, job_id: str) -> End: ...

    async def capture(self, before: Snapshot, kept: CaptureGlobs) -> tuple[Change, list[str]]:
        """What has changed since `before`, and notices about it."""

    async def mark_dirty(self) -> None:
        """A process has run there whose changes are to be dropped."""

    async def done(self, job_id: str) -> None:
        """Its work is recorded, so what it left need not be guarded."""

    def release(self) -> None: ...


def lack_of_ray() -> MissingExtra | None:
    return None if find_spec("ray") else MissingExtra("ray", "runs_on: ray")


def bash(script: Path) -> tuple[str, ...]:
    return "bash", "-e", "-o", "pipefail", str(script)
