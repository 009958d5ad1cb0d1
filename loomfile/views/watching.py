"""Choosing how a run is shown."""

import os
import sys

from loomfile.views.progress import Progress
from loomfile.views.words import in_ci_log


def watcher(*, plain: bool = False) -> Progress:
    if plain or not sys.stderr.isatty() or os.environ.get("TERM", "dumb") in ("dumb", "unknown") or in_ci_log():
        return Progress()
    from loomfile.views.live import LiveView

    return LiveView()
