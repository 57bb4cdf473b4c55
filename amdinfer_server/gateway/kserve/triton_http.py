"""A connection to the private Triton. Each request on it is written here, from checked parts."""

from __future__ import annotations

import select
import socket
from collections.abc import Iterator, Mapping, Sequence
from time import monotonic
from typing import Any

import httptools

from amdinfer_server.gateway.kserve.budget import Charge
from amdinfer_server.gateway.kserve.faults import CallerLeft, not_serving
from amdinfer_server.gateway.kserve.replies import Reply

_READ_BYTES = 1 << 16
_ORPHAN_SECONDS = 60
"""Triton keeps the request of a caller that has left, so that stays on the budget, for this long at most."""


class TritonLost(CallerLeft):
    """It died with the request in hand. The caller's connection is cut too, as Triton's own would be."""


class Response:
    """Its `on_` methods are llhttp's callbacks."""

    def __init__(self) -> None:
        self.headers: dict[bytes, bytes] = {}
        self.status = 0
        self.has_ended = False
        self.body: Any = bytearray()
        self.parser = httptools.HttpResponseParser(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.status = self.parser.get_status_code()

    def on_body(self, part: bytes) -> None:
        self.body += part

    def on_message_complete(self) -> None:
        self.has_ended = True

    @property
    def is_stream(self) -> bool:
        return b"content-length" not in self.headers

    @property
    def lines(self) -> bytes:
        kind = self.headers.get(b"content-type")
        return b"Content-Type: %b\r\n" % kind if kind else b""

    def as_reply(self) -> Reply:
        return Reply(self.status, self.lines, (self.body,), len(self.body))


class TritonHttp:
    """For one thread, which serves the `caller`."""

    def __init__(self, path: str, caller: socket.socket) -> None:
        self._path = path
        self._caller = caller
        self._socket: socket.socket | None = None
        self._give_up_at: float | None = None

    def call(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        parts: Sequence[Any] = (),
        charge: Charge | None = None,
    ) -> Response:
        """If it `is_stream`, its body is still to come from `events`."""
        size = sum(map(len, parts))
        # With a form's content type, or none, Triton would parse the body on its stack.
        lines = {**headers, "content-type": "application/octet-stream", "content-length": size}
        text = "".join(f"{name}: {value}\r\n" for name, value in lines.items())
        head = f"{method} {path} HTTP/1.1\r\nHost: triton\r\n{text}\r\n".encode("latin-1")
        try:
            self._send([b"".join([head, *parts])] if size <= _READ_BYTES else [head, *parts])
            return self._read_response(charge)
        except BaseException:
            self.close()
            raise

    def events(self, response: Response) -> Iterator[bytes]:
        try:
            while True:
                if piece := bytes(response.body):
                    response.body.clear()
                    yield piece
                if response.has_ended:
                    return
                response.parser.feed_data(self._receive(patience=0))
        finally:
            if not response.has_ended:
                self.close()

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def _send(self, parts: Sequence[Any]) -> None:
        """Triton takes no request that it has not read whole."""
        for is_new in (self._socket is None, True):
            try:
                if is_new:
                    self._connect()
                assert self._socket
                for part in parts:
                    self._socket.sendall(part)
                return
            except OSError:
                self.close()
                if is_new:
                    raise not_serving() from None

    def _connect(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(self._path)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        if self._give_up_at is None:
            self._poller.register(self._caller, select.POLLRDHUP)

    def _receive(self, patience: float) -> bytes:
        assert self._socket
        while True:
            if self._give_up_at is None:
                ready = self._poller.poll()
            elif not (ready := self._poller.poll(max(self._give_up_at + patience - monotonic(), 0) * 1000)):
                raise CallerLeft
            if self._caller.fileno() in dict(ready):
                self._poller.unregister(self._caller)
                self._give_up_at = monotonic()
                continue
            try:
                data = self._socket.recv(_READ_BYTES)
            except OSError:
                data = b""
            if not data:
                raise TritonLost
            return data

    def _read_response(self, charge: Charge | None) -> Response:
        response = Response()
        while not response.status:
            response.parser.feed_data(self._receive(_ORPHAN_SECONDS))
        if not (response.has_ended or response.is_stream):
            assert self._socket
            size, done = int(response.headers[b"content-length"]), len(response.body)
            if charge:
                charge.add(size, must=True)
            whole = memoryview(bytearray(size))
            whole[:done] = response.body
            while done < size:
                if not (count := self._socket.recv_into(whole[done:], 0, socket.MSG_WAITALL)):
                    raise TritonLost
                done += count
            response.body = whole.obj
        if not response.is_stream:
            del response.parser  # It holds the response, and a cycle would hold the body.
        return response
