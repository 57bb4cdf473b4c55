"""The one place that chooses a request's transport."""

from __future__ import annotations

from time import monotonic

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._routing.request import Request
from amdinfer_client._routing.result import LANE, REFERENCE, TRITON_SHM, WIRE
from amdinfer_client._routing.signature import Signature
from shm.memory import host
from shm.protocol.reserved import SCHEDULING_PARAMETERS
from shm.tensors import strings

TRANSPORTS = ("auto", WIRE, TRITON_SHM, REFERENCE, LANE)
SHARE_FROM_BYTES = 64 << 10
"""Below this, sharing an ordinary array saves less than it costs."""
LANE_FROM_PLACEHOLDER_BYTES = 1 << 20
"""From here Triton's copy of a placeholder costs more than the rest of a request by reference."""
RETRY_SECONDS = 30.0
"""How long to stay on the wire after a refusal. Not for ever: replicas may share an address."""


def check_transport(transport: str) -> None:
    if transport not in TRANSPORTS:
        raise errors.InvalidArgumentError(
            f"{transport!r} is no transport; use one of {', '.join(TRANSPORTS)}"
        )


def _is_worth_sharing(array: np.ndarray) -> bool:
    return strings.size_of(array) >= SHARE_FROM_BYTES if array.dtype.hasobject else bool(host.locate(array))


class Chooser:
    """Chooses for one model, from its config and from how earlier requests went."""

    def __init__(self, signature: Signature) -> None:
        self.last_output_bytes = 0
        self._signature = signature
        self._takes_descriptors = not signature.why_no_descriptors
        self._may_skip_triton = self._takes_descriptors and not signature.needs_scheduler
        self._refusal = ""
        self._retry_at = 0.0

    def choose(self, request: Request) -> tuple[str, str]:
        """The transport, and the reason if there is one to give."""
        signature, asked = self._signature, request.transport
        if asked != "auto":
            if not (asked == LANE and self._takes_descriptors):
                self._check_forced(asked)
            return asked, ""
        if request.refusal or (self._refusal and monotonic() < self._retry_at):
            return WIRE, request.refusal or self._refusal
        # Headers and priorities are for Triton and the proxies before it, which a lane passes by.
        may_take_lane = self._may_skip_triton and not request.headers
        if request.parameters and not SCHEDULING_PARAMETERS.isdisjoint(request.parameters):
            may_take_lane = False
        if may_take_lane and request.prefer_lane:
            return LANE, ""
        arrays, plan = request.check(signature)
        if signature.streaming:
            return WIRE, "the model is streaming"
        shares = self._takes_descriptors
        size = max(plan.input_bytes, plan.output_bytes, self.last_output_bytes if shares else 0)
        if size < SHARE_FROM_BYTES:
            for array in arrays.values():
                if type(array) is not np.ndarray or (shares and _is_worth_sharing(array)):
                    break
            else:
                return WIRE, "the tensors are small"
        if not shares:
            return TRITON_SHM, f"the model {signature.why_no_descriptors}"
        if may_take_lane and signature.placeholder_bytes > LANE_FROM_PLACEHOLDER_BYTES:
            return LANE, "Triton would copy a placeholder as large as the model's inputs of fixed size"
        if request.prefer_lane and signature.needs_scheduler:
            return REFERENCE, f"a lane would pass by the config's {signature.needs_scheduler}"
        return REFERENCE, ""

    def refuse(self, reason: str) -> None:
        self._refusal, self._retry_at = reason, monotonic() + RETRY_SECONDS

    def _check_forced(self, transport: str) -> None:
        check_transport(transport)
        signature = self._signature
        if signature.streaming and transport != WIRE:
            others = "'auto' or 'wire'"
        elif transport in (REFERENCE, LANE) and not self._takes_descriptors:
            others = "'auto', 'triton-shm' or 'wire'"
        else:
            return
        raise errors.TransportError(
            f"model '{signature.name}' {signature.why_no_descriptors}, so it has no {transport!r} "
            f"transport; use {others}"
        )
