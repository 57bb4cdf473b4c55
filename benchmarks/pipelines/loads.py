"""What every rival is given. dora's environment imports this too, so it needs only NumPy."""

from __future__ import annotations

import time
from collections.abc import Iterator

import numpy as np

CAMERAS, CAMERA_SHAPE, MODEL_SECONDS = 4, (480, 640, 3), 0.02
FRAMES = {"1080p": (1080, 1920, 3), "4K": (2160, 3840, 3)}
FEATURES = np.random.default_rng(0).random((1000, 8), np.float32)
WEIGHTS = np.linspace(-1, 1, 8, dtype=np.float32)
BATCH, IN_FLIGHT = 256, 2


def captures(camera: int, seconds: float) -> Iterator[float]:
    """When each frame is taken, at twice the model's pace for all cameras together. It waits for each."""
    period = CAMERAS * MODEL_SECONDS / 2
    start = time.monotonic() + period * camera / CAMERAS
    for number in range(int(seconds / period)):
        time.sleep(max((due := start + number * period) - time.monotonic(), 0))
        yield due


def records(seconds: float, per_second: float | None = None) -> Iterator[tuple[np.ndarray, float]]:
    """Single records, each with the time at which it was due: as fast as they are taken, or at a pace."""
    rows, start, count = list(FEATURES), time.monotonic(), 0
    while (due := time.monotonic()) < start + seconds:
        if per_second:
            due = start + count / per_second
            if (early := due - time.monotonic()) > 0:  # Even `sleep(0)` takes the timer's slack, 50 µs.
                time.sleep(early)
        for row in rows[count % 1000 : count % 1000 + 50]:
            yield row, due
        count += 50


def describe_ages(ages: list[float]) -> str:
    median, worst = np.median(ages) / MODEL_SECONDS, max(ages) / MODEL_SECONDS
    return f"{median:10.2f} model runs old, at worst {worst:.2f}; {len(ages)} results"


def describe_records(latencies: list[float], seconds: float) -> str:
    return f"{len(latencies) / seconds:10.0f} records/s   p99 {np.percentile(latencies, 99) * 1e3:.2f} ms"
