"""An HTTP connection that the express serves, for as long as its requests fit one shortcut."""

from __future__ import annotations

import socket
import threading

from amdinfer_server.gateway.kserve.express import Rider
from amdinfer_server.gateway.kserve.messages import Trip
from amdinfer_server.gateway.kserve.parts import Parts
from amdinfer_server.gateway.kserve.shortcuts import LONGEST, Shortcut
from amdinfer_server.gateway.kserve.wire import Wire

_NO_WAIT = int(socket.MSG_DONTWAIT)


class Seat(Rider):
    def __init__(self, parts: Parts, wire: Wire, shortcut: Shortcut, head: bytes) -> None:
        self.express, self.shortcut, self.frame = parts.express, shortcut, b""
        self._parts = parts
        self._wire = wire
        self._head = head
        self._request = self._unsent = b""
        self._is_leaving = False
        self._trip: Trip | None = None
        self._taken = threading.Lock()

    def occupy(self) -> Trip | None:
        """Waits until the connection's own thread is needed. Its next request may have had a trip by then."""
        self._taken.acquire()
        self._wire.await_request()
        with self.express.lock:
            self.express.watch(self._wire.socket.fileno(), self._read)
        self._taken.acquire()
        self._wire.put_back(self._request)
        if self._unsent:
            self._wire.send(self._unsent)
        return self._trip

    def answer(self, answer: bytes) -> None:
        self._request = self.frame = b""
        try:
            self._unsent = answer[self._wire.socket.send(answer, _NO_WAIT) :]
        except OSError:  # Its thread can wait for room, or meet the same error.
            self._unsent = answer
        if self._unsent or self._is_leaving:
            self.divert(None)
        else:
            self._wire.await_request()

    def divert(self, trip: Trip | None) -> None:
        self._trip = trip
        self.express.forget(self._wire.socket.fileno())
        self._taken.release()

    def _read(self) -> None:
        if self.frame:  # The caller has left, or sends on unanswered.
            self._is_leaving = True
            self.express.forget(self._wire.socket.fileno())
            if self.shortcut.model.turnstile.withdraw(self):
                self.divert(None)
            return
        try:
            data = self._wire.socket.recv(LONGEST, _NO_WAIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._request += data
        if not self._parts.is_draining and (frame := self.shortcut.frame_for(self._request)):
            self.frame = frame
            self._wire.hold_request()
            self.express.submit(self)
        elif data == self._head == self._request:  # Some clients write the body apart.
            self._wire.hold_request(is_whole=False)
        else:
            self.divert(None)
