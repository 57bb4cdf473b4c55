"""Draws a benchmark's results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import IO

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from amdinfer_server.cli.bench.measure import Timing

_COLOURS = {"wire": "#d55e00", "triton-shm": "#e69f00", "reference": "#0072b2", "lane": "#009e73"}


def draw(timings: Sequence[Timing], title: str, file: IO[bytes], kind: str) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(title)
    latency, throughput = figure.subplots(1, 2, width_ratios=[3, 2])
    percentiles = np.linspace(0, 100, 501)
    for timing in timings:
        milliseconds = np.percentile(timing.latencies, percentiles) * 1000
        latency.plot(milliseconds, percentiles, label=timing.transport, color=_COLOURS[timing.transport])
    latency.set(xscale="log", xlabel="latency (ms)", ylabel="requests answered by then (%)", ylim=(0, 101))
    latency.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    latency.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    latency.xaxis.set_minor_formatter(NullFormatter())
    latency.grid(alpha=0.3)
    latency.legend(loc="lower right")

    names = [timing.transport for timing in timings]
    rates = [timing.summary().requests_per_second for timing in timings]
    bars = throughput.bar(names, rates, color=[_COLOURS[name] for name in names])
    throughput.bar_label(bars, [f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}" for rate in rates])
    throughput.set(ylabel="requests a second")
    throughput.margins(y=0.1)
    figure.savefig(file, format=kind, dpi=130)
