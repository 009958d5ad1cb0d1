"""Reading a process's output files as they grow."""

import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio

from loomfile.agents.adapter import Circumstances, Disk, Reply
from loomfile.agents.registry import reader_for
from loomfile.engine.disks import LocalDisk
from loomfile.model.job import JobRecord
from loomfile.model.secrets import MASK
from loomfile.model.status import Reason
from loomfile.model.usage import Usage
from loomfile.process.jobs import End
from loomfile.state.events import Listener, Notice, Output
from loomfile.state.project import Project

LOOK_SECONDS = 0.1
SECONDS_TO_STAND = 2
ENDINGS = {
    "timeout": (Reason.TIMEOUT, "it ran out of time"),
    "stopped": (Reason.CANCELLED, "it was stopped"),
    "unstarted": (Reason.CANCELLED, "it never started"),
    "lost": (Reason.LOST, "its process vanished, so loom cannot tell how far it got"),
}
LINES_PER_LOOK = 200
SHOWN_PER_LOOK = 8192
CHUNK = 1 << 20
LONGEST_LINE = 64 << 20


class Tail:
    """The new lines of a file, for display. Of a flood it gives the end, and says how much it passed over."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._at = 0

    def lines(self, *, last: bool) -> list[str]:
        try:
            size = os.stat(self._path).st_size
        except FileNotFoundError:
            return []
        if size <= self._at:
            return []
        skipped = max(0, size - self._at - SHOWN_PER_LOOK)
        with open(self._path, "rb", buffering=0) as file:
            read = partial(os.pread, file.fileno())
            if skipped:
                skipped = MASK.clean_cut(read, self._at + skipped, forward=True) - self._at
            data = read(SHOWN_PER_LOOK, self._at + skipped)
        if not last:  # the rest of a secret may be still to come; a progress bar's flood has only \r
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r") if skipped else -1) + 1]
        self._at += skipped + len(data)
        lines = data.decode(errors="replace").splitlines()
        return [_not_shown(f"{skipped} bytes"), *lines] if skipped else lines


class Stream:
    """Every line of a file that an agent writes, fed to its adapter's reader."""

    def __init__(self, path: Path, feed: Callable[[bytes], list[str]]) -> None:
        self._path = path
        self._feed = feed
        self._at = 0
        self._partial = bytearray()

    def lines(self, *, last: bool) -> list[str]:
        shown: deque[str] = deque(maxlen=LINES_PER_LOOK)
        total = 0
        for line in self._whole_lines(last):
            said = self._feed(line)
            shown += said
            total += len(said)
        return [_not_shown(f"{total - len(shown)} lines"), *shown] if total > len(shown) else list(shown)

    def _whole_lines(self, last: bool) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # or a flood would keep it here for ever
            file.seek(self._at)
            while self._at < size and (piece := file.readline(CHUNK)):
                self._at += len(piece)
                self._partial += piece
                if piece.endswith(b"\n") or (
                    len(self._partial) > LONGEST_LINE
                    and MASK.clean_cut(partial(os.pread, file.fileno()), self._at, forward=True) == self._at
                ):
                    yield bytes(self._partial)
                    self._partial.clear()
        if last and self._partial:
            yield bytes(self._partial)


def _not_shown(amount: str) -> str:
    return f"[{amount} not shown here; `loom logs` has them]"


