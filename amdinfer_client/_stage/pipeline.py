"""Keeps several requests in flight for one thread: on lanes if it can, and otherwise on other threads."""

from __future__ import annotations

import select
from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from amdinfer_client import _errors as errors
from amdinfer_client._routing import Result
from amdinfer_client._routing.lanes import Lanes
from amdinfer_client._routing.request import Request
from amdinfer_client._routing.result import LANE
from amdinfer_client._routing.route import Route
from amdinfer_client._routing.unsent import MemoryUnreachable, Stale
from amdinfer_client._stage.backlog import EXPIRED
from amdinfer_client._stage.errors import DroppedError, StageClosedError
from amdinfer_client._stage.items import Job
from amdinfer_client._stage.sender import Sender
from amdinfer_client._stage.waker import Waker
from amdinfer_client._threads import Threads
from shm.link.lane import Lane, LaneClosed
from shm.link.spin import Spinner

_SURE_ROOM = 32 << 10
"""A lane with less unanswered takes a write whole or not at all, so that several frames may share one."""


class _BusyLane:
    """A lane and what has been sent on it. Its replies come in order."""

    def __init__(self, route: Route, lanes: Lanes, lane: Lane) -> None:
        self.route = route
        self.lanes = lanes
        self.lane = lane
        self.sent: deque[tuple[Job, Any, Any, int]] = deque()
        self.sent_bytes = 0
        self.unwritten: list[bytes] = []
        """The frames of the last of `sent`."""
        self.loans: list[Any] = []
        self.timed_out = 0
        """How many replies nobody waits for. They come first."""
        self.end = inf
        """A request's time starts in its turn, so a queue behind a slow one does not use it up."""
        self.usable = True


