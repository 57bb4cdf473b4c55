"""The data plane of both protocols: runs a request on a lane, or says that it is one for Triton.

A request that Triton would refuse is one for Triton too, which then gives its own words for that.
"""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

import amdinfer_client as errors
from amdinfer_client import admin
from amdinfer_server.gateway.kserve.budget import Charge
from amdinfer_server.gateway.kserve.control import Control
from amdinfer_server.gateway.kserve.faults import BUSY, INTERNAL, INVALID, UNAVAILABLE, Fault
from amdinfer_server.gateway.kserve.messages import Answer, Inference, Tensor, Trip
from amdinfer_server.gateway.kserve.turnstile import Turnstile
from shm.caches import keep
from shm.limits import INLINE_BYTES, MAX_REQUEST_BYTES
from shm.link.lane import Lane
from shm.protocol import descriptor, frames
from shm.protocol.frames import MalformedFrame, Status
from shm.protocol.reserved import DESCRIPTOR_PARAMETER
from shm.protocol.verdicts import with_status
from shm.tensors import dtypes, strings
from shm.tensors.contract import Contract, Mismatch
from shm.tensors.model_config import config_tensors

_FRESH_SECONDS = 1.0
"""A lane closes when its model is replaced. Other changes, such as more instances, show this late."""
_RETRY_SECONDS, _KEPT_SECONDS, _ASK_SECONDS = 30, 60, 600
_LANES_FOR_AN_INSTANCE, _MOST_LANES_FOR_AN_INSTANCE = 4, 64
_QUICK_SECONDS = 0.01
"""A slower model gains nothing by a shortcut."""
_STRING_BYTES = 64
_LOGGED_ID = 128
_VERSION = re.compile(r"(?:0|[1-9][0-9]*)?")
"""Triton takes countless spellings of a number, and each would get lanes of its own."""
_TRITONS_PARAMETERS = frozenset({"sequence_id", "sequence_start", "sequence_end", "priority", "timeout"})
_CODES = {Status.REJECTED: INVALID, Status.OVERLOADED: UNAVAILABLE}
_UINT8 = np.dtype(np.uint8)

log = logging.getLogger(__name__)


def needs_triton(signature: admin.Signature) -> bool:
    batching = signature.config.get("dynamic_batching", {})
    waits_for_a_batch = int(batching.get("max_queue_delay_microseconds", 0)) > 0
    return bool(signature.why_no_descriptors or signature.needs_scheduler or waits_for_a_batch)


