"""Triton requests that carry a descriptor in a parameter, and placeholders for the model's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._protocols.base import Call, Protocol
from amdinfer_client._routing import wire
from amdinfer_client._routing.packing import Packer, failure
from amdinfer_client._routing.request import Request
from amdinfer_client._routing.result import REFERENCE, Result
from amdinfer_client._routing.signature import Signature
from amdinfer_client._routing.triton_shm import TritonShm
from amdinfer_client._routing.unsent import MemoryUnreachable, NotOurs, asking
from shm.caches import keep
from shm.link import owner
from shm.link.tickets import Ticket
from shm.protocol import descriptor, frames
from shm.protocol.descriptor import NO_OWNER, Descriptor, Purpose
from shm.protocol.handshake import Unreachable, explain_os_error
from shm.protocol.reserved import DESCRIPTOR_PARAMETER, SCHEDULING_PARAMETERS
from shm.tensors.contract import Contract

_ON_THE_WIRE_BYTES = 64 << 10
"""Larger placeholders lie in Triton's shared memory."""


def current_owner() -> owner.Owner:
    try:
        return owner.current()
    except (Unreachable, OSError, RuntimeError) as error:  # The last: no room for a thread.
        raise MemoryUnreachable(f"this process cannot share its memory: {explain_os_error(error)}") from error


def _lend() -> tuple[owner.Owner, Ticket]:
    lender = current_owner()
    lender.sweep()
    try:
        return lender, lender.ledger.issue()
    except (OSError, MemoryError, IndexError) as error:
        raise MemoryUnreachable(f"this process cannot lend more memory: {explain_os_error(error)}") from error


class Reference:
    """Made with one request, which asks the worker for its declaration."""

    def __init__(
        self, protocol: Protocol, signature: Signature, triton_shm: TritonShm | None, request: Request
    ) -> None:
        self.signature = signature
        self._protocol = protocol
        self._triton_shm = triton_shm if signature.placeholder_bytes > _ON_THE_WIRE_BYTES else None
        self._placeholders: dict[int, dict[str, np.ndarray]] = {}
        described = self.ask(Descriptor(Purpose.DESCRIBE), request)
        self.packer = Packer(signature, Contract.from_json(described), described["device"])

    def ask(self, question: Descriptor, request: Request) -> Mapping[str, Any]:
        """Send a descriptor that runs no inference, and return the note of its reply."""
        with asking():
            try:
                call = Call(self.signature.name, {}, self.signature.version)
                reply = self._exchange(question, call, 1, request)
            except errors.ConnectionError as error:
                error.may_have_run = False  # The caller's request has not been sent yet.
                raise
        note = frames.parse_head(frames.head_of(reply)).note
        if "status" in note:
            raise failure(note, self.signature.name)
        return note

    def infer(self, arrays: Mapping[str, Any], request: Request) -> Result:
        if request.packed is None or request.packed[0] is not self:
            request.packed = self, *self.packer.pack(arrays, request.parameters)
        _, frame, form, loan = request.packed
        call, given = request.call({}), request.parameters or {}
        call.parameters = {key: given[key] for key in SCHEDULING_PARAMETERS if key in given}
        if loan is None:
            reply = self._exchange(Descriptor(Purpose.INFER, NO_OWNER, frame), call, form.rows or 1, request)
            return self.packer.unpack(reply, form, loan, REFERENCE)
        lender, ticket = _lend()
        sent = Descriptor(Purpose.INFER, lender.address, frame, ticket=ticket)
        try:
            reply = self._exchange(sent, call, form.rows or 1, request)
        except BaseException:
            lender.ledger.withdraw(ticket, loan)
            request.packed = None
            raise
        lender.ledger.settle(ticket)
        return self.packer.unpack(reply, form, loan, REFERENCE)

    def _exchange(self, sent: Descriptor, call: Call, rows: int, request: Request) -> bytearray:
        call.inputs = self._placeholders.get(rows) or self._new_placeholders(rows)
        call.parameters = {**(call.parameters or {}), DESCRIPTOR_PARAMETER: sent.encode(call.model)}
        call.opaque_output = self.signature.outputs[0].name
        try:
            outputs: Any = self._send(call, request)
        except errors.BadStatus as error:
            if type(error) is errors.BadStatus:  # Our workers answer in a frame, even when they fail.
                error.model_may_differ = True  # type: ignore[attr-defined]
            raise
        if (reply := descriptor.unwrap_reply(outputs.get(call.opaque_output, b""))) is None:
            raise NotOurs(f"model '{call.model}' is no longer run by an amdinfer worker")
        return reply

    def _send(self, call: Call, request: Request) -> Mapping[str, Any]:
        if self._triton_shm:
            try:
                return self._triton_shm.send_blanks(call, request)
            except MemoryUnreachable:
                self._triton_shm = None
        return wire.send(self._protocol, call, request)

    def _new_placeholders(self, rows: int) -> dict[str, np.ndarray]:
        """They have the request's rows, for Triton to count, as long as that is cheap."""
        signature = self.signature
        if rows > 1 and rows * signature.placeholder_bytes > _ON_THE_WIRE_BYTES:
            return self._placeholders.get(1) or self._new_placeholders(1)
        batch = (rows,) if signature.max_batch_size else ()
        made = {t.name: np.zeros((*batch, *t.dims[len(batch) :]), t.dtype) for t in signature.placeholders}
        made |= {
            name: np.full(array.shape, b"", object) for name, array in made.items() if array.dtype.hasobject
        }
        return keep(self._placeholders, rows, made)
