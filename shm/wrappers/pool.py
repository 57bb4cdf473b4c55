"""A bounded pool that makes its objects on demand."""

from __future__ import annotations

import queue
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from shm.interruptible import Condition

T = TypeVar("T")

DEFAULT_SIZE = 8
DEFAULT_WAIT = 60.0


class ResourcePool(Generic[T]):
    """Lends each object to one borrower at a time, the longest idle first. Threads may share it.

    An object that comes back with a true `closed` attribute is dropped, which makes room for a new one.
    """

    def __init__(self, create_fn: Callable[[], T], max_size: int = DEFAULT_SIZE) -> None:
        if max_size < 1:
            raise ValueError(f"max_size must be at least 1, not {max_size}")
        self._create, self._max_size = create_fn, max_size
        self._idle: deque[T] = deque()
        self._lent: dict[int, T] = {}
        self._size = 0
        self._closed = False
        self._changed = Condition()

    @property
    def added_count(self) -> int:
        """How many objects the pool has, idle or lent."""
        return self._size

    def borrow_obj(self, timeout: float | None = DEFAULT_WAIT) -> T:
        """Reuse, make or wait for an object. Raises `queue.Empty` after `timeout` seconds, if not None."""
        with self._changed:
            if not self._changed.wait_for(self._can_answer, timeout):
                raise queue.Empty(f"all {self._max_size} objects of the pool stayed in use for {timeout} s")
            if self._closed:
                raise ValueError("the pool is closed")
            if self._idle:
                return self._lend(self._idle.popleft())
            self._size += 1
        try:
            created = self._create()  # may be slow, so outside the lock
        except BaseException:
            self._shrink()
            raise
        with self._changed:
            return self._lend(created)

    def return_obj(self, obj: T) -> None:
        with self._changed:
            if id(obj) not in self._lent:
                raise ValueError("this object is not on loan from the pool; was it returned twice?")
            del self._lent[id(obj)]
            if not self._closed and not getattr(obj, "closed", False):
                self._idle.append(obj)
                self._changed.notify()
                return
        self._discard(obj)

    @contextmanager
    def borrow(self, timeout: float | None = DEFAULT_WAIT) -> Iterator[T]:
        """Borrow for a `with` block, which returns the object however it ends."""
        obj = self.borrow_obj(timeout)
        try:
            yield obj
        finally:
            self.return_obj(obj)

    def close(self) -> None:
        """Close the idle objects now and the lent ones as they return. Waiting borrowers get an error."""
        with self._changed:
            self._closed = True
            idle, self._idle = self._idle, deque()
            self._changed.notify_all()
        for obj in idle:
            self._discard(obj)

    def __enter__(self) -> ResourcePool[T]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _can_answer(self) -> bool:
        return self._closed or bool(self._idle) or self._size < self._max_size

    def _lend(self, obj: T) -> T:
        self._lent[id(obj)] = obj
        return obj

    def _discard(self, obj: T) -> None:
        self._shrink()
        if close := getattr(obj, "close", None):
            close()

    def _shrink(self) -> None:
        with self._changed:
            self._size -= 1
            self._changed.notify()
