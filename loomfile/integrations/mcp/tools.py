"""The tools. Their signatures and docstrings are what the model reads.

They read records on the server's own thread, since MASK is not safe to share between threads. Whatever detaches,
or runs trio itself, is left to a `loom` process.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import trio
from pydantic import Field

from loomfile.integrations.mcp.paging import json_page, page, text_page
from loomfile.model.digest import encode
from loomfile.model.errors import LoomError, UsageError
from loomfile.ops import approvals, inspect, ps
from loomfile.ops.approvals import ask as put_question
from loomfile.ops.results import diff
from loomfile.ops.target import Target
from loomfile.state.journal import RunState, find_run
from loomfile.state.project import Project
from loomfile.views.approvals import describe
from loomfile.views.logs import JobLog, prefixed
from loomfile.views.text import who_revised

LONGEST_WAIT = 45  # some clients give up on a call after 60 s
LOOK_SECONDS = 0.25

File = Annotated[str | None, Field(description="The pipeline file. Default: loom.yaml in the server's folder or above")]
ProjectName = Annotated[
    str | None, Field(description="Names a separate line of runs, to work on several tasks at once")
]
Run = Annotated[str | None, Field(description="A run's id, in any repository. Default: the pipeline's last run")]
Stages = Annotated[Sequence[str], Field(description="Only these stages, and what they need")]
Vars = Annotated[dict[str, Any] | None, Field(description="Values for the pipeline's vars")]
Offset = Annotated[int, Field(description="The character to start at; a negative one counts from the end")]
Wait = Annotated[float, Field(ge=0, le=LONGEST_WAIT, description="The most seconds that this call waits")]


class Tools:
    def __init__(self, default: Target) -> None:
        self._default = default

    def _target(self, file: str | None = None, project: str | None = None, run: str | None = None) -> Target:
        return Target((file,) if file else self._default.files, project or self._default.project_name, run=run)

    def _read(self, run: str | None) -> tuple[Project, RunState]:
        project = self._target(run=run).project_to_read()
        return project, find_run(project, run)

    async def validate(self, file: File = None, offset: Offset = 0) -> str:
        """Check a pipeline file. Lists its stages, or every mistake with its line and column."""
        try:
            return json_page({"valid": True, "stages": list(self._target(file).load().nodes)}, offset)
        except UsageError as error:
            return text_page(f"Not valid:\n{error}", offset)

    async def plan(
        self, file: File = None, project: ProjectName = None, stages: Stages = (), vars: Vars = None, offset: Offset = 0
    ) -> str:
        """Say which stages `start` would run and which it would reuse, and why. Spends nothing."""
        return json_page(await _loom("plan", *_selection(self._target(file, project), stages, vars)), offset)

    async def start(
        self,
        file: File = None,
        project: ProjectName = None,
        stages: Stages = (),
        vars: Vars = None,
        restart: bool = False,
    ) -> str:
        """Start a pipeline, or continue its unfinished run unless `restart`. Finished work is reused.

        Returns the run's id at once; follow it with `status`. At an approval the run waits for a person.
        """
        # No --rehearse: a rehearsal can script a yes, and then run real stages.
        selection = _selection(self._target(file, project), stages, vars)
        return json_page(await _loom("up", "--detach", *["--restart"] * restart, *selection))

    async def dispatch(
        self,
        prompt: str,
        cli: Annotated[str | None, Field(description="Such as claude or codex. Default: the user's choice")] = None,
        model: str | None = None,
        permissions: Literal["read-only", "edit", "full"] | None = None,
        cwd: Annotated[str | None, Field(description="The folder to work on. Default: the server's")] = None,
        verify: Annotated[Sequence[str], Field(description="Shell commands that must pass after each reply")] = (),
        setup: Annotated[Sequence[str], Field(description="Shell commands that prepare the worktree")] = (),
        timeout: Annotated[str | None, Field(description="Such as 20m. Default: 1h")] = None,
        from_run: Annotated[str | None, Field(description="Start from this run's handoff and file changes")] = None,
    ) -> str:
        """Hand one task to an agent CLI, with no pipeline file. Returns the run's id at once. Its stage is `task`."""
        options = {"cli": cli, "model": model, "permissions": permissions, "cwd": cwd, "timeout": timeout}
        words = [f"--{name}={value}" for name, value in (options | {"from": from_run}).items() if value]
        words += [f"--verify={each}" for each in verify] + [f"--setup={each}" for each in setup]
        return json_page(await _loom("dispatch", *words, "-", stdin=prompt))

    async def revise(
        self,
        stage: Annotated[str, Field(description="An agent stage, or one item of it: `migrate[src/app.py]`")],
        message: Annotated[str, Field(description="What the agent is to change")],
        run: Run = None,
        failed: Annotated[bool, Field(description="Tell every agent inside the stage that has failed")] = False,
        model: Annotated[str | None, Field(description="The model for this turn")] = None,
        cli: Annotated[str | None, Field(description="The agent CLI for this turn")] = None,
    ) -> str:
        """Give a stage's agent one more turn on its own files, whether it succeeded, failed or is running.

        Cheaper than changing its prompt: only what depends on the change runs again. Returns the run's id at once.
        """
        # No --undo: it could drop an edit that the user made by hand.
        options = {"message": message, "run": run, "model": model, "cli": cli}
        words = [f"--{name}={value}" for name, value in options.items() if value] + ["--failed"] * failed
        return json_page(await _loom("revise", "--detach", *words, *_selection(self._target(), [stage], None)))

    async def list_runs(self, ended_too: bool = False, offset: Offset = 0) -> str:
        """List the user's running and waiting runs in every repository, newest first."""
        runs, problems = ps.list_runs(ended_too=ended_too)
        return json_page({"runs": runs, "problems": problems}, offset)

    async def status(self, run: Run = None, wait: Wait = 0, offset: Offset = 0) -> str:
        """How a run and each stage stand. With `wait`, returns as soon as the run ends or waits for a person."""
        project, state = self._read(run)
        with trio.move_on_after(wait):
            while _goes_on_by_itself(inspect.status(project, state)):
                await trio.sleep(LOOK_SECONDS)
                state = find_run(project, state.id)
        return json_page(inspect.status(project, state), offset)

    async def logs(self, run: Run = None, stage: str | None = None, offset: Offset = 0) -> str:
        """What a stage's processes have printed so far, or all stages'. offset=-4000 gives the end."""
        project, state = self._read(run)
        return page(_printed(project, state, stage), offset) or "Nothing has been printed."

    async def show(self, stage: str, run: Run = None, offset: Offset = 0) -> str:
        """A stage's envelope (status, text, outputs, handoff, files changed, usage), or the question that it asks."""
        project, state = self._read(run)
        if ask := state.open_asks.get(inspect.find_stage(state, stage)):
            return text_page(describe(project, ask, state.items), offset)
        return json_page(inspect.show(project, state, stage), offset)

    async def diff(self, run: Run = None, stage: str | None = None, stat: bool = False, offset: Offset = 0) -> str:
        """What `loom apply` would change in the checkout, as a patch; or what one stage changed."""
        repo, trees, notes = diff(*self._read(run), stage)
        patch = repo.diff_to_show(*trees, *["--stat"] * stat)
        notices = "".join(f"{note[0].upper()}{note[1:]}.\n" for note in notes)
        return page([encode(notices), patch or b"No file changed."], offset)

    async def cancel(self, run: Annotated[str, Field(min_length=1, description="The run's id")]) -> str:
        """Stop a run and all its processes. Finished work is kept, and `start` continues it."""
        return json_page(await _loom("down", f"--run={run}", as_json=False))

    async def ask(
        self,
        question: str,
        choices: Sequence[str] = (),
        timeout: Annotated[float, Field(gt=0, description="Seconds that the person has to answer")] = 3600,
        wait: Wait = LONGEST_WAIT,
    ) -> str:
        """Only while you are a stage of a loom run: ask a person a question.

        While `answered` is false, call again with the same question and choices; it is asked only once.
        """
        answer = await trio.to_thread.run_sync(put_question, question, choices, timeout, wait, abandon_on_cancel=True)
        if answer is None:
            return json_page({"answered": False, "next": "Call ask again with the same question and choices."})
        said = {"approved": answer.approved, "choice": answer.choice, "message": answer.message, "by": answer.by}
        return json_page({"answered": True, **said})

    async def approve(
        self, run: Run = None, stage: str | None = None, choice: str | None = None, message: str = ""
    ) -> str:
        """Say yes to a waiting approval, or answer a stage's question, in the user's name. Only if they said to."""
        return self._answer(run, stage, approved=True, message=message, choice=choice)

    async def reject(self, run: Run = None, stage: str | None = None, message: str = "") -> str:
        """Say no to a waiting approval, in the user's name. If it has `revise`, a message sends the work back."""
        return self._answer(run, stage, approved=False, message=message, choice=None)

    def _answer(self, run: str | None, stage: str | None, **given: Any) -> str:
        project = self._target(run=run).live_project()
        goes_on = "The run goes on." if project.is_live() else "Call start to go on."
        ask, label, _ = approvals.answer(project, stage, **given)
        return json_page({"stage": ask.stage, "label": label, "approved": given["approved"], "next": goes_on})


