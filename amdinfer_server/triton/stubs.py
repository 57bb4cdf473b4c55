"""The stubs of one run of Triton, and what has become of them.

Triton lets go at once of a stub that it ends. Of one that dies by itself it keeps the zombie or, in later
releases, at least the pool. So a dead stub that Triton still holds is a crash.
"""

from __future__ import annotations

import contextlib
import select
import threading
import time
from pathlib import Path

import psutil

from amdinfer_server.triton.dead_pool import DeadPool
from amdinfer_server.triton.runtime import STUB
from amdinfer_server.triton.stub import GONE, STOPPED, ZOMBIE, Stub
from amdinfer_worker.running.pulse import PulseReading, read_pulses
from shm.memory import named

HELD_SECONDS = 0.3
# Triton takes two seconds to notice a death in `initialize`. It waits for ever on one before that.
_STUCK_SECONDS = 4.0
_IDLE_SECONDS = 3.0
_LINGER_SECONDS = 30.0
_CLOSE_SECONDS = 5.0
# By then Triton has begun a dead model's unload, if it ever will.
_GIVEN_UP_SECONDS = 15.0
# An unload under way reaps a stub each second.
_REAPING_SECONDS = 5.0


class Stubs:
    """Safe to share between threads."""

    def __init__(self, triton_pid: int, repository: Path, pulses: Path, hung_seconds: float) -> None:
        self._triton_pid = triton_pid
        self._repository = repository
        self._pulses = pulses
        self._hung_seconds = hung_seconds
        self._stubs: dict[int, Stub] = {}
        self._reaped_at = 0.0
        self._ends = select.epoll()
        self._lock = threading.RLock()

    def discover(self) -> None:
        """Needed only around loads, since no stub starts at any other time."""
        with self._lock, contextlib.suppress(psutil.Error):
            for child in psutil.Process(self._triton_pid).children():
                with contextlib.suppress(psutil.Error, OSError):
                    stub = self._stubs.get(child.pid)
                    if stub is None or stub.process != child:  # A dead one's id may be in use again.
                        stub = Stub(child, active_at=time.monotonic())
                    argv = [] if stub.model or stub.status() == ZOMBIE else child.cmdline()
                    if len(argv) > 8 and argv[0].endswith(STUB):
                        stub.model, stub.pool = self._model_of(Path(argv[1])), argv[2]
                    if stub.model or stub.status() == ZOMBIE:
                        self._stubs[child.pid] = stub
            for pulse in read_pulses(self._pulses):
                if stub := self._stubs.get(pulse.pid):
                    stub.model = pulse.model

    def wait_for_an_end(self, seconds: float) -> bool:
        """Whether a stub that has served has ended, in whatever way."""
        return bool(self._ends.poll(seconds))

    def any_named(self) -> bool:
        with self._lock:
            return any(stub.model for stub in self._stubs.values())

    def dead_count(self) -> int:
        with self._lock:
            return sum(stub.dead_at is not None for stub in self._stubs.values())

    def mark_serving(self, *models: str) -> None:
        with self._lock:
            self.discover()
            for stub in self._stubs.values():
                if stub.model in models and not stub.was_serving:
                    stub.is_serving = stub.was_serving = True
                    if stub.dead_at is None:
                        stub.report_end_to(self._ends)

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
            return bool(stubs) and all(stub.has_been_dead(HELD_SECONDS) for stub in stubs)

    def inspect(self) -> list[tuple[Stub, str]]:
        """End the hung and the abandoned, clear up after the dead, and report each loss of a serving one."""
        with self._lock:
            pulses = {pulse.pid: pulse for pulse in read_pulses(self._pulses)}
            statuses = {pid: stub.status() for pid, stub in self._stubs.items()}
            mapped = self._mapped_by_triton() if GONE in statuses.values() else ""
            losses = []
            for pid, stub in list(self._stubs.items()):
                if statuses[pid] in (GONE, ZOMBIE):
                    is_held = statuses[pid] == ZOMBIE or bool(stub.pool and stub.pool in mapped)
                    cause = self._examine_dead(stub, pulses.get(pid), is_held)
                else:
                    cause = self._examine(stub, pulses.get(pid), statuses[pid] == STOPPED)
                if cause and stub.is_serving:
                    losses.append((stub, cause))
            self._free_dead_pools()
            return losses

    def _examine_dead(self, stub: Stub, pulse: PulseReading | None, is_held: bool) -> str | None:
        stub.mark_dead(time.monotonic())
        if not is_held:
            del self._stubs[stub.process.pid]
            if stub.abandoned_at is not None:
                self._reaped_at = time.monotonic()
        # An orderly end removes the pulse file first.
        if not (pulse and pulse.path.exists()) and not (is_held and stub.has_been_dead(HELD_SECONDS)):
            return None
        if pulse:
            pulse.path.unlink(missing_ok=True)
        if stub.pool and not stub.dead_pool:
            stub.dead_pool = DeadPool(named.DIRECTORY / stub.pool)
        return "died"

    def _examine(self, stub: Stub, pulse: PulseReading | None, is_stopped: bool) -> str | None:
        now, is_busy = time.monotonic(), pulse is not None and pulse.busy_since > 0
        if stub.asked_to_close_at is not None:
            if now - stub.asked_to_close_at > _CLOSE_SECONDS:
                stub.kill()
        elif stub.abandoned_at is not None:
            stub.active_at = now if is_busy or pulse is None else stub.active_at
            is_overdue = now - stub.abandoned_at > _LINGER_SECONDS
            if is_overdue and is_busy:
                stub.kill()
            elif is_overdue or now - stub.active_at > _IDLE_SECONDS:
                stub.ask_to_close(now)
        elif not is_stopped:
            stub.active_at = pulse.busy_since if pulse and is_busy else now
        if now - stub.active_at > self._hung_seconds and stub.abandoned_at is None:
            stub.kill()
            return f"hung for more than {self._hung_seconds:g} s (--hung-worker-secs)"
        return None

    def _free_dead_pools(self) -> None:
        """A pool is as large as the largest request that it carried, and Triton would keep it for good."""
        if time.monotonic() < self._reaped_at + _REAPING_SECONDS:
            return
        abandoned = [stub for stub in self._stubs.values() if stub.abandoned_at is not None]
        in_use = {
            stub.abandoned_at
            for stub in abandoned
            if (stub.dead_pool and stub.dead_pool.is_in_use()) or not stub.has_been_dead(_GIVEN_UP_SECONDS)
        }
        for stub in abandoned:
            if stub.dead_pool and stub.abandoned_at not in in_use:
                stub.dead_pool.free_pages()

    def _mapped_by_triton(self) -> str:
        try:
            return Path(f"/proc/{self._triton_pid}/maps").read_text(errors="replace")
        except OSError:
            return ""

    def _of(self, model: str) -> list[Stub]:
        return [stub for stub in self._stubs.values() if stub.model == model]

    def _model_of(self, file: Path) -> str:
        """From REPOSITORY/NAME/VERSION/FILE. Triton keeps a remote model in a folder of another name."""
        is_local = file.is_relative_to(self._repository)
        return file.relative_to(self._repository).parts[0] if is_local else str(file)
