"""A project: the runs of one pipeline file under one `-p` name, and their folder."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from loomfile.model.errors import UsageError
from loomfile.process.locks import try_lock
from loomfile.state import home
from loomfile.state.blobs import Blobs

WAKE, STOP = b"w", b"s"
DISPATCHED = "loom-dispatch"  # stands where a pipeline file would, for a task that has none


class Project:
    def __init__(self, pipeline: Path, project: str | None = None, rehearsal: bool = False) -> None:
        if project is not None and not re.fullmatch(r"\w[\w.-]{0,63}", project):
            raise UsageError(f"`-p {project}` is not a name", "Use up to 64 letters, digits, `_`, `-` and `.`.")
        self.pipeline = pipeline
        self.name = project
        self.rehearsal = rehearsal
        self.dispatched = pipeline.name == DISPATCHED
        self.home = home.find_home(pipeline.parent)
        name = pipeline.stem + (f"@{project}" if project else "") + ("+rehearsal" if rehearsal else "")
        self.shown_folder = pipeline.parent / home.NAME / name  # in a git repository, a link to the folder
        is_unmoved = os.path.isdir(self.shown_folder / "runs") and not self.shown_folder.is_symlink()
        self.folder = self.shown_folder if is_unmoved else self.home / name
        self.runs = self.folder / "runs"
        self.results = self.folder / "results.jsonl"
        self.applied = self.folder / "applied.jsonl"
        self.requests = self.folder / "requests"
        self.environments = self.folder / "environments"
        self.written_pipeline = self.folder / "pipeline.yaml"  # of a dispatched task
        self.bell = self.folder / "bell"  # a FIFO that a live engine listens to
        self.job = lru_cache(maxsize=64)(self.runs.joinpath)  # a job's folder, by its id
        self.blobs = Blobs(self.folder / "blobs", self.shown_folder / "blobs")

    @property
    def lock_file(self) -> Path:
        stem = self.pipeline.stem
        return self.pipeline.with_name("loom.lock" if stem == "loom" else f"{stem}.loom.lock")

    def command(self, words: str) -> str:
        """Returns the `loom` command line for these words, with the options that select this project."""
        import shlex

        parts = ["loom", words]
        if self.dispatched:
            return " ".join([*parts, *(["--run", run] if (run := self.current()) and "--run" not in words else [])])
        if self.pipeline.stem != "loom" or not Path.cwd().is_relative_to(self.pipeline.parent):
            parts += ["-f", shlex.quote(os.path.relpath(self.pipeline))]
        if self.name:
            parts += ["-p", self.name]
        if self.rehearsal and "--rehearse " not in words:
            parts.append("--rehearse FILE" if words.split()[0] in ("up", "run") else "--rehearsal")
        return " ".join(parts)

    def create(self) -> None:
        home.make_private(self.folder.parent)
        self.show()
        self.runs.mkdir(parents=True, exist_ok=True)

    def show(self) -> None:
        """Makes its link in `.loom/`, which `git clean -x` removes."""
        home.show(self.folder, self.shown_folder)

    def remove(self) -> None:
        import shutil

        shutil.rmtree(self.folder, ignore_errors=True)
        self.shown_folder.unlink(missing_ok=True)

    def current(self) -> str | None:
        try:
            return os.readlink(self.folder / "current").removeprefix("runs/")
        except FileNotFoundError:
            return None

    def new_run(self) -> str:
        now = time.time()
        run = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{int(now % 1 * 0x10000):04x}"
        (self.runs / run).mkdir()
        return run

    def make_current(self, run: str) -> None:
        draft = self.folder / "current.tmp"
        draft.unlink(missing_ok=True)
        draft.symlink_to(f"runs/{run}")
        draft.replace(self.folder / "current")

    def run_ids(self) -> list[str]:
        """Returns the runs that have a journal, oldest first. A dropped run may keep a folder, for reused logs."""
        return [run for run in self.run_folders() if self.journal(run).exists()]

    def runs_matching(self, part: str) -> list[str]:
        """Returns the runs whose id starts or ends with `part`."""
        found = [run for run in self.run_folders() if run.startswith(part) or run.endswith(part)]
        return [run for run in found if self.journal(run).exists()]

    def run_folders(self) -> list[str]:
        return sorted(os.listdir(self.runs)) if self.runs.is_dir() else []

    def journal(self, run: str) -> Path:
        return self.runs / run / "journal.jsonl"

    def answer(self, run: str, ask: str) -> Path:
        return self.runs / run / f"answer-{ask}.json"

    def ask_marker(self, run: str, ask: str) -> Path:
        """Returns the file whose existence reserves the folder in which to try an approval's change."""
        return self.runs / run / f"asking-{ask}"

    def is_live(self) -> bool:
        return is_live(self.folder)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the lock that makes this process the project's only writer."""
        self.create()
        with (self.folder / "lock").open("ab") as file:
            while not try_lock(file):
                # Someone who is only looking holds it shared, and for an instant.
                if self.is_live():
                    raise UsageError(
                        "this pipeline is already running",
                        f"Watch it with `{self.command('attach')}`, or stop it with `{self.command('down')}`.",
                    )
                time.sleep(0.01)
            yield

    def ring(self, message: bytes) -> bool:
        """Sends a message to the live engine. Returns False if there is none."""
        try:
            fd = os.open(self.bell, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(fd, message)
        os.close(fd)
        return True


def is_live(folder: Path) -> bool:
    try:
        with (folder / "lock").open("rb") as file:
            return not try_lock(file, shared=True)
    except (FileNotFoundError, NotADirectoryError):
        return False
