"""Slots: shareable input arrays, of which producers can hold only so many."""

from __future__ import annotations

import queue
import threading
import weakref
from typing import Any

from amdinfer_client import _errors as errors
from amdinfer_client._stage.errors import StageClosedError


class _Permit:
    """Its death frees a slot, and runs no Python code: an interrupt would vanish in that."""

    __slots__ = ("__weakref__",)


class Slot(dict[str, Any]):
    """Input arrays by name, to fill and then give to the stage as an item.

    The stage takes it back with the item's result. One that you drop or `release` comes back too.
    """

    _permit: _Permit | None = None

    def release(self) -> None:
        """Harmless to repeat. The arrays stay valid."""
        self._permit = None


class Slots:
    def __init__(self, count: int) -> None:
        self._count = 0
        self._is_closed = False
        self._free: queue.SimpleQueue[weakref.ref[_Permit] | None] = queue.SimpleQueue()
        self._lent: set[weakref.ref[_Permit] | None] = set()
        self._growing = threading.Lock()
        self.grow_to(count)

    @property
    def free(self) -> int:
        return 0 if self._is_closed else self._free.qsize()

    def grow_to(self, count: int) -> None:
        if count > self._count:
            with self._growing:
                while self._count < count:
                    self._count += 1
                    self._free.put(None)

    def take(self, timeout: float | None) -> Slot:
        slot = Slot()
        slot._permit = _Permit()
        taken: list[weakref.ref[_Permit] | None] = []
        try:
            taken += map(self._free.get, (True,), (timeout,))  # All in C, so no interrupt can lose it.
            self._lent.discard(taken[0])
            if self._is_closed:
                raise StageClosedError("the stage is closed")
            self._lent.add(weakref.ref(slot._permit, self._free.put))
        except queue.Empty:
            raise errors.TimeoutError(
                f"all {self._count} slots stayed borrowed for {timeout} s; "
                "give each to the stage before borrowing more, or raise max_in_flight"
            ) from None
        except BaseException:
            if taken and not weakref.getweakrefcount(slot._permit):
                self._free.put(None)  # For the next who waits.
            raise
        return slot

    def close(self) -> None:
        self._is_closed = True
        self._free.put(None)
