"""What the page shows of one stage: tabs, each a list of parts. A part is a title over a text, a diff or a table."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from loomfile.model.errors import LoomError
from loomfile.model.job import JobRecord, Revision
from loomfile.model.status import Status
from loomfile.model.usage import Usage
from loomfile.ops.inspect import jobs_of
from loomfile.ops.results import trees_to_compare
from loomfile.state.answers import Answer, read_answer
from loomfile.state.envelope import envelope
from loomfile.state.events import Asked, Event, Notice, StageEnded
from loomfile.state.journal import RunState
from loomfile.state.project import Project
from loomfile.state.store import JobStore
from loomfile.views.logs import JobLog
from loomfile.views.outline import Spending
from loomfile.views.text import committed_warning, cost, count, duration, excerpt, safe, who_revised
from loomfile.workspace.repo import Repo

Part = dict[str, Any]
MOST_JOBS = 12
NOUNS = {"agent": "Reply", "shell": "Command", "verify": "Check"}


def _part(title: str, text: str = "", form: str = "text", status: str | None = None) -> Part:
    return {"title": safe(title), "text": safe(text).strip("\n"), "form": form, "status": status}


def _tabs(**tabs: Iterable[Part]) -> list[dict[str, Any]]:
    return [{"title": title, "parts": found} for title, parts in tabs.items() if (found := list(parts))]


def _verdict(answer: Answer) -> Part:
    status = Status.SUCCEEDED if answer.approved else Status.REJECTED
    said = f"{'Approved' if answer.approved else 'Rejected'} by {answer.by}"
    title = "Nobody answered in time" if answer.timed_out else said + (f": {answer.choice}" if answer.choice else "")
    return _part(title, answer.message, "prose", status)


def _revision(revision: Revision) -> Part:
    [phrase] = who_revised([revision])
    return _part(phrase[0].upper() + phrase[1:], revision.message, "prose")


class Details:
    """Builds the side panel of a run or a stage. `limit` is the most bytes of any one text."""

    def __init__(self, project: Project, state: RunState, events: Sequence[Event], limit: int) -> None:
        self._project, self._state, self._limit = project, state, limit
        self._spending = Spending(state)
        self._notices: dict[str | None, list[str]] = defaultdict(list)
        for event in events:
            if isinstance(event, Notice):
                self._notices[event.stage].append(state.items.in_message(event.message))

    def of_run(self) -> dict[str, Any]:
        state = self._state
        handoffs = (
            self._text(f"From {name}", self._project.blobs.chunks(text), "show", name, "prose")
            for name in state.finals
            if (text := state.handoff_of(name))
        )
        general = [said for name, notices in self._notices.items() if name not in state.stages for said in notices]
        tabs = _tabs(
            Result=handoffs,
            Diff=self._diff("All changes", None) if state.result else (),
            Usage=self._usage([job for jobs in self._jobs.values() for job in jobs if job.run == state.id]),
            Notices=self._noticed(general),
        )
        return {"facts": [], "problem": "", "tabs": tabs}

    def of_stage(self, name: str) -> dict[str, Any]:
        stage, jobs = self._state.stages[name], self._jobs[name]
        ask = self._state.open_asks.get(name)
        replies = [job for job in jobs if job.kind in ("agent", "shell")]
        ended = stage.has_result and stage.status not in (Status.PENDING, Status.WAITING)
        tabs = _tabs(
            Question=self._question(ask) if ask else (),
            Envelope=self._envelope(stage.result) if ended else (),
            Prompt=self._prompts([job for job in replies if job.kind == "agent"]),
            Transcript=self._outputs(replies),
            Checks=self._outputs([job for job in jobs if job.kind == "verify"]),
            Diff=self._diff("Changes", name) if stage.result.change.paths else (),
            Usage=self._usage(jobs),
            Revisions=map(_revision, stage.result.revisions),
            Approvals=self._approvals(name),
            Notices=self._noticed(self._notices.get(name, [])),
        )
        problem = "\n".join(filter(None, (self._state.items.in_message(stage.result.error, name), stage.result.hint)))
        found: dict[str, Any] = {
            "facts": self._facts(name),
            "problem": excerpt(self._project.blobs.chunks(problem), self._limit),
        }
        if ask and not read_answer(self._project, self._state.id, ask.id):
            found["ask"] = {
                "ask": ask.id,
                "choices": list(map(safe, ask.choices)),
                "revise": safe(ask.revise or ""),
            }
        return found | {"tabs": tabs}

    @cached_property
    def _recorded(self) -> dict[str, JobRecord]:
        return JobStore(self._project.results).jobs

    @cached_property
    def _jobs(self) -> dict[str, list[JobRecord]]:
        """Each stage's jobs, reused ones too, but for those made by hand. One that has not ended is its intent."""
        jobs = defaultdict(list)
        for job in jobs_of(self._project, self._state, None):
            if not job.by_hand and (found := self._recorded.get(job.id) or job.record):
                jobs[job.stage].append(found._replace(stage=job.stage))  # a reused item may have had another index
        return jobs

    @cached_property
    def _repo(self) -> Repo:
        return Repo.containing(self._project.pipeline.parent, self._state.base.tree)

    def _text(self, title: str, chunks: Iterable[bytes], command: str, name: str | None, form: str = "text") -> Part:
        whole = " ".join(
            ["loom", command, *([self._state.items.argument(name)] if name else []), "--run", self._state.id]
        )
        return _part(title, excerpt(chunks, self._limit, whole), form)

    def _facts(self, name: str) -> list[str]:
        stage = self._state.stages[name]
        seconds, usage = self._spending.on(name)
        facts = [
            "reused from an earlier run" if self._spending.was_reused(name) else stage.why,
            " ".join(filter(None, (stage.result.cli, stage.result.model))),
            seconds and duration(seconds),
            *cost(usage),
            *who_revised(stage.result.revisions),
        ]
        return [safe(fact) for fact in facts if fact]

    def _envelope(self, result: StageEnded) -> Iterator[Part]:
        blobs = self._project.blobs
        front = next(envelope(result, blobs, self._state.invocation.prefix, self._state.items.as_json(result.stage)))
        if result.handoff:
            yield self._text("Handoff", blobs.chunks(result.handoff), "show", result.stage, "prose")
        yield self._text("Front matter", [front.removeprefix(b"---\n").removesuffix(b"---\n")], "show", result.stage)

    def _question(self, ask: Asked) -> Iterator[Part]:
        chunks = self._project.blobs.chunks
        yield self._text("", chunks(ask.question), "show", ask.stage, "question")
        for handoff in ask.handoffs or ():
            title = f"From {self._state.items.shown(handoff.stage)}"
            yield self._text(title, chunks(handoff.text), "show", handoff.stage, "prose")
        if ask.trees:
            yield from self._diff("Changes so far", ask.stage, ask.trees)
        if warning := committed_warning(ask.committed):
            yield _part("Uncommitted work of yours", warning, "prose")
        if ask.folder:
            yield _part("Try it in", ask.folder)

    def _diff(self, title: str, name: str | None, trees: tuple[str, str] | None = None) -> Iterator[Part]:
        try:
            patch = self._repo.diff_to_show(*trees or trees_to_compare(self._project, self._state, name), "-p")
        except LoomError as error:
            yield _part(title, error.message, "prose")
        else:
            # Shown rather than taken out, so that no part of a change is hidden from whoever approves it.
            patch = patch.replace(b"\x1b", "␛".encode()).replace(b"\r", "␍".encode())
            yield self._text(title, [patch], "diff", name, "diff") if patch else _part(f"{title}: none")

    def _numbered(self, jobs: Sequence[JobRecord]) -> Iterator[tuple[str, JobRecord | None]]:
        """Yields the last few jobs, each with a title. A title with no job says what is missing."""
        if earlier := jobs[:-MOST_JOBS]:
            yield f"{count(len(earlier), 'earlier one')} left out: `loom logs` prints them", None
        for number, job in enumerate(jobs[-MOST_JOBS:], len(earlier) + 1):
            title = NOUNS[job.kind] + (f" {number} of {len(jobs)}" if jobs[1:] else "")
            if self._project.job(job.logs or job.id).exists():
                yield title + ("" if job.run == self._state.id else f", from run {job.run}"), job
            else:
                yield f"{title}: its logs were cleaned away", None

    def _prompts(self, jobs: Sequence[JobRecord]) -> Iterator[Part]:
        for title, job in self._numbered(jobs):
            if job and (prompt := self._project.job(job.logs or job.id) / "prompt.md").exists():
                yield self._text(title.replace("Reply", "Prompt"), [prompt.read_bytes()], "logs --json", job.stage)
            else:
                yield _part(title.replace("Reply", "Prompt"))

    def _outputs(self, jobs: Sequence[JobRecord]) -> Iterator[Part]:
        for title, job in self._numbered(jobs):
            if job is None:
                yield _part(title)
                continue
            ended = job.id in self._recorded
            status = Status.RUNNING if not ended else Status.FAILED if job.outcome.reason else Status.SUCCEEDED
            if job.outcome.reason:
                title += (
                    f": exit code {job.outcome.exit_code}"
                    if job.outcome.reason == "exit"
                    else f": {job.outcome.reason}"
                )
            log = JobLog(self._project, job.logs or job.id, job, raw=False)
            for stream, chunks in log.streams(ended=ended):
                part = self._text(title if stream == "stdout" else stream, chunks, "logs", job.stage)
                if stream == "stdout" or part["text"]:
                    yield part | {"status": status if stream == "stdout" else None}

    def _usage(self, jobs: Sequence[JobRecord]) -> Iterator[Part]:
        """Yields a table with a row for each CLI and model. An empty cell is a figure that the CLI did not report."""
        by_whom = defaultdict(list)
        for job in jobs:
            if job.kind != "approval" and job.id in self._recorded:
                whom = " ".join(filter(None, (job.call.cli, job.call.model))) or job.kind
                by_whom[whom + ("" if job.run == self._state.id else " (reused)")].append(job)
        rows = [["", "Calls", "Time", "Input", "Cached", "Output", "Cost"]]
        for whom, calls in by_whom.items():
            used = Usage()
            for call in calls:
                used = used.plus(call.outcome.usage)
            tokens = (used.input_tokens, used.cached_tokens, used.output_tokens)
            rows.append(
                [
                    safe(whom),
                    f"{len(calls):,}",
                    duration(sum(call.outcome.seconds for call in calls)),
                    *("" if number is None else f"{number:,}" for number in tokens),
                    "".join(cost(Usage(usd=used.usd))),
                ]
            )
        if by_whom:
            yield _part("", form="table") | {"rows": rows}

    def _approvals(self, name: str) -> Iterator[Part]:
        state = self._state
        for job in self._jobs[name]:
            if job.kind == "approval" and job.run != state.id:
                yield _part(
                    f"Answered by {job.decision.by} in run {job.run}",
                    self._project.blobs.read(job.outcome.text),
                    "prose",
                )
        for ask in state.asks.values():
            if ask.stage == name and (answer := read_answer(self._project, state.id, ask.id)):
                yield self._text("Asked", self._project.blobs.chunks(ask.question), "show", name, "prose")
                yield _verdict(answer)

    def _noticed(self, notices: Sequence[str]) -> Iterator[Part]:
        if notices:
            yield _part("", excerpt(self._project.blobs.chunks("\n\n".join(notices)), self._limit), "prose")
