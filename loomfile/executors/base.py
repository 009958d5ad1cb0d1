"""What the engine asks of the executor of a stage, on this machine or on a node of a cluster."""

from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from loomfile.model.errors import MissingExtra
from loomfile.model.job import JobRecord
from loomfile.model.snapshot import Change, Snapshot
from loomfile.process.jobs import End
from loomfile.templates.shell import Service, SetupCommand

T = TypeVar("T")

LOCAL_CLUSTER = "local"  # the address of the one that loom starts on this machine


class Command(NamedTuple):
    """A program to run, with the files and variables of its own."""

    argv: Sequence[str]
    files: Mapping[str, bytes] = {}  # for the job's folder
    stdin: str | None = None  # one of them
    env: Mapping[str, str] = {}
    real: bool = True  # a rehearsed reply needs no services
    is_cli: bool = False  # a relative program may also be found from the pipeline's folder
    has_mailbox: bool = False  # from the start, for a sandbox that is opened to it
    own_sandbox: bool = False  # it starts one
    git_excludes: Sequence[str] = ()  # files that stand in its worktree while it runs, for its git to ignore
    is_driver: bool = False  # it is loom's own, needs no guard, and tells by its parent whether the keeper has died


class Site(NamedTuple):
    """What a process may use besides its workdir. In place it has no folders."""

    ports: Mapping[str, int] = {}  # by service
    checkout: Path | None = None  # the user's, if this machine has it
    git_dir: Path | None = None
    writable: tuple[Path, ...] = ()


class Setup(NamedTuple):
    """The scripts of `workspace.setup`, and what they run with."""

    commands: Sequence[SetupCommand]
    digests: Sequence[str]  # of each command, with the variables and copied files that it may read
    env: Mapping[str, str]
    withheld: frozenset[str]
    run: str
    force: bool


class ExecRequest(NamedTuple):
    """One process to run, with its folder, environment and services."""

    job_id: str
    command: Command
    cwd: Path
    env: Mapping[str, str]
    services: Mapping[str, Service]
    withheld: frozenset[str]
    guarded: bool
    merge_stderr: bool = False
    direct_stdout: bool = False


class CaptureGlobs(NamedTuple):
    """Globs of the files to take from a process although git may ignore them."""

    artifacts: Sequence[str]
    writes: Sequence[str] | None  # None for a script, whose ignored files are dropped without a notice


class ExecutorLost(Exception):
    """Raised when the machine has gone away, and what it was doing for the stage is safe to do again."""


class Executor(Protocol):
    """Runs one stage's processes, one at a time, in a workdir that the stage has to itself.

    Paths are those of the executor's machine.
    """

    root: Path
    # What finds the executor again, starting with its cluster's address. Empty on this machine.
    location: tuple[str, ...]
    host: str  # for people; empty on this machine
    short_job_seconds: float  # a process that ends this soon is only waited for, and its output is shown at its end

    @property
    def gone(self) -> bool:
        """Whether it can run no further process."""

    @property
    def homes(self) -> Mapping[str, str]:
        """Returns its HOME, and the variables that give a tool a home of its own."""

    def ran(self, job: JobRecord) -> bool:
        """Whether the job ran in this executor's workdir."""

    def relocate(self, value: T) -> T:
        """Returns `value` with the paths in the project's state folder made valid on the executor's machine."""

    async def has(self, executable: str, env: Mapping[str, str]) -> bool:
        """Whether the program is installed there."""

    async def query(self, argv: Sequence[str], env: Mapping[str, str]) -> tuple[int, str] | None:
        """Runs a short program. Returns its exit code and output, or None unless it answers soon."""

    async def materialize(self, snapshot: Snapshot, branch: str, setup: Setup | None) -> Snapshot:
        """Puts the snapshot in the workdir, on that branch, and runs setup if it is due. Returns what a stage finds."""

    async def go_on_from(self, job_id: str) -> bool:
        """Whether the workdir is just as that job left it, ignored files too. If so, it needs no `materialize`."""

    async def working_folder(self, cwd: str | None) -> Path:
        """Returns the folder that a stage's `cwd` names. Raises StageError if the stage cannot use it."""

    async def site(self, services: Collection[str]) -> Site:
        """Reserves a port for each of the next process's services, and returns them with the workdir's folders."""

    async def prepare(self, request: ExecRequest, time_left: float) -> None:
        """Writes the request's files and starts its services. Then comes `start`, or `abandon`."""

    async def start(self, timeout: float | None) -> None:
        """Starts the prepared process. Like `done`, it is not cancelled half-way."""

    async def abandon(self) -> None:
        """Stops the services of a process that has not started."""

    async def wait(self, job_id: str) -> End:
        """Returns how the job's process ended. If cancelled, the process runs on."""

    async def stop(self, job_id: str) -> End:
        """Stops the job's process tree, and returns how it ended."""

    async def holds_files_of(self, job_id: str) -> bool:
        """Whether the workdir is still as that job's process left it, and was not removed or given to another."""

    async def capture(self, before: Snapshot, kept: CaptureGlobs) -> tuple[Change, list[str]]:
        """Returns what has changed in the workdir since `before`, and notices about it."""

    async def mark_dirty(self) -> None:
        """Notes that a process has run in the workdir whose changes are to be dropped."""

    async def done(self, job_id: str) -> None:
        """Stops guarding what the job left in the workdir, now that the job is recorded."""

    def release(self) -> None:
        """Frees the workdir for another stage."""


def missing_ray_error() -> MissingExtra | None:
    """Returns the error to raise if Ray is not installed, or None if it is."""
    return None if find_spec("ray") else MissingExtra("ray", "runs_on: ray")


def bash(script: Path) -> tuple[str, ...]:
    """Returns the argv that runs a script, stopping at its first failure."""
    return "bash", "-e", "-o", "pipefail", str(script)
