"""A model's queue in the gateway. A request that waits here has provably not run."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic_ns
from typing import Protocol

from amdinfer_server.gateway.kserve.faults import UNAVAILABLE, CallerLeft, Fault
from shm.protocol.frames import Status
from shm.protocol.verdicts import with_status

_LOOK_SECONDS = 0.25


class Turn(Protocol):
    def release(self) -> None: ...


class Turnstile:
    """Lets `width` requests in at once, in the order that they came."""

    def __init__(self, width: int, limit: int) -> None:
        self._waiting: OrderedDict[Turn, int] = OrderedDict()
        self._waited_ns = 0
        self._width = self._free = width
        self._limit = limit
        self._lock = threading.Lock()

    def enter(self, has_left: Callable[[], bool]) -> None:
        (turn := threading.Lock()).acquire()
        if not self.join(turn):
            while not turn.acquire(timeout=_LOOK_SECONDS):
                if has_left() and self.withdraw(turn):
                    raise CallerLeft

    def join(self, turn: Turn) -> bool:
        """Whether it is in at once. If not, it is released when it is."""
        with self._lock:
            if self._free:
                self._free -= 1
                return True
            if 0 < self._limit <= len(self._waiting):
                message = f"Exceeds maximum queue size of {self._limit:,} (--queue-limit)"
                raise Fault(UNAVAILABLE, with_status(Status.OVERLOADED, message))
            self._waiting[turn] = monotonic_ns()
        return False

    def withdraw(self, turn: Turn) -> bool:
        """False if it is in already."""
        with self._lock:
            return self._waiting.pop(turn, None) is not None

    def leave(self) -> None:
        with self._lock:
            if not self._waiting:
                self._free += 1
                return
            turn, since = self._waiting.popitem(last=False)
            self._waited_ns += monotonic_ns() - since
        turn.release()

    def present(self) -> int:
        """How many requests are in, or waiting."""
        return self._width - self._free + len(self._waiting)

    def take_waited_ns(self) -> int:
        """How long requests have waited since the last call."""
        with self._lock:
            waited, self._waited_ns = self._waited_ns, 0
        return waited
