"""The caller's end of a lane: a Unix socket on which a worker answers frames in the order that they came."""

from __future__ import annotations

import contextlib
import select
import socket
import struct
import time

from shm import forks
from shm.link import owner
from shm.link.spin import Spinner
from shm.protocol.frames import SIZES

_TIMEVAL = struct.Struct("ll")
_READ_BYTES = 1 << 16
_NO_WAIT = int(socket.MSG_DONTWAIT)
_SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_sizes = SIZES.unpack_from


class LaneClosed(Exception):
    """The worker has gone. If `send` raises it, the worker did not get the frame."""


class Lane:
    """For one thread at a time. Timeouts raise TimeoutError, after which the lane must be abandoned."""

    def __init__(self, connection: socket.socket, instance: int) -> None:
        connection.setblocking(True)
        self.instance = instance
        self._connection = connection
        self._timeout: float | None = None
        self._unread = bytearray()
        self._spinner = Spinner()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        forks.watch(self)

    def send(self, frame: bytes, timeout: float | None) -> None:
        try:
            try:
                sent = self._connection.send(frame, _SEND_FLAGS)
            except BlockingIOError:
                sent = 0
            if sent < len(frame):
                self._send_rest(memoryview(frame)[sent:], timeout)
        except TimeoutError:
            raise
        except OSError as error:
            raise LaneClosed from error

    def receive(self, timeout: float | None, spin: bool = True) -> bytearray:
        """The next reply."""
        unread = self._unread
        while True:
            if len(unread) >= SIZES.size:
                size = _sizes(unread)[0]
                if size == len(unread):
                    self._unread = bytearray()
                    return unread
                if size < len(unread):
                    frame = unread[:size]
                    del unread[:size]
                    return frame
            if timeout != self._timeout:
                self._set_timeout(timeout)
            if self._spinner.resting:
                self._spinner.resting -= 1
            elif spin:
                self._spinner.wait(self._readable.poll)
            try:
                data = self._connection.recv(_READ_BYTES)
            except BlockingIOError:
                raise TimeoutError from None
            except OSError as error:
                raise LaneClosed from error
            if not data:
                raise LaneClosed
            unread += data

    def has_reply(self) -> bool:
        """Whether a reply, or the end of the lane, has begun to arrive."""
        return bool(self._unread or self._readable.poll(0))

    def abandon(self, held: object) -> None:
        """Close a lane with frames unanswered. `held` stays alive until the worker can no longer touch it."""
        try:
            self._connection.shutdown(socket.SHUT_WR)
        except OSError:
            self.close()
        else:
            owner.current().hold_until_hangup(socket.socket(fileno=self._connection.detach()), held)

    def close(self) -> None:
        self._connection.close()

    reset_in_child = __del__ = close

    def _set_timeout(self, timeout: float | None) -> None:
        # The kernel's own timeout saves the call to `poll` that Python's would make before each read.
        microseconds = 0 if timeout is None else max(round(min(timeout, 1e9) * 1e6), 1)
        with contextlib.suppress(OSError):
            value = _TIMEVAL.pack(*divmod(microseconds, 1_000_000))
            self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, value)
        self._timeout = timeout

    def _send_rest(self, rest: memoryview, timeout: float | None) -> None:
        """Go on reading meanwhile: a worker whose replies are not taken stops reading too."""
        deadline = None if timeout is None else time.monotonic() + timeout
        poller = select.poll()
        poller.register(self._connection, select.POLLIN | select.POLLOUT)
        while rest:
            wait = None if deadline is None else min(max(deadline - time.monotonic(), 0), 1e6) * 1000
            if not poller.poll(wait):
                raise TimeoutError
            with contextlib.suppress(BlockingIOError):
                self._unread += self._connection.recv(_READ_BYTES, _NO_WAIT)
            with contextlib.suppress(BlockingIOError):
                rest = rest[self._connection.send(rest, _SEND_FLAGS) :]