class Pipeline:
    """Each job that is submitted ends in `answers`, with its Result or its exception."""

    def __init__(self, sender: Sender, max_in_flight: int, waker: Waker) -> None:
        self.answers: deque[tuple[Job, Any]] = deque()
        self._sender = sender
        self._seconds = sender.timeout or inf
        self._max_in_flight = max_in_flight
        self._waker = waker
        self._poller = waker.poller
        self._spinner: Spinner | None = None
        """The latest lane's, which knows from earlier streams whether spinning pays."""
        self._open: dict[int, _BusyLane] = {}
        self._usable: list[_BusyLane] = []
        self._lanes_wanted = 1
        self._threads: Threads | None = None
        self._is_closed = False

    def submit(self, job: Job) -> None:
        """A small request waits for `flush`."""
        if sequence := job.sequence:
            self._on_thread(job, sequence.join(job.last, partial(self._run, job)))
            return
        try:
            usable = self._usable
            busy = usable[0] if len(usable) == 1 == self._lanes_wanted else self._choose_lane(job)
            if busy:
                if job.expires != inf:
                    self._check(job)
                frame, form, loan = busy.lanes.packer.pack(job.inputs, self._sender.parameters)
        except Exception:  # A try in the ordinary way explains the error, or gets past it.
            busy = None
        if busy and busy.unwritten and busy.sent_bytes + len(frame) > _SURE_ROOM:
            self._write(busy)
        if not (busy and busy.usable):
            self._on_thread(job, partial(self._run, job))
            return
        if not busy.sent:
            busy.end = monotonic() + self._seconds
        busy.sent.append((job, form, loan, size := len(frame)))
        busy.sent_bytes += size
        busy.unwritten.append(frame)
        busy.loans.append(loan)

    def flush(self) -> None:
        for busy in self._usable:
            if busy.unwritten:
                self._write(busy)

    def wait(self, until: float) -> None:
        """Until a reply comes, the waker wakes, or the time. It may return sooner."""
        poll, spinner, end = self._poller.poll, self._spinner, inf
        is_awaited = False
        for lane in self._open.values():
            if lane.sent:
                is_awaited = True
                end = lane.end if lane.end < end else end
        ready = None
        if spinner and is_awaited and until:
            if spinner.resting:
                spinner.resting -= 1
            else:
                ready = spinner.wait(poll)
        if not ready:
            seconds = until and min(until, end) - monotonic()
            ready = poll(None if seconds == inf else min(seconds, 1e6) * 1000 if seconds > 0 else 0)
        for fd, _ in ready:
            if busy := self._open.get(fd):
                self._read(busy)
            elif fd == self._waker.fd:
                self._waker.clear()
        if end <= (now := monotonic()):
            for busy in [busy for busy in self._open.values() if busy.sent and busy.end <= now]:
                self._time_out(busy)

    def close(self) -> None:
        self._is_closed = True
        for busy in self._open.values():
            if busy.usable:
                busy.lanes.give_back(busy.lane)
            else:
                busy.lane.close()
        self._open, self._usable = {}, []
        if self._threads:
            self._threads.close()

    def _write(self, busy: _BusyLane) -> None:
        frames, loans = busy.unwritten, busy.loans
        if not frames:
            return
        busy.unwritten, busy.loans = [], []
        try:
            busy.lane.send_all(frames, monotonic() + self._seconds, loans)
        except TimeoutError as error:
            self._end(busy, error)
        except LaneClosed as error:
            for job in reversed([busy.sent.pop()[0] for _ in frames]):
                self._recover(job, busy.lanes.explain(error, sent=False), busy)
            self._retire(busy)
        else:
            if busy.lane.has_unread:
                self._read(busy)

    def _read(self, busy: _BusyLane) -> None:
        if not (busy.sent or busy.timed_out):  # It has closed while it was idle.
            self._end(busy, LaneClosed())
            return
        try:
            replies = busy.lane.arrived()
        except LaneClosed as error:
            self._end(busy, error)
            return
        unpack = busy.lanes.packer.unpack
        for reply in replies:
            if busy.timed_out:
                busy.timed_out -= 1
                continue
            if not busy.sent:
                break
            job, form, loan, size = busy.sent.popleft()
            busy.sent_bytes -= size
            try:
                self.answers.append((job, unpack(reply, form, loan, LANE)))
            except Stale as error:  # None of those behind it has run either.
                self._recover(job, error, busy)
                self._end(busy, error)
            except errors.BadStatus as error:
                self._recover(job, error, busy)
                if isinstance(error, MemoryUnreachable):
                    self._retire(busy)
            except Exception as error:
                self.answers.append((job, error))
        if not (busy.sent or busy.timed_out):
            busy.sent_bytes = 0  # With those of the requests that timed out.
        if replies:
            busy.end = monotonic() + self._seconds
        if not busy.usable:
            self._retire(busy)

    def _time_out(self, busy: _BusyLane) -> None:
        """One slow item need not fail those behind it."""
        if busy.timed_out >= self._max_in_flight:
            self._end(busy, TimeoutError())
            return
        job = busy.sent.popleft()[0]
        self._recover(job, errors.TimeoutError(), busy)
        busy.timed_out += 1
        busy.end = monotonic() + self._seconds
        if not busy.usable:
            self._retire(busy)

    def _end(self, busy: _BusyLane, cause: Exception) -> None:
        while busy.sent:
            job = busy.sent.popleft()[0]
            self._recover(job, busy.lanes.explain(cause, sent=not isinstance(cause, Stale)), busy)
        # The others may lead to a model that has been replaced, and results must not go back to that.
        for other in {busy, *self._usable} if isinstance(cause, Stale | LaneClosed) else [busy]:
            self._write(other)
            self._retire(other)

    def _retire(self, busy: _BusyLane) -> None:
        """Send no more on it, and close it once nothing is awaited."""
        busy.usable = False
        self._usable = [other for other in self._usable if other.usable]
        if not busy.sent and (fd := busy.lane.fileno()) in self._open:
            del self._open[fd]
            self._poller.unregister(fd)
            busy.lane.close()

    def _recover(self, job: Job, error: Any, busy: _BusyLane) -> None:
        route, pending = busy.route, [error]

        def again(request: Request) -> Result:
            # If this frame held the error, they would form a cycle that keeps the item's memory.
            self._sender.router.recover(pending.pop(), route, request)
            return self._run(job, request)

        error.__traceback__ = None
        self._on_thread(job, again)

    def _on_thread(self, job: Job, send: Callable[[Request], Result]) -> None:
        def answer() -> None:
            try:
                self.answers.append((job, send(self._sender.request(job.inputs))))
            except Exception as error:
                self.answers.append((job, error))
            self._waker.wake()

        self._threads = self._threads or Threads(self._max_in_flight, "inference-stage")
        self._threads.submit(answer)

    def _run(self, job: Job, request: Request) -> Result:
        return self._sender.run(request, partial(self._check, job))

    def _check(self, job: Job) -> None:
        if self._is_closed:
            raise StageClosedError("the stream is closed")
        if monotonic() > job.expires:
            raise DroppedError(EXPIRED)

    def _choose_lane(self, job: Job) -> _BusyLane | None:
        busy = min(self._usable, key=lambda busy: len(busy.sent), default=None)
        if busy and not (busy.sent and len(self._usable) < self._lanes_wanted):
            return busy
        sender = self._sender
        if sender.patience.down_since:
            return None
        self.flush()
        request = sender.request(job.inputs)
        route = sender.router.route(request)
        sender.known = route.signature
        if route.chooser.choose(request)[0] != LANE:
            return busy
        try:
            lanes = route.lanes(request)
            lane = lanes.take_avoiding({other.lane.instance for other in self._usable}, request)
        except MemoryUnreachable as error:
            if busy is None:
                sender.router.recover(error, route, request)
            self._lanes_wanted = len(self._usable) or 1
            return busy
        for other in self._usable:
            if other.route is not route:
                self._retire(other)
        self._lanes_wanted = min(route.signature.instances, self._max_in_flight)
        busy = self._open[lane.fileno()] = _BusyLane(route, lanes, lane)
        self._poller.register(lane.fileno(), select.POLLIN)
        self._usable.append(busy)
        self._spinner = lane.spinner
        return busy