class Follower:
    """Shows one process's output, and at its end says what it amounts to."""

    def __init__(self, intent: JobRecord, project: Project, tell: Listener) -> None:
        self._intent, self._blobs, self._tell = intent, project.blobs, tell
        self._folder = folder = project.job(intent.id)
        self._reader = reader = intent.call.cli and reader_for(
            intent.call.adapter, intent.call.cli, intent.call.totals, intent.call.schema
        )
        self._sources: list[Stream | Tail] = [Tail(folder / "stdout"), Tail(folder / "stderr")]
        self.denied: tuple[str, ...] = ()
        self.edits_denied = False
        self._verdict_at = time.time()  # the last time that it was seen without one
        if reader:
            call, disk = intent.call, Disk() if intent.placement.remote else LocalDisk()
            reader.circumstances = Circumstances(
                call.ticket or "",
                call.session,
                call.sandboxed,
                call.capped,
                scratch=folder,
                disk=disk,
                last_output=self.last_output,
            )
            side_file = [Stream(folder / reader.side_file, reader.feed_side_file)] if reader.side_file else []
            # Old complaints first, then what cleared them.
            self._sources = [*side_file, Stream(folder / "stdout", reader.feed)]

    @property
    def usage(self) -> Usage:
        """What an agent's call has used so far, as far as its CLI has said."""
        return self._reader.usage if self._reader else Usage()

    def last_output(self) -> float:
        """Returns when the process last wrote to stdout or stderr, in Unix time."""
        times = []
        for name in ("stdout", "stderr"):
            with suppress(OSError):
                times.append((self._folder / name).stat().st_mtime)
        return max(times, default=time.time())

    def look(self, *, last: bool) -> bool:
        """Shows new output, and returns whether there was any to show."""
        if lines := [line for source in self._sources for line in source.lines(last=last)]:
            self._tell(Output(self._intent.stage, lines))
        if not (self._reader and self._reader.has_verdict):
            self._verdict_at = time.time()
        return bool(lines)

    async def until_nothing_is_to_come(self) -> None:
        """Shows new output. It returns only for a CLI that retries in vain, or that stays on after its verdict."""
        reader, busy_at = self._reader, trio.current_time()
        while not (reader and reader.retries_in_vain):
            await trio.sleep(LOOK_SECONDS)
            if self.look(last=False) or not (reader and reader.has_verdict):
                busy_at = trio.current_time()
            elif trio.current_time() - busy_at >= reader.seconds_to_exit:
                self._sources.pop()  # stdout: the stop ends its background tasks, which can start another turn
                return

    def finish(self, end: End) -> JobRecord:
        """Returns the job's record, but for its file changes."""
        self.look(last=True)
        reader, stderr = self._reader, self._blobs.take(self._folder / "stderr")
        job = self._intent.with_outcome(exit_code=end.code, seconds=round(end.seconds, 3), stderr=stderr)
        if reader:
            was_stopped = end.cause in ("stopped", "timeout")
            reader.circumstances = reader.circumstances._replace(was_stopped=was_stopped)
            reply = reader.finish(end.code, self._blobs.tail(stderr, 100, 16384))
            job = self._with_reply(job, reply)
            self._remove_leftovers(reply)
            if was_stopped and reader.has_verdict and not reply.failure:
                said = f"{job.call.cli} had answered but stayed on, so it was stopped with all that it had left running"
                self._tell(Notice(said, job.stage))
                job = job.with_outcome(lingered=round(min(time.time() - self._verdict_at, end.seconds), 3))
        else:
            job = job.with_outcome(text=self._blobs.take(self._folder / "stdout"))
            if end.code:
                job = job.with_outcome(reason=Reason.EXIT, error=f"it exited with code {end.code}")
        # A failure that it reported only as it ended may be no more than its word for being stopped.
        has_stood = not job.outcome.reason or time.time() - self._verdict_at >= SECONDS_TO_STAND
        spoke_first = reader and ((reader.has_verdict and has_stood) or (reader.retries_in_vain and job.outcome.reason))
        if end.cause in ENDINGS and not (spoke_first and end.cause in ("stopped", "timeout")):
            reason, error = ENDINGS[end.cause]
            job = job.with_outcome(reason=reason, error=error, hint="")
        return job

    def _remove_leftovers(self, reply: Reply) -> None:
        """Removes the placeholders that a killed CLI's sandbox left, which would pass for its changes."""
        placement = self._intent.placement
        for path in () if placement.remote else reply.leftovers:
            with suppress(OSError):
                found = path.lstat()
                is_placeholder = stat.S_ISREG(found.st_mode) and not found.st_size and not found.st_mode & 0o222
                if is_placeholder and path.is_relative_to(placement.workdir):
                    path.unlink()

    def _with_reply(self, job: JobRecord, reply: Reply) -> JobRecord:
        self.edits_denied = reply.edits_denied
        cures = {call: f"; {cure} would permit it" for call, cure in reply.cures.items()}
        self.denied = tuple(call + cures.get(call, "") for call in reply.denied)
        model, version = job.call.model or reply.model, reply.version or job.call.version
        job = job._replace(call=job.call._replace(model=model, version=version, totals=reply.totals))
        return job.with_outcome(
            text=self._blobs.put(reply.text),
            structured=reply.structured,
            reason=reply.failure,
            error=reply.error,
            hint=reply.hint,
            usage=reply.usage,
            conversation=reply.session,
            conversation_lost=reply.session_lost,
            in_doubt=reply.in_doubt,
            false_start=reply.false_start,
            resets_at=reply.resets_at,
        )
