"""One thread that runs all the requests that have a shortcut, many to each wake-up and each lane write.

It knows only the usual outcome. On any other it diverts the request to the ordinary handlers.
"""

from __future__ import annotations

import contextlib
import select
import socket
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from math import inf

from amdinfer_client import BadStatus
from amdinfer_server.gateway.kserve.faults import Fault
from amdinfer_server.gateway.kserve.messages import Trip
from amdinfer_server.gateway.kserve.plane import Model
from amdinfer_server.gateway.kserve.shortcuts import Shortcut
from shm.link.lane import Lane, LaneClosed
from shm.protocol.frames import LANE_CLOSED

_EVENTS = 256
_LANE_BYTES, _WRITE_BYTES = 96 << 10, 1 << 10
"""What a lane's socket surely takes without making us wait, and what a write may take beside its bytes."""


class Rider(ABC):
    """A request. `answer` and `divert` are called under the lock of the express, and must not wait."""

    express: Express
    shortcut: Shortcut
    frame: bytes

    @abstractmethod
    def answer(self, answer: bytes) -> None: ...

    @abstractmethod
    def divert(self, trip: Trip | None) -> None:
        """It has not run, unless there is a `trip`."""

    def release(self) -> None:
        """Its turn has come."""
        self.express.admit(self)


class _Track:
    def __init__(self, model: Model, lane: Lane) -> None:
        self.model = model
        self.lane = lane
        self.riders: deque[Rider] = deque()
        self.unsent: list[bytes] = []
        self.load = 0


class Express:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._tracks: dict[Model, list[_Track]] = {}
        self._admitted: deque[Rider] = deque()
        self._thread = 0
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], object]] = {}
        woken, self._bell = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self.watch(woken.fileno(), lambda: woken.recv(1 << 16))

    def serves(self, model: Model) -> bool:
        """The first question begins to open its lanes, which takes a request to Triton."""
        unopened: list[_Track] = []
        if (tracks := self._tracks.setdefault(model, unopened)) is unopened:
            with contextlib.suppress(RuntimeError):  # No room for a thread.
                threading.Thread(target=self._open, args=(model,), daemon=True).start()
        return bool(tracks) and not model.is_retired

    def watch(self, number: int, read: Callable[[], object]) -> None:
        self._readers[number] = read
        self._epoll.register(number, select.EPOLLIN)

    def forget(self, number: int) -> None:
        if self._readers.pop(number, None):
            self._epoll.unregister(number)

    def submit(self, rider: Rider) -> None:
        """Under the lock. Other threads than its own must then `send`."""
        model = rider.shortcut.model
        model.is_used = True
        try:
            if model.turnstile.join(rider):
                self._admitted.append(rider)
        except Fault:
            rider.divert(None)

    def admit(self, rider: Rider) -> None:
        self._admitted.append(rider)
        if threading.get_ident() != self._thread:
            with contextlib.suppress(BlockingIOError):  # It has been rung enough.
                self._bell.send(b"!")

    def send(self) -> None:
        """Under the lock."""
        while self._admitted:
            for track in self._board():
                frames, track.unsent = track.unsent, []
                try:
                    track.lane.send_all(frames, inf, [None] * len(frames))
                except LaneClosed:
                    track.model.retire()
                    if len(track.riders) == 1:  # With more, `_read` finds which have run or been answered.
                        self._end(track, may_have_run=False)

    def sweep(self) -> None:
        """Close the lanes of retired models."""
        with self.lock:
            for model, tracks in list(self._tracks.items()):
                if model.is_retired and not any(track.riders for track in tracks):
                    for track in self._tracks.pop(model)[:]:
                        self._close(track)

    def run(self) -> None:
        self._thread = threading.get_ident()
        while True:
            ready = self._epoll.poll(None, _EVENTS)
            with self.lock:
                for number, _ in ready:
                    if read := self._readers.get(number):
                        read()
                self.send()

    def _open(self, model: Model) -> None:
        with contextlib.suppress(BadStatus):  # The ordinary handlers go on serving it.
            tracks = [_Track(model, lane) for lane in model.open_lane_to_each_instance()]
            with self.lock:
                self._tracks[model] = tracks
                for track in tracks:
                    self.watch(track.lane.fileno(), lambda track=track: self._read(track))  # type: ignore[misc]

    def _board(self) -> list[_Track]:
        """Give each admitted request a lane, and return the lanes that have got any."""
        boarded = []
        while self._admitted:
            rider = self._admitted.popleft()
            model, size = rider.shortcut.model, len(rider.frame) + _WRITE_BYTES
            if tracks := self._tracks.get(model):
                track = tracks[0] if len(tracks) == 1 else min(tracks, key=lambda track: track.load)
            if not tracks or model.is_retired or track.load + size > _LANE_BYTES:
                model.turnstile.leave()
                rider.divert(None)
                continue
            if not track.unsent:
                boarded.append(track)
            track.unsent.append(rider.frame)
            track.riders.append(rider)
            track.load += size
        return boarded

    def _read(self, track: _Track) -> None:
        try:
            replies = track.lane.arrived()
        except LaneClosed:
            return self._end(track, may_have_run=True)
        for reply in replies:
            if reply == LANE_CLOSED:
                return self._end(track, may_have_run=False)
            rider = self._alight(track)
            if answer := rider.shortcut.answer_for(reply):
                rider.answer(answer)
            else:
                rider.divert(Trip(track.model, rider.frame, reply))

    def _alight(self, track: _Track) -> Rider:
        rider = track.riders.popleft()
        track.load -= len(rider.frame) + _WRITE_BYTES
        track.model.turnstile.leave()
        return rider

    def _end(self, track: _Track, may_have_run: bool) -> None:
        track.model.retire()
        self._close(track)
        while track.riders:
            rider = self._alight(track)
            rider.divert(Trip(track.model, rider.frame, None) if may_have_run else None)

    def _close(self, track: _Track) -> None:
        if track.lane.fileno() >= 0:
            self.forget(track.lane.fileno())
            track.lane.owed.clear()  # No memory is lent.
            track.lane.close()
