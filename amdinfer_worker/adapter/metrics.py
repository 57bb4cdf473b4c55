"""Adds our figures to Triton's metrics, once a second: one update costs more than a lane's request."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import triton_python_backend_utils as pb_utils

from amdinfer_worker.running.jobs import Tally

Sample = tuple[str, str, float]
"""A metric's name, its transport or "", and its value."""

_DESCRIPTIONS = {
    "amdinfer_requests_total": "Requests that workers have answered",
    "amdinfer_request_failures_total": "Requests that workers have answered with an error",
    "amdinfer_input_bytes_total": "Bytes of input tensors that workers have run on",
    "amdinfer_worker_calls_total": "Calls of the worker; requests that were merged make one",
    "amdinfer_busy_seconds_total": "Time that the model's instances have spent working",
    "amdinfer_fallbacks_total": "Times that a worker could not reach a caller's memory",
    "amdinfer_regions": "Callers' regions that a worker instance has attached",
    "amdinfer_lanes": "Lanes that a worker instance has open",
}
_INTERVAL = 1.0


def tally_samples(transport: str, tally: Tally) -> Iterator[Sample]:
    yield "amdinfer_requests_total", transport, tally.requests
    yield "amdinfer_request_failures_total", transport, tally.failures
    yield "amdinfer_input_bytes_total", transport, tally.input_bytes


class Metrics:
    def __init__(self, model: str, samples: Callable[[], Iterable[Sample]]) -> None:
        self._model = model
        self._samples = samples
        self._families: dict[str, Any] = {}
        self._metrics: dict[tuple[str, str], Any] = {}
        self._published: dict[tuple[str, str], float] = {}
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
                for name, transport, value in self._samples():
                    self._publish(name, transport, value)

    def _publish(self, name: str, transport: str, value: float) -> None:
        key = name, transport
        if key not in self._metrics:
            self._metrics[key], self._published[key] = self._create(name, transport), 0
        if value != self._published[key]:
            self._metrics[key].increment(value - self._published[key])
            self._published[key] = value

    def _create(self, name: str, transport: str) -> Any:
        is_counter = name.endswith("_total")
        if name not in self._families:
            kind = pb_utils.MetricFamily.COUNTER if is_counter else pb_utils.MetricFamily.GAUGE
            self._families[name] = pb_utils.MetricFamily(
                name=name, description=_DESCRIPTIONS[name], kind=kind
            )
        # Triton frees a series twice, and corrupts its heap, if two processes hold it.
        labels = {"model": self._model, "pid": str(os.getpid())}
        if transport:
            labels["transport"] = transport
        return self._families[name].Metric(labels=labels)
