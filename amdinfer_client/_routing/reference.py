"""Triton requests that carry only a descriptor."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from amdinfer_client import _errors as errors
from amdinfer_client._protocols.base import Protocol
from amdinfer_client._routing.packing import MemoryUnreachable, NotAttached, Packer, failure
from amdinfer_client._routing.result import REFERENCE, Result
from amdinfer_client._routing.signature import Signature
from amdinfer_client._routing.wire import Options
from shm.link import owner
from shm.protocol import frames
from shm.protocol.descriptor import NO_OWNER, Descriptor, Purpose
from shm.protocol.handshake import Unreachable, explain_os_error
from shm.protocol.reserved import DESCRIPTOR_INPUT, REPLY_OUTPUT
from shm.tensors.contract import Contract

_ATTACH_PATIENCE = 10.0
_LONGEST_PAUSE = 0.1
_SCHEDULING_PARAMETERS = ("priority", "timeout")


def current_owner() -> owner.Owner:
    try:
        return owner.current()
    except (Unreachable, OSError, RuntimeError) as error:  # The last: no room for a thread.
        raise MemoryUnreachable(f"this process cannot share its memory: {explain_os_error(error)}") from error


class Reference:
    """Made with one request, which asks the worker for its declaration."""

    def __init__(self, protocol: Protocol, signature: Signature, timeout: float | None) -> None:
        self.signature = signature
        self._protocol = protocol
        described = self.ask(Descriptor(Purpose.DESCRIBE), timeout)
        self.packer = Packer(signature, Contract.from_json(described), described["device"])

    def ask(self, descriptor: Descriptor, timeout: float | None) -> Mapping[str, Any]:
        """Send a descriptor that runs no inference, and return the note of its reply."""
        try:
            reply = self._exchange(descriptor, 1, Options(timeout=timeout))
        except errors.ConnectionError as error:
            error.may_have_run = False
            raise
        note = frames.parse_head(frames.head_of(reply)).note
        if "status" in note:
            raise failure(note, self.signature.name)
        return note

    def infer(self, inputs: Mapping[str, Any], options: Options) -> Result:
        frame, form, loan = self.packer.pack(inputs, options.parameters)
        descriptor = Descriptor(Purpose.INFER, current_owner().address if loan else NO_OWNER, frame)
        if options.parameters:
            for_triton = {
                key: options.parameters[key] for key in _SCHEDULING_PARAMETERS if key in options.parameters
            }
            options = options._replace(parameters=for_triton)
        give_up = time.monotonic() + min(_ATTACH_PATIENCE, options.timeout or _ATTACH_PATIENCE)
        pause = 0.001
        while True:
            try:
                reply = self._exchange(descriptor, form.rows or 1, options)
            except errors.RequestRejectedError:
                raise
            except BaseException as error:
                if loan and getattr(error, "may_have_run", True):
                    loan.retire()
                raise
            try:
                return self.packer.unpack(reply, form, loan, REFERENCE)
            except NotAttached as error:
                # The first answer may have spent all that time in Triton's queue.
                refusal = current_owner().last_refusal
                if (pause > 0.004 and time.monotonic() > give_up) or (refusal and pause >= _LONGEST_PAUSE):
                    raise MemoryUnreachable(f"{error}. {refusal}") from None
            time.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)

    def _exchange(self, descriptor: Descriptor, rows: int, options: Options) -> bytearray:
        tensor = descriptor.encode(rows if self.signature.max_batch_size else None)
        outputs: Any = self._protocol.infer(
            options.call(self.signature, {DESCRIPTOR_INPUT: tensor}), options.timeout
        )
        return bytearray(outputs[REPLY_OUTPUT].data)
