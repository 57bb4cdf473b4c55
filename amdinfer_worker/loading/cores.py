"""How many threads a model can keep busy."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that this process may run on, or fewer under a container's CPU quota."""
    allowed = len(os.sched_getaffinity(0))
    return min(psutil.cpu_count(logical=False) or allowed, allowed, *map(math.ceil, _quotas(root)))


def _quotas(root: Path) -> Iterator[float]:
    """In cores: that of this process's cgroup, and of each one above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        top = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        # A container may see its own group at the top, whatever the path says.
        for folder in (group, *group.parents):
            try:
                quota, period = map(
                    int, " ".join((top / folder / name).read_text() for name in files).split()
                )
            except (OSError, ValueError):  # No such group, or a quota of "max".
                continue
            if quota > 0:
                yield quota / period
