"""Where executors come from: this machine, or a Ray cluster. This is the only module of the engine that knows which."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

import trio

from loomfile.engine.clis import Cli
from loomfile.engine.config import RunConfig
from loomfile.engine.limits import JobLimiter, permit_for
from loomfile.executors.base import LOCAL_CLUSTER, Executor, ExecutorLost
from loomfile.executors.local import LocalExecutor
from loomfile.executors.machine import Machine
from loomfile.model.job import JobRecord
from loomfile.model.snapshot import Snapshot
from loomfile.model.status import Reason
from loomfile.spec.pipeline import Node
from loomfile.spec.runs_on import Demands, RunsOn
from loomfile.spec.settings import Settings

if TYPE_CHECKING:
    from loomfile.integrations.ray.cluster import Cluster

# Every machine has its own of these, and a script that names one means that machine's.
OF_THE_MACHINE = re.compile(r"PATH|HOME|USER|LOGNAME|SHELL|HOSTNAME|TERM|XDG_\w+")
SayOnce = Callable[[str, str | None], None]  # a message, and the stage that it is about


class Backend:
    """This machine."""

    def __init__(self, config: RunConfig, machine: Machine) -> None:
        self.config = config
        self.machine = machine

    async def acquire(
        self, stage: str, snapshot: Snapshot, prefer: JobRecord | None, last_root: str, locks: tuple[int, ...]
    ) -> Executor:
        """Returns an executor, if it can in the worktree of `prefer`, or else in the stage's last."""
        root = prefer.placement.workdir if prefer else last_root
        workdir = await self.machine.offload(partial(self.machine.workspace.take, snapshot, root))
        return LocalExecutor(self.machine, stage, workdir, locks)

    def note_wait(self, limiter: JobLimiter) -> None:
        """Says what the user may not expect about a wait for `-j`."""

    def variables(self, own: Mapping[str, str]) -> Mapping[str, str]:
        """Returns what a process gets on top of its machine's environment."""
        return own

    def passed_on(self, whose: str, inherited: Mapping[str, str]) -> Mapping[str, str]:
        """Returns those of the inherited variables that a script will see. Its key must not claim any other."""
        return inherited

    def may_have(self, cli: Cli, env: Mapping[str, str]) -> bool:
        """Whether the CLI may be installed, as far as that is known before an executor is acquired."""
        return bool(cli.locate({**self.config.env, **env}))

    async def has(self, executor: Executor, cli: Cli, env: Mapping[str, str]) -> bool:
        """Whether a CLI that passed `may_have` is there."""
        return True

    def lacking_folders(self) -> list[str]:
        """Returns the ignored folders of the checkout that a stage's worktree is known to lack."""
        return self.machine.workspace.lacking()

    def check_survived(self, executor: Executor, job: JobRecord, *, recorded: bool) -> None:
        """Raises ExecutorLost if the job was lost with its machine, and is safe to run again."""


class RayBackend(Backend):
    """The nodes of a cluster that meet a stage's demands."""

    def __init__(self, config: RunConfig, backends: "Backends", demands: Demands) -> None:
        super().__init__(config, backends.machine)
        self._backends = backends
        self._demands = demands
        self._address = config.names["env"].get("RAY_ADDRESS", "").strip() or LOCAL_CLUSTER

    async def acquire(
        self, stage: str, snapshot: Snapshot, prefer: JobRecord | None, last_root: str, locks: tuple[int, ...]
    ) -> Executor:
        from loomfile.integrations.ray.executor import RayExecutor

        return await RayExecutor.acquire(self._backends.cluster(self._address), stage, self._demands, snapshot, prefer)

    def note_wait(self, limiter: JobLimiter) -> None:
        said = f"stages on a cluster count towards `-j {limiter.most}`; raise it to run more at once"
        self._backends.say_once(said, None)

    def _sent(self) -> Mapping[str, str]:
        config = self.config
        if self._address == LOCAL_CLUSTER:
            return config.env
        secrets = {name: config.env[name] for name in config.pipeline.secret_names if name in config.env}
        return {**config.env_files, **secrets}

    def variables(self, own: Mapping[str, str]) -> Mapping[str, str]:
        return {**self._sent(), **own}

    def passed_on(self, whose: str, inherited: Mapping[str, str]) -> Mapping[str, str]:
        sent = self._sent()
        behind = [name for name in sorted(inherited) if name not in sent and not OF_THE_MACHINE.fullmatch(name)]
        for name in behind:
            cure = f'add `env: {{{name}: "{{{{ env.{name} }}}}"}}` or list it under `secrets`'
            self._backends.say_once(f"{whose} names {name}, whose value here stays here; to send it, {cure}", None)
        return {name: value for name, value in inherited.items() if name not in behind}

    def may_have(self, cli: Cli, env: Mapping[str, str]) -> bool:
        return True

    async def has(self, executor: Executor, cli: Cli, env: Mapping[str, str]) -> bool:
        executable = cli.adapter.executable
        is_in_repository = os.sep in executable and not os.path.isabs(executable)
        return is_in_repository or await executor.has(executable, self.variables(env))

    def lacking_folders(self) -> list[str]:
        return [] if self.config.workspace.setup else super().lacking_folders()  # what `setup` made there is unknown

    def check_survived(self, executor: Executor, job: JobRecord, *, recorded: bool) -> None:
        if not recorded:
            raise ExecutorLost(f"its process on {executor.host} never started")
        if job.outcome.reason is Reason.LOST and job.kind != "shell":
            raise ExecutorLost(f"its process on {executor.host} was lost")


class Backends:
    """Chooses each stage's backend, and holds the connections to clusters."""

    def __init__(self, machine: Machine, say_once: SayOnce) -> None:
        self.machine = machine
        self.say_once = say_once
        self._clusters: dict[str, Cluster] = {}  # by address

    def choose(self, config: RunConfig, node: Node, settings: Settings, runs_on: RunsOn) -> Backend:
        if isinstance(runs_on, str):
            return Backend(config, self.machine)
        self.machine.workspace.require_portable()
        definitions = {**config.pipeline.graph.source.file.clis, **node.source.file.clis}
        names = [choice.cli for choice in settings.choices_of_cli]
        if "cursor-cloud" in (definitions[name].like if name in definitions else name for name in names):
            self.say_once("cursor-cloud works in Cursor's cloud, so `runs_on` does not apply to it", node.path)
            return Backend(config, self.machine)
        return RayBackend(config, self, runs_on)

    def reattach(self, job: JobRecord, held: ExitStack, *, giving_up: bool) -> Executor:
        """Returns the executor of a process that an earlier invocation started. What it needs is added to `held`."""
        if not job.placement.remote:
            return LocalExecutor(self.machine, job.stage, self.machine.workspace.resume(job.placement.workdir))
        from loomfile.integrations.ray.executor import RayExecutor

        if job.call.cli:  # no keeper here has held its permit under `limits`
            held.enter_context(closing(permit_for(job.call.cli))).try_to_start(None)
        return RayExecutor.reattach(self.cluster(job.placement.remote[0]), job, giving_up=giving_up)

    def cluster(self, address: str) -> "Cluster":
        from loomfile.integrations.ray.cluster import Cluster

        if address not in self._clusters:
            self._clusters[address] = Cluster(address, self.machine)
        return self._clusters[address]

    async def close(self, *, in_use: bool) -> None:
        """Disconnects. `in_use` says that processes go on there."""
        with trio.CancelScope(shield=True):
            for cluster in self._clusters.values():
                await cluster.link.close(in_use=in_use)
