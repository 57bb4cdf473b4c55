"""One attempt to send a request to one model, on the transport that is chosen for it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._protocols.base import Protocol
from amdinfer_client._routing import wire
from amdinfer_client._routing.choosing import Chooser
from amdinfer_client._routing.inputs import device_of, outputs_to_device
from amdinfer_client._routing.lanes import Lanes
from amdinfer_client._routing.reference import Reference
from amdinfer_client._routing.request import Request
from amdinfer_client._routing.result import LANE, REFERENCE, WIRE, Result
from amdinfer_client._routing.signature import Signature
from amdinfer_client._routing.triton_shm import TritonShm

_ASYNC_LANES, _ASYNC_REQUESTS = 64, 256
"""For each model, client and asyncio loop."""


class Route:
    def __init__(self, protocol: Protocol, signature: Signature, triton_shm: TritonShm) -> None:
        self.signature = signature
        self.chooser = Chooser(signature)
        self._protocol = protocol
        self._triton_shm = triton_shm
        self._reference: Reference | None = None
        self._lanes: Lanes | None = None

    def infer(self, request: Request) -> Result:
        signature = self.signature
        if signature.streaming:
            raise errors.RequestRejectedError(
                f"model '{signature.name}' is streaming; call client.stream, or use WebSocketClient"
            )
        if request.translate:
            request.translate(request, signature)
        transport, reason = self.chooser.choose(request)
        if request.waiter:
            result = self._in_turn(transport, request, request.waiter.in_turn)
        elif transport == LANE:
            result = (self._lanes or self.lanes(request)).infer(request)
        else:
            result = self._through_triton(transport, request)
        if reason and not result.reason:
            result.reason = reason
        return result

    def stream(self, request: Request, strict: bool) -> tuple[Any, Generator[Any, None, None] | None]:
        """The first answer, if there is one, and the rest. Unless `strict`, the transport is only a wish."""
        if not self.signature.streaming:
            return self.infer(request), None
        if request.translate:
            request.translate(request, self.signature)
        try:
            self.chooser.choose(request)
        except errors.TransportError as error:
            if strict:
                raise
            warnings.warn(f"this stream takes the wire: {error}", stacklevel=2)
        answers = wire.stream(self._protocol, self.signature, request)
        return next(answers, None), answers

    def lanes(self, request: Request) -> Lanes:
        if self._lanes is None:
            made = Lanes(self._by_reference(request))
            self._lanes = self._lanes or made  # Threads that start together must end with one set of lanes.
        return self._lanes

    def close(self) -> None:
        if self._lanes:
            self._lanes.close()

    def _in_turn(self, transport: str, request: Request, in_turn: Callable[..., Any]) -> Result:
        """A loop may hold any number of calls, and each that is under way takes a socket and memory."""
        if transport in (LANE, REFERENCE) and self._reference is None:
            in_turn((self, "first"), 1, self._by_reference, request)
        if transport == LANE:
            return in_turn((self, LANE), _ASYNC_LANES, self.lanes(request).infer, request)
        return in_turn(self, _ASYNC_REQUESTS, self._through_triton, transport, request)

    def _through_triton(self, transport: str, request: Request) -> Result:
        arrays, plan = request.check(self.signature)
        if transport == REFERENCE:
            result = self._by_reference(request).infer(arrays, request)
        elif plan.rows == 0:
            result = self._send_no_rows(arrays, request)
            result.transport = transport
        elif transport == WIRE:
            result = wire.infer(self._protocol, self.signature, request)
        else:
            result = self._triton_shm.infer(self.signature, request)
        if self.signature.is_cached:
            self.signature.check_cached_answer(result, plan)
        self.chooser.last_output_bytes = sum([array.nbytes for array in result.values()])
        if (device := device_of(arrays)) is not None:
            outputs_to_device(result, device)
        if request.in_config_shapes:
            result.update(self.signature.to_config_shapes("output", result))
        return result

    def _send_no_rows(self, arrays: dict[str, Any], request: Request) -> Result:
        """Triton's Python backend never answers a batch of no rows, so ours go inside a descriptor."""
        if not self.signature.why_no_descriptors:
            inline = {name: np.empty(array.shape, array.dtype) for name, array in arrays.items()}
            return self._by_reference(request).infer(inline, request)
        if self.signature.backend == "python" or self.signature.has_worker:
            raise errors.RequestRejectedError(f"model '{self.signature.name}' needs at least one row")
        return wire.infer(self._protocol, self.signature, request)

    def _by_reference(self, request: Request) -> Reference:
        if self._reference is None:
            made = Reference(self._protocol, self.signature, self._triton_shm, request)
            self._reference = self._reference or made
        return self._reference
