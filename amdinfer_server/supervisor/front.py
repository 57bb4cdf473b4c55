"""Keeps the gateway's processes on the operator's ports, with Triton on private sockets behind them."""

from __future__ import annotations

import contextlib
import logging
import os
import resource
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import amdinfer_server
from amdinfer_server.errors import InvalidRequest, ServerError
from amdinfer_server.gateway.kserve.settings import Settings
from amdinfer_server.supervisor.front_options import WAIVER_FLAG, take_triton_flags
from amdinfer_server.supervisor.network import Service, check_services
from amdinfer_server.supervisor.options import Listener, Options, boolean
from amdinfer_server.supervisor.recovery import Backoff
from amdinfer_server.supervisor.workspace import Workspace
from amdinfer_server.triton.installation import find_triton
from shm.memory.room import available_bytes

_SERVICES = ("http", "grpc", "metrics")
_START_SECONDS = 120
_SILENT_TIMEOUTS = 2
# With -c, Python would put the working directory first on the path, where a user's file could hide a module.
_PROGRAM = (
    "import sys; del sys.path[0]; sys.path.append(sys.argv[1]); "
    "from amdinfer_server.gateway.kserve.process import main; main()"
)

log = logging.getLogger(__name__)


class _Process:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.child = subprocess.Popen(
            [
                sys.executable,
                "-c",
                _PROGRAM,
                str(Path(amdinfer_server.__file__).parents[1]),
                "amdinfer-gateway",
            ],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=list(settings.sockets.values()),
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "GRPC_ENABLE_FORK_SUPPORT": "0"},
            start_new_session=True,
        )
        self.tell(settings.to_line())
        self._looked_at = time.monotonic()
        self._silent_looks = 0

    def tell(self, line: bytes) -> None:
        assert self.child.stdin
        with contextlib.suppress(BrokenPipeError):  # Its silence will say so.
            self.child.stdin.write(line)

    def hear(self, deadline: float, is_cancelled: Callable[[], bool]) -> str:
        """Empty if it has ended or does not answer."""
        while time.monotonic() < deadline and not is_cancelled():
            if (line := self._read_line(50)) not in (None, "ping"):
                return line
        return ""

    def hangs(self) -> bool:
        """It counts looks and not seconds, since a machine that was paused has stopped both of us."""
        if (now := time.monotonic()) < self._looked_at + 1:
            return False
        self._looked_at = now
        if not self._silent_looks or self._read_line(0) is not None:
            self._silent_looks = 0
            self.tell(b"ping\n")
        self._silent_looks += 1
        return self._silent_looks > max(_SILENT_TIMEOUTS * self.settings.limits.request_seconds, 3)

    def _read_line(self, milliseconds: int) -> str | None:
        assert self.child.stdout
        poller = select.poll()
        poller.register(self.child.stdout, select.POLLIN)
        if not poller.poll(milliseconds):
            return None
        return self.child.stdout.readline().decode(errors="replace").strip()

    def end(self) -> None:
        with self.child:
            self.child.kill()