class Model:
    """The lanes to one model, under one config."""

    def __init__(self, protocol: admin.Protocol, signature: admin.Signature, queue_limit: int) -> None:
        self.signature = signature
        self.version = ""
        self.is_used = self.is_retired = self.is_unreachable = False
        self._packer, self._lanes, self._express_lanes = admin.fronting_lanes(
            protocol, signature, _ASK_SECONDS
        )
        width = min(max(_LANES_FOR_AN_INSTANCE, 2 * signature.max_batch_size), _MOST_LANES_FOR_AN_INSTANCE)
        self.turnstile = Turnstile(width * signature.instances, queue_limit)
        self._on_wire = Contract(
            config_tensors(signature.config, "input", False), (), signature.max_batch_size
        )
        self._outputs = {tensor.name for tensor in signature.outputs}
        self._needs: dict[tuple[Any, ...], int] = {}

    def needs(self, request: Inference) -> int:
        """The bytes that the known outputs will take, or -1 if the request is not for a lane."""
        for name, parameters, _ in request.outputs:
            if parameters or name not in self._outputs:
                return -1
        if DESCRIPTOR_PARAMETER in request.parameters:
            return 0 if self._is_by_reference(request) else -1
        if request.parameters and not _lanes_carry(request.parameters):
            return -1
        key = tuple(
            [(name, datatype, shape, data is None) for name, datatype, shape, data, _ in request.inputs]
        )
        known = self._needs.get(key, -1)
        if known < 0 and (known := self._plan(key)) >= 0:
            keep(self._needs, key, known)
        return known

    def run(self, request: Inference, has_left: Callable[[], bool]) -> Answer | None:
        """None if it has not run."""
        try:
            return (self._carry if DESCRIPTOR_PARAMETER in request.parameters else self._run)(
                request, has_left
            )
        except errors.BadStatus as error:
            self._failed(error)
            return None

    def carries(self, text: str) -> bool:
        """Whether this descriptor is one for a lane."""
        try:
            sent = descriptor.decode(text, self.signature.name)
        except MalformedFrame:
            return False
        return sent.purpose == descriptor.Purpose.INFER and len(text) < MAX_REQUEST_BYTES // 2

    def open_lane_to_each_instance(self) -> list[Lane]:
        """Or none: Triton picks the instance, and may never pick one."""
        lanes, count = {}, self.signature.instances
        for _ in range(4 * count):
            lane = self._express_lanes.open(admin.Request(self.signature.name, timeout=_ASK_SECONDS))
            lanes[lane.instance] = lane
            if len(lanes) == count:
                return list(lanes.values())
        return []

    def retire(self) -> None:
        self.is_retired = True
        self._lanes.close()

    def _is_by_reference(self, request: Inference) -> bool:
        wanted = [out.name for out in request.outputs]
        is_bare = len(request.parameters) == 1 and wanted == [self.signature.outputs[0].name]
        return is_bare and self.carries(request.parameters[DESCRIPTOR_PARAMETER])

    def _run(self, request: Inference, has_left: Callable[[], bool]) -> Answer | None:
        signature, arrays = self.signature, {tensor.name: _array(tensor) for tensor in request.inputs}
        if signature.wire_dims:
            arrays = signature.accept_shapes(arrays)[0]
        pack = partial(self._packer.pack, arrays, request.parameters, request.id)
        if (sent := self._send(request, pack, has_left)) is None:
            return None
        result = self._packer.unpack(*sent, admin.LANE)
        self.version = result.version
        if signature.wire_dims:
            result.update(signature.to_config_shapes("output", result))
        names = [name for name, _, _ in request.outputs]
        return Answer(
            result.version, [_tensor(*each) for each in result.items() if not names or each[0] in names]
        )

    def _carry(self, request: Inference, has_left: Callable[[], bool]) -> Answer | None:
        """The worker gets the descriptor as it came, and so uses only the memory and token that it names."""
        text = f"{request.id[:_LOGGED_ID]}\0{request.parameters[DESCRIPTOR_PARAMETER]}"
        if (
            sent := self._send(request, lambda: (frames.carrying(text.encode()), None, None), has_left)
        ) is None:
            return None
        reply = descriptor.REPLY_MARK + sent[0]
        self.version = self.version or frames.parse_head(frames.head_of(sent[0])).note.get("version", "")
        return Answer(self.version, [Tensor(request.outputs[0].name, "UINT8", (len(reply),), reply)])

    def _send(
        self, request: Inference, pack: Callable[[], Any], has_left: Callable[[], bool]
    ) -> tuple[bytearray, Any, Any] | None:
        """The reply, with the request's form and loan. It is packed in its turn, since that takes memory."""
        if request.trip:
            if request.trip.reply is None:
                raise self._death()
            return request.trip.reply, *pack()[1:]
        self.turnstile.enter(has_left)
        try:
            if self.is_retired:
                return None
            frame, form, loan = packed = pack()
            started = monotonic()
            reply: Any = self._lanes.infer(admin.Request(self.signature.name, inputs=packed))
        finally:
            self.turnstile.leave()
            if self.is_retired:  # A shortcut may keep this object long after.
                self._lanes.close()
        if loan is None and monotonic() - started < _QUICK_SECONDS:
            request.trip = Trip(self, frame, reply)
        return reply, form, loan

    def _death(self) -> Fault:
        return Fault(INTERNAL, f"Stub process '{self.signature.name}' is not healthy.")

    def _failed(self, error: errors.BadStatus) -> None:
        """Returns if the request has not run."""
        note = getattr(error, "note", {})
        if note.get("status") in (Status.REJECTED, Status.FAILED, Status.OVERLOADED):
            raise Fault(_CODES.get(note["status"], INTERNAL), with_status(note["status"], note["message"]))
        if isinstance(error, errors.TransportError):
            log.warning(
                "'%s' is served through Triton for now, which is slower: %s", self.signature.name, error
            )
            self.is_unreachable = True
        self.retire()
        if isinstance(error, errors.ConnectionError) and error.may_have_run:
            raise self._death()

    def _plan(self, key: tuple[Any, ...]) -> int:
        if not key or any(is_shared for *_, is_shared in key):
            return -1
        given = [(name, dtypes.from_name(datatype), shape) for name, datatype, shape, _ in key]
        try:
            if self._on_wire.plan(given).reshapes:
                return -1
            blanks = {name: np.broadcast_to(np.empty((), dtype), shape) for name, dtype, shape in given}
            return self._packer.contract.plan_for(self.signature.accept_shapes(blanks)[0]).output_bytes
        except Mismatch:
            return -1


class _Entry:
    def __init__(self) -> None:
        self.model: Model | None = None
        self.config: Any = None
        self.fresh_until = 0.0
        self.lock = threading.Lock()


