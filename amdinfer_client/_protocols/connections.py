"""Keep-alive HTTP connections for any number of threads.

tritonclient's HTTP client is bound to one thread and joins its body, and the general ones copy tensors and
cost more than the rest of a small call. So tensors go between arrays and the socket here, and llhttp parses.
"""

from __future__ import annotations

import select
import socket
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import httptools

from amdinfer_client._protocols.base import garbled
from amdinfer_client._protocols.common import GARBLED, Address, timed_out, unreachable
from shm import forks
from shm.interruptible import start_thread

if TYPE_CHECKING:
    import ssl

    from amdinfer_client._protocols.cooperative import Waiter

_CHUNK_BYTES = 64 << 10
_LONGEST_HEAD = 1 << 20
_SLACK_SECONDS = 0.001
_HTTP2_SETTINGS = b"\4\0\0\0\0\0"
"""A gRPC server's greeting, from its fourth byte."""


class Connections:
    """Opens as many connections as there are callers, and keeps up to `idle_limit` of them."""

    def __init__(self, address: Address, idle_limit: int, tls: ssl.SSLContext | None) -> None:
        self.address = address
        self._idle_limit = idle_limit
        self._tls = tls
        self._idle: list[socket.socket] = []
        forks.watch(self)

    def take(self, timeout: float | None, waiter: Waiter | None = None) -> socket.socket:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return waiter.on_thread(self._connect, timeout) if waiter else self._connect(timeout)
            # An idle connection has something to read only if the server has closed it.
            poller = select.poll()
            poller.register(connection, select.POLLIN)
            if not poller.poll(0):
                return connection
            connection.close()

    def give_back(self, connection: socket.socket) -> None:
        if len(self._idle) < self._idle_limit:
            self._idle.append(connection)
        else:
            connection.close()

    def _connect(self, timeout: float | None) -> socket.socket:
        address, started = self.address, time.monotonic()
        try:
            if address.unix_path:
                with socket.socket(socket.AF_UNIX) as local:
                    local.settimeout(timeout)
                    local.connect(address.unix_path)
                    return local.dup()
            connection = _dial(address.host, address.port, timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not self._tls:
                return connection
            connection.settimeout(timeout and max(started + timeout - time.monotonic(), 0.001))
            return self._tls.wrap_socket(connection, server_hostname=address.host)
        except OSError as error:
            raise unreachable(address.authority, error, may_have_run=False) from error

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    reset_in_child = __del__ = close


def _dial(host: str, port: int, timeout: float | None) -> socket.socket:
    """The resolver takes no timeout and a name may have many addresses, so a thread dials a name."""
    if host == "localhost" or ":" in host or host.replace(".", "").isdecimal():
        return socket.create_connection((host, port), timeout)
    outcome: list[Any] = [TimeoutError("timed out")]

    def dial() -> None:
        try:
            outcome[0] = socket.create_connection((host, port), timeout)
        except OSError as error:
            outcome[0] = error

    thread = threading.Thread(target=dial, name="amdinfer-dial", daemon=True)
    start_thread(thread)
    thread.join(timeout)
    if isinstance(dialled := outcome[0], OSError):
        raise dialled
    return dialled


class Exchange:
    """One request and its response, within one timeout.

    Read the response in a `with` block, where the errors of sockets and of parsing become ours.
    """

    status = 0
    left: int | None = None
    """How much of the body is still in the socket, if the response says."""
    waiter: Waiter | None = None
    _is_sent = _is_complete = _keeps_alive = _is_answered_twice = False

    def __init__(self, pool: Connections, parts: Sequence[bytes | memoryview], timeout: float | None) -> None:
        self.headers: dict[bytes, bytes] = {}
        self._pool = pool
        self._parts = [b"".join(parts)] if sum(map(len, parts)) < _CHUNK_BYTES else parts
        self._body = bytearray()
        self.allow(timeout)

    def allow(self, timeout: float | None) -> None:
        """Start the time limit again."""
        self._timeout, self._started = timeout, time.monotonic()

    def __enter__(self) -> Exchange:
        self._socket = self._pool.take(self._timeout, self.waiter)
        self._parser: Any = httptools.HttpResponseParser(self)
        try:
            self._send()
            self._receive_head()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._parser = None  # It refers back to this object.
        if error is None and self._is_sent and self._is_complete and self._keeps_alive:
            self._pool.give_back(self._socket)
            return
        self._socket.close()
        if isinstance(error, RuntimeError) and not isinstance(error, RecursionError):  # One of ours.
            return
        if isinstance(error, TimeoutError):
            raise timed_out(self._pool.address.authority, self._timeout) from error
        if isinstance(error, (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade)):
            raise unreachable(self._pool.address.authority, error, may_have_run=self._is_sent) from error
        if isinstance(error, GARBLED):
            raise garbled(error) from None

    def read(self, size: int | None = None) -> bytearray:
        """Exactly `size` bytes of the body, or else all the rest."""
        while (size is None or len(self._body) < size) and self._receive():
            pass
        data = self._body[:size]
        del self._body[:size]
        if size is not None and len(data) != size:
            raise ValueError("it is shorter than it says")
        return data

    def readline(self) -> bytearray:
        """Empty at the end of the body."""
        searched = 0
        while (end := self._body.find(b"\n", searched)) < 0:
            searched = len(self._body)
            if not self._receive():
                return self.read()
        return self.read(end + 1)

    def readinto(self, target: memoryview) -> None:
        """Fill `target`, straight from the socket unless the body comes in chunks."""
        while target:
            if self._body or not self.left:
                count = min(len(target), len(self._body) or 1)
                target[:count] = self.read(count)
            else:
                count = self._count(self._timed().recv_into(target[: self.left]))
            target = target[count:]

    def _send(self) -> None:
        try:
            for part in self._parts:
                while (count := self._timed().send(part)) < len(part):
                    part = memoryview(part)[count:]
            self._is_sent = True
        except (BrokenPipeError, ConnectionResetError):
            pass  # The server may have said why before it hung up.

    def _receive_head(self) -> None:
        size = 0
        while not self.status:
            data = self._timed().recv(_CHUNK_BYTES)
            if not size and data[3:9] == _HTTP2_SETTINGS:
                self._is_sent = False
                raise OSError("it does not speak HTTP (is it a gRPC port?)")
            size += len(data)
            if not data or size > _LONGEST_HEAD:
                raise OSError("its answer has no end" if data else "it hung up without an answer")
            self._feed(data)
        if length := self.headers.get(b"content-length"):
            self.left = 0 if self._is_complete else int(length) - len(self._body)

    def _receive(self) -> bool:
        """Add to the body. False at its end."""
        if self._is_complete:
            return False
        data = self._timed().recv(min(self.left or _CHUNK_BYTES, _CHUNK_BYTES))
        if self.left:
            self._count(len(data))
            self._body += data
        elif data:
            self._feed(data)
        elif b"transfer-encoding" in self.headers:
            self._count(0)
        else:
            self._is_complete = True
        return True

    def _feed(self, data: bytes) -> None:
        cause = None
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:  # Ours raise nothing, but signal handlers may.
            cause = error.__context__
        if cause is not None:
            # Within a caller's `except`, Python has put that exception in the place of the handler's.
            raise KeyboardInterrupt if cause is sys.exc_info()[1] else cause
        if self._is_answered_twice:
            raise OSError("it gave two answers to one request")

    def _count(self, received: int) -> int:
        if not received or not self.left:
            raise OSError("it hung up during its answer")
        self.left -= received
        self._is_complete = not self.left
        return received

    def _timed(self) -> socket.socket:
        if self.waiter:
            return self.waiter.socket(self._socket)
        left = None if self._timeout is None else self._started + self._timeout - time.monotonic()
        if left is not None and left <= 0:
            raise TimeoutError
        # Setting it is a system call, and most calls find it nearly right from the last one.
        if left is None or not 0 <= (self._socket.gettimeout() or 0) - left < 2 * _SLACK_SECONDS:
            self._socket.settimeout(left and left + _SLACK_SECONDS)
        return self._socket

    # The parser calls these.

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self.status:
            self._is_answered_twice = True
        elif (status := self._parser.get_status_code()) >= 200:
            self.status, self._keeps_alive = status, self._parser.should_keep_alive()

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        self._is_complete = bool(self.status)
