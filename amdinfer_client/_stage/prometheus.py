"""Stages' figures, for the prometheus_client package."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from amdinfer_client._stage.stage import InferenceStage

_PREFIX = "amdinfer_stage"


class StageCollector:
    """Register one with prometheus_client. Each keyword is the `stage` label of the stage that it gives."""

    def __init__(self, /, **stages: InferenceStage) -> None:
        self._stages = stages

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        items = CounterMetricFamily(
            f"{_PREFIX}_items", "Items by how they ended", labels=["stage", "outcome"]
        )
        copies = CounterMetricFamily(f"{_PREFIX}_copies", "Copies of tensors over 16 KiB", labels=["stage"])
        depth = GaugeMetricFamily(f"{_PREFIX}_depth", "Items that wait or run", labels=["stage"])
        latency = GaugeMetricFamily(
            f"{_PREFIX}_latency_seconds",
            "From arrival to answer, of recent items",
            labels=["stage", "quantile"],
        )
        for name, stage in self._stages.items():
            stats = stage.stats()
            for outcome in ("completed", "failed", "dropped"):
                items.add_metric([name, outcome], getattr(stats, outcome))
            copies.add_metric([name], stats.copies)
            depth.add_metric([name], stats.depth)
            for quantile, seconds in (("0.5", stats.p50), ("0.9", stats.p90), ("0.99", stats.p99)):
                latency.add_metric([name, quantile], seconds)
        yield from (items, copies, depth, latency)
