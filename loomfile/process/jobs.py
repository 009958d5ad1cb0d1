"""Describes a job's process, and reads from the job's folder how it ended."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, cast, get_args

from loomfile.process import locks, status_file

Cause = Literal["exit", "timeout", "stopped", "lost", "unstarted"]


class ProcessSpec(NamedTuple):
    """What the keeper needs to start one job's process."""

    folder: Path  # exists; gets the files `stdout`, `stderr` and `status`
    argv: Sequence[str]  # argv[0] is looked up on the job's PATH, relative to its cwd
    cwd: Path
    env: Mapping[str, str]  # on top of the keeper's; PWD is set for it
    stdin: Path | None = None
    timeout: float | None = None
    merge_stderr: bool = False
    stop_with_engine: bool = False  # stopped if the engine dies, unless a running job lists it in `companions`
    companions: Sequence[Path] = ()  # folders of jobs that are stopped before this one's end is recorded
    hold: Sequence[int] = ()  # locked descriptors that stay open until the job's end; it inherits none
    pause_file: Path | None = None  # while anyone holds a lock on it, the job's time does not count
    direct_stdout: bool = False  # stdout is the file, not a pipe to it: some programs cut their output on a pipe
    withheld: frozenset[str] = frozenset()  # those of the keeper's variables that it does not get
    prefix: Sequence[str] = ()  # a program that runs it, such as the guard


class End(NamedTuple):
    """How a job ended. Only `exit` with code 0 is a success: a script may exit 0 when it is told to stop.

    A program that could not be executed ends as it does in a shell: `exit`, with 127 or 126 and the reason in
    its stderr. `lost` means that it began and its keeper died; `unstarted`, that no keeper got that far.
    """

    code: int  # 128+n for a signal
    cause: Cause
    seconds: float


LOST = End(137, "lost", 0.0)
UNSTARTED = End(126, "unstarted", 0.0)


def probe(folder: Path) -> End | None:
    """Returns how the job in `folder` ended, or None while it runs."""
    try:
        with open(folder / status_file.NAME, "rb", buffering=0) as file:
            if not locks.try_lock(file, shared=True):
                return None
            lines = file.read().splitlines(keepends=True)
    except FileNotFoundError:
        return UNSTARTED
    if status_file.STARTED not in lines:
        return UNSTARTED
    return parse_end(lines[-1]) or LOST


def parse_end(line: bytes) -> End | None:
    """Returns the end that a status line records. None for any other line, and for one that was cut short."""
    try:
        word, code, cause, seconds = line.decode().split()
        end = End(int(code), cast(Cause, cause), float(seconds))
    except ValueError:
        return None
    return end if word == "ended" and cause in get_args(Cause) and line.endswith(b"\n") else None
