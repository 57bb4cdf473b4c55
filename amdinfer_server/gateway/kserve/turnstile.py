"""A model's queue in the gateway. A request that waits here has provably not run."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic_ns

from amdinfer_server.gateway.kserve.faults import UNAVAILABLE, CallerLeft, Fault
from shm.protocol.frames import Status
from shm.protocol.verdicts import with_status

_LOOK_SECONDS = 0.25


class Turnstile:
    """Lets `width` requests in at once, in the order that they came."""

    def __init__(self, width: int, limit: int) -> None:
        self._waiting: deque[threading.Lock] = deque()
        self._waited_ns = 0
        self._width = self._free = width
        self._limit = limit
        self._lock = threading.Lock()

    def enter(self, has_left: Callable[[], bool]) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            if 0 < self._limit <= len(self._waiting):
                message = f"Exceeds maximum queue size of {self._limit:,} (--queue-limit)"
                raise Fault(UNAVAILABLE, with_status(Status.OVERLOADED, message))
            (turn := threading.Lock()).acquire()
            self._waiting.append(turn)
        since = monotonic_ns()
        while not turn.acquire(timeout=_LOOK_SECONDS):
            if has_left():
                with self._lock:
                    if turn in self._waiting:
                        self._waiting.remove(turn)
                        raise CallerLeft
        with self._lock:
            self._waited_ns += monotonic_ns() - since

    def leave(self) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().release()
            else:
                self._free += 1

    def present(self) -> int:
        """How many requests are in, or waiting."""
        return self._width - self._free + len(self._waiting)

    def take_waited_ns(self) -> int:
        """How long requests have waited since the last call."""
        with self._lock:
            waited, self._waited_ns = self._waited_ns, 0
        return waited
