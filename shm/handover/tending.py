"""A thread that frees what an idle process would otherwise keep until its next hand-over."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from shm.interruptible import start_thread

_SECONDS = 0.25


class Tender:
    """Calls `sweep` from `start` until it returns False."""

    def __init__(self, sweep: Callable[[], bool]) -> None:
        self._sweep = sweep
        self._wanted: SimpleQueue[bool] = SimpleQueue()
        self._starting = threading.Lock()

    def start(self) -> None:
        if self._wanted.empty():
            self._wanted.put(True)
            if self._starting.acquire(blocking=False):  # Never released: there is one thread.
                start_thread(threading.Thread(target=self._run, name="shm-handover", daemon=True))

    def _run(self) -> None:
        while self._wanted.get():
            time.sleep(_SECONDS)
            while not self._wanted.empty():
                self._wanted.get()
            if self._sweep():
                self._wanted.put(True)
