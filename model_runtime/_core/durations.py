"""The lengths of time that options take."""

from __future__ import annotations

import math
import numbers
from datetime import timedelta

Duration = timedelta | int
"""A timedelta, or whole nanoseconds for the options whose names end in `_ns`."""


def seconds(name: str, duration: Duration | float) -> float:
    """Convert an option. A float is seconds, as in Graphcore's bindings; so is an int, except in `*_ns`."""
    if isinstance(duration, timedelta):
        value = duration.total_seconds()
    elif isinstance(duration, numbers.Integral) and name.endswith("_ns"):
        value = int(duration) / 1e9
    elif isinstance(duration, numbers.Real):
        value = float(duration)
    else:
        raise TypeError(f"{name} is {duration!r}; give a datetime.timedelta")
    if value < 0 or math.isnan(value):
        raise ValueError(f"{name} is {duration!r}; it cannot be negative")
    return min(value, 1e9)  # The longest wait that every platform's locks accept.
