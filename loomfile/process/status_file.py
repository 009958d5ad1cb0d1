"""The file in which a job's life is recorded, a line for each step:

    job MARKER [COMPANION'S MARKER ...]     by the engine
    started                                 by the keeper, before it spawns the job
    ended CODE CAUSE SECONDS                by the keeper, once the whole tree is gone

The engine locks the file and passes the locked descriptor to the keeper, which holds it until the end. So the
lock is held exactly while the job runs or is about to, and no process id has to be recorded or trusted.
"""

import os

NAME = "status"
STOP_REQUEST = "stop"  # a file beside it, by which anyone can ask the keeper to stop the job
STARTED = b"started\n"


def header(markers: list[str]) -> bytes:
    return f"job {' '.join(markers)}\n".encode()


def ended(code: int, cause: str, seconds: float) -> bytes:
    return f"ended {code} {cause} {seconds:.6f}\n".encode()


def write(fd: int, line: bytes, offset: int) -> int:
    """Writes a line at `offset`, and returns the next one's. After a failure, a repeat overwrites what was left."""
    while line:
        written = os.pwrite(fd, line, offset)
        line, offset = line[written:], offset + written
    return offset


def read_markers(folder: os.PathLike[str]) -> list[str]:
    """Returns the markers of the job in `folder` and of its companions."""
    try:
        with open(os.path.join(folder, NAME), errors="replace") as file:
            line = file.readline()
    except FileNotFoundError:
        return []
    return line.split()[1:] if line.startswith("job ") and line.endswith("\n") else []
