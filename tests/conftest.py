"""Puts the tests' folders in memory where it can, since git's many small writes take a third of the time on a disk."""

import os

MEMORY_DISK = "/dev/shm"


def _is_fit(folder):
    if not os.access(folder, os.W_OK):
        return False
    disk = os.statvfs(folder)
    return not disk.f_flag & os.ST_NOEXEC and disk.f_bavail * disk.f_frsize > 4 << 30


if _is_fit(MEMORY_DISK):
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", MEMORY_DISK)
