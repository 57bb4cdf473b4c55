"""Packs a request into a frame and unpacks the reply, for the by-reference transport and the lane."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._routing.inputs import as_array, as_arrays, checked_parameters, outputs_to_device
from amdinfer_client._routing.result import LANE, Result
from amdinfer_client._routing.signature import Signature
from amdinfer_client._routing.unsent import MemoryUnreachable, NotAttached, Stale
from shm.limits import INLINE_BYTES
from shm.memory import host
from shm.memory.pool import PAGE, Block
from shm.protocol import frames
from shm.protocol.frames import ID_TENSOR, PLACE, SIZES, Layout, Status
from shm.tensors import any_array, dtypes, strings
from shm.tensors.contract import Contract, Mismatch
from shm.tensors.dtypes import TRITON_NAMES

_FIRST_GUESS_LIMIT = 256 << 20
_ndarray, _locate, _sizes = np.ndarray, host.locate, SIZES.unpack_from
_ID_BYTES = 128
"""A request's id is only for the log."""
_NO_OFFER = (0, 0, 0, 0)
_NO_EXTRAS = (False, ())


_FAILURES: dict[str, type[errors.BadStatus]] = {
    Status.REJECTED: errors.RequestRejectedError,
    Status.UNREACHABLE: MemoryUnreachable,
    Status.NO_DEVICE: errors.TransportError,
    Status.NOT_ATTACHED: NotAttached,
    Status.CLOSED: Stale,
}


class Form:
    """All that requests with the same names, types and shapes have in common."""

    __slots__ = ("head", "in_config_shapes", "known_room", "pack", "room", "rows", "varies")
    head: bytes
    pack: Any
    rows: int | None
    room: int
    """How many bytes to offer for outputs."""
    known_room: int
    varies: bool
    in_config_shapes: bool


class Loan:
    """The memory that a worker may use until it answers."""

    __slots__ = ("device", "fence", "held", "offer", "reason", "unplaced")

    def __init__(self) -> None:
        self.held: list[Any] = []
        self.unplaced: list[tuple[int, str, Any]] = []
        self.offer: Block | None = None
        self.device: int | None = None
        self.fence: Any = None
        self.reason = ""


_Reply = tuple[list[Any], str, dict[str, tuple[int, ...]]]
Packed = tuple[bytes, Form, "Loan | None"]


def failure(note: Mapping[str, Any], model: str, transport: str = "") -> errors.BadStatus:
    error = _FAILURES.get(note["status"], errors.BadStatus)(f"model '{model}': {note.get('message')}")
    error.note = note  # type: ignore[attr-defined]
    if transport == LANE:  # It would have closed if the model had changed.
        error.model_may_differ = False  # type: ignore[attr-defined]
    return error


