"""amdinfer's batching parameters, which every model worker takes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from amdinfer_worker import Arrays, Inputs, Settings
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


def in_parts(run: Callable[[Inputs, Arrays], Arrays], inputs: Inputs, out: Arrays, rows: int) -> Arrays:
    """Run a large batch `rows` at a time, as a model may need far more memory than its inputs take."""
    parts = []
    is_filled = dict.fromkeys(out, True)
    for start in range(0, len(next(iter(inputs.values()))), rows):
        given, room = ({name: a[start : start + rows] for name, a in each.items()} for each in (inputs, out))
        parts.append(part := dict(run(Inputs(given), room)))
        for name, array in room.items():
            if part[name].shape != array.shape:
                is_filled[name] = False
            elif part[name] is not array:
                array[...] = part[name]
                part[name] = array  # The next run may overwrite the model's own.
    # NumPy hands the joining of CuPy's arrays to CuPy.
    return {
        name: out[name] if is_filled.get(name) else np.concatenate([part[name] for part in parts])
        for name in parts[0]
    }
