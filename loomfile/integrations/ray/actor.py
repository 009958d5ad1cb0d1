"""The Ray actor around a worker.

Ray gets this module by value, so a node can say that its loom is missing or differs.
"""

import hashlib
import os
import pickle
import re
import socket
import threading
import time
from pathlib import Path
from typing import Any

import ray

FIRST_CALL_SECONDS = 30  # with no call at all: it was queued for an engine that has gone
IDLE_SECONDS = 120
RAYS_OWN = re.compile(r"RAY_|PYTHONBREAKPOINT=ray\.")


def build() -> str:
    """Returns loom's version and a digest of its code, or "" if it is not installed.

    Installations from git share a version number, so the code itself is compared.
    """
    try:
        import loomfile
    except ImportError:
        return ""
    content = hashlib.sha256()
    for path in sorted(Path(loomfile.__file__).parent.rglob("*.py")):
        content.update(path.read_bytes())
    return f"{loomfile.__version__} (build {content.hexdigest()[:8]})"


class LoomStage:
    """Holds one stage's share of a node. It outlives `loom up` only for as long as the stage's process runs."""

    def __init__(self, wanted: str) -> None:
        self._build, self._deadline = build(), time.monotonic() + FIRST_CALL_SECONDS
        self._context = ray.get_runtime_context()
        self._handle = self._context.current_actor
        self._worker: Any = None
        if self._build == wanted:
            from loomfile.integrations.ray.worker import Worker

            self._worker = Worker(
                {name: value for name, value in os.environ.items() if not RAYS_OWN.match(f"{name}={value}")}
            )
        threading.Thread(target=self._shut_down_when_idle, daemon=True).start()

    def identify(self) -> tuple[str, str, str]:
        """Returns the node's id, its host name and its build of loom."""
        return self._context.get_node_id(), socket.gethostname(), self._build

    def heartbeat(self) -> None:
        """Postpones the shutdown that follows when no engine calls."""
        self._deadline = time.monotonic() + IDLE_SECONDS

    def call(self, request: bytes) -> bytes:
        """Passes a pickled call to the worker, and returns its pickled reply."""
        self.heartbeat()
        return pickle.dumps(self._worker.answer(*pickle.loads(request)))

    def shut_down(self) -> None:
        """Waits for the stage's process, if one is running, then ends this actor."""
        try:
            if self._worker:
                self._worker.close()
        finally:
            ray.kill(self._handle)

    def _shut_down_when_idle(self) -> None:
        while time.monotonic() < self._deadline:
            time.sleep(1)
        self.shut_down()
