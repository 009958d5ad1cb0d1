"""The rehearsal's strategy: scripted replies in place of agents. They run as processes, so every check is real."""

import json
import shlex
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

from loomfile.cache.job_cache import JobSpec
from loomfile.engine.backends import Backend
from loomfile.engine.context import JobPaths, Launch, StageRun
from loomfile.engine.execution import Live
from loomfile.executors.base import Command, bash
from loomfile.model.digest import encode
from loomfile.model.errors import StageError
from loomfile.model.job import JobRecord
from loomfile.model.names import path_of
from loomfile.model.status import Reason
from loomfile.spec.rehearsal import RESOLVER, Scripted
from loomfile.state.answers import Answer
from loomfile.state.journal import RunState

Entry = Literal["real"] | Scripted | tuple[Scripted, ...]


class Rehearsal(Live):
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = entries
        self._calls: Counter[str] = Counter()

    def backend(self, stage: StageRun) -> Backend:
        if stage.node.kind != "approval" and stage.runs_on != "local":
            stage.invocation.journal.notice_once("a rehearsal runs every stage on this machine, whatever its `runs_on`")
        return Backend(stage.config, stage.invocation.runner.backends.machine)

    async def run_job(self, stage: StageRun, spec: JobSpec, launch: Launch) -> JobRecord:
        if spec.kind == "verify" or not self.scripted(stage.name):
            return await super().run_job(stage, spec, launch)

        def command(paths: JobPaths) -> Command:
            prompt = {"prompt.md": encode(launch.prompt())} if launch.prompt else {}
            played = self._command(stage, paths)
            return played._replace(files={**played.files, **prompt})

        scripted = launch._replace(command=command, call=launch.call._replace(adapter=None), with_cli=None)
        return await super().run_job(stage, spec, scripted)

    def resume(self, state: RunState) -> None:
        """Counts the calls that the run has made already."""
        calls = [job.stage for job in state.jobs.values() if job.kind != "verify"]
        answers = [ask.stage for ask in state.asks.values() if ask.id in state.closed_asks and not ask.from_inside]
        self._calls.update(map(self._key, [*calls, *answers]))

    @property
    def writes_files(self) -> bool:
        return any(reply.files for key in self.entries for reply in self._replies(key))

    def _key(self, instance: str) -> str:
        # Only an agent that settles a conflict has no entry under its name.
        return next((key for key in (instance, path_of(instance)) if key in self.entries), RESOLVER)

    def _replies(self, key: str) -> tuple[Scripted, ...]:
        unscripted = f"a rehearsal calls no agent to settle a conflict; script its reply as `{RESOLVER}`"
        entry = self.entries.get(key, Scripted(fail=unscripted))
        if isinstance(entry, Scripted):
            return (entry,)
        return () if entry == "real" else entry

    def scripted(self, stage: str) -> list[Any]:
        return [[r.text, r.outputs, r.files, r.fail] for r in self._replies(self._key(stage))]

    def _next(self, instance: str) -> Scripted:
        key = self._key(instance)
        replies, call = self._replies(key), self._calls[key]
        self._calls[key] += 1
        if isinstance(self.entries.get(key, replies[0]), Scripted):
            return replies[0]
        if call >= len(replies):
            raise StageError(
                Reason.MISSING, f"this is call {call + 1} of {key}, and the rehearsal lists {len(replies)}"
            )
        return replies[call]

    def answer_in_advance(self, stage: StageRun) -> Answer | None:
        instance, choices = stage.name, stage.settings.choices
        if not self.scripted(instance):
            return None
        reply = self._next(instance)
        choice = reply.approve if isinstance(reply.approve, str) else None
        if reply.approve and choices and choice not in choices:
            raise StageError(Reason.MISSING, f"the rehearsal has to answer with one of: {', '.join(choices)}")
        if not reply.approve and self._calls[self._key(instance)] > 100:
            raise StageError(Reason.MISSING, "the rehearsal never approves", "List a rejection, then an approval.")
        return Answer(bool(reply.approve), reply.text, choice, "rehearsal")

    def _command(self, stage: StageRun, paths: JobPaths) -> Command:
        reply = self._next(stage.name)
        text = reply.text
        if reply.outputs is not None:
            text = f"{text}\n{json.dumps(reply.outputs, ensure_ascii=False)}".lstrip("\n")
        files, lines = {"reply": encode(text)}, []
        for number, (name, content) in enumerate(reply.files.items()):
            path = paths.executor.root / stage.workspace.repo.prefix / name
            if content is None:
                lines.append(shlex.join(("rm", "-rf", str(path))))
                continue
            files[f"file-{number}"] = encode(content)
            source = shlex.quote(str(paths.folder / f"file-{number}"))
            lines += [
                shlex.join(("mkdir", "-p", str(path.parent))),
                f"cat {source} >{shlex.quote(str(path))}",
            ]
        lines.append(shlex.join(("cat", str(paths.folder / "reply"))))
        if reply.fail:
            said = reply.fail if isinstance(reply.fail, str) else "it fails in this rehearsal"
            lines.append(f"printf '%s\\n' {shlex.quote(said)} >&2; exit 1")
        files["script.sh"] = encode("\n".join(lines))
        return Command(bash(paths.folder / "script.sh"), files, real=False)
