"""Collects what a person has changed in a stage's worktree, when their visit ends or after loom was killed."""

from loomfile.model.errors import StageError
from loomfile.model.status import Reason
from loomfile.state.project import Project
from loomfile.state.requests import RevisionRequest, leave_request
from loomfile.state.visits import Visit, abandoned_visits, end_visit
from loomfile.workspace.base import Say, WorkDir, Workspace


def changes_of(visit: Visit, workspace: Workspace, workdir: WorkDir, say: Say) -> RevisionRequest:
    """Returns the visit's request with what has been changed."""
    request = visit.request
    assert request.change
    artifacts = workspace.globs(visit.artifacts) if visit.artifacts else None
    change = workdir.capture(request.change.before, request.stage, artifacts, workspace.globs(visit.writes), say)
    workspace.pins.add([change.before, change.after])
    return request._replace(change=change)


def has_changes(request: RevisionRequest) -> bool:
    """Whether files, commits or refs have changed. Staging a file is no change."""
    assert request.change
    before, after = request.change.before, request.change.after
    return bool(request.change.digest) or (before.head, before.refs) != (after.head, after.refs)


def collect_abandoned(project: Project, workspace: Workspace, say: Say) -> None:
    """Leaves a request for each visit whose loom was killed."""
    for visit in abandoned_visits(project):
        workdir, stage = workspace.resume(visit.workdir), visit.request.stage
        try:
            if not workdir.is_claimed_by(project.job(visit.job_id)):
                raise StageError(Reason.WORKSPACE, "its worktree was removed")
            request = changes_of(visit, workspace, workdir, say)
        except StageError as error:
            say(f"an edit of {stage} was cut off, and cannot be collected: {error.message}")
        else:
            if has_changes(request):
                leave_request(project, request._replace(action="save") if visit.exit_code(project) else request)
                say(f"an edit of {stage} was cut off; its changes have been collected")
            workdir.claim(None)
        end_visit(project, visit)
