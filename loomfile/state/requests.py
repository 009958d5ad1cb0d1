"""What people have asked to be done to a stage's result. Each is a file until an engine has carried it out."""

import json
import os
import time
from typing import Any, Literal, NamedTuple

from loomfile.model.job import Revision
from loomfile.model.snapshot import Change
from loomfile.model.usage import Usage
from loomfile.state.answers import this_user
from loomfile.state.log import write_whole
from loomfile.state.project import Project

Action = Literal["revise", "edit", "chat", "undo", "save"]  # `save` records an edit that is not to be used


class RevisionRequest(NamedTuple):
    id: str
    action: Action
    run: str
    stage: str
    instance_id: str  # empty for a stage that has yet to start
    by: str
    message: str = ""
    cli: str | None = None  # these two take the turn in place of the stage's own
    model: str | None = None
    parent: str | None = None  # the job whose files were edited
    change: Change | None = None  # from those files to the edited ones
    text: str | None = None  # the agent's last reply in a chat
    totals: Usage = Usage()  # of the conversation after that chat, if its CLI stored them
    undoes: str = ""  # the id of a revision

    @classmethod
    def new(cls, action: Action, run: str, stage: str, instance_id: str, **fields: Any) -> "RevisionRequest":
        return cls(f"{time.time_ns():x}-{os.urandom(2).hex()}", action, run, stage, instance_id, this_user(), **fields)

    @property
    def revision(self) -> Revision:
        action: Literal["revise", "edit", "chat"] = "edit"
        if self.action in ("revise", "chat"):
            action = self.action
        return Revision(self.id, action, self.by, self.message)

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"change": self.change and self.change.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "RevisionRequest":
        change = data["change"] and Change.from_json(data["change"])
        return cls(**data)._replace(change=change, totals=Usage(*data.get("totals", ())))


def leave_request(project: Project, request: RevisionRequest) -> None:
    project.requests.mkdir(exist_ok=True)
    write_whole(project.requests / f"{request.id}.json", json.dumps(request.to_json()).encode())


def read_requests(project: Project) -> list[RevisionRequest]:
    """Returns them in the order in which they were made."""
    found = []
    for file in sorted(project.requests.glob("*.json")):
        try:
            found.append(RevisionRequest.from_json(json.loads(file.read_bytes())))
        except FileNotFoundError:  # a live engine has just carried it out
            continue
    return found


def remove_request(project: Project, request: RevisionRequest) -> None:
    for suffix in ("json", "heard"):
        (project.requests / f"{request.id}.{suffix}").unlink(missing_ok=True)


def note_heard(project: Project, request: RevisionRequest) -> None:
    (project.requests / f"{request.id}.heard").touch()


def is_heard(project: Project, request: RevisionRequest) -> bool:
    """Whether an engine has taken it up."""
    name = project.requests / request.id
    return name.with_suffix(".heard").exists() or not name.with_suffix(".json").exists()