class Packer:
    """Safe for threads."""

    blanks_offers = False
    """For a process that serves many callers from one pool: an unwritten output must not show another's."""

    def __init__(self, signature: Signature, contract: Contract, device: str) -> None:
        self._signature = signature
        self.contract = contract
        self._worker_on_gpu = device != "cpu"
        self._string_inputs = {tensor.name for tensor in contract.inputs if tensor.dtype.hasobject}
        self._needs_rewriting = bool(self._string_inputs or signature.wire_dims)
        self._forms: dict[tuple[Any, ...], Form] = {}
        self._replies: dict[bytes, _Reply] = {}
        self._last_varying_room = 0

    def pack(
        self,
        inputs: Mapping[str, Any],
        parameters: Mapping[str, Any] | None,
        request_id: str = "",
        tiny: int = -1,
    ) -> Packed:
        """A shared array of up to `tiny` bytes is copied into the frame, as an ordinary one is."""
        extras: tuple[Any, ...] = _NO_EXTRAS
        if type(inputs) is not dict or request_id or self._needs_rewriting:
            inputs, extras = self._rewrite(inputs, request_id)
        key: list[Any] = []
        fields: list[Any] = []
        loan = None
        for name, array in inputs.items():
            if type(array) is not _ndarray or array.dtype not in TRITON_NAMES:
                array = as_array(name, array, self._signature)
                if dtypes.name_of(array.dtype) in ("", "BYTES"):
                    self._signature.plan_for({name: array})  # Says what was expected.
            may_be_shared = type(array) is _ndarray and array.base is not None and array.nbytes > tiny
            place = _locate(array) if may_be_shared else None
            if place is None and type(array) is _ndarray and array.nbytes <= INLINE_BYTES:
                key += name, array.dtype, array.shape, False
                fields.append(array.tobytes())
                continue
            loan = loan or Loan()
            loan.held.append(array)
            if place is None:  # Nothing is copied until the request is known to be good.
                loan.unplaced.append((len(fields), name, array))
                loan.device = _device_of(name, array, loan.device)
            fields += place or (0, 0)
            key += name, array.dtype, array.shape, True
        if parameters:
            parameters = checked_parameters(parameters)
        on_gpu = loan is not None and loan.device is not None and self._worker_on_gpu
        key.append((repr(parameters) if parameters else "", on_gpu, extras))
        form = self._forms.get(tuple(key)) or self._new_form(key, parameters)
        if loan:
            for index, name, array in loan.unplaced:
                fields[index : index + 2] = self._place(name, array, loan)
        if not (form.room or on_gpu):
            return form.pack(form.head, *fields, *_NO_OFFER), form, loan
        loan = loan or Loan()
        return form.pack(form.head, *fields, *self._offer(form, loan, on_gpu)), form, loan

    def unpack(self, reply: bytearray, form: Form, loan: Loan | None, transport: str) -> Result:
        """Raises the worker's error, if that is what the reply holds."""
        head = bytes(reply[: _sizes(reply)[1]])
        entries, version, texts = self._replies.get(head) or self._learn_reply(head, transport)
        result = Result()
        result.transport, result.version = transport, version
        if loan is None or (loan.offer is None and not loan.reason):
            for name, dtype, shape, _, start in entries:
                result[name] = _ndarray(shape, dtype, reply, start)
        else:
            self._unpack_loan(result, entries, reply, loan)
        if form.varies:
            self._learn_room(form, result, loan)
            for name, shape in texts.items():
                result[name] = strings.unflatten(any_array.on_host(result[name]), shape)
        if loan and loan.device is not None:
            outputs_to_device(result, loan.device)
        if form.in_config_shapes:
            result.update(self._signature.to_config_shapes("output", result))
        return result

    def _rewrite(self, inputs: Mapping[str, Any], request_id: str) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """The tensors as a frame carries them, whether they had the config's shapes, and those of strings."""
        arrays, in_config_shapes = self._signature.accept_shapes(as_arrays(inputs, self._signature))
        texts = tuple((name, array.shape) for name, array in arrays.items() if array.dtype.hasobject)
        if texts:
            self._signature.plan_for(arrays)
            arrays |= {name: strings.flatten(arrays[name]) for name, _ in texts}
        if request_id:
            text = request_id.encode(errors="replace")[:_ID_BYTES]
            arrays[ID_TENSOR] = np.frombuffer(text.ljust(_ID_BYTES, b"\0"), np.uint8)
        return arrays, (in_config_shapes, texts)

    def _unpack_loan(self, result: Result, entries: list[Any], reply: bytearray, loan: Loan) -> None:
        offer: Any = loan.offer
        offsets = {}
        used = 0
        for name, dtype, shape, in_region, start in entries:
            if in_region:
                offsets[name] = offset = PLACE.unpack_from(reply, start)[1] - offer.offset
                used = max(used, offset + math.prod(shape) * dtype.itemsize)
        if used:
            offer.shrink(used)
        for name, dtype, shape, in_region, start in entries:
            result[name] = (
                offer.view(shape, dtype, offsets[name]) if in_region else _ndarray(shape, dtype, reply, start)
            )
        if loan.reason:
            result.reason = loan.reason

    def _copy_to_pool(self, name: str, array: Any, loan: Loan) -> tuple[int, int]:
        block = host.pool.allocate(array.nbytes)
        copy = block.view(array.shape, array.dtype)
        if type(array) is _ndarray and name in self._string_inputs:
            np.copyto(copy, array)
            loan.reason = f"'{name}' was copied, as strings always are"
        elif type(array) is _ndarray:
            np.copyto(copy, array)
            loan.reason = f"'{name}' was copied once; a contiguous array from shm.empty needs no copy"
        else:
            array.get(out=copy)
            loan.reason = f"'{name}' was copied to the host, because the worker runs on the CPU"
        loan.held.append(block)
        return block.region.id, block.offset

    def _place(self, name: str, array: Any, loan: Loan) -> tuple[int, int]:
        if type(array) is _ndarray or not self._worker_on_gpu:
            return self._copy_to_pool(name, array, loan)
        from shm.cuda import memory

        if place := memory.locate(array):
            return place
        block = memory.copy_to_pool(array)
        loan.held.append(block)
        loan.reason = (
            f"'{name}' was copied once on the GPU: it is not contiguous, or its memory cannot be exported"
        )
        return block.region.id, block.offset

    def _offer(self, form: Form, loan: Loan, on_gpu: bool) -> tuple[int, int, int, int]:
        if on_gpu and loan.device is not None:
            from shm.cuda import fences, memory

            block = memory.pool(loan.device).allocate(form.room)
            loan.fence = fences.after_queued_work(loan.device)
        else:
            block = host.pool.allocate(form.room)
            if self.blanks_offers:
                np.asarray(block)[: form.known_room] = 0
        loan.offer = block
        return block.region.id, block.offset, block.nbytes, loan.fence.id if loan.fence else 0

    def _new_form(self, key: list[Any], parameters: Mapping[str, Any] | None) -> Form:
        _, on_gpu, (in_config_shapes, texts) = key[-1]
        tensors = list(zip(key[::4], key[1::4], key[2::4], key[3::4], strict=False))
        given = {tensor[0]: tensor[:3] for tensor in tensors if tensor[0] != ID_TENSOR}
        given |= {name: (name, dtypes.BYTES, shape) for name, shape in texts}
        note = {"parameters": parameters, "strings": dict(texts), "wire": self.blanks_offers}
        try:
            plan = self.contract.plan(given.values())
            self._signature.contract.plan(given.values())  # A config may be stricter than its worker.
            layout = Layout(tensors, {name: value for name, value in note.items() if value}, has_offer=True)
        except (Mismatch, frames.MalformedFrame) as error:
            raise self._signature.rejection(error) from None
        form = Form()
        form.head, form.pack, form.rows = layout.head, layout.pack, plan.rows
        form.in_config_shapes = in_config_shapes
        sizes = [output.nbytes for output in plan.known if not output.dtype.hasobject]
        form.room = form.known_room = _room_for(sizes, on_gpu)
        form.varies = len(sizes) < len(plan.outputs)
        if form.varies:
            guess = _room_for([min(plan.input_bytes, _FIRST_GUESS_LIMIT)], on_gpu)
            form.room += max(guess, self._last_varying_room)
        frames.remember(self._forms, tuple(key), form, layout)
        return form

    def _learn_room(self, form: Form, result: Result, loan: Loan | None) -> None:
        """Offer a little more than was needed, and forget a large answer only slowly."""
        on_gpu = bool(loan and loan.device is not None and self._worker_on_gpu)
        needed = _room_for([array.nbytes for array in result.values()], on_gpu) - form.known_room
        fading = (form.room - form.known_room) * 3 // 4
        varying = max(needed + needed // 8, fading if fading > INLINE_BYTES else 0)
        form.room = form.known_room + varying
        self._last_varying_room = varying

    def _learn_reply(self, head: bytes, transport: str) -> _Reply:
        layout = frames.parse_head(head)
        if "status" in layout.note:
            raise failure(layout.note, self._signature.name, transport)
        entries = list(map(tuple, layout.entries))
        known = entries, layout.note.get("version", ""), frames.string_shapes(layout)
        frames.remember(self._replies, head, known, layout)
        return known


def _device_of(name: str, array: Any, of_the_rest: int | None) -> int | None:
    if type(array) is _ndarray:
        return of_the_rest
    if of_the_rest not in (None, array.device.id):
        raise errors.RequestRejectedError(f"input '{name}' is on another GPU than the rest; use one")
    return array.device.id


def _room_for(sizes: list[int], on_gpu: bool) -> int:
    return sum([size + -size % PAGE for size in sizes if on_gpu or size > INLINE_BYTES])
