"""Watches the gRPC messages that are still arriving, whose size gRPC does not tell until they are whole."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any

from amdinfer_server.gateway.kserve.faults import CallerLeft
from amdinfer_server.gateway.kserve.settings import MIB, SLOW_STEPS, Limits
from shm.memory.pool import PAGE

_YOUNG_SECONDS = 0.1
_OWN_BYTES = 256 * MIB


class Reads:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._under_way: dict[Any, tuple[float, float]] = {}

    def next(self, messages: Iterator[bytes], context: Any, may_idle: bool = False) -> bytes | None:
        now = monotonic()
        self._under_way[context] = now, inf if may_idle else now + SLOW_STEPS * self._limits.request_seconds
        try:
            return next(messages, None)
        except Exception:  # gRPC's own, for a call that was cancelled.
            raise CallerLeft from None
        finally:
            del self._under_way[context]

    def attend(self) -> None:
        """Cancel the late ones, and all that have had their chance if the process holds too much."""
        now, reads = monotonic(), list(self._under_way.items())
        is_full = bool(reads) and _private_bytes() > self._limits.in_flight_bytes + _OWN_BYTES
        for context, (since, deadline) in reads:
            if deadline < now or (is_full and since < now - _YOUNG_SECONDS):
                context.cancel()


def _private_bytes() -> int:
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
    return (resident - shared) * PAGE
