"""Triton's stubs, one process for each instance of a Python model, and what has become of them.

Triton reaps a stub that it ends at once and never one that dies by itself, so a lasting zombie is a crash.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from dataclasses import dataclass
from pathlib import Path

import psutil

from amdinfer_server.triton.dead_pool import DeadPool
from amdinfer_server.triton.runtime import STUB
from amdinfer_worker.running.pulse import PulseReading, read_pulses
from shm.memory import named

_ZOMBIE, _STOPPED, _GONE = b"Z", b"T", b"X"
_ZOMBIE_SECONDS = 0.3
# Triton takes two seconds to notice a death in `initialize`. It waits for ever on one before that.
_STUCK_SECONDS = 4.0
_IDLE_SECONDS = 3.0
_LINGER_SECONDS = 30.0
# By then Triton has failed what was queued for a dead model, and begun its unload if it ever will.
_GIVEN_UP_SECONDS = 15.0
# An unload under way reaps a stub each second.
_REAPING_SECONDS = 5.0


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
    active_at: float = 0.0
    dead_at: float | None = None
    dead_pool: DeadPool | None = None

    def __post_init__(self) -> None:
        # Held open, it is cheap to poll, and cannot come to mean another process with the same id.
        self._stat = os.open(f"/proc/{self.process.pid}/stat", os.O_RDONLY)
        self._close_stat = weakref.finalize(self, os.close, self._stat)

    def mark_dead(self, now: float) -> None:
        self.dead_at = self.dead_at or now
        self._close_stat()

    def has_been_dead(self, seconds: float) -> bool:
        return self.dead_at is not None and time.monotonic() - self.dead_at > seconds

    def status(self) -> bytes:
        """The kernel's letter for its state."""
        if self.dead_at is not None:
            return _ZOMBIE if self.process.is_running() else _GONE
        try:
            return os.pread(self._stat, 128, 0).rpartition(b")")[2][1:2] or _GONE
        except OSError:
            return _GONE

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            self.process.kill()


class Stubs:
    """The stubs of one run of Triton. Safe to share between threads."""

    def __init__(self, triton_pid: int, repository: Path, pulses: Path, hung_seconds: float) -> None:
        self._triton_pid = triton_pid
        self._repository = repository
        self._pulses = pulses
        self._hung_seconds = hung_seconds
        self._stubs: dict[int, Stub] = {}
        self._reaped_at = 0.0
        self._lock = threading.RLock()

    def discover(self) -> None:
        """Needed only around loads, since no stub starts at any other time."""
        with self._lock, contextlib.suppress(psutil.Error):
            for child in psutil.Process(self._triton_pid).children():
                with contextlib.suppress(psutil.Error, OSError):
                    stub = self._stubs.get(child.pid) or Stub(child, active_at=time.monotonic())
                    argv = [] if stub.model or stub.status() == _ZOMBIE else stub.process.cmdline()
                    if len(argv) > 8 and argv[0].endswith(STUB):
                        stub.model, stub.pool = self._model_of(Path(argv[1])), argv[2]
                    if stub.model or stub.status() == _ZOMBIE:
                        self._stubs[child.pid] = stub
            for pulse in read_pulses(self._pulses):
                if pulse.pid in self._stubs:
                    self._stubs[pulse.pid].model = pulse.model

    def any_named(self) -> bool:
        with self._lock:
            return any(stub.model for stub in self._stubs.values())

    def dead_count(self) -> int:
        with self._lock:
            return sum(stub.dead_at is not None for stub in self._stubs.values())

    def mark_serving(self, model: str) -> None:
        with self._lock:
            self.discover()
            for stub in self._of(model):
                if not stub.was_serving and stub.dead_at is None:
                    stub.is_serving = stub.was_serving = True

    def retire(self, model: str, after_crash: bool = False) -> None:
        now = time.monotonic()
        with self._lock:
            for stub in self._of(model):
                if stub.is_serving and after_crash:
                    stub.abandoned_at = stub.active_at = now
                stub.is_serving = False

    def kill_loading(self, model: str) -> None:
        with self._lock:
            self.discover()
            for stub in self._of(model):
                if not stub.was_serving:
                    stub.kill()

    def stuck_loads(self) -> list[str]:
        """The models whose load will never end, with "" for one whose name is unknown."""
        with self._lock:
            loading = (stub for stub in self._stubs.values() if not stub.was_serving)
            return [stub.model for stub in loading if stub.has_been_dead(_STUCK_SECONDS)]

    def has_only_dead(self, model: str) -> bool:
        """Whether nothing is left of `model` but crashed stubs, whose unload may never end."""
        with self._lock:
            stubs = self._of(model)
            return bool(stubs) and all(stub.has_been_dead(_ZOMBIE_SECONDS) for stub in stubs)

    def inspect(self) -> list[tuple[Stub, str]]:
        """End the hung and the abandoned, clear up after the dead, and report each loss of a serving one."""
        with self._lock:
            pulses = {pulse.pid: pulse for pulse in read_pulses(self._pulses)}
            causes = [(stub, self._examine(stub, pulses.get(pid))) for pid, stub in list(self._stubs.items())]
            self._free_dead_pools()
            return [(stub, cause) for stub, cause in causes if cause and stub.is_serving]

    def _examine(self, stub: Stub, pulse: PulseReading | None) -> str | None:
        now, status = time.monotonic(), stub.status()
        if status in (_GONE, _ZOMBIE):
            stub.mark_dead(now)
            if status == _GONE:
                del self._stubs[stub.process.pid]
                if stub.abandoned_at is not None:
                    self._reaped_at = now
            # An orderly end removes the pulse file first.
            if not (pulse and pulse.path.exists()) and (
                status == _GONE or not stub.has_been_dead(_ZOMBIE_SECONDS)
            ):
                return None
            if pulse:
                pulse.path.unlink(missing_ok=True)
            if stub.pool:
                stub.dead_pool, stub.pool = DeadPool(named.DIRECTORY / stub.pool), ""
            return "died"
        is_busy = pulse is not None and pulse.busy_since > 0
        if stub.abandoned_at is not None:
            stub.active_at = now if is_busy or pulse is None else stub.active_at
            if now - stub.active_at > _IDLE_SECONDS or now - stub.abandoned_at > _LINGER_SECONDS:
                stub.kill()
        elif status != _STOPPED:
            stub.active_at = pulse.busy_since if pulse and is_busy else now
        if now - stub.active_at > self._hung_seconds:
            stub.kill()
            return f"hung for more than {self._hung_seconds:g} s (--hung-worker-secs)"
        return None

    def _free_dead_pools(self) -> None:
        """A pool is as large as the largest request that it carried, and Triton would keep it for good."""
        if time.monotonic() < self._reaped_at + _REAPING_SECONDS:
            return
        abandoned = [stub for stub in self._stubs.values() if stub.abandoned_at is not None]
        in_use = {stub.abandoned_at for stub in abandoned if not stub.has_been_dead(_GIVEN_UP_SECONDS)}
        for stub in abandoned:
            if stub.dead_pool and stub.abandoned_at not in in_use:
                stub.dead_pool.free_pages()

    def _of(self, model: str) -> list[Stub]:
        return [stub for stub in self._stubs.values() if stub.model == model]

    def _model_of(self, file: Path) -> str:
        """From REPOSITORY/NAME/VERSION/FILE. Triton keeps a remote model in a folder of another name."""
        is_local = file.is_relative_to(self._repository)
        return file.relative_to(self._repository).parts[0] if is_local else str(file)
