"""Starting and awaiting threads where Ctrl-C may come at any moment.

The standard Condition takes and releases its lock in Python code. An interrupt there leaves it locked for
good, or becomes a RuntimeError. Event, Semaphore, Future and `Thread.start` are all built on it.
"""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic


class Condition(_thread.RLock):  # type: ignore[misc]
    """Python runs no signal handler between a `with` block and a lock that is written in C."""

    def __init__(self) -> None:
        self._bells: dict[SimpleQueue[None], None] = {}
        """One for each waiter, the longest waiting first."""

    def wait_for(self, predicate: Callable[[], object], timeout: float | None = None) -> bool:
        """Call it in one `with` block, not in nested ones."""
        started, held = monotonic(), (1, threading.get_ident())
        bell: SimpleQueue[None] = SimpleQueue()
        while not predicate():
            left = None if timeout is None else started + timeout - monotonic()
            if left is not None and left <= 0:
                return False
            self._bells[bell] = None
            try:
                self.release()
                with suppress(Empty):
                    bell.get(timeout=left)
            finally:
                self._acquire_restore(held)  # type: ignore[attr-defined]  # No signal cuts this short.
                self._bells.pop(bell, None)
        return True

    def notify(self, count: int = 1) -> None:
        for bell in tuple(self._bells)[:count]:
            bell.put(None)
            self._bells.pop(bell, None)

    def notify_all(self) -> None:
        if self._bells:
            self.notify(len(self._bells))


def start_thread(thread: threading.Thread) -> None:
    """`thread.start()`. Handlers run only on the main thread, so that one leaves the call to a helper."""
    if threading.get_ident() != threading.main_thread().ident:
        return thread.start()
    outcome: SimpleQueue[Exception | None] = SimpleQueue()

    def start() -> None:
        try:
            thread.start()
        except Exception as error:
            outcome.put(error)
        else:
            outcome.put(None)

    _thread.start_new_thread(start, ())
    if error := outcome.get():
        raise error
