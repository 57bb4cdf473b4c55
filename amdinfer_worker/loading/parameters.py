"""Reads a worker's numeric parameters within their limits."""

from __future__ import annotations

from amdinfer_worker import Settings, WorkerError


def bounded(settings: Settings, key: str, default: int, lowest: int, highest: int) -> int:
    value = settings.integer(key, default)
    if not lowest <= value <= highest:
        raise WorkerError(f"the parameter '{key}' must be from {lowest} to {highest}, not {value}")
    return value


def thread_count(settings: Settings, *keys: str) -> int:
    """The first of these parameters that is set and is not 0, else 0. They are names for one thing."""
    counts = [bounded(settings, key, 0, 0, 1024) for key in keys]
    return next(filter(None, counts), 0)
