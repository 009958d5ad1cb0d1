"""The process of one call: start or take over a cloud run, wait for it, and bring its work into the worktree."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from loomfile.agents.stream import Fields, with_cache
from loomfile.integrations.cursor_cloud import artifacts, source
from loomfile.integrations.cursor_cloud.api import Api, ApiError, classify
from loomfile.integrations.cursor_cloud.request import CloudRequest, Session, emit, parse_options, say
from loomfile.integrations.cursor_cloud.runs import CloudRun, RunWatcher, cancel_abandoned
from loomfile.integrations.cursor_cloud.secrets import refuse_secrets
from loomfile.model.errors import LoomError, StageError
from loomfile.model.status import Reason
from loomfile.state.masks import load_masks_of_job

_TAKEN_OVER = "No work is lost: the next `loom up` takes over the cloud run, if one was started."


class Stopped(BaseException):
    """Raised in the driver when it receives SIGTERM."""


def main(request_file: str, parent: int) -> NoReturn:
    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.getppid() != parent:
            os._exit(128 + signal.SIGTERM)  # the keeper died; loom is clearing up, and will take the run over
        raise Stopped

    load_masks_of_job(Path(request_file).parent)
    driver = Driver(CloudRequest(**json.loads(Path(request_file).read_bytes())))
    try:
        signal.signal(signal.SIGTERM, stop)
        emit("verdict", **driver.reply(sys.stdin.buffer.read().decode()))
        sys.exit(0)
    except Stopped:
        driver.stop()
    except LoomError as error:
        driver.fail(error)
    except OSError as error:
        driver.fail(LoomError(f"its files could not be read or written: {error}"))
    sys.exit(1)


class Driver:
    def __init__(self, request: CloudRequest) -> None:
        self.request = request
        self.options = parse_options(request.flags)[0]
        self.run: CloudRun | None = None

    def reply(self, prompt: str) -> dict[str, str]:
        """Runs the call to its end, and returns the reply's text and session."""
        request = self.request
        if request.abandoned:  # first, since it is being paid for whether or not this call can start
            cancel_abandoned(Api(os.environ), request)
        refuse_secrets("its prompt", prompt, os.environ)
        refuse_secrets("one of its flags", "\n".join(request.flags), os.environ)
        origin = source.choose(request, self.options, os.environ)
        run = self.run = CloudRun(Api(os.environ), request)
        base = run.session.commit if run.session else ""
        if adopted := run.adopt():
            say(f"taking over {run.id}, which an earlier call started")
        else:
            body: dict[str, Any] = {"prompt": {"text": prompt}, "mode": self.options.mode}
            if not run.session:
                start = source.pushed_start(origin, self.options)
                base = start.commit
                body |= self._new_agent(origin.url, start.name)
                say(f"starting from {start.name} on {origin.url}")
            if any(folder in prompt for folder in request.local_folders):
                say("warning: the prompt names a file on this machine, which a cloud agent cannot read")
            run.send({key: value for key, value in body.items() if value})
        say(f"{'following' if adopted else 'started'} {run.agent.text('url') or run.agent_id}")
        self._check_routing(run)
        watcher = RunWatcher(run)
        ended = watcher.until_ended()
        _report_usage(run)
        _check_outcome(run, ended)
        tip = _fetch_work(origin, ended)
        base = base or (tip and origin.remote.base_of(tip))
        if tip:
            say(f"files changed: {len(origin.remote.apply_changes(base, tip))}")
        if request.artifacts:
            artifacts.download(run, request.artifacts, Path(request.root), Path.cwd())
        return {
            "text": ended.text("result") or watcher.text,
            "session": str(Session(run.agent_id, run.id, tip or base)),
        }

    def _new_agent(self, url: str, ref: str) -> dict[str, Any]:
        options = self.options
        params = [{"id": name, "value": value} for name, _, value in (one.partition("=") for one in options.param)]
        if params and not self.request.model:
            raise StageError(Reason.TEMPLATE, "--param sets a parameter of the model", "Give the stage a `model`.")
        return {
            "name": options.name or f"loom: {os.environ.get('LOOM_STAGE', '')}"[:100],
            "model": self.request.model and {"id": self.request.model, **({"params": params} if params else {})},
            "repos": [{"url": url, **({"prUrl": options.pr_url} if options.pr_url else {"startingRef": ref})}],
            "env": options.env,
            "autoCreatePR": options.auto_create_pr,
            "skipReviewerRequest": options.skip_reviewer_request,
            "workOnCurrentBranch": options.work_on_current_branch,
        }

    def _check_routing(self, run: CloudRun) -> None:
        """Cancels the run and raises if Cursor did not put it on the machine or pool that was asked for."""
        wanted, got = self.options.env, run.agent["env"]
        if wanted and (got.text("type"), got.text("name") or wanted["name"]) != (wanted["type"], wanted["name"]):
            run.cancel(keep_result=False)
            _report_usage(run, retry=False)
            where = f"{got.text('type')} {got.text('name')}".strip() or "a place that it did not name"
            raise StageError(
                Reason.EXIT,
                f"Cursor put the agent on {where}, not on {wanted['type']} {wanted['name']}, so its work is not used",
                "Check that the worker is running, under this key's account and for this repository.",
            )

    def stop(self) -> None:
        """Cancels the cloud run, if there may be one, and reports the call as stopped."""
        if self.run and self.run.in_doubt:
            self.run.cancel(keep_result=True)
        self.fail(StageError(Reason.CANCELLED, "it was stopped"))
        if self.run and self.run.id and not self.run.in_doubt:
            _report_usage(self.run, retry=False)  # last, since SIGKILL may come first

    def fail(self, error: LoomError) -> None:
        """Reports a failure to the adapter."""
        run = self.run
        in_doubt = run.in_doubt if run else self.request.repeated
        gone = isinstance(error, ApiError) and error.code in ("agent_not_found", "agent_archived")
        emit(
            "verdict",
            failure=error.reason if isinstance(error, StageError) else Reason.WORKSPACE,
            error=error.message,
            hint=f"{error.hint} {_TAKEN_OVER}".strip() if in_doubt and not gone else error.hint,
            in_doubt=in_doubt,
            session_lost=gone and bool(self.request.session) and not in_doubt,
        )


