"""Running a command in the background."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

Opened = Callable[[str, Path], None]


def detached(body: Callable[[Opened], int], announce: Callable[[str], None]) -> int:
    """Calls `body` in a session of its own. Until that has opened a run, its messages and exit code are ours.

    This forks before any thread has started, which is the only safe time.
    """
    sys.stdout.flush()
    heard, told = os.pipe()
    if child := os.fork():
        os.close(told)
        with open(heard) as pipe:
            run = pipe.readline().strip()
        if not run:
            return abs(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        announce(run)
        return 0

    def opened(run: str, log: Path) -> None:
        sys.stderr.flush()
        with open(os.devnull) as nothing, log.open("ab") as file:
            for source, target in ((nothing, 0), (file, 1), (file, 2)):
                os.dup2(source.fileno(), target)
        with open(told, "w") as pipe:
            print(run, file=pipe)

    os.close(heard)
    os.setsid()
    return body(opened)
