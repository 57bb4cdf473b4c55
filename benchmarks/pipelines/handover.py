"""From a decoded frame in one process to an array in another."""

from __future__ import annotations

import multiprocessing
import time
from argparse import Namespace
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any

import numpy as np

import shm
from benchmarks.harness import Report, Timing
from benchmarks.pipelines.loads import FRAMES

OURS, QUEUED, RING, PICKLED = WAYS = (
    "shm.share, SimpleQueue",
    "shm.share, Queue",
    "a ring of SharedMemory by hand, SimpleQueue",
    "pickled, SimpleQueue",
)
_ROUNDS = 5


def run(report: Report, server: Any, repository: Path, options: Namespace) -> None:
    context = multiprocessing.get_context("spawn")
    orders, simple, queued = context.SimpleQueue(), context.SimpleQueue(), context.Queue()
    ring = SharedMemory(create=True, size=int(np.prod(FRAMES["4K"])))
    decoder = context.Process(target=_decode, args=(orders, simple, queued, ring.name), daemon=True)
    decoder.start()
    samples: dict[str, list[float]] = {}

    def take(size: str, way: str, value: int) -> float:
        orders.put((size, way, value))
        frame, start = (queued if way == QUEUED else simple).get()
        if way == RING:
            frame = np.ndarray(FRAMES[size], np.uint8, ring.buf, frame)
        seconds = time.monotonic() - start
        assert frame[0, 0, 0] == frame[-1, -1, -1] == value
        return seconds

    try:
        for size, way in [(size, way) for size in FRAMES for way in WAYS] * _ROUNDS:
            take(size, way, 0)
            taken = samples.setdefault(f"{size}: {way}", [])
            end = time.monotonic() + options.seconds / _ROUNDS / len(WAYS)
            while not taken or time.monotonic() < end:
                taken.append(take(size, way, len(taken) % 256))
    finally:
        orders.put(None)
        decoder.join()
        ring.unlink()
    timings = {name: Timing.of(taken) for name, taken in samples.items()}
    report.rows("handover", timings)
    small, large = (timings[f"{size}: {OURS}"].median for size in FRAMES)
    report.target("handover: ms for 1080p", small * 1e3, at_most=0.15)
    report.target("handover: 4K / 1080p", large / small, at_most=1.1)


def _decode(orders: Any, simple: Any, queued: Any, ring_name: str) -> None:
    """It writes only the corners: a whole frame would empty the caches, by more for 4K than for 1080p."""
    ring = SharedMemory(ring_name)
    for size, way, value in iter(orders.get, None):
        if way == RING:
            frame = np.ndarray(FRAMES[size], np.uint8, ring.buf)
        else:
            frame = (np.zeros if way == PICKLED else shm.empty)(FRAMES[size], np.uint8)
        frame[0, 0] = frame[-1, -1] = value
        start = time.monotonic()
        sent = 0 if way == RING else frame if way == PICKLED else shm.share(frame)
        (queued if way == QUEUED else simple).put((sent, start))
        del frame, sent
