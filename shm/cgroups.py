"""The control groups whose limits bind this process."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def folders(controller: str, root: Path = _ROOT) -> Iterator[tuple[Path, bool]]:
    """Its own group and each one above it, with whether the group is of cgroup version 1."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        top, group = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(path.lstrip("/"))
        # A container may see its own group at the top, whatever the path says.
        yield from ((top / folder, bool(controllers)) for folder in (group, *group.parents))


def cpu_quotas(root: Path = _ROOT) -> Iterator[float]:
    """In cores."""
    for folder, is_version_1 in folders("cpu", root):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_version_1 else ("cpu.max",)
        try:
            quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
        except (OSError, ValueError):  # No such group, or a quota of "max".
            continue
        if quota > 0:
            yield quota / period
