"""The order of the measurements, and which are left out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.peers.results import NO_MEMORY, NO_TIME
from benchmarks.peers.rivals import Rival
from benchmarks.peers.workloads import BATCHED, SINGLE, Model, Workload

# The most bytes in flight for a default run. Past these, one request from each caller takes many seconds.
_QUICK_ON_WIRE = 400e6
_QUICK_SHARED = 1250e6


class Heat(NamedTuple):
    workload: Workload
    callers: int

    @property
    def bytes_in_flight(self) -> int:
        return self.workload.nbytes * self.callers


class Stage(NamedTuple):
    """Heats that share their servers."""

    model: Model
    tuning: str
    heats: list[Heat]

    def takes(self, rival: Rival) -> bool:
        if rival.model and self.model.name != rival.model:
            return False
        return rival.batches or self.tuning != BATCHED


def stages(workloads: Sequence[Workload], callers: Sequence[int], tunings: Sequence[str] = ()) -> list[Stage]:
    """`tunings` are tried with several callers, in place of each model's own."""
    found: dict[tuple[str, str], Stage] = {}
    for workload in workloads:
        model = workload.model
        wanted = [each for each in tunings if each != BATCHED or model.batchable] or model.tunings
        for count in callers:
            for tuning in (SINGLE,) if count == 1 else wanted:
                stage = found.setdefault((model.name, tuning), Stage(model, tuning, []))
                stage.heats.append(Heat(workload, count))
    for stage in found.values():
        # A server keeps some of the memory that it has needed, so the smaller heats come first.
        stage.heats.sort(key=lambda heat: heat.bytes_in_flight)
    return list(found.values())


def left_out(heat: Heat, rivals: Sequence[Rival], memory: float, thorough: bool) -> dict[str, str]:
    """Why, by rival. Rivals take turns, so they must all fit in `memory` at once."""
    reasons = {}
    for rival in sorted(rivals, key=lambda rival: rival.copies):
        memory -= rival.copies * heat.bytes_in_flight
        if memory < 0:
            reasons[rival.name] = NO_MEMORY
        elif not thorough and heat.bytes_in_flight > (_QUICK_ON_WIRE if rival.on_wire else _QUICK_SHARED):
            reasons[rival.name] = NO_TIME
    return reasons
