"""Watches the gRPC messages that are still arriving, whose size gRPC does not tell until they are whole."""

from __future__ import annotations

from collections.abc import Iterator
from time import monotonic
from typing import Any

from amdinfer_server.gateway.kserve import heap
from amdinfer_server.gateway.kserve.budget import Budget
from amdinfer_server.gateway.kserve.faults import CallerLeft
from amdinfer_server.gateway.kserve.settings import MIB, Limits

_YOUNG_SECONDS = 0.1
_OWN_BYTES = 256 * MIB


class Reads:
    def __init__(self, limits: Limits, budget: Budget) -> None:
        self._limits = limits
        self._budget = budget
        self._under_way: dict[Any, tuple[float, float, bool]] = {}

    def next(self, messages: Iterator[bytes], context: Any, steps: float = 1) -> bytes | None:
        """It may take `steps` times as long as a request's headers. With only one, it should be small too."""
        now = monotonic()
        self._under_way[context] = now, now + steps * self._limits.request_seconds, steps == 1
        try:
            return next(messages, None)
        except Exception:  # gRPC's own, for a call that was cancelled.
            raise CallerLeft from None
        finally:
            del self._under_way[context]

    def attend(self) -> None:
        """Cancel the late ones, and all that have had their chance if the process holds too much."""
        now = monotonic()
        reads = [each for each in list(self._under_way.items()) if each[1][0] < now - _YOUNG_SECONDS]
        if reads and heap.held_bytes() - _OWN_BYTES > self._budget.used:
            heap.trim()
        held = heap.held_bytes() - _OWN_BYTES if reads else 0
        for context, (_, deadline, is_small) in reads:
            is_full = held > (self._budget.used if is_small else self._budget.total)
            if deadline < now or is_full:
                context.cancel()
