"""A short busy wait before sleeping. Waking a sleeping process can cost more than a whole request."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

SPIN_VARIABLE = "AMDINFER_SPIN_MICROSECONDS"
_USUAL_MICROSECONDS = 300
_LONGEST_REST = 1023


class Spinner:
    """Spins only while that pays: each miss doubles the number of waits that go straight to sleep."""

    __slots__ = ("_rest", "_seconds", "resting")

    def __init__(self) -> None:
        microseconds = os.environ.get(SPIN_VARIABLE, "").strip() or str(_USUAL_MICROSECONDS)
        if not microseconds.isdecimal() or int(microseconds) > 1_000_000:
            raise ValueError(f"{SPIN_VARIABLE} must be from 0 to 1000000, not {microseconds!r}")
        self._seconds = int(microseconds) / 1e6
        self.resting = 0 if self._seconds else sys.maxsize
        """Callers count this down themselves, and call `wait` only at 0: a call would cost them time."""
        self._rest = 0

    def wait(self, poll: Callable[[int], Any]) -> Any:
        """The first true value of `poll(0)`, or None if none came in time."""
        deadline = perf_counter() + self._seconds
        while not (ready := poll(0)):
            if perf_counter() > deadline:
                self.resting = self._rest = min(2 * self._rest + 1, _LONGEST_REST)
                return None
        if self._rest:
            self._rest -= self._rest // 16 + 1
        return ready
