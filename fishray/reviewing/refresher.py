"""Apply pending edits to the result tables in a background thread, while the server is idle."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from fishray.errors import FishrayError

IDLE_DELAY_S = 15.0


class TableRefresher:
    """`apply_edits` returns None, or the reason why some tables are still stale."""

    def __init__(self, apply_edits: Callable[[], str | None]) -> None:
        self._apply_edits, self._wake_event, self._is_stopping = apply_edits, threading.Event(), False
        self._requested_generation, self._completed_generation, self._next_refresh_time = 1, 0, 0.0
        self.stale_reason: str | None = None

    @property
    def is_pending(self) -> bool:
        return self._completed_generation < self._requested_generation

    def record_edit(self) -> None:
        self._requested_generation += 1
        self.reset_idle_timer()

    def reset_idle_timer(self) -> None:
        self._next_refresh_time = time.monotonic() + IDLE_DELAY_S

    def request_refresh(self) -> None:
        self._next_refresh_time = 0.0
        self._wake_event.set()

    @contextlib.contextmanager
    def run_in_background(self) -> Iterator[None]:
        """Run the refresh thread, and refresh once more on exit."""
        thread = threading.Thread(target=self._run_loop, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._is_stopping = True
            self._wake_event.set()
            thread.join()
            self._refresh_tables()

    def _run_loop(self) -> None:
        while not self._is_stopping:
            if time.monotonic() >= self._next_refresh_time:
                self._refresh_tables()
            self._wake_event.wait(1)
            self._wake_event.clear()

    def _refresh_tables(self) -> None:
        if self.is_pending or self.stale_reason:
            generation = self._requested_generation
            try:
                self.stale_reason = self._apply_edits()
            except (FishrayError, OSError) as error:
                self.stale_reason = f"the tables could not be updated: {error}"
            self._completed_generation = generation
            self.reset_idle_timer()
