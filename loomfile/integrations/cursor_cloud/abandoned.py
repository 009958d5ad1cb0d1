"""Cancelling the run of a call in doubt that no call will take over, since the stage has changed."""

from itertools import count

from loomfile.integrations.cursor_cloud.api import Api
from loomfile.integrations.cursor_cloud.errors import ApiError
from loomfile.integrations.cursor_cloud.request import CloudRequest, Session, say
from loomfile.integrations.cursor_cloud.runs import ENDED


def cancel_abandoned(api: Api, request: CloudRequest) -> None:
    """Raises if the service is out of reach, so that no second agent starts beside the first."""
    for ticket, session in request.abandoned:
        # The call began an agent of its own, or followed up a reply.
        suspects = {f"bc-{ticket}": ""}
        if session and not (request.repeated and session == request.session):  # that run is being taken over
            earlier = Session.parse(session)
            suspects[earlier.agent] = earlier.run
        for agent, finished in suspects.items():
            try:
                _cancel_latest(api, agent, finished)
            except ApiError as error:
                if error.passing:
                    error.message = f"no new run starts, since {agent} could not be cancelled: {error.message}"
                    error.hint = f"Run `loom up` again, or first cancel {agent} in Cursor."
                    raise
                if error.status != 404 and error.code != "run_not_cancellable":
                    say(f"warning: cancel {agent} in Cursor, since loom could not: {error.message}")


def _cancel_latest(api: Api, agent: str, finished: str) -> None:
    run = api.get(f"agents/{agent}").text("latestRunId")
    path = f"agents/{agent}/runs/{run}"
    if run in ("", finished) or api.get(path).text("status") in ENDED:
        return
    for attempt in count(1):
        try:
            api.once("POST", f"{path}/cancel")
            break
        except ApiError as error:
            api.wait_out(error, attempt)
    say(f"cancelled {run} of {agent}, which an earlier call started")
