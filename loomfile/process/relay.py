"""A pipe from a job into one of its output files.

A job cannot be given the file itself: on Linux `>/dev/stdout` opens it anew, and so truncates it. What the
file will not take stays here, and nothing more is read until it does, so the job waits and nothing is lost.
"""

import errno
import os
from contextlib import suppress

from loomfile.process import descriptors

_CHUNK = 1 << 16
_LARGEST_PIPE = 1 << 20


class Relay:
    def __init__(self, name: str, file: int) -> None:
        self.name = name
        self.unwritten = b""
        self.error = 0  # why `unwritten` is
        self.outlet: int | None = None
        self._file = file

    def open(self) -> int:
        """Returns the job's end of the pipe, for the caller to close."""
        outlet, inlet = os.pipe()
        self.outlet = descriptors.park(outlet)
        os.set_blocking(self.outlet, False)
        return inlet

    @property
    def hopeless(self) -> bool:
        """Only a full disk is worth waiting for, and only while the file is there to be read."""
        if self.error in (errno.ENOSPC, errno.EDQUOT):
            with suppress(OSError):
                return not os.fstat(self._file).st_nlink
        return bool(self.error)

    def pump(self, most: int = _CHUNK) -> None:
        if self.outlet is not None:
            with suppress(BlockingIOError):
                if data := os.read(self.outlet, most):
                    self.unwritten += data
                else:
                    self._close_outlet()
        self.flush()

    def drain(self) -> None:
        """Takes what the pipe holds. An outside daemon may have its other end, so there need be no EOF."""
        self.pump(_LARGEST_PIPE)
        self._close_outlet()

    def flush(self) -> None:
        self.error = 0
        try:
            while self.unwritten:
                self.unwritten = self.unwritten[os.write(self._file, self.unwritten) :]
        except OSError as error:
            self.error = error.errno or errno.EIO

    def _close_outlet(self) -> None:
        if self.outlet is not None:
            os.close(self.outlet)
            self.outlet = None
