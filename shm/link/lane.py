"""The caller's end of a lane: a Unix socket on which a worker answers frames in the order that they came."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct
from collections import deque
from collections.abc import Callable
from threading import get_ident, main_thread
from time import monotonic
from typing import Any

from shm import forks
from shm.link import mailbox, owner
from shm.link.mailbox import ANSWERED, ASKED, FRAME_BYTES, LISTENING, REPLY, REQUEST, RING, Mailbox
from shm.link.spin import Spinner
from shm.protocol.frames import SIZES

_READ_BYTES = 1 << 16
_CALLS_BEFORE_MAILBOX = 32
_DOZE_SECONDS = 0.01
"""A thread waits this long in `read` before it polls: each call that gives the interpreter up costs a crowd
of threads a switch. The main thread does not, since every signal would start that wait again."""
_NO_WAIT = int(socket.MSG_DONTWAIT)
_SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_sizes = SIZES.unpack_from

UntilReady = Callable[[int, bool], object]
"""Another way to wait until a file can be read or, if the flag is set, written."""


class LaneClosed(Exception):
    """The worker has gone. If `send` raises it, the worker did not get the frame."""


class NotTaken(LaneClosed):
    """It went before it had read the frame."""


class Lane:
    """For one thread at a time. Past `end`, a time on the monotonic clock, its calls raise TimeoutError."""

    def __init__(self, connection: socket.socket, instance: int, offers_mailbox: bool = False) -> None:
        connection.setblocking(True)
        doze = struct.pack("ll", 0, int(_DOZE_SECONDS * 1e6))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, doze)
        self.instance = instance
        self._connection = connection
        self.owed: deque[object] = deque()
        """For each frame that is unanswered, the memory that the worker may use."""
        self._unread = bytearray()
        self.spinner = Spinner()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self.mailbox: Mailbox | None = None
        self._until_mailbox = _CALLS_BEFORE_MAILBOX if offers_mailbox else -1
        forks.watch(self)

    def call_by_mailbox(self, frame: bytes, end: float, held: object) -> bytearray | None:
        """The reply, or None if the frame is to take the socket. Nothing else may be owed."""
        box = self.mailbox
        if self.spinner.resting or (size := len(frame)) > FRAME_BYTES:
            return None
        if box is None:
            self._until_mailbox -= 1
            if not self._until_mailbox:
                self._ask_for_mailbox(end)
            return None
        cells = box.cells
        if not cells[LISTENING]:
            return None
        self.owed.append(held)
        box.pages[REQUEST : REQUEST + size] = frame
        cells[ASKED] = size
        if size := self.spinner.watch(cells, ANSWERED, self._readable.poll):
            self.owed.popleft()
        else:
            rung = self._ring(cells, end)
            if not (size := cells[ANSWERED]):
                return rung
            if rung != RING:  # The worker closed the lane after its answer. The next send is to find that.
                self._connection.shutdown(socket.SHUT_RDWR)
        cells[ANSWERED] = 0
        return bytearray(box.view[REPLY : REPLY + size])

    def send(
        self, frame: bytes, end: float, held: object = None, until_ready: UntilReady | None = None
    ) -> None:
        self.owed.append(held)
        try:
            try:
                sent = self._connection.send(frame, _SEND_FLAGS)
            except BlockingIOError:
                sent = 0
            if sent < len(frame):
                self._send_rest(memoryview(frame)[sent:], end, until_ready)
        except TimeoutError:
            raise
        except OSError as error:
            raise LaneClosed from error

    def send_all(self, frames: list[bytes], end: float, held: list[object]) -> None:
        """In one write. If that is cut short, LaneClosed does not prove that the worker got none."""
        self.owed.extend(held[:-1])
        self.send(b"".join(frames), end, held[-1])

    def receive(self, end: float, spin: bool = True) -> bytearray:
        """The next reply."""
        unread, may_doze = self._unread, get_ident() != main_thread().ident
        while True:
            if len(unread) >= SIZES.size:
                size = _sizes(unread)[0]
                if size == len(unread):
                    self._unread = bytearray()
                    self.owed.popleft()
                    return unread
                if size < len(unread):
                    frame = unread[:size]
                    del unread[:size]
                    self.owed.popleft()
                    return frame
            if self.spinner.resting:
                self.spinner.resting -= 1
                is_ready = False
            else:
                is_ready = spin and self.spinner.wait(self._readable.poll)
            if not (is_ready or (may_doze and end - monotonic() > 2 * _DOZE_SECONDS)):
                _wait(self._readable, end)
            try:
                data = os.read(self._connection.fileno(), _READ_BYTES)
            except BlockingIOError:
                may_doze = False
                continue
            except OSError as error:
                raise LaneClosed from error
            if not data:
                raise LaneClosed
            unread += data

    def receive_when(self, until_ready: UntilReady) -> bytearray:
        """The reply to the one frame that is owed."""
        while True:
            until_ready(self.fileno(), False)
            if replies := self.arrived():
                return replies[0]

    def fileno(self) -> int:
        return self._connection.fileno()

    def arrived(self) -> list[bytearray]:
        """The replies that have come whole. Never waits, and raises LaneClosed only if there is none."""
        unread, replies = self._unread, []
        try:
            unread += (data := self._connection.recv(_READ_BYTES, _NO_WAIT))
            ended = not data
        except OSError as error:
            ended = not isinstance(error, BlockingIOError)
        while self.owed and len(unread) >= SIZES.size and (size := _sizes(unread)[0]) <= len(unread):
            replies.append(unread[:size])
            del unread[:size]
            self.owed.popleft()
        if ended and not replies:
            raise LaneClosed
        return replies

    @property
    def has_unread(self) -> bool:
        """A long `send` takes replies in, and polling does not show those."""
        return bool(self._unread)

    def abandon(self, held: object = None) -> None:
        """Close the lane. `held`, and what is owed, stay alive until the worker can no longer touch them."""
        try:
            self._connection.shutdown(socket.SHUT_WR)
        except OSError:
            self._connection.close()
        else:
            kept, self.owed = (held, self.owed), deque()
            owner.current().hold_until_hangup(socket.socket(fileno=self._connection.detach()), kept)

    def close(self) -> None:
        if self.owed:
            self.abandon()
        self._connection.close()
        self.mailbox = None

    def reset_in_child(self) -> None:
        self._connection.close()

    __del__ = close

    def _ring(self, cells: Any, end: float) -> bytearray | None:
        with contextlib.suppress(OSError):  # A worker that has hung up may have left an answer.
            self._connection.send(RING, _SEND_FLAGS)
        try:
            return self.receive(end, spin=False)
        except LaneClosed:
            if not cells[ANSWERED]:
                raise (NotTaken if cells[ASKED] else LaneClosed) from None
            self.owed.popleft()
            return None
        finally:
            cells[ASKED] = 0

    def _ask_for_mailbox(self, end: float) -> None:
        try:
            self.send(mailbox.ASK, end)
            _wait(self._readable, end)
            answer, fds, _, _ = socket.recv_fds(self._connection, len(RING), 1)
        except TimeoutError:
            raise
        except (LaneClosed, OSError):
            raise NotTaken from None
        for fd in fds:
            with contextlib.suppress(OSError):  # Out of files or memory, the lane does without.
                self.mailbox = Mailbox(fd)
            os.close(fd)
        if answer != RING:
            raise NotTaken
        self.owed.popleft()

    def _send_rest(self, rest: memoryview, end: float, until_ready: UntilReady | None) -> None:
        """Go on reading meanwhile: a worker whose replies are not taken stops reading too."""
        poller = select.poll()
        poller.register(self._connection, select.POLLIN | select.POLLOUT)
        while rest:
            until_ready(self.fileno(), True) if until_ready else _wait(poller, end)
            with contextlib.suppress(BlockingIOError):
                self._unread += self._connection.recv(_READ_BYTES, _NO_WAIT)
            with contextlib.suppress(BlockingIOError):
                rest = rest[self._connection.send(rest, _SEND_FLAGS) :]


def _wait(poller: select.poll, end: float) -> None:
    """Unlike the kernel's timeout on a socket, `poll` does not start again after each signal."""
    while not poller.poll(min(max(end - monotonic(), 0), 1e6) * 1000):
        if monotonic() >= end:
            raise TimeoutError
