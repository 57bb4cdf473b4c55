"""A client's lanes to one model: one for each caller at a time, spread over the model's instances."""

from __future__ import annotations

import queue
import weakref
from collections import Counter

from amdinfer_client import _errors as errors
from amdinfer_client._routing.reference import Reference, current_owner
from amdinfer_client._routing.request import Request
from amdinfer_client._routing.result import LANE, Result
from amdinfer_client._routing.unsent import MemoryUnreachable, Stale
from shm import forks
from shm.link.lane import Lane, LaneClosed, NotTaken
from shm.protocol.descriptor import Descriptor, Purpose

_CALL_BACK_WAITS, _WAIT_SECONDS = 100, 0.1


class Lanes:
    def __init__(self, reference: Reference) -> None:
        self.packer = reference.packer
        self.signature = reference.signature
        self.idle: list[Lane] = []
        self._reference = reference
        self._tiny = -1
        self._has_choice = self.signature.instances > 1
        self._open: set[weakref.ref[Lane]] = set()
        forks.watch(self)

    def infer(self, request: Request) -> Result:
        frame, form, loan = self.packer.pack(request.inputs, request.parameters, request.id, self._tiny)
        try:
            lane = self._take_least_busy() if self._has_choice else self.idle.pop()
        except IndexError:
            lane = self.open(request)
        sent, waiter = True, request.waiter
        # Threads that spin side by side only take the interpreter from one another.
        spins = not waiter and len(self.idle) + 1 >= len(self._open)
        try:
            if not (reply := spins and lane.call_by_mailbox(frame, request.end, loan)):
                sent = False
                lane.send(frame, request.end, loan, waiter.until_ready if waiter else None)
                sent = True
                reply = lane.receive_when(waiter.until_ready) if waiter else lane.receive(request.end, spins)
            else:  # At this pace, finding an array's place costs more than copying a cache line.
                self._tiny = 64
        except BaseException as error:
            lane.close()
            raise self.explain(error, sent) from None
        try:
            result = self.packer.unpack(reply, form, loan, LANE)
        except (Stale, MemoryUnreachable):
            lane.close()
            raise
        except errors.BadStatus:
            self.idle.append(lane)
            raise
        self.idle.append(lane)
        return result

    def give_back(self, lane: Lane) -> None:
        """One that still owes a reply would give it to the next caller."""
        if lane.owed:
            lane.close()
        else:
            self.idle.append(lane)

    def take_avoiding(self, instances: set[int], request: Request) -> Lane:
        """A lane for the caller to keep a while, if possible to none of these instances."""
        for lane in self.idle[::-1]:
            if lane.instance not in instances and self._claim(lane):
                return lane
        return self.open(request)

    def open(self, request: Request) -> Lane:
        """Triton picks the instance, so ask again if it picks one that has more of our lanes than another."""
        instances = self.signature.instances
        for _ in range(2 * instances - 1):
            lane = self._open_any(request)
            load = self._open_by_instance()
            if load[lane.instance] <= (min(load.values()) if len(load) >= instances else 0):
                break
        self._open.add(weakref.ref(lane, self._open.discard))
        return lane

    def explain(self, error: BaseException, sent: bool) -> BaseException:
        """Our error for one that ended a lane."""
        model = self.signature.name
        if isinstance(error, TimeoutError):
            return errors.TimeoutError()
        if not isinstance(error, LaneClosed | Stale):
            return error
        if not sent or isinstance(error, NotTaken):
            return Stale(f"the lane to model '{model}' has closed")
        self.close()
        return errors.ConnectionError(f"the worker of model '{model}' died or was stopped before it answered")

    def close(self) -> None:
        idle, self.idle = self.idle, []
        for lane in idle:
            lane.close()

    def reset_in_child(self) -> None:
        self.idle = []

    def _take_least_busy(self) -> Lane:
        """Two callers would otherwise keep to the two latest lanes, which may lead to one instance."""
        if 1 < len(self.idle) < len(self._open):
            idle = self.idle[::-1]
            in_use = self._open_by_instance() - Counter(lane.instance for lane in idle)
            lane = min(idle, key=lambda lane: in_use[lane.instance], default=None)
            if lane and self._claim(lane):
                return lane
        return self.idle.pop()

    def _claim(self, lane: Lane) -> bool:
        try:
            self.idle.remove(lane)
        except ValueError:  # Another thread was quicker.
            return False
        return True

    def _open_by_instance(self) -> Counter[int]:
        return Counter(lane.instance for ref in list(self._open) if (lane := ref()))

    def _open_any(self, request: Request) -> Lane:
        owner = current_owner()
        with owner.expect_lane() as (number, arrival):
            note = self._reference.ask(Descriptor(Purpose.OPEN_LANE, owner.address, lane=number), request)
            for _ in range(_CALL_BACK_WAITS):
                try:
                    seconds = min(request.left() or 1, _WAIT_SECONDS)
                    connection = request.blocking(arrival.get, True, seconds)
                    return Lane(connection, note["instance"], note.get("mailbox", False))
                except queue.Empty:
                    if owner.last_refusal:
                        break
        reason, owner.last_refusal = owner.last_refusal, ""
        raise MemoryUnreachable(reason or f"the worker of model '{self.signature.name}' did not call back")
