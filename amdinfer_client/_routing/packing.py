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
from shm.protocol.frames import PLACE, SIZES, Layout, Status
from shm.tensors.contract import Contract, Mismatch
from shm.tensors.dtypes import TRITON_NAMES

_FIRST_GUESS_LIMIT = 256 << 20
_ndarray, _locate, _sizes = np.ndarray, host.locate, SIZES.unpack_from
_NO_OFFER = (0, 0, 0, 0)


_FAILURES: dict[str, type[errors.BadStatus]] = {
    Status.REJECTED: errors.RequestRejectedError,
    Status.UNREACHABLE: MemoryUnreachable,
    Status.NO_DEVICE: errors.TransportError,
    Status.NOT_ATTACHED: NotAttached,
    Status.CLOSED: Stale,
}


class Form:
    """All that requests with the same names, types and shapes have in common."""

    __slots__ = ("head", "known_room", "pack", "room", "rows", "varies")
    head: bytes
    pack: Any
    rows: int | None
    room: int
    """How many bytes to offer for outputs."""
    known_room: int
    varies: bool


class Loan:
    """The memory that a worker may use until it answers."""

    __slots__ = ("blocks", "device", "fence", "held", "offer", "reason")

    def __init__(self) -> None:
        self.held: list[Any] = []
        self.blocks: list[Block] = []
        self.offer: Block | None = None
        self.device: int | None = None
        self.fence: Any = None
        self.reason = ""

    def retire(self) -> None:
        for block in self.blocks:
            block.retire()


Packed = tuple[bytes, Form, "Loan | None"]


def failure(note: Mapping[str, Any], model: str, transport: str = "") -> errors.BadStatus:
    error = _FAILURES.get(note["status"], errors.BadStatus)(f"model '{model}': {note.get('message')}")
    if transport == LANE:  # It would have closed if the model had changed.
        error.model_may_differ = False  # type: ignore[attr-defined]
    return error


class Packer:
    """Safe for threads."""

    def __init__(self, signature: Signature, contract: Contract, device: str) -> None:
        self._signature = signature
        self.contract = contract
        self._worker_on_gpu = device != "cpu"
        self._forms: dict[tuple[Any, ...], Form] = {}
        self._replies: dict[bytes, list[Any]] = {}
        self._last_varying_room = 0

    def pack(self, inputs: Mapping[str, Any], parameters: Mapping[str, Any] | None) -> Packed:
        if type(inputs) is not dict:
            inputs = as_arrays(inputs, self._signature)
        key: list[Any] = []
        fields: list[Any] = []
        loan = None
        for name, array in inputs.items():
            if type(array) is not _ndarray or array.dtype not in TRITON_NAMES:
                array = as_array(name, array, self._signature)
                if array.dtype not in TRITON_NAMES:
                    self._signature.plan_for({name: array})  # Says what was expected.
            if type(array) is _ndarray:
                place = None if array.base is None else _locate(array)
                if place is None and array.nbytes <= INLINE_BYTES:
                    key += name, array.dtype, array.shape, False
                    fields.append(array.tobytes())
                    continue
                loan = loan or Loan()
                fields += place or self._copy_to_pool(name, array, loan)
            else:
                loan = loan or Loan()
                fields += self._place_device_array(name, array, loan)
            loan.held.append(array)
            key += name, array.dtype, array.shape, True
        if parameters:
            parameters = checked_parameters(parameters)
            key.append(repr(parameters))
        on_gpu = loan is not None and loan.device is not None and self._worker_on_gpu
        key.append(on_gpu)
        form = self._forms.get(tuple(key)) or self._new_form(key, parameters, on_gpu)
        if not (form.room or on_gpu):
            return form.pack(form.head, *fields, *_NO_OFFER), form, loan
        loan = loan or Loan()
        return form.pack(form.head, *fields, *self._offer(form.room, loan, on_gpu)), form, loan

    def unpack(self, reply: bytearray, form: Form, loan: Loan | None, transport: str) -> Result:
        """Raises the worker's error, if that is what the reply holds."""
        head = bytes(reply[: _sizes(reply)[1]])
        entries = self._replies.get(head) or self._learn_reply(head, transport)
        result = Result()
        result.transport = transport
        if loan is None or (loan.offer is None and loan.device is None and not loan.reason):
            for name, dtype, shape, _, start in entries:
                result[name] = _ndarray(shape, dtype, reply, start)
        else:
            self._unpack_loan(result, entries, reply, loan)
        if form.varies:
            self._learn_room(form, result, loan)
        return result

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
        if loan.device is not None:
            outputs_to_device(result, loan.device)

    def _copy_to_pool(self, name: str, array: Any, loan: Loan) -> tuple[int, int]:
        block = host.pool.allocate(array.nbytes)
        copy = block.view(array.shape, array.dtype)
        if type(array) is _ndarray:
            np.copyto(copy, array)
            loan.reason = f"'{name}' was copied once; a contiguous array from shm.empty needs no copy"
        else:
            array.get(out=copy)
            loan.reason = f"'{name}' was copied to the host, because the worker runs on the CPU"
        loan.blocks.append(block)
        return block.region.id, block.offset

    def _place_device_array(self, name: str, array: Any, loan: Loan) -> tuple[int, int]:
        from shm.cuda import memory

        if loan.device is None:
            loan.device = array.device.id
        elif loan.device != array.device.id:
            raise errors.RequestRejectedError(f"input '{name}' is on another GPU than the rest; use one")
        if not self._worker_on_gpu:
            return self._copy_to_pool(name, array, loan)
        if place := memory.locate(array):
            return place
        block = memory.copy_to_pool(array)
        loan.blocks.append(block)
        loan.reason = (
            f"'{name}' was copied once on the GPU: it is not contiguous, or its memory cannot be exported"
        )
        return block.region.id, block.offset

    def _offer(self, room: int, loan: Loan, on_gpu: bool) -> tuple[int, int, int, int]:
        if on_gpu and loan.device is not None:
            from shm.cuda import fences, memory

            block = memory.pool(loan.device).allocate(room)
            loan.fence = fences.after_queued_work(loan.device)
        else:
            block = host.pool.allocate(room)
        loan.offer = block
        loan.blocks.append(block)
        return block.region.id, block.offset, block.nbytes, loan.fence.id if loan.fence else 0

    def _new_form(self, key: list[Any], parameters: Mapping[str, Any] | None, on_gpu: bool) -> Form:
        tensors = list(zip(key[::4], key[1::4], key[2::4], key[3::4], strict=False))
        given = [tensor[:3] for tensor in tensors]
        try:
            plan = self.contract.plan(given)
            self._signature.contract.plan(given)  # A config may be stricter than its worker.
            layout = Layout(tensors, {"parameters": parameters} if parameters else None, has_offer=True)
        except (Mismatch, frames.MalformedFrame) as error:
            raise self._signature.rejection(error) from None
        form = Form()
        form.head, form.pack, form.rows = layout.head, layout.pack, plan.rows
        form.room = form.known_room = _room_for([output.nbytes for output in plan.known], on_gpu)
        form.varies = len(plan.known) < len(plan.outputs)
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

    def _learn_reply(self, head: bytes, transport: str) -> list[Any]:
        layout = frames.parse_head(head)
        if "status" in layout.note:
            raise failure(layout.note, self._signature.name, transport)
        entries = list(map(tuple, layout.entries))
        frames.remember(self._replies, head, entries, layout)
        return entries


def _room_for(sizes: list[int], on_gpu: bool) -> int:
    return sum([size + -size % PAGE for size in sizes if on_gpu or size > INLINE_BYTES])
