"""Bounded queues between one producer and one consumer, in which an entry is locked and then completed."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Generic, TypeVar

from model_runtime._core.capi import Capsule
from model_runtime._core.durations import Duration, seconds
from model_runtime._core.memory import TensorMemory
from model_runtime._errors import StateError

_Entry = TypeVar("_Entry")
_POINTER_BYTES = 8


@dataclass(slots=True)
class InputData:
    """An input on its way to a run. `data` is an array, a buffer or a capsule; None stands for zeros."""

    data: Any = None
    data_size: int = 0
    """How many bytes of `data` to use; 0 is all of them."""
    readStartCallback: Callable[[], None] | None = None
    readCompleteCallback: Callable[[], None] | None = None


@dataclass(slots=True)
class OutputData:
    """Memory that waits for an output. `data` is an array, a buffer or a capsule; None drops the output."""

    data: Any = None
    data_size: int = 0
    """How many bytes of `data` to use; 0 is all of them."""
    writeCompleteCallback: Callable[[], None] | None = None


class RingBuffer(Generic[_Entry]):
    """Each side may hold several locks, and completes them oldest first.

    Every `timeout_ns` that a reader spends waiting, `timeout_cb` is called with the ring, and may write
    to it or invalidate it. With no callback the reader gets a TimeoutError. A timeout of 0 never ends.
    """

    def __init__(
        self,
        num_buffers: int,
        label: str,
        timeout_cb: Callable[[Any], None] | None = None,
        timeout_ns: Duration = timedelta(0),
    ) -> None:
        if num_buffers < 1:
            raise ValueError(f"ring buffer '{label}' needs at least 1 buffer, not {num_buffers}")
        self._size, self._label = num_buffers, label
        self._on_timeout, self._timeout = timeout_cb, seconds("timeout_ns", timeout_ns) or None
        self._changed = threading.Condition()
        self._writing: deque[_Entry] = deque()
        self._ready: deque[_Entry] = deque()
        self._reading: deque[_Entry] = deque()
        self._written = 0
        self._valid = True
        self._generation = 0

    def _blank(self) -> _Entry:
        raise NotImplementedError

    def write(self, obj: _Entry) -> None:
        """Add an entry, waiting while the ring is full."""
        with self._changed:
            if self._writing and self._valid:
                raise StateError(
                    f"ring buffer '{self._label}' is locked for writing; call writeComplete first"
                )
            self._wait(self._has_room, None)
            self._publish(obj)

    def writeLock(self) -> _Entry:
        """Wait for a free entry and return it to be filled in."""
        with self._changed:
            self._wait(self._has_room, None)
            self._writing.append(self._blank())
            return self._writing[-1]

    def writeComplete(self) -> None:
        with self._changed:
            self._publish(self._oldest(self._writing, "writeLock"))

    def readLock(self) -> _Entry:
        """Wait for the next entry. It keeps its place in the ring until `readComplete`."""
        while True:
            with self._changed:
                if self._wait(self.readAvailable, self._timeout):
                    self._reading.append(self._ready.popleft())
                    return self._reading[-1]
            if self._on_timeout is None:
                raise TimeoutError(f"nothing was written to '{self._label}' for {self._timeout} s")
            self._on_timeout(self)

    def readComplete(self) -> None:
        with self._changed:
            self._oldest(self._reading, "readLock")
            self._changed.notify_all()

    def readReset(self) -> None:
        """Drop the read locks, so that their entries are read again."""
        with self._changed:
            self._ready.extendleft(reversed(self._reading))
            self._reading.clear()
            self._changed.notify_all()

    def readAvailable(self) -> bool:
        return bool(self._ready)

    def invalidate(self) -> None:
        """Make every wait, now or later, raise StateError, until `reset`."""
        with self._changed:
            self._valid = False
            self._generation += 1
            self._changed.notify_all()

    def isValid(self) -> bool:
        return self._valid

    def reset(self) -> None:
        """Discard every entry and lock, and make the ring valid."""
        with self._changed:
            for entries in (self._writing, self._ready, self._reading):
                entries.clear()
            self._written, self._valid = 0, True
            self._changed.notify_all()

    def label(self) -> str:
        return self._label

    def numBuffers(self) -> int:
        return self._size

    def getState(self, msg: str) -> str:
        with self._changed:
            return (
                f"{msg} '{self._label}': {len(self._writing)} being written, {len(self._ready)} ready, "
                f"{len(self._reading)} being read, of {self._size}{'' if self._valid else ', invalidated'}"
            )

    def __repr__(self) -> str:
        return f"<{self.getState(type(self).__name__)}>"

    def _pad(self, total: int) -> None:
        """Add blank entries until `total` have been written. It may overfill, so the reader can call it."""
        with self._changed:
            while self._valid and self._written < total:
                self._publish(self._blank())

    def _publish(self, entry: _Entry) -> None:
        self._ready.append(entry)
        self._written += 1
        self._changed.notify_all()

    def _has_room(self) -> bool:
        return len(self._writing) + len(self._ready) + len(self._reading) < self._size

    def _wait(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        # The generation wakes a waiter even if the ring is reset before that thread gets to run.
        generation = self._generation

        def invalidated() -> bool:
            return not self._valid or self._generation != generation

        met = self._changed.wait_for(lambda: invalidated() or condition(), timeout)
        if invalidated():
            raise StateError(f"ring buffer '{self._label}' has been invalidated; reset it to use it again")
        return met

    def _oldest(self, locked: deque[_Entry], lock_method: str) -> _Entry:
        if not locked:
            raise StateError(f"ring buffer '{self._label}' has nothing to complete; call {lock_method} first")
        return locked.popleft()


class InputRingBuffer(RingBuffer[InputData]):
    """A ring of `InputData`."""

    def _blank(self) -> InputData:
        return InputData()


class OutputRingBuffer(RingBuffer[OutputData]):
    """A ring of `OutputData`."""

    def _blank(self) -> OutputData:
        return OutputData()


class SpscRingBuffer(RingBuffer[Capsule]):
    """A ring of capsules, or of any objects. `writeLock` gives a capsule of 8 bytes that the ring owns."""

    _cells: Any = None

    def _blank(self) -> Capsule:
        if self._cells is None:
            self._cells = itertools.cycle(TensorMemory(_POINTER_BYTES) for _ in range(self._size))
        return next(self._cells).data
