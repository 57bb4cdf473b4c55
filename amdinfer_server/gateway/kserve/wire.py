"""One HTTP/1.1 connection from a caller. llhttp reads each head; a body goes where its reader wants it.

The socket blocks with no timeout of its own, which would cost a system call for each read. It has a
`deadline` instead, past which the listener's thread shuts it down.
"""

from __future__ import annotations

import contextlib
import select
import socket
import ssl
import zlib
from collections.abc import Iterator, Sequence
from math import inf
from time import monotonic
from typing import Any

import httptools

from amdinfer_server.gateway.kserve.budget import Charge
from amdinfer_server.gateway.kserve.faults import LONG_HEADERS, TOO_LARGE, CallerLeft, Fault, malformed
from amdinfer_server.gateway.kserve.settings import MAX_HEADER_BYTES, MIB, SLOW_STEPS, Limits

_READ_BYTES = 1 << 16
_LINGER_SECONDS = 2
_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS
_WHOLE, _MORE = int(socket.MSG_WAITALL), int(socket.MSG_MORE)


class Head:
    """A request's line and headers. Its `on_` methods are llhttp's callbacks."""

    route: Any = None
    """What the routes have made of it, since a caller often sends one head again and again."""

    def __init__(self) -> None:
        self.headers: dict[str, str] = {}
        self.target = b""
        self.is_whole = self.has_ended = self.is_followed = False
        self.chunks = bytearray()
        self.parser = httptools.HttpRequestParser(self)

    def on_message_begin(self) -> None:
        self.is_followed = self.has_ended

    def on_url(self, part: bytes) -> None:
        if not self.is_whole:
            self.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.is_whole:
            key, text = name.decode("latin-1").lower(), value.decode("latin-1").strip(" \t")
            self.headers[key] = f"{self.headers[key]}, {text}" if key in self.headers else text

    def on_headers_complete(self) -> None:
        if not self.is_whole:
            self.is_whole = True
            self.method = self.parser.get_method().decode()
            self.keeps_alive = self.parser.should_keep_alive()
            self.is_old = self.parser.get_http_version() != "1.1"
            self.is_chunked = "transfer-encoding" in self.headers
            self.length = int(self.headers.get("content-length", 0))

    def on_body(self, part: bytes) -> None:
        if not self.has_ended:
            self.chunks += part

    def on_message_complete(self) -> None:
        self.has_ended = True

    def feed(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade:  # We decline by answering in HTTP/1.1.
            if self.is_chunked:
                raise malformed("a request that asks for an upgrade needs a Content-Length") from None
        except httptools.HttpParserError as error:
            raise malformed(f"the request is not HTTP/1.1: {error}") from None


class InMemory:
    """A body that had to be decoded first."""

    def __init__(self, data: bytearray) -> None:
        self._rest = memoryview(data)
        self.left = len(data)

    def read(self, nbytes: int) -> bytearray:
        self.read_into(memoryview(data := bytearray(nbytes)))
        return data

    def read_into(self, target: memoryview) -> None:
        target[:], self._rest = self._rest[: len(target)], self._rest[len(target) :]
        self.left -= len(target)


class Wire:
    """Raises CallerLeft or OSError when the caller has gone or was too slow."""

    def __init__(self, connection: socket.socket, limits: Limits) -> None:
        self.socket = connection
        self.left = 0
        """How much of the request's body is still unread, or -1 if that is not known."""
        self.waiting_since = monotonic()
        """Infinite while it has a request in hand."""
        self.deadline = self.waiting_since + limits.request_seconds
        self._limits = limits
        self._is_plain = True
        self._unread = b""
        self._start = 0
        self._end_by = inf
        self._last: tuple[bytes, Head] | None = None
        self._owes_continue = False

    def secure(self, context: ssl.SSLContext) -> None:
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self._is_plain = False

    def read_head(self) -> Head:
        self.left = -1
        self.await_request()
        data = self._unread[self._start :] or self._receive()
        if self._last and data.startswith(self._last[0]):
            end, head = len(self._last[0]), self._last[1]
        else:
            data, end, head = self._parse_head(data)
            self._last = None if head.is_chunked else (data[:end], head)
        self._unread, self._start = data, end
        self.left = -1 if head.is_chunked else head.length
        self._owes_continue = "expect" in head.headers and not head.is_old
        self.hold_request()
        self._end_by = 0
        return head

    def await_request(self) -> None:
        self.waiting_since = now = monotonic()
        self.deadline = now + self._limits.idle_seconds

    def hold_request(self, is_whole: bool = True) -> None:
        self.waiting_since = inf
        self.deadline = inf if is_whole else monotonic() + self._limits.request_seconds

    def plain_head(self) -> bytes:
        """The latest request's, if the socket can be read as it is, and stands right after that request."""
        is_clear = self._is_plain and self._start == len(self._unread)
        return self._last[0] if is_clear and self._last else b""

    def put_back(self, data: bytes) -> None:
        self._unread, self._start = data, 0

    def body(self, head: Head, charge: Charge, limit: int) -> Wire | InMemory:
        if head.length > limit:
            raise _too_long(limit)
        encoding = head.headers.get("content-encoding", "").lower()
        if encoding not in ("", "identity", "gzip", "deflate"):
            raise malformed("Content-Encoding must be gzip, deflate or identity")
        is_packed = encoding in ("gzip", "deflate")
        if not (head.is_chunked or is_packed):
            return self
        pieces = self._chunks(head, limit) if head.is_chunked else self._pieces()
        whole = bytearray()
        for piece in _inflated(pieces, min(limit, self._limits.inflated_bytes)) if is_packed else pieces:
            charge.add(len(piece))
            whole += piece
        return InMemory(whole)

    def read(self, nbytes: int) -> bytes | bytearray:
        start = self._start
        if start + nbytes <= len(self._unread):
            self._start += nbytes
            self.left -= nbytes
            return self._unread[start : start + nbytes]
        self.read_into(memoryview(data := bytearray(nbytes)))
        return data

    def read_into(self, target: memoryview) -> None:
        ready = self._unread[self._start : self._start + len(target)]
        target[: len(ready)], done = ready, len(ready)
        self._start += done
        self._invite()
        while done < len(target):
            self._allow_step()
            step_end = min(done + MIB, len(target))
            while done < step_end:
                count = self.socket.recv_into(target[done:step_end], 0, _WHOLE if self._is_plain else 0)
                if not count:
                    raise CallerLeft
                done += count
        self.left -= done
        self.deadline = inf

    def skip_body(self) -> bool:
        """Whether the connection is fit for another request."""
        if 0 < self.left <= _READ_BYTES and not self._owes_continue:
            self.read(self.left)
        return not self.left

    def send(self, head: bytes, parts: Sequence[Any] = (), size: int = 0) -> None:
        if size <= _READ_BYTES:
            self.deadline = monotonic() + self._limits.request_seconds
            self.socket.sendall(b"".join([head, *parts]))
        else:
            self._end_by = 0
            self._allow_step()
            self.socket.sendall(head, _MORE if self._is_plain else 0)
            for view in [memoryview(part) for part in parts]:
                for start in range(0, len(view), MIB):
                    self._allow_step()
                    piece = view[start : start + MIB]
                    size -= len(piece)
                    self.socket.sendall(piece, _MORE if size and self._is_plain else 0)
        self.deadline = inf

    def has_left(self) -> bool:
        poller = select.poll()
        poller.register(self.socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def linger(self) -> None:
        """Closing over unread bytes resets the connection, and the caller could lose our answer."""
        self.waiting_since, self.deadline = 0, monotonic() + _LINGER_SECONDS
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_WR)
            while socket.socket.recv(self.socket, MIB) and monotonic() < self.deadline:
                pass

    def cut(self) -> None:
        """From any thread. It goes under TLS, which is not safe for threads."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def _receive(self) -> bytes:
        if not (data := self.socket.recv(_READ_BYTES)):
            raise CallerLeft
        return data

    def _parse_head(self, data: bytes) -> tuple[bytes, int, Head]:
        self.deadline = monotonic() + self._limits.request_seconds
        head, fed = Head(), 0
        while not head.is_whole:
            if fed == len(data):
                data += self._receive()
            found = data.find(b"\r\n\r\n", max(fed - 3, 0))
            end = len(data) if found < 0 else found + 4
            if end > MAX_HEADER_BYTES:
                raise Fault(LONG_HEADERS, f"a request's headers may hold {MAX_HEADER_BYTES:,} bytes")
            head.feed(data[fed:end])
            fed = end
        if found < 0 or head.chunks or head.is_followed:
            raise malformed("the request is not HTTP/1.1: each line of its head must end in CR LF")
        if head.is_chunked and head.headers["transfer-encoding"].lower() != "chunked":
            raise malformed("the only Transfer-Encoding is chunked; compress with Content-Encoding")
        return data, fed, head

    def _invite(self) -> None:
        if self._owes_continue:
            self._owes_continue = False
            self.send(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _allow_step(self) -> None:
        now, seconds = monotonic(), self._limits.request_seconds
        self._end_by = self._end_by or now + SLOW_STEPS * seconds
        self.deadline = min(now + seconds, self._end_by)

    def _pieces(self) -> Iterator[bytes | bytearray]:
        while self.left:
            yield self.read(min(self.left, MIB))

    def _chunks(self, head: Head, limit: int) -> Iterator[bytes | bytearray]:
        data, self._unread, self._start = self._unread[self._start :], b"", 0
        total = overhead = 0
        self._invite()
        self._allow_step()
        while not head.has_ended:
            head.feed(data := data or self._receive())
            piece, head.chunks = head.chunks, bytearray()
            overhead = 0 if piece else overhead + len(data)
            if (total + len(piece)) // MIB > total // MIB:
                self._allow_step()
            if (total := total + len(piece)) > limit:
                raise _too_long(limit)
            if overhead > MAX_HEADER_BYTES:
                raise Fault(LONG_HEADERS, f"a request's trailers may hold {MAX_HEADER_BYTES:,} bytes")
            data = b""
            yield piece
        # llhttp has swallowed the start of a request that came too soon, so the connection ends here.
        self.left, self.deadline = -head.is_followed, inf


def _too_long(limit: int) -> Fault:
    return Fault(TOO_LARGE, f"this request's body may hold {limit:,} bytes (--max-body-mb); split it")


def _inflated(pieces: Iterator[bytes | bytearray], limit: int) -> Iterator[bytes]:
    inflater, total = zlib.decompressobj(_ZLIB_OR_GZIP), 0
    try:
        for piece in pieces:
            while not inflater.eof and (plain := inflater.decompress(piece, MIB)):
                if (total := total + len(plain)) > limit:
                    raise Fault(
                        TOO_LARGE,
                        f"a body may hold {limit:,} bytes once it is decompressed (--max-inflated-mb)",
                    )
                piece = inflater.unconsumed_tail
                yield plain
    except zlib.error as error:
        raise malformed(f"the body is not what its Content-Encoding says: {error}") from None
    if not inflater.eof:
        raise malformed("the compressed body is cut short")
