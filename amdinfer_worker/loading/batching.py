"""amdinfer's batching parameters, which every model worker takes."""

from __future__ import annotations

from amdinfer_worker import Settings
from amdinfer_worker.loading.parameters import bounded

MAX_BATCH_SIZE = 65536
MAX_TIMEOUT_MS = 60_000


def requested_batch_size(settings: Settings) -> int:
    """The config's `max_batch_size`, else the parameter `batch` or `batch_size`, else 0."""
    if settings.max_batch_size:
        return settings.max_batch_size
    for key in ("batch", "batch_size"):
        if key in settings.parameters:
            return bounded(settings, key, 1, 1, MAX_BATCH_SIZE)
    return 0


def batch_delay(settings: Settings) -> float:
    """The seconds to wait for a fuller batch. amdinfer's default, 100 ms, would only slow a lone caller."""
    return bounded(settings, "timeout", 0, 0, MAX_TIMEOUT_MS) / 1000
