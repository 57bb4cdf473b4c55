"""Counts what goes through a stage."""

from __future__ import annotations

import threading
from collections import deque
from time import monotonic
from typing import NamedTuple

import numpy as np

from shm import forks

_RATE_SECONDS = 10.0
_MARK_SECONDS = 0.25
_LATENCIES_KEPT = 10_000


class StageStats(NamedTuple):
    """A stage's counts since it was made, and its recent pace."""

    completed: int
    failed: int
    dropped: int
    copies: int
    """Of tensors over 16 KiB."""
    depth: int
    """Items that wait or run now."""
    per_second: float
    """Completed items, over the last ten seconds."""
    p50: float
    """Seconds from an item's arrival to its answer, over the last 10,000. NaN before the first."""
    p90: float
    p99: float


class Meter:
    """Safe for threads."""

    def __init__(self) -> None:
        self._completed = self._failed = self._dropped = self._copies = 0
        self._latencies: deque[float] = deque(maxlen=_LATENCIES_KEPT)
        self._marks: deque[tuple[float, int]] = deque(maxlen=int(_RATE_SECONDS / _MARK_SECONDS) + 1)
        """Times, each with the count that had completed before it."""
        self._next_mark = 0.0
        self._began: float | None = None
        self.reset_in_child()
        forks.watch(self)

    def reset_in_child(self) -> None:
        self._lock = threading.RLock()  # A signal handler may ask for the figures.

    def complete(self, latencies: list[float]) -> None:
        now = monotonic()
        with self._lock:
            if now >= self._next_mark:
                self._began = self._began or now - latencies[0]
                self._marks.append((now, self._completed))
                self._next_mark = now + _MARK_SECONDS
            self._completed += len(latencies)
            self._latencies.extend(latencies)

    def count(self, *, failed: int = 0, dropped: int = 0, copies: int = 0) -> None:
        with self._lock:
            self._failed += failed
            self._dropped += dropped
            self._copies += copies

    def read(self, depth: int) -> StageStats:
        with self._lock:
            now, latencies, done = monotonic(), list(self._latencies), self._completed
            before = next((count for at, count in self._marks if at >= now - _RATE_SECONDS), done)
            rate = (done - before) / min(now - self._began, _RATE_SECONDS) if self._began else 0.0
            counts = done, self._failed, self._dropped, self._copies
        return StageStats(*counts, depth, rate, *np.percentile(latencies or [np.nan], (50, 90, 99)).tolist())
