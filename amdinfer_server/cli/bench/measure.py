"""Times transports in turns. Each caller sends its next request when its last is answered."""

from __future__ import annotations

import threading
import time
from array import array
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from amdinfer_client import ModelNotFoundError, RequestRejectedError, TransportError
from amdinfer_server.cli.bench.workload import Workload
from amdinfer_server.cli.saving import in_numpy_type
from amdinfer_server.errors import InvalidRequest
from amdinfer_server.progress import progress

_TURN_SECONDS = 0.25


@dataclass(frozen=True)
class Summary:
    requests: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    max_ms: float
    requests_per_second: float
    input_bytes_per_second: float
    same_answer: bool


@dataclass
class Timing:
    transport: str
    input_bytes: int
    same_answer: bool
    """Whether its first answer agrees with that of the first transport."""
    latencies: array[float] = field(default_factory=lambda: array("d"))
    """In seconds."""
    seconds: float = 0.0

    def summary(self) -> Summary:
        p50, p90, p99, most = (np.percentile(self.latencies, [50, 90, 99, 100]) * 1000).tolist()
        rate = len(self.latencies) / self.seconds
        return Summary(
            len(self.latencies), p50, p90, p99, most, rate, rate * self.input_bytes, self.same_answer
        )


def measure(
    workload: Workload,
    transports: Sequence[str],
    seconds: float,
    concurrency: int,
    turn: float = _TURN_SECONDS,
) -> tuple[list[Timing], dict[str, str]]:
    """The timings, and why each other transport cannot be used."""
    stop = threading.Event()
    with progress("warming up", total=1, bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}") as bar:
        timings, refusals = _try_each(workload, transports)
        with ThreadPoolExecutor(concurrency) as callers:

            def take_turn(timing: Timing, length: float) -> None:
                start = time.perf_counter()
                calls = [
                    callers.submit(_repeat, workload, timing.transport, start + length, stop)
                    for _ in range(concurrency)
                ]
                latencies = [call.result() for call in calls]
                timing.seconds += time.perf_counter() - start
                for taken in latencies:
                    timing.latencies.extend(taken)

            try:
                # Not counted: every caller opens its connection or lane, and touches its blocks.
                for timing in timings:
                    take_turn(Timing(timing.transport, 0, True), min(seconds, _TURN_SECONDS) / 2)
                while waiting := [timing for timing in timings if timing.seconds < seconds]:
                    for timing in waiting:
                        bar.set_description_str(f"{timing.transport:>10}", refresh=False)
                        take_turn(timing, min(seconds - timing.seconds, turn))
                        bar.n = sum(min(each.seconds / seconds, 1) for each in timings) / len(timings)
                        bar.refresh()
            finally:
                stop.set()
    return timings, refusals


def _repeat(workload: Workload, transport: str, until: float, stop: threading.Event) -> list[float]:
    latencies = []
    call, clock = workload.call, time.perf_counter
    while True:
        start = clock()
        call(transport)
        end = clock()
        latencies.append(end - start)
        if end >= until or stop.is_set():
            return latencies


def _try_each(workload: Workload, transports: Sequence[str]) -> tuple[list[Timing], dict[str, str]]:
    timings, refusals = [], {}
    first: Mapping[str, np.ndarray] | None = None
    rejection = None
    for transport in transports:
        try:
            answer = workload.call(transport)
        except ModelNotFoundError:
            raise
        except RequestRejectedError as error:  # Perhaps only too large for this transport.
            refusals[transport], rejection = str(error), rejection or error
        except (TransportError, MemoryError) as error:
            refusals[transport] = str(error)
        else:
            first = answer if first is None else first
            timings.append(Timing(transport, workload.input_bytes, agree(first, answer)))
    if rejection and not timings:
        raise InvalidRequest(f"{rejection}. Give real values with --input, or other sizes with --shape")
    return timings, refusals


def agree(first: Mapping[str, np.ndarray], second: Mapping[str, np.ndarray]) -> bool:
    def close(a: np.ndarray, b: np.ndarray) -> bool:
        if a.shape == b.shape and a.dtype.kind in "fV":
            return bool(np.allclose(in_numpy_type(a), in_numpy_type(b), rtol=1e-3, atol=1e-5, equal_nan=True))
        return bool(np.array_equal(a, b))

    return first.keys() == second.keys() and all(close(first[name], second[name]) for name in first)
