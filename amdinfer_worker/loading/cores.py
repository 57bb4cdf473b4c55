"""How many threads a model can keep busy."""

from __future__ import annotations

import math
import os
from pathlib import Path

import psutil

from shm.cgroups import cpu_quotas


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that this process may run on, or fewer under a container's CPU quota."""
    allowed = len(os.sched_getaffinity(0))
    return min(psutil.cpu_count(logical=False) or allowed, allowed, *map(math.ceil, cpu_quotas(root)))
