"""A short busy wait before sleeping. Waking a sleeping process can cost more than a whole request."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import cache
from os import sched_yield
from time import perf_counter
from typing import Any

from shm.cgroups import cpu_quotas

SPIN_VARIABLE = "AMDINFER_SPIN_MICROSECONDS"
_USUAL_MICROSECONDS = 300
_LONGEST_REST = 1023
_LOOKS = (None,) * 600


@cache
def _usual_microseconds() -> int:
    """A quota charges for spinning, and takes it from the work unless both ends may keep a core busy."""
    return _USUAL_MICROSECONDS if min(cpu_quotas(), default=2) >= 2 else 0


class Spinner:
    """Spins only while that pays: each miss doubles the number of waits that go straight to sleep.

    It offers its core between looks, since the kernel may have put the other end there too.
    """

    __slots__ = ("_rest", "_seconds", "resting")

    def __init__(self) -> None:
        microseconds = os.environ.get(SPIN_VARIABLE, "").strip() or str(_usual_microseconds())
        if not microseconds.isdecimal() or int(microseconds) > 1_000_000:
            raise ValueError(f"{SPIN_VARIABLE} must be from 0 to 1000000, not {microseconds!r}")
        self._seconds = int(microseconds) / 1e6
        self.resting = 0 if self._seconds else sys.maxsize
        """Callers count this down themselves, and spin only at 0: a call would cost them time."""
        self._rest = 0

    def wait(self, poll: Callable[[int], Any]) -> Any:
        """The first true value of `poll(0)`, or None if none came in time."""
        deadline = perf_counter() + self._seconds
        while not (ready := poll(0)):
            sched_yield()
            if perf_counter() > deadline:
                self._miss()
                return None
        if self._rest:
            self._rest -= self._rest // 16 + 1
        return ready

    def watch(self, cells: Any, index: int, poll: Callable[[int], Any]) -> int:
        """The first value other than 0 in a shared cell, or 0 if `poll(0)` is true first or none comes.

        `poll` is called at least once, which lets this process's other threads run.
        """
        deadline = perf_counter() + self._seconds
        while not poll(0):
            sched_yield()  # Before the looks, when the other end cannot have finished yet.
            if perf_counter() > deadline:
                self._miss()
                break
            for _ in _LOOKS:
                if value := cells[index]:
                    if self._rest:
                        self._rest -= self._rest // 16 + 1
                    return value
        return 0

    def _miss(self) -> None:
        self.resting = self._rest = min(2 * self._rest + 1, _LONGEST_REST)