def _report_usage(run: CloudRun, *, retry: bool = True) -> None:
    path = f"{run.agent_path}/usage"
    try:
        answer = run.api.get(path, runId=run.id) if retry else run.api.once("GET", path, None, runId=run.id)
    except ApiError as error:
        say(f"its usage is unknown: {error.message}")
        return
    # Not `totalUsage`, which may cover the agent's earlier runs.
    entry = next((entry for entry in answer.each("runs") if entry.text("id") == run.id), Fields())
    counts = map(entry["usage"].count, ("inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens"))
    cents = (entry["cost"] if entry["cost"].raw else entry["usage"]["cost"]).number("chargedCents")
    emit("usage", **with_cache(*counts)._replace(usd=None if cents is None else cents / 100)._asdict())


def _check_outcome(run: CloudRun, ended: Fields) -> None:
    if (status := ended.text("status")) == "FINISHED":
        return
    run.in_doubt = False
    code, words = ended["error"].text("code"), ended["error"].text("message") or ended.text("error")
    reason, hint = classify(code, words)
    if reason is Reason.EXIT:
        hint = f"See {run.agent.text('url') or run.agent_id} for how far it got; `loom up` asks again."
    raise StageError(reason, f"the cloud run ended as {status}" + (f": {words or code}" if words or code else ""), hint)


def _fetch_work(origin: source.CloudRepo, ended: Fields) -> str:
    """Fetches the agent's branch and returns its tip, or "" if it has none."""
    pushed = [entry for entry in ended["git"].each("branches") if entry.text("branch")]
    ours = [entry for entry in pushed if source.same_repository(entry.text("repoUrl") or origin.url, origin.url)]
    afresh = "`loom run --stage STAGE` starts a new agent."
    if not pushed:
        say("it pushed no branch, so no file changes")
        return ""
    if len({entry.text("branch") for entry in ours}) != 1:
        names = ", ".join(f"{entry.text('branch')} on {entry.text('repoUrl')}" for entry in pushed)
        raise StageError(Reason.WORKSPACE, f"loom takes one branch on {origin.url}, and it pushed {names}", afresh)
    branch = ours[0].text("branch")
    if link := ours[0].text("prUrl"):
        say(f"pull request: {link}")
    say(f"fetching {branch}")
    if tip := origin.remote.fetch_branch(branch):
        return tip
    raise StageError(Reason.WORKSPACE, f"its branch {branch} is not on {origin.url}", f"Restore it. Or {afresh}")
