"""Measures Triton's queues, and bounds them.

Triton's own bound, `max_queue_size`, makes its batcher miss wake-ups, so that requests stall for 500 ms. So
the workers are told how many requests are too many, and they refuse those as fast as Triton hands them over.
"""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from amdinfer_server.supervisor.network import Service
from amdinfer_worker.running.pulse import read_pulses

_LOOK_SECONDS = 0.25
_SERIES = re.compile(r'^nv_inference_pending_request_count\{model="([^"]*)".*\} (\d+)', re.MULTILINE)


def queue_lengths(metrics: Service) -> Counter[str]:
    """How many requests wait for each model. Raises OSError if Triton does not answer."""
    with metrics.connect() as connection:
        connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        with connection.makefile(errors="replace") as page:
            series = _SERIES.findall(page.read())
    lengths: Counter[str] = Counter()
    for model, length in series:
        lengths[model] += int(length)
    return lengths


def bound_queues(metrics: Service, pulses: Path, limit: int, is_over: Callable[[], bool]) -> None:
    """Runs until `is_over()`. An idle Triton is not asked."""
    looked_at = 0.0
    while not is_over():
        with contextlib.suppress(OSError):  # Triton and its workers are watched for their end elsewhere.
            now, readings = time.monotonic(), read_pulses(pulses)
            if any(pulse.excess or pulse.worked_since(looked_at) for pulse in readings):
                lengths = queue_lengths(metrics)
                instances = Counter(pulse.model for pulse in readings)
                for pulse in readings:
                    excess = max(lengths[pulse.model] - limit, 0)
                    if excess or pulse.excess:
                        pulse.set_excess(math.ceil(excess / instances[pulse.model]), limit)
            looked_at = now
        time.sleep(_LOOK_SECONDS)
