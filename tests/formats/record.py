"""Record the scenario's runs with a released loom, as fixtures for later versions to open.

    python -m tests.formats.record PATH/TO/loom tests/formats/version-1

It writes one MODE.tar.xz for each workspace mode. That holds a folder for each state, with the project as it stood
(its files, `.git`, `.loom` and `loom.lock`), and the export STATE.zip. An archive survives being committed, which a
nested `.git` does not.

Never record a version again with a later loom: the fixtures stand for what users have on their disks.
"""

import shutil
import sys
import tarfile
from pathlib import Path

from tests.e2e.project import tools_folder
from tests.formats.scenario import MODES, empty_project, play

# loom stores absolute paths, so the runs are made in a folder whose name says nothing about the machine.
FOLDER = Path("/tmp/loom-recording")


def record(loom, destination):
    FOLDER.mkdir()
    try:
        tools = tools_folder(FOLDER / "tools")
        for mode in MODES:
            project = empty_project(FOLDER / mode, tools)
            with tarfile.open(destination / f"{mode}.tar.xz", "w:xz") as archive:
                for state in play(project, mode, loom):
                    archive.add(project.root, state, filter=_portable)
                for export in sorted(project.home.glob("*.zip")):
                    archive.add(export, export.name, filter=_portable)
    finally:
        shutil.rmtree(FOLDER)


def _portable(entry):
    """The entry without its owner, or None for one that is left out."""
    # The worktrees are in the cache folder, which is not recorded. loom makes its FIFO again.
    if entry.name.endswith("/.git/worktrees") or entry.isfifo():
        return None
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    entry.mtime = int(entry.mtime)
    return entry


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    record(Path(sys.argv[1]).absolute(), Path(sys.argv[2]))
