"""A gateway process. Its supervisor writes lines to it: the settings, "open", any "ping"s, then "drain".

It answers each order with a line when that is done, and ends when the supervisor's pipe closes.
"""

from __future__ import annotations

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from amdinfer_server.gateway.kserve import heap
from amdinfer_server.gateway.kserve.http_routes import Caller
from amdinfer_server.gateway.kserve.listener import Listener
from amdinfer_server.gateway.kserve.parts import Parts
from amdinfer_server.gateway.kserve.settings import Settings
from amdinfer_server.gateway.kserve.wire import Wire
from shm.memory import host

_CHORE_SECONDS = 0.1
_WARM_SECONDS = 30


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self._parts = Parts(settings)
        self._grpc: Any = None
        self._trimmed_at = 0.0
        self._services: list[Any] = [
            Listener(
                socket.socket(fileno=number),
                partial(self._serve, name),
                settings.limits,
                settings.http_tls if name == "http" else None,
            )
            for name, number in settings.sockets.items()
        ]
        if settings.grpc_address:
            from amdinfer_server.gateway.kserve.grpc_door import Door

            self._grpc = Door(self._parts, self._grpc_methods)
            self._services.append(self._grpc)

    def open(self) -> None:
        for service in reversed(self._services):
            service.start()
        chores = [self._tidy, self._parts.plane.review, self._parts.express.run]  # Each may wait.
        for chore in chores + ([self._grpc.server.run] if self._grpc else []):
            threading.Thread(target=_repeat, args=(chore,), daemon=True).start()

    def ping(self) -> None:
        """Returns only if the interpreter and the locks that all requests need are free."""
        with self._parts.express.lock:
            for service in self._services:
                service.is_busy()

    def drain(self) -> None:
        self._parts.is_draining = True
        for service in self._services:
            service.close()
        while any(service.is_busy() for service in self._services):
            time.sleep(0.01)

    def _grpc_methods(self, door: Any) -> Any:
        from amdinfer_server.gateway.kserve.grpc_service import GrpcService

        return GrpcService(self._parts, door).methods()

    def _serve(self, service: str, wire: Wire, is_local: bool) -> None:
        Caller(self._parts, wire, is_local, service).serve()

    def _tidy(self) -> None:
        parts = self._parts
        if self._grpc:
            self._grpc.attend()
        parts.express.sweep()
        parts.books.note_queues(parts.plane.models())
        # Memory goes back when large requests have stopped coming, and again when all have.
        moments, cold = (
            (parts.budget.last_used_at, parts.plane.last_used_at),
            time.monotonic() - _WARM_SECONDS,
        )
        if any(self._trimmed_at - _WARM_SECONDS < moment < cold for moment in moments):
            self._trimmed_at = time.monotonic()
            host.pool.trim()
            heap.trim()


def _repeat(chore: Callable[[], None]) -> None:
    try:
        while True:
            chore()
            time.sleep(_CHORE_SECONDS)
    except Exception:  # Requests and limits depend on it, so the supervisor had better start another gateway.
        logging.exception("a chore failed")
        os._exit(1)


def main() -> None:
    # A signal to the whole group of processes is the supervisor's to act on, in the right order.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(format="gateway: %(message)s")
    heap.keep_warm()
    if line := sys.stdin.buffer.readline():
        gateway = Gateway(Settings.from_line(line))
        gc.freeze()  # A full collection would hold up every caller to look through the modules.
        heap.trim()

        def obey(order: str) -> None:
            try:
                getattr(gateway, order)()
            except (OSError, RuntimeError) as error:
                order = str(error)
            os.write(1, f"{order}\n".encode())

        for line in sys.stdin.buffer:
            threading.Thread(target=obey, args=(line.decode().strip(),), daemon=True).start()
    os._exit(0)
