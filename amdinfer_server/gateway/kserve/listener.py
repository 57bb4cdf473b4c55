"""Accepts HTTP connections, gives each a thread, and ends those that are slow, idle or too many."""

from __future__ import annotations

import contextlib
import ipaddress
import select
import socket
import threading
import time
from collections.abc import Callable
from math import inf

from amdinfer_server.gateway.kserve.faults import BUSY, CallerLeft, Fault
from amdinfer_server.gateway.kserve.replies import refusal
from amdinfer_server.gateway.kserve.settings import Limits, Tls
from amdinfer_server.gateway.kserve.wire import Wire

_TICK_SECONDS = 0.25
_EVICT_AFTER_SECONDS = 1
Serve = Callable[[Wire, bool], None]
"""Answers a connection's requests, knowing whether it comes from this machine."""


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host.partition("%")[0])
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Listener:
    def __init__(
        self, listening: socket.socket, serve: Serve, limits: Limits, tls: Tls | None = None
    ) -> None:
        self._listening = listening
        self._serve = serve
        self._limits = limits
        self._context = tls and tls.context()
        self._wires: set[Wire] = set()
        self._lock = threading.Lock()
        """Keeps a socket from being cut once its number may belong to another."""
        self._is_closing = False

    def start(self) -> None:
        self._listening.setblocking(False)  # Another process may take the connection that woke us.
        self._listening.listen(socket.SOMAXCONN)
        threading.Thread(target=self._attend, daemon=True).start()

    def close(self) -> None:
        """Refuse new connections, for all the processes that share the socket."""
        self._is_closing = True
        with contextlib.suppress(OSError):
            self._listening.shutdown(socket.SHUT_RD)

    def is_busy(self) -> bool:
        with self._lock:
            return any(wire.waiting_since == inf for wire in self._wires)

    def _attend(self) -> None:
        poller, next_tick = select.poll(), 0.0
        poller.register(self._listening, select.POLLIN)
        while True:
            if self._is_closing:
                time.sleep(_TICK_SECONDS)
            elif poller.poll(_TICK_SECONDS * 1000):
                self._accept()
            if (now := time.monotonic()) > next_tick:
                next_tick = now + _TICK_SECONDS
                with self._lock:
                    for wire in self._wires:
                        if wire.deadline < now:
                            wire.cut()

    def _accept(self) -> None:
        try:
            connection, peer = self._listening.accept()
        except BlockingIOError:
            return
        except OSError:  # Out of descriptors, or closed: the listener stays readable.
            time.sleep(0.01)
            return
        wire = Wire(connection, self._limits)
        try:
            if len(self._wires) >= self._limits.connections and not self._evict():
                self._turn_away(connection)
                return
            is_local = connection.family == socket.AF_UNIX or is_loopback(peer[0])
            with self._lock:
                self._wires.add(wire)
            threading.Thread(target=self._run, args=(wire, is_local), daemon=True).start()
        except (OSError, RuntimeError):  # The last: no room for a thread.
            self._drop(wire)

    def _evict(self) -> bool:
        """Connections that send no request must not shut out those that would."""
        with self._lock:
            wire = min(self._wires, key=lambda wire: wire.waiting_since, default=None)
            if wire is None or wire.waiting_since > time.monotonic() - _EVICT_AFTER_SECONDS:
                return wire is None
            wire.cut()
            self._wires.remove(wire)
        return True

    def _turn_away(self, connection: socket.socket) -> None:
        with connection:
            if not self._context:
                limit = self._limits.connections
                reply = refusal(Fault(BUSY, f"the server has its {limit:,} connections (--max-connections)"))
                connection.setblocking(False)
                connection.send(reply.head(b"Connection: close\r\n") + reply.parts[0])
                connection.recv(1 << 16)

    def _run(self, wire: Wire, is_local: bool) -> None:
        try:
            if wire.socket.family != socket.AF_UNIX:
                wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._context:
                with self._lock:
                    wire.secure(self._context)
                wire.socket.do_handshake()  # type: ignore[attr-defined]
            self._serve(wire, is_local)
        except (CallerLeft, OSError):
            pass
        finally:
            self._drop(wire)

    def _drop(self, wire: Wire) -> None:
        with self._lock:
            self._wires.discard(wire)
            wire.socket.close()
