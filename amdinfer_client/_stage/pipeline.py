"""Keeps several requests in flight for one thread: on lanes if it can, and otherwise on other threads."""

from __future__ import annotations

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import inf
from time import monotonic
from typing import Any, Protocol

from amdinfer_client import _errors as errors
from amdinfer_client._routing import Result
from amdinfer_client._routing.lanes import Lanes
from amdinfer_client._routing.result import LANE
from amdinfer_client._routing.route import Route
from amdinfer_client._routing.unsent import MemoryUnreachable, Stale
from amdinfer_client._stage.items import Piece
from amdinfer_client._stage.sender import Sender
from shm.link.lane import Lane, LaneClosed


class Ticket(Protocol):
    """Results must be taken in the order of submission."""

    def done(self) -> bool: ...

    def result(self) -> Result: ...


class _Later:
    """A request that could not be sent. It gets a second try, which also explains any error, in its turn."""

    def __init__(self, sender: Sender, piece: Piece) -> None:
        self.result = partial(sender.infer, piece)

    def done(self) -> bool:
        return True


class _BusyLane:
    """A lane and what has been sent on it. As its replies come in order, it is the ticket for all of them."""

    def __init__(self, route: Route, lanes: Lanes, lane: Lane, sender: Sender, limit: int) -> None:
        self.lane = lane
        self.sent: deque[Any] = deque()
        self.usable = True
        self._route = route
        self._lanes = lanes
        self._sender = sender
        self._seconds = sender.timeout or inf
        self._limit = limit
        self._timed_out: deque[Any] = deque()
        self._ended: BaseException | None = None

    def submit(self, piece: Piece) -> None:
        frame, form, loan = self._lanes.packer.pack(piece, self._sender.parameters)
        try:
            self.lane.send(frame, monotonic() + self._seconds)
        except BaseException:
            self.usable = False
            raise
        self.sent.append((piece, form, loan))

    def done(self) -> bool:
        return self._ended is not None or (not self._timed_out and self.lane.has_reply())

    def result(self) -> Result:
        """An item's time starts in its turn, so a queue behind a slow one does not use it up."""
        piece, end = self.sent[0][0], monotonic() + self._seconds
        try:
            return self._next_result(end)
        except errors.BadStatus as error:
            request = self._sender.request(piece)
            request.end = end
            self._sender.router.recover(error, self._route, request)
        return self._sender.run(request)

    def close(self) -> None:
        if self.usable and not self.sent and not self._timed_out:
            self._lanes.idle.append(self.lane)
        elif self._ended is None:
            self._end(LaneClosed())

    def _next_result(self, end: float) -> Result:
        try:
            if self._ended is None:
                while self._timed_out:
                    self.lane.receive(end)
                    self._timed_out.popleft()
                reply = self.lane.receive(end)
        except (LaneClosed, TimeoutError) as error:
            if isinstance(error, TimeoutError) and len(self._timed_out) < self._limit:
                self._timed_out.append(self.sent.popleft())  # One slow item need not fail those behind it.
                raise errors.TimeoutError from None
            self._end(error)
        _, form, loan = self.sent.popleft()
        if self._ended:
            raise self._lanes.explain(self._ended, sent=not isinstance(self._ended, Stale))
        try:
            return self._lanes.packer.unpack(reply, form, loan, LANE)
        except Stale as error:
            self._end(error)
            raise
        except MemoryUnreachable:
            self.usable = False
            raise

    def _end(self, cause: BaseException) -> None:
        self.usable, self._ended = False, cause.with_traceback(None)
        self.lane.abandon([*self.sent, *self._timed_out])
        self._timed_out.clear()


class Pipeline:
    def __init__(self, sender: Sender, max_in_flight: int) -> None:
        self._sender = sender
        self._max_in_flight = max_in_flight
        self._busy: list[_BusyLane] = []
        self._broken: list[_BusyLane] = []
        self._lanes_wanted = 1
        self._threads: ThreadPoolExecutor | None = None

    def submit(self, piece: Piece) -> Ticket:
        try:
            busy = self._busy
            lane = (
                busy[0]
                if len(busy) == 1 == self._lanes_wanted and busy[0].usable
                else self._choose_lane(piece)
            )
            if lane:
                lane.submit(piece)
                return lane
        except Exception:
            return _Later(self._sender, piece)
        self._threads = self._threads or ThreadPoolExecutor(self._max_in_flight, "inference-stage")
        return self._threads.submit(self._sender.infer, piece)

    def close(self) -> None:
        for lane in (*self._busy, *self._broken):
            lane.close()
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)

    def _choose_lane(self, piece: Piece) -> _BusyLane | None:
        if not all(lane.usable for lane in self._busy):
            self._set_broken_aside()
        lane = min(self._busy, key=lambda lane: len(lane.sent), default=None)
        if lane and not (lane.sent and len(self._busy) < self._lanes_wanted):
            return lane
        sender = self._sender
        if sender.patience.down_since:
            raise errors.ConnectionError("the worker is not back yet")
        request = sender.request(piece)
        route = sender.router.route(request)
        if route.chooser.choose(request)[0] != LANE:
            return lane
        try:
            lanes = route.lanes(request)
            another = lanes.take_avoiding({busy.lane.instance for busy in self._busy}, request)
        except MemoryUnreachable:
            if lane is None:
                raise
            self._lanes_wanted = len(self._busy)
            return lane
        self._lanes_wanted = min(route.signature.instances, self._max_in_flight)
        self._busy.append(_BusyLane(route, lanes, another, sender, self._max_in_flight))
        return self._busy[-1]

    def _set_broken_aside(self) -> None:
        broken = [*self._broken, *(lane for lane in self._busy if not lane.usable)]
        self._busy = [lane for lane in self._busy if lane.usable]
        self._broken = [lane for lane in broken if lane.sent]
        for lane in broken:
            if not lane.sent:
                lane.close()
