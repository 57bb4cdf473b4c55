"""Requests that come as frames, by reference or on a lane, and their replies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from amdinfer_worker.errors import WorkerError
from amdinfer_worker.running.jobs import Job, Tally
from amdinfer_worker.running.placement import Placement
from amdinfer_worker.worker import Arrays, Inputs
from shm.limits import INLINE_BYTES
from shm.link.attach import Link, NoDevice
from shm.link.tickets import Claim
from shm.memory.pool import PAGE
from shm.protocol import frames
from shm.protocol.frames import ID_TENSOR, OFFER, PLACE, SIZES, Layout, MalformedFrame, Status
from shm.protocol.handshake import Unreachable
from shm.tensors import dtypes, strings
from shm.tensors.contract import Contract

_ndarray = np.ndarray
_sizes, _place, _offer = SIZES.unpack_from, PLACE.unpack_from, OFFER.unpack_from


class Answered(Unreachable):
    """A descriptor that came down a lane is not to be run, and has this `reply`."""

    def __init__(self, reply: bytes) -> None:
        self.reply = reply


class Offer:
    """The block that a caller has set aside for outputs."""

    __slots__ = ("end", "next", "number", "placed", "region", "start")

    def __init__(self, region: Any, number: int, start: int, nbytes: int) -> None:
        self.region = region
        self.number = number
        self.start = self.next = start
        self.end = start + nbytes
        self.placed: dict[str, tuple[Any, int]] = {}

    def place(self, name: str, dtype: np.dtype, shape: tuple[int, ...], nbytes: int) -> Any:
        """An array in the block, or None if this output is better sent in the reply or does not fit."""
        if nbytes <= (0 if self.region.on_device else INLINE_BYTES) or self.next + nbytes > self.end:
            return None
        array = self.region.view(shape, dtype, self.next, True)
        self.placed[name] = array, self.next
        self.next += nbytes + -nbytes % PAGE
        return array


class FrameJob(Job):
    """It ends with `reply`, a frame."""

    reply = b""
    offer: Offer | None = None
    claim: Claim | None = None
    origin: Any
    entries: Sequence[Any] = ()
    """Where its inputs lay in the frame, if they were only numbers."""
    version: str
    replies: dict[tuple[Any, ...], Layout]

    def room(self, placement: Placement) -> dict[str, Any]:
        offer, room = self.offer, {}
        if offer is None or offer.region.device != placement.device:
            return placement.blank_outputs(self.plan)
        for name, dtype, shape, nbytes in self.plan.known:
            array = None if dtype.hasobject else offer.place(name, dtype, shape, nbytes)
            room[name] = placement.arrays.empty(shape, dtype) if array is None else array
        return room

    def finish(self, outputs: Arrays, room: Arrays, placement: Placement) -> None:
        key: tuple[Any, ...] = ((),)
        if self.plan.gives_strings:
            texts = {name: array for name, array in outputs.items() if array.dtype.hasobject}
            outputs = {**outputs, **{name: strings.flatten(a) for name, a in texts.items()}}
            key = (tuple((name, array.shape) for name, array in texts.items()),)
        places = self._store(self.offer, outputs, placement) if self.offer else None
        fields: tuple[Any, ...] = ()
        for name, array in outputs.items():
            if places and name in places:
                key += name, array.dtype, array.shape, True
                fields += places[name]
            else:
                key += name, array.dtype, array.shape, False
                fields += (array.tobytes(),)
        layout = self.replies.get(key) or self._new_reply_layout(key)
        self.reply = layout.pack(layout.head, *fields)

    def fail(self, status: str, message: str) -> None:
        self.failure, self.reply = (status, message), frames.failure_frame(status, message)

    def _store(self, offer: Offer, outputs: Arrays, placement: Placement) -> dict[str, tuple[int, int]]:
        """Put into the offered block the outputs that belong there, and return their regions and offsets."""
        placed, places, copies = offer.placed, {}, []
        for name, array in outputs.items():
            if name in placed and placed[name][0].shape != array.shape:
                del placed[name]  # Its declared shape was only a claim.
            if name in placed or offer.place(name, array.dtype, array.shape, array.nbytes) is not None:
                target, offset = placed[name]
                places[name] = offer.number, offset
                if target is not array:
                    copies.append((target, array))
        if copies and len(outputs) > 1:
            _refuse_overwrites(outputs, placed, placement)
        for target, array in copies:
            placement.store(target, array)
        return places

    def _new_reply_layout(self, key: tuple[Any, ...]) -> Layout:
        try:
            note = {"version": self.version} | ({"strings": dict(key[0])} if key[0] else {})
            layout = Layout(zip(key[1::4], key[2::4], key[3::4], key[4::4], strict=True), note)
        except MalformedFrame as error:
            raise WorkerError(f"the outputs cannot be sent: {error}. Name their axes in the worker") from None
        frames.remember(self.replies, key, layout, layout)
        return layout


def _refuse_overwrites(outputs: Arrays, placed: dict[str, tuple[Any, int]], placement: Placement) -> None:
    native, overlaps = placement.arrays.ndarray, placement.arrays.may_share_memory
    for name, (target, _) in placed.items():
        if outputs[name] is not target and type(target) is native:
            for other, array in outputs.items():
                if other != name and type(array) is native and overlaps(target, array):
                    raise WorkerError(
                        f"the worker returned out['{name}'] as '{other}'; return each by its name"
                    )


class FrameReader:
    """Turns frames into jobs. Each layout is parsed and checked once."""

    def __init__(self, contract: Contract, tally: Tally, version: str = "1") -> None:
        self.tally = self.wire_tally = tally
        """The second is for what the gateway has taken off the wire."""
        self.read_descriptor: Callable[[str], FrameJob] | None = None
        self._version = version
        self._contract = contract
        self._known: dict[bytes, Any] = {}
        self._replies: dict[tuple[Any, ...], Layout] = {}

    def read(self, frame: bytes, link: Link | Any) -> FrameJob:
        """Raises NotAttached to be tried again later; Unreachable, Mismatch or MalformedFrame for good."""
        head = frame[: _sizes(frame)[1]]
        if not head and self.read_descriptor:
            return self.read_descriptor(frame[SIZES.size :].decode(errors="replace"))
        entries, offer_start, plan, parameters, flat, tally = self._known.get(head) or self._learn(head)
        inputs = Inputs()
        if parameters:
            inputs.parameters = parameters
        job = FrameJob(plan, inputs, tally)
        job.replies, job.version = self._replies, self._version
        try:
            for name, dtype, shape, in_region, start in entries:
                if in_region:
                    number, offset = _place(frame, start)
                    if offset % dtype.itemsize:
                        raise ValueError("it is not aligned")
                    region = link.regions.get(number) or link.attach(number)
                    inputs[name] = region.view(shape, dtype, offset, False)
                else:
                    inputs[name] = _ndarray(shape, dtype, frame, start)
            if flat:
                _unflatten(job, flat)
            else:
                job.entries = entries
            number, offset, nbytes, fence = _offer(frame, offer_start)
            if number:
                region = link.regions.get(number) or link.attach(number)
                if offset + nbytes > region.nbytes or offset % 16:
                    raise ValueError("the block for outputs does not fit")
                job.offer = Offer(region, number, offset, nbytes)
            if fence:
                job.fence = link.regions.get(fence) or link.attach(fence)
        except (ValueError, TypeError, OverflowError) as error:
            raise MalformedFrame(f"a tensor does not lie within its region: {error}") from None
        return job

    def _learn(self, head: bytes) -> Any:
        layout = frames.parse_head(head)
        parameters = layout.note.get("parameters", {})
        if not (layout.offer_start and isinstance(parameters, dict)):
            raise MalformedFrame("the frame is not a request")
        texts = frames.string_shapes(layout)
        given = {entry.name: entry[:3] for entry in layout.entries}
        flat: dict[str, Any] = {ID_TENSOR: None} if given.pop(ID_TENSOR, None) else {}
        given |= {name: (name, dtypes.BYTES, shape) for name, shape in texts.items()}
        plan = self._contract.plan(given.values())
        flat |= {name: plan.reshapes.get(name, shape) for name, shape in texts.items()}
        entries = [
            entry if entry.name in flat else entry._replace(shape=plan.reshapes.get(entry.name, entry.shape))
            for entry in layout.entries
        ]
        tally = self.wire_tally if layout.note.get("wire") else self.tally
        known = list(map(tuple, entries)), layout.offer_start, plan, MappingProxyType(parameters), flat, tally
        frames.remember(self._known, head, known, layout)
        return known


def _unflatten(job: FrameJob, shapes: dict[str, Any]) -> None:
    inputs = job.inputs
    for name, shape in shapes.items():
        if type(inputs[name]) is not _ndarray:
            raise ValueError("text is on a GPU")
        if name == ID_TENSOR:
            job.request_id = inputs.pop(name).tobytes().rstrip(b"\0").decode(errors="replace")
        else:
            inputs[name] = strings.unflatten(inputs[name], shape)
            inputs[name].flags.writeable = False


def refusal(error: Exception, tally: Tally) -> bytes:
    """The reply to a frame that could not become a job."""
    if isinstance(error, Answered):
        return error.reply
    if isinstance(error, Unreachable):
        status = Status.NO_DEVICE if isinstance(error, NoDevice) else Status.UNREACHABLE
        return frames.failure_frame(status, str(error))
    tally.requests += 1
    tally.failures += 1
    return frames.failure_frame(Status.REJECTED, str(error))
