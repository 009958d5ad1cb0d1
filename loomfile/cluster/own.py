"""The process that holds the one-node cluster of a line with no RAY_ADDRESS.

Like a stage, it outlives an engine that is killed: it stays until the line has no engine and no stage is at work.
"""

import logging
import sys
import tempfile
import time
from pathlib import Path

import ray

from loomfile.state.line import is_live
from loomfile.state.log import write_whole

OBJECT_STORE_BYTES = 256 << 20


def main() -> None:
    line, address_file = map(Path, sys.argv[1:])
    # Ray makes sockets there, whose paths must be short.
    with tempfile.TemporaryDirectory(prefix="loom-ray-", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        cluster = ray.init(
            "local",
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            _temp_dir=scratch,
        )
        address = cluster.address_info["address"]  # type: ignore[attr-defined]
        try:
            while is_live(line):
                write_whole(address_file, address.encode())
                while is_live(line) or _is_busy():
                    time.sleep(1)
                address_file.unlink(missing_ok=True)  # an engine that read it just now is live by now
        finally:
            ray.shutdown()


def _is_busy() -> bool:
    return bool(ray.available_resources().get("CPU", 0) < ray.cluster_resources()["CPU"])
