"""The caller's end of a lane: a Unix socket on which a worker answers frames in the order that they came."""

from __future__ import annotations

import contextlib
import select
import socket
from time import monotonic

from shm import forks
from shm.link import owner
from shm.link.spin import Spinner
from shm.protocol.frames import SIZES

_READ_BYTES = 1 << 16
_NO_WAIT = int(socket.MSG_DONTWAIT)
_SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_sizes = SIZES.unpack_from


class LaneClosed(Exception):
    """The worker has gone. If `send` raises it, the worker did not get the frame."""


class Lane:
    """For one thread at a time. Past `end`, a time on the monotonic clock, its calls raise TimeoutError."""

    def __init__(self, connection: socket.socket, instance: int) -> None:
        connection.setblocking(True)
        self.instance = instance
        self._connection = connection
        self._unread = bytearray()
        self._spinner = Spinner()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        forks.watch(self)

    def send(self, frame: bytes, end: float) -> None:
        try:
            try:
                sent = self._connection.send(frame, _SEND_FLAGS)
            except BlockingIOError:
                sent = 0
            if sent < len(frame):
                self._send_rest(memoryview(frame)[sent:], end)
        except TimeoutError:
            raise
        except OSError as error:
            raise LaneClosed from error

    def receive(self, end: float, spin: bool = True) -> bytearray:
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
            if self._spinner.resting:
                self._spinner.resting -= 1
                _wait(self._readable, end)
            elif not (spin and self._spinner.wait(self._readable.poll)):
                _wait(self._readable, end)
            try:
                data = self._connection.recv(_READ_BYTES)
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

    def _send_rest(self, rest: memoryview, end: float) -> None:
        """Go on reading meanwhile: a worker whose replies are not taken stops reading too."""
        poller = select.poll()
        poller.register(self._connection, select.POLLIN | select.POLLOUT)
        while rest:
            _wait(poller, end)
            with contextlib.suppress(BlockingIOError):
                self._unread += self._connection.recv(_READ_BYTES, _NO_WAIT)
            with contextlib.suppress(BlockingIOError):
                rest = rest[self._connection.send(rest, _SEND_FLAGS) :]


def _wait(poller: select.poll, end: float) -> None:
    """Unlike the kernel's timeout on a socket, `poll` does not start again after each signal."""
    while not poller.poll(min(max(end - monotonic(), 0), 1e6) * 1000):
        if monotonic() >= end:
            raise TimeoutError
