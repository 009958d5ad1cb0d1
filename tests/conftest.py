"""What every test needs of its process and its disk."""

import os
import signal

# A shell starts a background job with SIGINT ignored, and every command that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

MEMORY_DISK = "/dev/shm"


def _is_fit(folder):
    if not os.access(folder, os.W_OK):
        return False
    disk = os.statvfs(folder)
    return not disk.f_flag & os.ST_NOEXEC and disk.f_bavail * disk.f_frsize > 4 << 30


# On a real disk, git's many small writes take a third of the time.
if _is_fit(MEMORY_DISK):
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", MEMORY_DISK)
