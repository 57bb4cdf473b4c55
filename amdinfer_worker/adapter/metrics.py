"""Adds our figures to Triton's metrics, once a second: one update costs more than a lane's request."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import triton_python_backend_utils as pb_utils

from amdinfer_worker.running.jobs import LATENCY_BOUNDS, Tally
from amdinfer_worker.running.turns import Turns
from amdinfer_worker.settings import Settings

Labels = tuple[tuple[str, str], ...]
Sample = tuple[str, Labels, float]
"""A metric's name, its own labels, and its value."""

_DESCRIPTIONS = {
    "amdinfer_requests_total": "Requests that workers have answered",
    "amdinfer_request_failures_total": "Requests that workers have answered with an error",
    "amdinfer_worker_faults_total": "Failures that were the worker's fault, and not the caller's",
    "amdinfer_request_seconds_bucket": "Requests that took the worker up to `le` seconds",
    "amdinfer_request_seconds_sum": "Seconds from when a worker took up a request until it had the answer",
    "amdinfer_request_seconds_count": "Requests that were timed",
    "amdinfer_input_bytes_total": "Bytes of input tensors that workers have run on",
    "amdinfer_worker_calls_total": "Calls of the worker; requests that were merged make one",
    "amdinfer_busy_seconds_total": "Time that the model's instances have spent working",
    "amdinfer_fallbacks_total": "Times that a worker could not reach a caller's memory",
    "amdinfer_regions": "Callers' regions that a worker instance has attached",
    "amdinfer_lanes": "Lanes that a worker instance has open",
}
_GAUGES = "amdinfer_regions", "amdinfer_lanes"
_BOUNDS = [f"{bound:g}".replace("inf", "+Inf") for bound in LATENCY_BOUNDS]
_INTERVAL = 1.0


def tally_samples(transport: str, tally: Tally) -> Iterator[Sample]:
    labels = (("transport", transport),)
    yield "amdinfer_requests_total", labels, tally.requests
    yield "amdinfer_request_failures_total", labels, tally.failures
    yield "amdinfer_worker_faults_total", labels, tally.faults
    yield "amdinfer_input_bytes_total", labels, tally.input_bytes
    # The histogram is made of counters, since Triton's own kind takes a message for each request.
    counts, seconds = list(itertools.accumulate(tally.latencies)), tally.seconds
    if counts[-1]:  # Most models are called in one way, and the others need no 23 series each.
        for bound, count in zip(_BOUNDS, counts, strict=True):
            yield "amdinfer_request_seconds_bucket", (*labels, ("le", bound)), count
        yield "amdinfer_request_seconds_sum", labels, seconds
        yield "amdinfer_request_seconds_count", labels, counts[-1]


def work_samples(calls: int, turns: Turns) -> Iterator[Sample]:
    yield "amdinfer_worker_calls_total", (), calls
    yield "amdinfer_busy_seconds_total", (), turns.busy_seconds


class Metrics:
    def __init__(self, settings: Settings, samples: Callable[[], Iterable[Sample]]) -> None:
        # Triton frees a series twice, and corrupts its heap, if two processes hold it.
        self._labels = {"model": settings.name, "version": settings.version, "pid": str(os.getpid())}
        self._samples = samples
        self._families: dict[str, Any] = {}
        self._metrics: dict[tuple[str, Labels], Any] = {}
        self._published: dict[tuple[str, Labels], float] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._metrics.clear()  # Triton wants each metric gone before its family.
        self._families.clear()

    def _run(self) -> None:
        with contextlib.suppress(pb_utils.TritonModelException):  # This Triton has no metrics.
            while not self._closing.wait(_INTERVAL):
                for name, labels, value in self._samples():
                    self._publish(name, labels, value)

    def _publish(self, name: str, labels: Labels, value: float) -> None:
        key = name, labels
        if key not in self._metrics:
            self._metrics[key], self._published[key] = self._create(name, labels), 0
        if value != self._published[key]:
            self._metrics[key].increment(value - self._published[key])
            self._published[key] = value

    def _create(self, name: str, labels: Labels) -> Any:
        if name not in self._families:
            kind = pb_utils.MetricFamily.GAUGE if name in _GAUGES else pb_utils.MetricFamily.COUNTER
            self._families[name] = pb_utils.MetricFamily(
                name=name, description=_DESCRIPTIONS[name], kind=kind
            )
        return self._families[name].Metric(labels=self._labels | dict(labels))
