"""The lock that keeps two threads out of one worker."""

from __future__ import annotations

import threading
from time import monotonic
from typing import Any

from amdinfer_worker.running.pulse import Pulse


class Turns:
    """A lock that a busy thread cannot take twice while another waits. Holding it shows in the pulse."""

    def __init__(self, pulse: Pulse) -> None:
        self.busy_seconds = 0.0
        self.is_replaced = pulse.is_replaced
        self._since = 0.0
        self._busy_since: Any = pulse.busy_since
        self._next_in_line = threading.Lock()
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        if self._next_in_line.locked() or not self._lock.acquire(False):
            with self._next_in_line:
                self._lock.acquire()
        self._busy_since[0] = self._since = monotonic()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        now = monotonic()
        self.busy_seconds += now - self._since
        self._busy_since[0] = -now
        self._lock.release()
