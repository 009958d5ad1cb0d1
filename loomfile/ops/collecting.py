"""Collects what a person has changed in a stage's worktree, when their visit ends or after loom was killed."""

from pathlib import Path

from loomfile.agents.registry import builtin
from loomfile.engine.disks import LocalDisk
from loomfile.model.errors import StageError
from loomfile.model.status import Reason
from loomfile.state.journal import last_run
from loomfile.state.project import Project
from loomfile.state.requests import RevisionRequest, leave_request
from loomfile.state.visits import ChatStart, Visit, abandoned_visits, end_visit
from loomfile.workspace.base import Say, WorkDir, Workspace


def changes_of(project: Project, visit: Visit, workspace: Workspace, workdir: WorkDir, say: Say) -> RevisionRequest:
    """Returns the visit's request with what has been changed, and what was said in a chat."""
    request = visit.request
    assert request.change
    artifacts = workspace.globs(visit.artifacts) if visit.artifacts else None
    change = workdir.capture(request.change.before, request.stage, artifacts, workspace.globs(visit.writes), say)
    workspace.pins.add([change.before, change.after])
    request = _for_last_run(project, request._replace(change=change))
    return _with_reply(request, visit.chat, say) if visit.chat else request


def _for_last_run(project: Project, request: RevisionRequest) -> RevisionRequest:
    """Returns a visit's request for a run that has begun meanwhile, if that has reused the visited result."""
    last = last_run(project)
    return request._replace(run=last.id) if last and request.parent in last.used else request


def _with_reply(request: RevisionRequest, start: ChatStart, say: Say) -> RevisionRequest:
    """Returns the request with the agent's last words, if it has spoken since the chat began."""
    terminal = builtin(start.adapter).terminal
    transcript = terminal and terminal.transcript(LocalDisk(), Path(start.home), start.session)
    if not transcript:
        say(f"the conversation of {request.stage} is no longer under {start.home}, so its reply stays as it was")
    elif transcript.message_count > start.message_count:
        return request._replace(text=transcript.text, totals=transcript.totals)
    return request


def has_changes(request: RevisionRequest) -> bool:
    """Whether files, commits, refs or the reply have changed. Staging a file is no change."""
    assert request.change
    before, after = request.change.before, request.change.after
    has_moved = (before.head, before.refs) != (after.head, after.refs)
    return bool(request.change.digest) or has_moved or request.text is not None


def collect_abandoned(project: Project, workspace: Workspace, say: Say) -> None:
    """Leaves a request for each visit whose loom was killed."""
    for visit in abandoned_visits(project):
        workdir, stage = workspace.resume(visit.workdir), visit.request.stage
        what = f"a chat with {stage}" if visit.chat else f"an edit of {stage}"
        try:
            if not workdir.is_claimed_by(project.job(visit.job_id)):
                raise StageError(Reason.WORKSPACE, "its worktree was removed")
            request = changes_of(project, visit, workspace, workdir, say)
        except StageError as error:
            say(f"{what} was cut off, and cannot be collected: {error.message}")
        else:
            if has_changes(request):
                leave_request(project, request._replace(action="save") if visit.exit_code(project) else request)
                say(f"{what} was cut off; its changes have been collected")
            workdir.claim(None)
        end_visit(project, visit)
