"""Whether the server runs inside a stage."""

import os
from contextlib import suppress

import psutil

from loomfile.model.secrets import MASK, Mask, secrets_in
from loomfile.process import marks
from loomfile.state import mailbox

STAGE_VARIABLES = ("LOOM_STAGE", "LOOM_RUN", mailbox.VARIABLE, marks.VARIABLE)


def rejoin_stage() -> None:
    """Takes the stage's variables and secrets from a parent process, if the server runs inside a stage.

    Codex and the SDK's clients start a server with almost no environment, but the agent above it has the stage's.
    """
    if "LOOM_STAGE" in os.environ:
        return
    for parent in psutil.Process().parents():
        with suppress(psutil.Error, OSError):  # another user's, or just ended
            if "LOOM_STAGE" in (env := parent.environ()):
                os.environ.update({name: env[name] for name in STAGE_VARIABLES if name in env})
                MASK.add(Mask(secrets_in(env)).fingerprints)
                return
