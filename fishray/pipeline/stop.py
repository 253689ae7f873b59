"""Ends a run's scanning and detection early, at its deadline or on SIGTERM, so that it can still commit its work."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

_SECONDS_PER_UNIT = {"h": 3600, "m": 60, "s": 1}


class _Interrupt(BaseException):
    """Not an `Exception`, which library code between the handler and the loop might catch."""


class StopCondition:
    def __init__(self, deadline: str | None) -> None:
        self.is_terminated, self._is_waiting = False, False
        self._deadline = parse_deadline(deadline, datetime.now())

    def is_met(self) -> bool:
        return self.is_terminated or time.time() >= self._deadline

    @contextlib.contextmanager
    def handle_sigterm(self) -> Iterator[None]:
        """Python allows a signal handler only in the main thread. In any other, SIGTERM keeps its effect."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous_handler = signal.signal(signal.SIGTERM, self._record_sigterm)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)

    def iter_until_met[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        """SIGTERM interrupts only the wait for the next item, never the caller's handling of one."""
        iterator = iter(items)
        while True:
            try:
                self._is_waiting = True
                if self.is_terminated:
                    return
                item = next(iterator)
                self._is_waiting = False
            except (StopIteration, _Interrupt):
                return
            finally:
                self._is_waiting = False
            yield item
            if self.is_met():
                return

    def _record_sigterm(self, *_: object) -> None:
        self.is_terminated = True
        if self._is_waiting:
            self._is_waiting = False
            raise _Interrupt


def parse_deadline(deadline: str | None, now: datetime) -> float:
    """Convert a duration such as `8h`, or the next local time such as `06:00`, to a POSIX timestamp."""
    if deadline is None:
        return math.inf
    if deadline[-1] in _SECONDS_PER_UNIT:
        return now.timestamp() + float(deadline[:-1]) * _SECONDS_PER_UNIT[deadline[-1]]
    today = datetime.combine(now, datetime.strptime(deadline, "%H:%M").time())
    return (today if today > now else today + timedelta(days=1)).timestamp()
