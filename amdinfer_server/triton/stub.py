"""One of Triton's stubs: the process that runs one instance of a Python model."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
import weakref
from dataclasses import dataclass

import psutil

from amdinfer_server.triton.dead_pool import DeadPool
from amdinfer_server.triton.stub_site import CLOSE_SIGNAL

ZOMBIE, STOPPED, GONE = b"Z", b"T", b"X"


@dataclass(eq=False)
class Stub:
    process: psutil.Process
    model: str = ""
    pool: str = ""
    is_serving: bool = False
    """From the end of its model's load until that model is unloaded."""
    was_serving: bool = False
    abandoned_at: float | None = None
    """When it or a sibling crashed, the same for them all. Triton may then never finish the unload."""
    asked_to_close_at: float | None = None
    active_at: float = 0.0
    dead_at: float | None = None
    dead_pool: DeadPool | None = None

    def __post_init__(self) -> None:
        # Held open, it is cheap to poll, and cannot come to mean another process with the same id.
        self._stat = os.open(f"/proc/{self.process.pid}/stat", os.O_RDONLY)
        self._files = [weakref.finalize(self, os.close, self._stat)]

    def report_end_to(self, ends: select.epoll) -> None:
        # Where Python or the kernel has no such call, the supervisor's next round finds it.
        with contextlib.suppress(AttributeError, OSError):
            file = os.pidfd_open(self.process.pid)
            self._files.append(weakref.finalize(self, os.close, file))
            ends.register(file, select.EPOLLIN | select.EPOLLONESHOT)

    def mark_dead(self, now: float) -> None:
        self.dead_at = self.dead_at or now
        for close in self._files:
            close()

    def has_been_dead(self, seconds: float) -> bool:
        return self.dead_at is not None and time.monotonic() - self.dead_at > seconds

    def status(self) -> bytes:
        """The kernel's letter for its state."""
        if self.dead_at is not None:
            return ZOMBIE if self.process.is_running() else GONE
        try:
            return os.pread(self._stat, 128, 0).rpartition(b")")[2][1:2] or GONE
        except OSError:
            return GONE

    def ask_to_close(self, now: float) -> None:
        """Have it finalize its model and exit, as Triton would."""
        self.asked_to_close_at = now
        self.kill(CLOSE_SIGNAL)

    def kill(self, number: int = signal.SIGKILL) -> None:
        with contextlib.suppress(psutil.Error):
            self.process.send_signal(number)
