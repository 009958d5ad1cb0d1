"""The time and memory that one rendering may take, whatever it spends them on.

A timer interrupts the rendering to look at both. Python runs the handler only between its own steps, so what a
single step can allocate or walk is bounded beforehand, in growth.py.
"""

import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from loomfile.documents import limits
from loomfile.documents.locations import SpecError

T = TypeVar("T")

_TICK = 0.01  # seconds of processor time; an ordinary rendering ends before the first
_HINT = "Do the heavy work in a `run` stage, and use its result."


class _Spent(BaseException):
    """Not an Exception, which filters catch."""


@dataclass
class _Account:
    """Both as of the first tick, so that an ordinary rendering measures nothing."""

    started: float = 0
    memory: int = 0


_open: _Account | None = None


def within_budget(render: Callable[[], T]) -> T:
    global _open
    if _open or threading.current_thread() is not threading.main_thread():  # no other thread hears a signal
        return render()
    _listen()
    try:
        try:
            _open = _Account()
            signal.setitimer(signal.ITIMER_PROF, _TICK)
            return render()
        finally:
            _open = None
            signal.setitimer(signal.ITIMER_PROF, 0)
    except _Spent as spent:
        message = str(spent)
    except MemoryError:
        message = "the template needs more memory than there is"
    raise SpecError(message, _HINT)  # out here, so that no traceback keeps what the template made


@cache
def _listen() -> None:
    signal.signal(signal.SIGPROF, _look)


def _look(*_: object) -> None:
    if _open is None:
        return
    import psutil

    memory = psutil.Process().memory_info().rss
    if not _open.memory:
        _open.started, _open.memory = time.thread_time(), memory
    signal.setitimer(signal.ITIMER_PROF, _TICK)
    if memory - _open.memory > limits.TEMPLATE_MEMORY:
        raise _Spent(f"the template needs more than the limit of {limits.TEMPLATE_MEMORY // limits.MIB} MiB of memory")
    if time.thread_time() - _open.started > limits.TEMPLATE_SECONDS:
        raise _Spent(f"the template takes more than the limit of {limits.TEMPLATE_SECONDS} s")
