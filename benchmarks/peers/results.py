"""What is measured, and its statistics."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

LIMIT, OURS, PEER = "limit", "ours", "peer"
ASIDE = "aside"
"""Rows that are neither our usual ways nor peers, and that only particular targets use."""
NO_MEMORY, NO_TIME, NO_RIGHT, FAILED = "memory", "time", "not permitted", "failed"


class Turn(NamedTuple):
    """One rival's uninterrupted stretch of requests, in seconds."""

    latencies: Sequence[float]
    elapsed: float
    client_cpu: float
    server_cpu: float = 0.0


@dataclass(frozen=True)
class Figures:
    requests: int
    median_ms: float
    p99_ms: float
    """The slowest request, when there are fewer than 100."""
    per_second: float
    client_cpu_ms: float
    server_cpu_ms: float
    peak_mb: float
    server_growth_mb: float = 0
    """How far the server's peak was above what it held before these requests."""

    @classmethod
    def of(cls, turns: Sequence[Turn], peak_bytes: int, growth_bytes: int = 0) -> Figures:
        latencies = sorted(latency for turn in turns for latency in turn.latencies)
        count = len(latencies)
        return cls(
            count,
            statistics.median(latencies) * 1e3,
            latencies[math.ceil(count * 99 / 100) - 1] * 1e3,
            count / sum(turn.elapsed for turn in turns),
            sum(turn.client_cpu for turn in turns) / count * 1e3,
            sum(turn.server_cpu for turn in turns) / count * 1e3,
            peak_bytes / 1e6,
            growth_bytes / 1e6,
        )

    @property
    def cpu_ms(self) -> float:
        return self.client_cpu_ms + self.server_cpu_ms


@dataclass(frozen=True)
class Cell:
    workload: str
    callers: int
    rival: str
    tuning: str
    figures: Figures | None = None
    missing: str = ""
    """With no figures: NO_MEMORY, NO_TIME, NO_RIGHT or FAILED."""
    detail: str = ""

    @property
    def speed(self) -> float:
        """What rivals are ranked by: the median for one caller, and throughput for several."""
        if self.figures is None:
            return 0.0
        return 1e3 / self.figures.median_ms if self.callers == 1 else self.figures.per_second


@dataclass
class Results:
    about: dict[str, str]
    workloads: dict[str, str]
    """Titles by name, in the order of the report; likewise `rivals`."""
    rivals: dict[str, str]
    sides: dict[str, str]
    cells: list[Cell] = field(default_factory=list)

    @property
    def callers(self) -> list[int]:
        return sorted({cell.callers for cell in self.cells})

    @property
    def failures(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.missing == FAILED]

    def on_side(self, side: str) -> list[str]:
        return [rival for rival in self.rivals if self.sides[rival] == side]

    def best(self, workload: str, callers: int, rivals: Iterable[str]) -> Cell | None:
        """The fastest of these rivals under any tuning."""
        wanted = {(workload, callers, rival) for rival in rivals}
        found = (cell for cell in self.cells if (cell.workload, cell.callers, cell.rival) in wanted)
        return max(found, key=lambda cell: cell.speed, default=None)

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str) -> Results:
        stored = json.loads(text)
        cells = [
            Cell(**{**cell, "figures": cell["figures"] and Figures(**cell["figures"])})
            for cell in stored["cells"]
        ]
        return cls(**{**stored, "cells": cells})
