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
_QUICK_CPU_SECONDS = 1.0


@dataclass(eq=False)
class Stub:
    process: psutil.Process
    model: str = ""
    pool: str = ""
    control: int = 0
    """Where in the pool it tells Triton that it lives."""
    has_had_pulse: bool = False
    """Whether it runs one of our workers, and that has started."""
    is_quick: bool = False
    """Whether its model took little work to start."""
    is_serving: bool = False
    """From the end of its model's load until that model is unloaded."""
    was_serving: bool = False
    is_heir: bool = False
    """Whether it took a crashed one's place, in a model whose unload Triton may never finish."""
    is_covered: bool = False
    """Whether Triton is told that it lives, until its heirs are up."""
    abandoned_at: float | None = None
    """When we stopped counting on Triton to end it, the same for all of its model's."""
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

    def has_worked_little(self) -> bool:
        """By its main thread's CPU time, which neither a busy machine nor a library's threads inflate."""
        with contextlib.suppress(psutil.Error):
            main = (thread for thread in self.process.threads() if thread.id == self.process.pid)
            return sum(thread.user_time + thread.system_time for thread in main) < _QUICK_CPU_SECONDS
        return False

    def ask_to_close(self, now: float) -> None:
        """Have it finalize its model and exit, as Triton would."""
        self.asked_to_close_at = now
        self.kill(CLOSE_SIGNAL)

    def kill(self, number: int = signal.SIGKILL) -> None:
        with contextlib.suppress(psutil.Error):
            self.process.send_signal(number)
