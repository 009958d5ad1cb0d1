"""The process that holds the one-node cluster of a project with no RAY_ADDRESS.

Like a stage, it outlives an engine that is killed: it stays until the project has no engine and no stage is running.
"""

import logging
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil
import ray

from loomfile.state.log import write_whole
from loomfile.state.project import is_live

OBJECT_STORE_BYTES = 256 << 20


def main() -> None:
    # Ray makes sockets there, whose paths must be short.
    scratch = tempfile.mkdtemp(prefix="loom-ray-", dir="/tmp")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        _run_cluster(*map(Path, sys.argv[1:]), scratch=scratch)
    except Exception:
        traceback.print_exc()
    finally:
        # Ray's own shutdown takes seconds, and there is nothing of its own to save.
        children = psutil.Process().children(recursive=True)
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        psutil.wait_procs(children, timeout=0.2)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)


def _run_cluster(project_folder: Path, address_file: Path, *, scratch: str) -> None:
    cluster = ray.init(
        "local",
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        logging_level=logging.ERROR,
        _temp_dir=scratch,
    )
    while is_live(project_folder):
        write_whole(address_file, cluster.address_info["address"].encode())  # type: ignore[attr-defined]
        while is_live(project_folder) or _is_busy():
            time.sleep(1)
        address_file.unlink(missing_ok=True)  # an engine that read it just now is live by now


def _is_busy() -> bool:
    return bool(ray.available_resources().get("CPU", 0) < ray.cluster_resources()["CPU"])
