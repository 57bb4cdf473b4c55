"""A thread that frees what an idle process would otherwise keep until its next hand-over."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

_SECONDS = 0.25


class Tender:
    """Calls `sweep` from `start` until it returns False."""

    def __init__(self, sweep: Callable[[], bool]) -> None:
        self._sweep = sweep
        self._wanted = threading.Event()
        self._starting = threading.Lock()

    def start(self) -> None:
        if not self._wanted.is_set():
            self._wanted.set()
            if self._starting.acquire(blocking=False):  # Never released: there is one thread.
                threading.Thread(target=self._run, name="shm-handover", daemon=True).start()

    def _run(self) -> None:
        while self._wanted.wait():
            time.sleep(_SECONDS)
            self._wanted.clear()
            if self._sweep():
                self._wanted.set()