class Plane:
    def __init__(self, protocol: admin.Protocol, control: Control, queue_limit: int) -> None:
        self.last_used_at = 0.0
        self._protocol = protocol
        self._control = control
        self._queue_limit = queue_limit
        self._entries: dict[tuple[str, str], _Entry] = {}

    def infer(self, request: Inference, charge: Charge, has_left: Callable[[], bool]) -> Answer | None:
        """None if the request has not run, and is to go on to Triton."""
        if request.trip:
            charge.add(len(request.trip.reply or b""), must=True)
            return request.trip.model.run(request, has_left)
        entry = self._entries.get(key := (request.model, request.version))
        if entry is None and not _VERSION.fullmatch(request.version):
            return None
        if entry is None or (entry.model.is_retired if entry.model else entry.fresh_until < monotonic()):
            entry = self._refresh(*key)
        if (model := entry.model) is None:
            return None
        model.is_used = True
        if (nbytes := model.needs(request)) < 0:
            return None
        charge.add(nbytes + sum([_string_bytes(t) for t in request.inputs if t.datatype == "BYTES"]))
        try:
            answer = model.run(request, has_left)
        except MemoryError as error:
            raise Fault(BUSY, str(error)) from None
        if answer and (more := sum([len(tensor.data) for tensor in answer.outputs]) - nbytes) > 0:
            charge.add(more, must=True)
        return answer

    def models(self) -> list[Model]:
        return [model for entry in list(self._entries.values()) if (model := entry.model)]

    def review(self) -> None:
        """Follow the configs of the models in use, and let go of the others."""
        for key, entry in list(self._entries.items()):
            if (model := entry.model) and model.is_used and entry.fresh_until < monotonic():
                model.is_used, self.last_used_at = False, monotonic()
                self._refresh(*key)
            elif entry.fresh_until < monotonic() - _KEPT_SECONDS and not entry.lock.locked():
                self._entries.pop(key, None)
                self._replace(entry, None)

    def _refresh(self, name: str, version: str) -> _Entry:
        key = name, version
        entry = self._entries.setdefault(key, _Entry())
        # While one caller asks, the others carry on as before, or go to Triton.
        if not entry.lock.acquire(blocking=False):
            return entry
        try:
            if entry.model and entry.model.is_unreachable:
                entry.model, entry.fresh_until = None, monotonic() + _RETRY_SECONDS
                return entry
            config = self._protocol.model_config(name, version, _ASK_SECONDS)
            if config != entry.config or not entry.model or entry.model.is_retired:
                self._replace(entry, None)
                self._replace(entry, self._open(name, version, config))
            entry.config, entry.fresh_until = config, monotonic() + _FRESH_SECONDS
        except (errors.BadStatus, Fault):
            self._entries.pop(key, None)
            self._replace(entry, None)
        finally:
            entry.lock.release()
        return entry

    def _replace(self, entry: _Entry, model: Model | None) -> None:
        old, entry.model = entry.model, model
        if old:
            old.retire()

    def _open(self, name: str, version: str, config: Mapping[str, Any]) -> Model | None:
        try:
            signature = admin.Signature(name, version, config, has_worker=True)
        except errors.BadStatus:
            return None
        if name == admin.CONTROL_MODEL or needs_triton(signature) or not self._control.runs_worker(name):
            return None
        return Model(self._protocol, signature, self._queue_limit)


def _lanes_carry(parameters: Mapping[str, Any]) -> bool:
    try:
        admin.checked_parameters(parameters)
    except errors.InvalidArgumentError:
        return False
    return _TRITONS_PARAMETERS.isdisjoint(parameters)


def _string_bytes(tensor: Tensor) -> int:
    return 3 * len(tensor.data) + _STRING_BYTES * int(np.prod(tensor.shape))


def _array(tensor: Tensor) -> np.ndarray:
    if tensor.datatype == "BYTES":
        return strings.unflatten(np.frombuffer(tensor.data, np.uint8), tensor.shape)
    array = np.ndarray(tensor.shape, dtypes.from_name(tensor.datatype), tensor.data)
    # A small copy costs less than the search for a view among our regions.
    return array.copy() if array.nbytes <= INLINE_BYTES else array


def _tensor(name: str, array: np.ndarray) -> Tensor:
    if array.dtype.hasobject:
        return Tensor(name, "BYTES", array.shape, strings.joined(array.ravel().tolist()))
    data = array.tobytes() if array.nbytes <= INLINE_BYTES else array.ravel().view(_UINT8).data
    return Tensor(name, dtypes.name_of(array.dtype), array.shape, data)
