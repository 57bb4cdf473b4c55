"""The gateway's own traffic, under amdinfer's metric names. Only the event loop's thread touches it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Metrics:
    def __init__(self) -> None:
        self.requests = {"GET": 0, "POST": 0}
        self.grpc_requests = 0
        self._begun = 0
        self._ended = 0
        self._microseconds = 0.0

    @contextmanager
    def inference(self) -> Iterator[None]:
        self._begun += 1
        start = time.perf_counter()
        try:
            yield
        finally:
            self._ended += 1
            self._microseconds += (time.perf_counter() - start) * 1e6

    def text(self) -> str:
        requests = {f'{{api="rest",method="{method}"}}': count for method, count in self.requests.items()}
        requests['{api="grpc",method="unary"}'] = self.grpc_requests
        in_flight = self._begun - self._ended
        families: list[tuple[str, str, dict[str, int] | dict[str, float]]] = [
            ("requests_ingress_total", "counter", requests),
            ("pipeline_ingress_total", "counter", {'{stage="worker"}': self._begun}),
            ("pipeline_egress_total", "counter", {'{stage="worker"}': self._ended}),
            ("queue_sizes_total", "gauge", {'{direction="input",stage="batcher"}': in_flight}),
            ("request_latency", "summary", {"_sum": self._microseconds, "_count": self._ended}),
        ]
        lines = []
        for name, kind, samples in families:
            lines.append(f"# TYPE amdinfer_{name} {kind}\n")
            lines += [f"amdinfer_{name}{suffix} {value}\n" for suffix, value in samples.items()]
        return "".join(lines)
