"""Keeps a server and its callers to one core's worth of time, where spinning could take it from the work."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.environments import PeerError
from shm import cgroups
from shm.link.spin import SPIN_VARIABLE

ONE_CORE, QUOTA = "one-core", "quota"
_PERIOD_MICROSECONDS = "10000"
"""Far shorter than a turn, so that none can spend what was saved while the others ran."""


class NotPermitted(PeerError):
    pass


class Confinement(NamedTuple):
    kind: str
    may_spin: bool

    @property
    def variables(self) -> dict[str, str]:
        return {} if self.may_spin else {SPIN_VARIABLE: "0"}

    def enter(self, key: int) -> None:
        """For this process and its later children. Those with one `key` share a quota."""
        if self.kind == ONE_CORE:
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        else:
            (_group(key) / "cgroup.procs").write_text(str(os.getpid()))

    def prepare(self, key: int) -> None:
        if self.kind != QUOTA:
            return
        try:
            (group := _group(key)).mkdir(exist_ok=True)
            if (group / "cpu.cfs_quota_us").exists():
                for name in ("cpu.cfs_period_us", "cpu.cfs_quota_us"):
                    (group / name).write_text(_PERIOD_MICROSECONDS)
            else:
                (group / "cpu.max").write_text(f"{_PERIOD_MICROSECONDS} {_PERIOD_MICROSECONDS}")
        except (OSError, StopIteration) as error:
            self.remove(key)
            raise NotPermitted(f"no CPU quota can be set here: {error!r}") from None

    def remove(self, key: int) -> None:
        if self.kind == QUOTA:
            with contextlib.suppress(OSError, StopIteration):
                for _ in range(100):  # Killed processes take a moment to leave.
                    if not (_group(key) / "cgroup.procs").read_text():
                        break
                    time.sleep(0.02)
                _group(key).rmdir()


def _group(key: int) -> Path:
    """Beneath our own, so that it can only tighten what binds us."""
    own = next(folder for folder, _ in cgroups.folders("cpu") if (folder / "cpu.stat").exists())
    return own / f"amdinfer-peers-{key}"
