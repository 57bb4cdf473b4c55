"""Answers the Triton requests that carry a descriptor."""

from __future__ import annotations

import os
import time
from pathlib import Path

from amdinfer_worker.running.engine import Engine
from amdinfer_worker.running.jobs import Tally
from amdinfer_worker.running.ledger import Ledger
from amdinfer_worker.transports.framed import Answered, FrameJob, FrameReader, refusal
from amdinfer_worker.transports.lanes import LaneServer
from shm.link import mailbox
from shm.link.attach import Attachment, Link, Links, NotAttached
from shm.link.tickets import Claim, Ticket
from shm.protocol import descriptor, frames
from shm.protocol.descriptor import Purpose
from shm.protocol.frames import MalformedFrame, Status
from shm.protocol.handshake import OwnerAddress, Unreachable
from shm.tensors.contract import Mismatch

ATTACH_SECONDS = 0.005
"""How long one batch may wait for its callers to hand over regions."""


class _LinkOnDemand:
    """A frame whose tensors are all inline needs no link, and so works from any host."""

    def __init__(self, links: Links, owner: OwnerAddress) -> None:
        self.regions: dict[int, Attachment] = {}
        self._links = links
        self._owner = owner
        self._link: Link | None = None

    def attach(self, number: int) -> Attachment:
        self._link = self._link or self._links.to(self._owner)
        return self._link.attach(number)


class Descriptors:
    def __init__(self, engine: Engine, model: str, version: str = "1", ledger: Ledger | None = None) -> None:
        self.by_wire, self.by_reference, self.by_lane = Tally(), Tally(), Tally()
        self.fallbacks = 0
        self.links = Links(engine.turns, engine.placement.attach_device)
        lane_reader = FrameReader(engine.contract, self.by_lane, version)
        lane_reader.read_descriptor, lane_reader.wire_tally = self._read_carried, self.by_wire
        self.lanes = LaneServer(engine, lane_reader, self.links, ledger or Ledger(model, version, Path()))
        self._reader = FrameReader(engine.contract, self.by_reference, version)
        self._engine = engine
        self._model = model
        self._instance = int.from_bytes(os.urandom(6), "little")

    def receive(self, text: object, deadline: float) -> FrameJob | bytes:
        """A job to run, or the finished reply. Waits for regions until `deadline` at most."""
        try:
            purpose, owner, frame, lane, ticket = descriptor.decode(text, self._model)
            if purpose == Purpose.DESCRIBE:
                return frames.note_frame(
                    **self._engine.contract.to_json(), device=self._engine.placement.device
                )
            if purpose == Purpose.OPEN_LANE:
                self.lanes.open(owner, lane)
                return frames.note_frame(instance=self._instance, mailbox=mailbox.IS_SUPPORTED)
            return self._read(frame, Ticket(*ticket), _LinkOnDemand(self.links, owner), deadline)
        except NotAttached:
            return frames.failure_frame(
                Status.NOT_ATTACHED, "this process did not hand over its memory in time"
            )
        except (Unreachable, Mismatch, MalformedFrame) as error:
            self.fallbacks += isinstance(error, Unreachable)
            return refusal(error, self.by_reference)

    def close(self) -> None:
        self.lanes.close()
        self.links.close()

    def _read_carried(self, carried: str) -> FrameJob:
        """It gets a link to its own sender, never that of the lane, which is the gateway's."""
        request_id, _, text = carried.partition("\0")
        if isinstance(job := self.receive(text, time.monotonic() + ATTACH_SECONDS), bytes):
            raise Answered(job)
        job.request_id = job.request_id or request_id
        return job

    def _read(self, frame: bytes, ticket: Ticket, link: _LinkOnDemand, deadline: float) -> FrameJob | bytes:
        with self.links.changed:
            while True:
                try:
                    job = self._reader.read(frame, link)
                    job.claim = _claim(ticket, link) if ticket.region else None
                    if job.claim and not job.claim.is_valid:
                        return frames.failure_frame(Status.CLOSED, "the caller has withdrawn this request")
                    return job
                except NotAttached:
                    if (left := deadline - time.monotonic()) <= 0:
                        raise
                    self.links.changed.wait(left)


def _claim(ticket: Ticket, link: _LinkOnDemand) -> Claim:
    try:
        return Claim(ticket, link.attach(ticket.region))
    except (ValueError, TypeError, OverflowError) as error:
        raise MalformedFrame(f"the ticket does not lie within its region: {error}") from None
