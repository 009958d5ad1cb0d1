"""A real file system that a test can fill, or make read-only even for root."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest


class SmallDisk:
    """A tmpfs in a mount namespace of its own, which vanishes with the process that holds it."""

    def __init__(self, mount_point: Path, holder: subprocess.Popen) -> None:
        self.mount_point = mount_point
        self.path = Path(f"/proc/{holder.pid}/root{mount_point}")  # as seen from outside the namespace
        self.enter = ["nsenter", "--target", str(holder.pid), "--mount"]

    def fill(self) -> None:
        with suppress(OSError), (self.path / "filler").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    def free(self) -> None:
        (self.path / "filler").unlink()


@pytest.fixture
def small_disk(tmp_path):
    mount_point = tmp_path.resolve() / "disk"
    mount_point.mkdir()
    if sys.platform != "linux":
        pytest.skip("needs a mount namespace")
    script = 'mount -t tmpfs -o size=4m small "$0" && echo mounted && exec cat'
    argv = ["unshare", "--mount", "sh", "-c", script, mount_point]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not mount a tmpfs")
        yield SmallDisk(mount_point, holder)
