"""Wakes a waiting thread."""

from __future__ import annotations

import ctypes
import os
import queue
import select
import threading
from contextlib import suppress

# Unlike `os.write`, this keeps the interpreter's lock. A producer with more items at hand can then add them
# all before the woken thread runs, which saves two switches of threads for each.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.eventfd_write.argtypes = ctypes.c_int, ctypes.c_uint64
_IGNORED = ctypes.byref(ctypes.c_uint64())


class Waker:
    """For a thread that polls, or takes turns with one."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A signal handler may close a stage.
        self.fd: int = _libc.eventfd(0, os.O_CLOEXEC)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.poller = select.poll()
        self.poller.register(self.fd, select.POLLIN)

    def wake(self) -> None:
        """From any thread, even after `close`."""
        with self._lock:
            if self.fd >= 0:
                _libc.eventfd_write(self.fd, 1)

    def make_way(self) -> None:
        """`wake`, without the interpreter's lock, so that the woken thread can run at once."""
        with self._lock:
            if self.fd >= 0:
                os.eventfd_write(self.fd, 1)

    def wait(self, seconds: float | None = None) -> None:
        if self.poller.poll(seconds and seconds * 1000):
            self.clear()

    def clear(self) -> None:
        """Call it only when `fd` is readable."""
        _libc.eventfd_read(self.fd, _IGNORED)

    def close(self) -> None:
        with self._lock:
            fd, self.fd = self.fd, -1
            if fd >= 0:
                os.close(fd)


class QueueWaker:
    """It takes no file, so a stream may have any number of sources."""

    def __init__(self) -> None:
        self._woken: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wake(self) -> None:
        self._woken.put(None)

    make_way = close = wake

    def wait(self, seconds: float | None = None) -> None:
        with suppress(queue.Empty):
            self._woken.get(timeout=seconds)
