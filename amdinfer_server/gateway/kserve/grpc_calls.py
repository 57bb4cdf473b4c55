"""gRPC's server and its calls, on the extension objects under `grpc.server`.

That spends four events and two changes of thread on each call, which alone take as long as all of Triton.
"""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any

import grpc
from grpc._cython import cygrpc

from amdinfer_server.gateway.kserve.budget import Charge
from amdinfer_server.gateway.kserve.settings import Tls

_GZIP = (("grpc-internal-encoding-request", "gzip"),)


class Call:
    """Whoever has it must `finish` it once, even if its caller has left."""

    deadline = reading_since = inf
    """For the message that is arriving or leaving."""
    compresses = is_small = False
    _has_left = _has_begun = False

    def __init__(self, event: Any, charge: Charge, under_way: set[Call]) -> None:
        self.charge = charge
        self.started = monotonic()
        self.cancel, self.peer = event.call.cancel, event.call.peer
        self._start = event.call.start_server_batch
        self._watches = [cygrpc.ReceiveCloseOnServerOperation(0)]
        """Only one thread may start it."""
        self._on_leaving: list[Callable[[], object]] = []
        self._under_way = under_way
        under_way.add(self)

    def receive(self, seconds: float, then: Callable[[bytes | None], object]) -> None:
        """`then` runs on the server's thread, and gets None if there are no more messages."""
        self.reading_since = now = monotonic()
        self.deadline = now + seconds
        self._start((cygrpc.ReceiveMessageOperation(0),), partial(self._received, then))

    def read(self) -> bytes | None:
        arrival: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.receive(inf, arrival.put)
        return arrival.get()

    def write(self, message: bytes) -> bool:
        """Waits until the caller has taken it, and returns whether it has."""
        sent: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._start(self._sending(message), sent.put)
        return sent.get().success

    def finish(self, message: bytes | None, code: int = 0, details: bytes = b"") -> None:
        operations = self._sending(message)
        operations.append(cygrpc.SendStatusFromServerOperation(None, code, details, 0))
        self._start(operations + self._take_watch(), self._finished)

    def on_leaving(self, callback: Callable[[], object]) -> None:
        """It may run twice, and after `finish`. A call is watched only once it is some moments old."""
        self._on_leaving.append(callback)
        if self._has_left:
            callback()

    def has_left(self) -> bool:
        return self._has_left

    def watch(self) -> None:
        """A quick call is spared this event."""
        if watch := self._take_watch():
            self._start(watch, self._closed)

    def _take_watch(self) -> list[Any]:
        try:
            return [self._watches.pop()]
        except IndexError:
            return []

    def _sending(self, message: bytes | None) -> list[Any]:
        operations = []
        if not self._has_begun:
            self._has_begun = True
            operations.append(cygrpc.SendInitialMetadataOperation(_GZIP if self.compresses else None, 0))
        if message is not None:
            operations.append(cygrpc.SendMessageOperation(message, 0))
        return operations

    def _received(self, then: Callable[[bytes | None], object], event: Any) -> None:
        self.deadline = self.reading_since = inf
        then(event.batch_operations[0].message())

    def _closed(self, _: Any) -> None:
        self._has_left = True
        while self._on_leaving:
            self._on_leaving.pop()()

    def _finished(self, _: Any) -> None:
        self.charge.release()
        self._on_leaving.clear()
        self._under_way.discard(self)


class Server:
    def __init__(self, options: Mapping[str, int], accept: Callable[[Any], None]) -> None:
        """`accept` gets the event of each new call, on the server's thread."""
        self._accept = accept
        self._events = cygrpc.CompletionQueue()
        self._server = cygrpc.Server(tuple(options.items()), False)
        self._server.register_completion_queue(self._events)

    def start(self, address: str, tls: Tls | None) -> None:
        if not self._server.add_http2_port(address.encode(), tls and _credentials(tls)._credentials):
            raise RuntimeError(f"gRPC cannot listen on {address}")
        self._server.start()
        self._server.request_call(self._events, self._events, self._arrived)

    def run(self) -> None:
        while True:
            event = self._events.poll()
            event.tag(event)
            del event  # It may hold a large message.

    def close(self) -> None:
        """Refuse new calls, and let the others go on."""
        self._server.shutdown(self._events, lambda _: None)

    def _arrived(self, event: Any) -> None:
        with contextlib.suppress(ValueError):  # It is closing.
            self._server.request_call(self._events, self._events, self._arrived)
        if event.success:
            self._accept(event)


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    pair = Path(tls.key).read_bytes(), Path(tls.certificate).read_bytes()
    authority = Path(tls.authority).read_bytes() if tls.authority else None
    return grpc.ssl_server_credentials([pair], authority, require_client_auth=bool(authority))
