"""The thread that serves a worker instance's lanes."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import traceback
from collections import deque
from functools import partial
from time import monotonic

from amdinfer_worker.running.engine import Engine
from amdinfer_worker.running.ledger import Ledger
from amdinfer_worker.transports.framed import FrameJob, FrameReader, refusal
from amdinfer_worker.transports.repeats import Repeat
from shm import limits
from shm.link import mailbox
from shm.link.attach import Link, Links, NotAttached
from shm.link.mailbox import ASKED, LISTENING, RING, Mailbox
from shm.link.spin import Spinner
from shm.protocol import frames, handshake
from shm.protocol.frames import SIZES, MalformedFrame
from shm.protocol.handshake import OwnerAddress, Unreachable
from shm.tensors.contract import Mismatch

_READ_BYTES = 1 << 16
_UPLOADS_AHEAD = 8
_STINT_SECONDS = 0.0005
_EVENTS = 64
_MAILBOXES = 64
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
_sizes = SIZES.unpack_from


class _Lane:
    def __init__(self, connection: socket.socket, link: Link) -> None:
        self.connection = connection
        self.link = link
        self.unread = b""
        self.start = 0
        """Where in `unread` the next frame begins."""
        self.pending: deque[FrameJob | bytes] = deque()
        """The jobs of this round and the replies to refused frames, in the order that they came."""
        self.unsent = bytearray()
        self.mailbox: Mailbox | None = None
        self.repeat: Repeat | None = None
        self.last_entries: object = None
        self.oversized = b""
        """A reply that did not fit in the mailbox, and waits for the caller to ring."""


class LaneServer:
    """Works in rounds: at most a batch of frames from each lane, so that no lane can crowd out another.

    A lane is read only while its replies are being taken, which bounds what it can queue.
    """

    def __init__(self, engine: Engine, reader: FrameReader, links: Links, ledger: Ledger) -> None:
        self._engine = engine
        self._ledger = ledger
        self._reader = reader
        self._links = links
        rows = engine.contract.usual_rows or engine.contract.max_batch_size
        self._depth = max(rows, _UPLOADS_AHEAD if engine.placement.on_device else 1)
        self._never_merges = self._depth == 1
        self._lanes: dict[int, _Lane] = {}
        self._due: dict[_Lane, None] = {}
        self._parked: list[_Lane] = []
        self._closing = False
        self._is_replaced = engine.turns.is_replaced
        self._spinner = Spinner()
        self._epoll = select.epoll()
        self._woken, self._wake = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._epoll.register(self._woken, select.EPOLLIN)
        links.on_change = self._wake_up
        self._thread = threading.Thread(target=self._serve, name="lanes", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._lanes)

    def open(self, owner: OwnerAddress, number: int) -> None:
        """Call a client back. Never waits; raises Unreachable."""
        if len(self._lanes) >= limits.MAX_LANES:
            raise Unreachable(f"the worker has its limit of {limits.MAX_LANES} lanes open")
        link = self._links.to(owner)
        connection = handshake.connect(owner, number)
        self._lanes[connection.fileno()] = _Lane(connection, link)
        self._epoll.register(connection, select.EPOLLIN)

    def close(self) -> None:
        """Finish the round, then tell each client that what is still unanswered has not run."""
        self._closing = True
        self._wake_up()
        self._thread.join()
        for lane in list(self._lanes.values()):
            self._send(lane, lane.oversized + frames.LANE_CLOSED)
            self._drop(lane)

    def _wake_up(self) -> None:
        with contextlib.suppress(OSError):  # If it is full, the thread is awake.
            self._wake.send(b"!")

    def _serve(self) -> None:
        try:
            while not self._closing:
                self._serve_round()
        except BaseException:
            # With this thread gone its clients would wait for ever. Dying tells them and the supervisor.
            traceback.print_exc()
            os._exit(1)

    def _serve_round(self) -> None:
        due, poll, spinner = self._due, self._epoll.poll, self._spinner
        if due:
            ready = poll(0, _EVENTS)
        elif spinner.resting:
            spinner.resting -= 1
            ready = poll(None, _EVENTS)
        else:
            ready = spinner.wait(poll) or poll(None, _EVENTS)
        woke = monotonic()
        for fd, events in ready:
            lane = self._lanes.get(fd)
            if lane is None:
                self._resume_parked()
            elif events == select.EPOLLOUT:
                self._send_rest(lane)
            elif events != select.EPOLLIN:
                self._drop(lane)
            else:
                self._receive(lane, len(ready) == 1 and not due, woke)
        if len(due) == 1 and self._never_merges:
            self._serve_in_a_row(*due)
        if not due:
            return
        self._due = {}
        jobs: list[FrameJob] = []
        for lane in due:
            self._take_frames(lane, jobs)
        if len(jobs) == 1:
            self._engine.run(jobs)
            self._answer(jobs[0].origin)
            self._ledger.enter(jobs, jobs[0].received)
            return
        groups = self._engine.groups(jobs)
        for group, upcoming in zip(groups, [*groups[1:], []], strict=False):
            started = monotonic()
            self._engine.run(group, upcoming)
            self._ledger.enter(group, started)
            for lane in {job.origin: None for job in group}:
                self._answer(lane)

    def _receive(self, lane: _Lane, alone: bool, woke: float) -> None:
        if lane in self._due and len(lane.unread) - lane.start >= _READ_BYTES:
            return
        try:
            data = lane.connection.recv(_READ_BYTES)
        except OSError:
            data = b""
        if not data:
            self._drop(lane)
            return
        is_idle = lane.start == len(lane.unread)
        if is_idle and lane.mailbox and data == RING and not (data := self._answer_ring(lane, lane.mailbox)):
            return
        # Read after the frame, so that none which was sent after a load returned is run by the old model.
        if self._is_replaced[0]:
            self._turn_away(lane)
            return
        if is_idle and data == mailbox.ASK and not lane.unsent:
            self._give_mailbox(lane)
            return
        # A frame that has nothing to be merged with needs no round.
        is_whole = is_idle and len(data) > SIZES.size and _sizes(data)[0] == len(data)
        if is_whole and (alone or self._never_merges) and self._serve_frame(lane, data, None, woke):
            if alone and lane.mailbox and not (self._spinner.resting or lane.unsent):
                self._serve_mailbox(lane, lane.mailbox)
            return
        lane.unread = lane.unread[lane.start :] + data
        lane.start = 0
        self._due[lane] = None

    def _serve_frame(self, lane: _Lane, frame: bytes, box: Mailbox | None, waiting_since: float = 0) -> bool:
        """False if it cannot be read, and a round is to say why."""
        started, repeat = monotonic(), lane.repeat
        if repeat and (inputs := repeat.read(frame, lane.link)) is not None:
            job = repeat.job
            job.received = waiting_since or started
            if box:
                box.cells[ASKED] = 0
            self._reply(lane, repeat.run(inputs), box)
            # The books come after the reply, or the caller would wait for them.
            job.tally.count(job)
        else:
            try:
                job = self._reader.read(frame, lane.link)
            except (NotAttached, Mismatch, MalformedFrame):
                return False
            except Unreachable as error:  # It is reported only once.
                self._reply(lane, self._refusal(error), box)
                return True
            job.received = waiting_since or started
            if box:
                box.cells[ASKED] = 0
            self._engine.run((job,))
            self._reply(lane, job.reply, box)
            if job.entries is lane.last_entries and Repeat.suits(self._engine, frame, job):
                lane.repeat = Repeat(self._engine, frame, job)
            lane.last_entries = job.entries
        self._ledger.enter((job,), started)
        return True

    def _reply(self, lane: _Lane, reply: bytes, box: Mailbox | None) -> None:
        if box is None:
            self._send(lane, reply)
        elif not box.answer(reply):
            lane.oversized = reply

    def _serve_in_a_row(self, lane: _Lane) -> None:
        """A round for each of a lone stream's quick frames would cost as much as the frame."""
        unread, end = lane.unread, monotonic() + _STINT_SECONDS
        while not lane.unsent and monotonic() < end and (start := lane.start) + SIZES.size <= len(unread):
            stop = start + _sizes(unread, start)[0]
            is_whole = start + SIZES.size < stop <= len(unread)
            if not (is_whole and self._serve_frame(lane, unread[start:stop], None)):
                return
            lane.start = stop
        if lane.start == len(unread):
            self._due.pop(lane, None)

    def _serve_mailbox(self, lane: _Lane, box: Mailbox) -> None:
        """Until the caller pauses, or anything arrives on a socket. It rings for a frame that is left."""
        cells, watch, poll = box.cells, self._spinner.watch, partial(self._epoll.poll, maxevents=1)
        cells[LISTENING] = 1
        while watch(cells, ASKED, poll) and not self._is_replaced[0]:
            if not ((frame := box.request()) and self._serve_frame(lane, frame, box)):
                break
        cells[LISTENING] = 0

    def _answer_ring(self, lane: _Lane, box: Mailbox) -> bytes:
        """Returns the frame if it has not been taken yet."""
        frame, box.cells[ASKED] = box.request(), 0
        if not frame:
            self._send(lane, lane.oversized or RING)
            lane.oversized = b""
        return frame

    def _give_mailbox(self, lane: _Lane) -> None:
        if sum(bool(each.mailbox) for each in list(self._lanes.values())) < _MAILBOXES:
            with contextlib.suppress(OSError):  # Out of files or memory, the lane does without.
                with open(mailbox.new_file(), "rb", 0) as file:
                    lane.mailbox = Mailbox(file.fileno())
                    socket.send_fds(lane.connection, [RING], [file.fileno()])
                return
        self._send(lane, RING)

    def _turn_away(self, lane: _Lane) -> None:
        """Between rounds all that has run is answered. The client hangs up, and sends the rest elsewhere."""
        lane.unread, lane.start = b"", 0
        self._due.pop(lane, None)
        self._send(lane, frames.LANE_CLOSED)

    def _take_frames(self, lane: _Lane, jobs: list[FrameJob]) -> None:
        unread, start, pending = lane.unread, lane.start, lane.pending
        while len(unread) - start >= SIZES.size:
            size = _sizes(unread, start)[0]
            if not SIZES.size <= size <= limits.MAX_REQUEST_BYTES:
                # There is no telling where the next frame starts. The next poll reports the hang-up.
                lane.connection.shutdown(socket.SHUT_RDWR)
                start = len(unread)
                break
            if start + size > len(unread):
                break
            if len(pending) >= self._depth:
                self._due[lane] = None
                break
            try:
                job = self._reader.read(unread[start : start + size], lane.link)
            except NotAttached:
                self._parked.append(lane)
                self._watch(lane)
                break
            except (Unreachable, Mismatch, MalformedFrame) as error:
                pending.append(self._refusal(error))
            else:
                job.origin = lane
                pending.append(job)
                jobs.append(job)
            start += size
        lane.start = start
        if pending and type(pending[0]) is bytes:
            self._answer(lane)

    def _refusal(self, error: Exception) -> bytes:
        self._ledger.enter_refusal(reply := refusal(error, self._reader.tally))
        return reply

    def _answer(self, lane: _Lane) -> None:
        pending, replies = lane.pending, []
        while pending:
            first = pending[0]
            reply = first if isinstance(first, bytes) else first.reply
            if not reply:
                break
            replies.append(reply)
            pending.popleft()
        if replies:
            self._send(lane, b"".join(replies))

    def _send(self, lane: _Lane, data: bytes) -> None:
        try:
            sent = 0 if lane.unsent else lane.connection.send(data, _NO_SIGNAL)
        except BlockingIOError:
            sent = 0
        except OSError:
            return  # The next poll reports the hang-up, when no job is using the client's memory.
        if sent < len(data):
            lane.unsent += memoryview(data)[sent:]
            self._watch(lane)

    def _send_rest(self, lane: _Lane) -> None:
        with contextlib.suppress(OSError):
            del lane.unsent[: lane.connection.send(lane.unsent, _NO_SIGNAL)]
        if not lane.unsent:
            self._watch(lane)

    def _resume_parked(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._woken.recv(4096)
        parked, self._parked = self._parked, []
        for lane in parked:
            self._watch(lane)

    def _watch(self, lane: _Lane) -> None:
        """Wait for what the lane needs next: room for its replies, a region, or more frames."""
        if lane.unsent or lane in self._parked:
            self._due.pop(lane, None)
            self._epoll.modify(lane.connection, select.EPOLLOUT if lane.unsent else select.EPOLLRDHUP)
        else:
            self._due[lane] = None
            self._epoll.modify(lane.connection, select.EPOLLIN)

    def _drop(self, lane: _Lane) -> None:
        if self._lanes.pop(lane.connection.fileno(), None):
            self._epoll.unregister(lane.connection)
            lane.connection.close()
        self._due.pop(lane, None)
        if lane in self._parked:
            self._parked.remove(lane)