class Front:
    """Making one moves Triton's listeners in `options` to the workspace."""

    def __init__(self, options: Options, workspace: Workspace, is_embedded: bool) -> None:
        self.socket_path = workspace.path / "front.sock"
        self.services = self._plan({name: getattr(options, name) for name in _SERVICES}, options)
        self._options = options
        self._workspace = workspace
        self._is_embedded = is_embedded
        self._taken = take_triton_flags(options.triton_flags, boolean)
        self._locks: list[str] = []
        self._sockets: dict[str, socket.socket] = {}
        self._processes: list[_Process] = []
        self._backoff = Backoff(options.restart_limit)
        self._is_open = False
        self._transition = threading.RLock()
        private = {name: Listener(f"unix:{workspace.path}/{name}", 1) for name in _SERVICES}
        self._triton = {name: Service(name, listener).socket_path or "" for name, listener in private.items()}
        options.http, options.grpc = private["http"], private["grpc"]
        options.metrics = options.metrics and private["metrics"]
        options.triton_flags, options.grpc_tls = self._taken.rest, False

    @classmethod
    def if_wanted(cls, options: Options, workspace: Workspace) -> Front | None:
        is_embedded, front = find_triton(options.triton).is_embedded, options.front
        if front.is_on or (front.is_on is None and is_embedded):
            return cls(options, workspace, is_embedded)
        if front.given:
            raise InvalidRequest(
                f"{front.given[0]} is a flag of the gateway, which is off; add --gateway=true"
            )
        return None

    def prepare(self, locks: list[str]) -> None:
        """Start the processes, to load their code while Triton loads its models."""
        self._locks = locks
        # A connection takes a file in the gateway, and may take a second there and one in Triton.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 6 * self._options.front.limits.connections + 1024
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, wanted)), hard))
        if not self.services:
            return
        self._sockets = {name: each.bind() for name, each in self.services.items() if name != "grpc"}
        count = self._options.front.processes or min(max(len(os.sched_getaffinity(0)) // 4, 1), 4)
        self._processes = [_Process(self._settings(index, count)) for index in range(count)]

    def open(self, is_cancelled: Callable[[], bool]) -> None:
        with self._transition:
            self._open(self._processes, is_cancelled)
            self._is_open = True

    def listen(
        self, http: Listener | None, grpc: Listener | None, start_triton: Callable[[], object]
    ) -> None:
        """Move to other ports. Triton and its models stay as they are."""
        with self._transition:
            before = self.services
            if (services := self._plan({"http": http, "grpc": grpc}, self._options, before)) == before:
                return
            self.drain(lambda: False)
            try:
                self._move_to(services, start_triton)
            except ServerError:
                with contextlib.suppress(ServerError):
                    self._move_to(before, start_triton)
                raise

    def attend(self, is_cancelled: Callable[[], bool]) -> None:
        """Raises ServerError when the gateway cannot be kept alive."""
        if not self._transition.acquire(blocking=False):
            return
        try:
            for index, process in enumerate(self._processes):
                if self._is_open and (status := process.child.poll()) is not None:
                    end = "was killed by signal" if status < 0 else "exited with status"
                    self._restart(index, f"the gateway {end} {abs(status)}", is_cancelled)
                elif self._is_open and process.hangs():
                    self._restart(index, "the gateway has stopped answering", is_cancelled)
        finally:
            self._transition.release()

    def drain(self, is_cancelled: Callable[[], bool]) -> float:
        """Refuse new requests and let the rest finish. Returns what is left of the time for that."""
        deadline = time.monotonic() + self._options.drain_seconds
        with self._transition:
            if self._is_open:
                self._is_open = False
                for process in self._processes:
                    process.tell(b"drain\n")
                for process in self._processes:
                    process.hear(deadline, is_cancelled)
        return max(deadline - time.monotonic(), 0)

    def close(self) -> None:
        with self._transition:
            self._is_open = False
            while self._processes:
                self._processes.pop().end()
            while self._sockets:
                self._sockets.popitem()[1].close()

    def _plan(
        self, listeners: dict[str, Listener | None], options: Options, held: dict[str, Service] | None = None
    ) -> dict[str, Service]:
        services = {name: Service(name, listener) for name, listener in listeners.items() if listener}
        check_services(list(services.values()), may_leave_loopback=True)
        may_leave = options.api_key or options.front.waives_key or options.expose_vulnerable_triton
        for name, service in services.items():
            if name != "metrics" and not may_leave and not service.is_local():
                raise InvalidRequest(
                    f"--{name}-address={service.listener.host} would let anyone on the network run, load and "
                    "unload models. Give an API key (--api-key-file, or AMDINFER_API_KEY), or waive it with "
                    + WAIVER_FLAG
                )
            if service.listener not in [each.listener for each in (held or {}).values()]:
                service.require_free()
        return services

    def _settings(self, index: int, count: int) -> Settings:
        options, taken, limits = self._options, self._taken, self._options.front.limits
        grpc = self.services.get("grpc")
        if grpc and grpc.socket_path and index:  # Only a port can be shared.
            grpc = None
        return Settings(
            limits=replace(
                limits,
                in_flight_bytes=(limits.in_flight_bytes or available_bytes() // 2) // count,
                connections=-(-limits.connections // count),
                queue=-(-options.queue_limit // count),
            ),
            triton=self._triton,
            supervisor=str(self.socket_path),
            pulses=str(self._workspace.pulses),
            locks=self._locks,
            api_key=options.api_key,
            sockets={name: each.fileno() for name, each in self._sockets.items()},
            grpc_address=grpc.bound_address if grpc else "",
            grpc_options={
                **taken.grpc_options,
                "grpc.so_reuseport": int(count > 1 or bool(grpc and grpc.listener.shared)),
            },
            compresses_grpc=taken.compresses_grpc,
            http_tls=options.front.tls,
            grpc_tls=taken.grpc_tls,
            http_body_bytes=taken.http_body_bytes,
            json_nan=options.front.json_nan,
            passes_headers=taken.passes_headers,
            shares_memory_remotely=options.expose_vulnerable_triton or not self._is_embedded,
        )

    def _open(self, processes: list[_Process], is_cancelled: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        for process in processes:
            process.tell(b"open\n")
        for process in processes:
            if (answer := process.hear(deadline, is_cancelled)) != "open":
                raise ServerError(f"the gateway did not start: {answer or 'the log may say why'}")

    def _move_to(self, services: dict[str, Service], start_triton: Callable[[], object]) -> None:
        self.close()
        self.services = services
        self.prepare(self._locks)
        if services:
            start_triton()
        self.open(lambda: False)

    def _restart(self, index: int, cause: str, is_cancelled: Callable[[], bool]) -> None:
        if (delay := self._backoff.next_delay(time.monotonic())) is None:
            raise ServerError(f"{cause}\ngave up after {self._options.restart_limit} restarts in a row")
        log.warning("%s; restarting it", cause)
        self._processes[index].end()
        time.sleep(min(delay, 1))
        process = self._processes[index] = _Process(self._processes[index].settings)
        try:
            self._open([process], is_cancelled)
            self._backoff.started(time.monotonic())
        except ServerError as error:
            log.warning("%s", error)
            process.child.kill()  # The next round tries again.
