"""A person's stay in a stage's worktree, on disk, so that their edits can be collected if loom is killed."""

import json
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from loomfile.process import locks
from loomfile.state.log import write_whole
from loomfile.state.project import Project
from loomfile.state.requests import RevisionRequest, read_requests


class ChatStart(NamedTuple):
    """Where a conversation is kept, and how it stood when a chat began."""

    adapter: str
    home: str
    session: str
    message_count: int


class Visit(NamedTuple):
    request: RevisionRequest  # as it will be left, but that its change is still empty
    job_id: str  # of the folder that claims the worktree
    workdir: str
    artifacts: Sequence[str]  # globs
    writes: Sequence[str]
    chat: ChatStart | None = None

    def file(self, project: Project) -> Path:
        return project.requests / f"{self.request.id}.visit"

    def exit_file(self, project: Project) -> Path:
        """Returns the file that gets the exit code of a command that was given."""
        return project.job(self.job_id) / "exit"

    def exit_code(self, project: Project) -> int | None:
        with suppress(FileNotFoundError, ValueError):
            return int(self.exit_file(project).read_text())
        return None


@contextmanager
def begin_visit(project: Project, visit: Visit) -> Iterator[int]:
    """Records the visit, and yields the lock that says that it goes on. Its process is to hold that too."""
    project.requests.mkdir(exist_ok=True)
    with visit.file(project).with_suffix(".lock").open("ab") as lock:
        locks.lock(lock)
        write_whole(visit.file(project), json.dumps(visit._asdict() | {"request": visit.request.to_json()}).encode())
        yield lock.fileno()


def end_visit(project: Project, visit: Visit) -> None:
    for suffix in (".visit", ".lock"):
        visit.file(project).with_suffix(suffix).unlink(missing_ok=True)


def read_visits(project: Project) -> Iterator[Visit]:
    for file in sorted(project.requests.glob("*.visit")):
        with suppress(FileNotFoundError):
            data = json.loads(file.read_bytes())
            chat = ChatStart(*data["chat"]) if data.get("chat") else None
            yield Visit(**data | {"request": RevisionRequest.from_json(data["request"]), "chat": chat})


def abandoned_visits(project: Project) -> Iterator[Visit]:
    """Yields, under its lock, each visit whose loom and whose process have both ended."""
    for visit in read_visits(project):
        with suppress(FileNotFoundError), visit.file(project).with_suffix(".lock").open("rb") as lock:
            if locks.try_lock(lock) and visit.file(project).exists():
                yield visit


def waiting_revisions(project: Project, run: str, used: Container[str]) -> list[RevisionRequest]:
    """Returns what people have asked of a run that has used these jobs, or were doing when loom was killed."""
    cut_off = (visit.request for visit in abandoned_visits(project))
    mine = [one for one in read_requests(project) if one.run == run]
    mine += [one for one in cut_off if one.run == run or one.parent in used]
    return [one for one in mine if one.action != "save"]