def _goes_on_by_itself(status: dict[str, Any]) -> bool:
    asks = any("question" in stage and not stage["answer"] for stage in status["stages"].values())
    return status["engine"] == "live" and not asks


def _printed(project: Project, state: RunState, stage: str | None) -> Iterator[bytes]:
    for job in inspect.jobs_of(project, state, stage):
        if revision := job.by_hand:
            yield encode(f"--- {job.label}: {who_revised([revision])[0]}, which leaves no logs\n")
            continue
        if not project.job(job.id).exists():
            yield f"--- {job.label}: its logs were cleaned away\n".encode()
        for stream, chunks in JobLog(project, job.id, job.record, raw=False).streams(ended=job.ended):
            heading = f"--- {job.label}: {job.kind} {stream}\n".encode()
            for chunk in prefixed("", chunks):
                yield heading + chunk
                heading = b""


def _selection(target: Target, stages: Sequence[str], variables: dict[str, Any] | None) -> list[str]:
    """Returns the arguments for a command. Each is joined to its option or follows `--`, so none can be a flag."""
    words = [f"--file={file}" for file in target.files] + [f"--project={target.project_name}"] * bool(
        target.project_name
    )
    for name, value in (variables or {}).items():
        if "=" in name:
            raise UsageError(f"`{name}` is not a var's name")
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        words.append(f"--var={name}={'@' * text.startswith('@')}{text}")  # a single @ would read a file
    return [*words, "--", *stages]


async def _loom(command: str, *words: str, stdin: str = "", as_json: bool = True) -> dict[str, Any]:
    if any("\0" in word for word in words):
        raise UsageError("an argument holds a NUL character")
    done = await trio.run_process(
        [sys.executable, "-P", "-m", "loomfile", command, *["--json"] * as_json, *words],
        stdin=stdin.encode(errors="replace"),
        capture_stdout=True,
        capture_stderr=True,
        check=False,
    )
    said = done.stderr.decode(errors="replace").strip()
    if done.returncode:
        raise LoomError(said or f"`loom {command}` exited with code {done.returncode}")
    return {**json.loads(done.stdout or "{}"), "notes": said.splitlines()}
