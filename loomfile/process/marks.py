"""The markers that identify a job's processes, wherever they have moved.

Process groups and parentage are not enough: agent CLIs run commands in new sessions, and a daemon leaves its
parent. So each job has a random marker in its environment, after those of any looms around it. `env -i` and
servers that set their process title lose that, so on Linux the marker is also the job's soft limit on file
locks, which every descendant inherits and which the kernel has not enforced since 2.4.
"""

import os
import resource
import sys

VARIABLE = "LOOM_JOB_MARKERS"

_RLIMIT_LOCKS = 10
_PR_SET_CHILD_SUBREAPER = 36


def new_marker() -> str:
    return f"{int.from_bytes(os.urandom(7)) | 1 << 56:x}"


def variable_for(marker: str) -> str:
    """Returns the value of `VARIABLE` for a job: the markers of any looms around it, then its own."""
    return f"{os.environ.get(VARIABLE, '')} {marker}".lstrip()


def set_limit(marker: str) -> bool:
    """Marks this process, and so the children that it starts. Returns whether that is possible here."""
    if sys.platform != "linux":
        return False
    try:
        resource.setrlimit(_RLIMIT_LOCKS, (int(marker, 16), resource.RLIM_INFINITY))
    except (OSError, ValueError, OverflowError):
        return False
    return limit_of(os.getpid()) == marker


def limit_of(pid: int) -> str:
    """Returns the marker that a process carries as a limit. Zombies keep theirs."""
    if sys.platform != "linux":
        return ""
    try:
        return f"{resource.prlimit(pid, _RLIMIT_LOCKS)[0]:x}"
    except OSError:
        return ""


def limits_in_use() -> set[str]:
    """Returns the markers that the machine's processes carry as limits."""
    return {limit_of(int(name)) for name in os.listdir("/proc") if name.isdecimal()}


def adopt_orphans() -> bool:
    """Makes orphaned descendants this process's children. Returns whether that is possible here."""
    if sys.platform != "linux" or not os.path.exists(f"/proc/{os.getpid()}"):
        return False
    try:
        import ctypes

        return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)
    except (ImportError, OSError):
        return False
