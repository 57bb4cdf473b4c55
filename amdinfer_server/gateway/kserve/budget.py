"""The bound on the memory of all requests in flight."""

from __future__ import annotations

import threading
import time

from amdinfer_server.gateway.kserve.faults import BUSY, TOO_LARGE, Fault

PARSED_FACTOR = 24
"""The most that a byte of JSON or protobuf can take once it is parsed."""
_FREE_BYTES = 128 << 10
"""Each request has this much unasked, so that large ones cannot shut out small ones."""


class Budget:
    def __init__(self, total: int) -> None:
        self.total = total
        self.used = 0
        self.last_used_at = 0.0
        self._lock = threading.Lock()

    def take(self, nbytes: int, must: bool) -> bool:
        with self._lock:
            if self.used + nbytes > self.total and not must:
                return False
            self.used += nbytes
            self.last_used_at = time.monotonic()
        return True


class Charge:
    """One request's share. Add to it before allocating."""

    __slots__ = ("_budget", "_free", "_taken")

    def __init__(self, budget: Budget, is_spared: bool = True) -> None:
        self._budget = budget
        self._free = _FREE_BYTES if is_spared else 0
        self._taken = 0

    def add(self, nbytes: int, must: bool = False) -> None:
        """`must` is for the answer to a request that has run, which is too late to refuse."""
        if nbytes <= self._free:
            self._free -= nbytes
            return
        budget = self._budget
        if self._taken + nbytes > budget.total and not must:
            raise Fault(
                TOO_LARGE,
                f"the request needs {self._taken + nbytes:,} bytes of memory, and all in flight may hold "
                f"{budget.total:,} (--max-in-flight-mb); split it, or send binary tensors in place of JSON",
            )
        if not budget.take(nbytes, must):
            raise Fault(
                BUSY,
                f"the requests in flight hold the server's limit of {budget.total:,} bytes "
                "(--max-in-flight-mb); send it again shortly",
            )
        self._taken += nbytes

    def release(self) -> None:
        if self._taken:
            self._budget.take(-self._taken, must=True)
            self._taken = 0
