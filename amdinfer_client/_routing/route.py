"""The choice of a transport for each request to one model."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._protocols.base import Protocol
from amdinfer_client._routing import wire
from amdinfer_client._routing.inputs import as_arrays, checked_parameters, device_of, outputs_to_device
from amdinfer_client._routing.lanes import Lanes
from amdinfer_client._routing.packing import MemoryUnreachable
from amdinfer_client._routing.reference import Reference
from amdinfer_client._routing.result import LANE, REFERENCE, TRITON_SHM, WIRE, Result, result_of
from amdinfer_client._routing.signature import Signature
from amdinfer_client._routing.triton_shm import TritonShm
from shm.caches import keep
from shm.memory import host
from shm.tensors.contract import Plan
from shm.tensors.dtypes import TRITON_NAMES

SHARE_FROM_BYTES = 64 << 10
"""Below this, sharing an ordinary array saves less than it costs."""
RETRY_SECONDS = 30.0
"""How long to stay on the wire after a refusal. Not for ever: replicas may share an address."""
TRANSPORTS = ("auto", WIRE, TRITON_SHM, REFERENCE, LANE)
_SMALL = "the tensors are small"


def check_transport(transport: str) -> None:
    if transport not in TRANSPORTS:
        raise errors.InvalidArgumentError(
            f"{transport!r} is no transport; use one of {', '.join(TRANSPORTS)}"
        )


class Route:
    def __init__(self, protocol: Protocol, signature: Signature, triton_shm: TritonShm) -> None:
        self.signature = signature
        self.lanes: Lanes | None = None
        """Set while the lane is known to work."""
        self._protocol = protocol
        self._triton_shm = triton_shm
        self._reference: Reference | None = None
        self._sent_as_they_are: dict[tuple[Any, ...], str] = {}
        self._last_output_bytes = 0
        self._refusal = ""
        self._retry_at = 0.0

    def infer(
        self, inputs: Mapping[str, Any], transport: str, prefer_lane: bool, options: wire.Options
    ) -> Result:
        """Choosing is a tenth of a small call on the wire, so one that is like an earlier one skips it."""
        if type(inputs) is not dict or options.parameters:
            return self._choose_and_send(inputs, transport, prefer_lane, options)
        likeness: tuple[Any, ...] = (transport, prefer_lane)
        for name, array in inputs.items():
            if type(array) is not np.ndarray or array.base is not None:
                return self._choose_and_send(inputs, transport, prefer_lane, options)
            likeness += name, array.dtype, array.shape, array.strides
        if (reason := self._sent_as_they_are.get(likeness)) is not None:
            outputs = self._protocol.infer(options.call(self.signature, inputs), options.timeout)
            return result_of(outputs, WIRE, reason)
        result = self._choose_and_send(inputs, transport, prefer_lane, options)
        if result.transport == WIRE and self._always_goes_so(inputs, transport, result):
            keep(self._sent_as_they_are, likeness, result.reason)
        return result

    def _always_goes_so(self, arrays: dict[str, np.ndarray], transport: str, result: Result) -> bool:
        signature = self.signature
        if signature.wire_dims:
            return False
        if not all(
            a.ndim and a.size and a.flags.c_contiguous and a.dtype in TRITON_NAMES for a in arrays.values()
        ):
            return False
        plan = signature.plan_for(arrays)
        stays_small = result.reason == _SMALL and len(plan.known) == len(plan.outputs)
        return plan.input_bytes < SHARE_FROM_BYTES and (transport == WIRE or stays_small)

    def _choose_and_send(
        self, inputs: Mapping[str, Any], transport: str, prefer_lane: bool, options: wire.Options
    ) -> Result:
        check_transport(transport)
        if self.signature.streaming:
            raise errors.RequestRejectedError(
                f"model '{self.signature.name}' is streaming; call client.stream, or use WebSocketClient"
            )
        arrays = as_arrays(inputs, self.signature)
        if options.parameters:
            options = options._replace(parameters=checked_parameters(options.parameters))
        plan = self.signature.plan_for(arrays)
        if transport != "auto":
            return self._send(transport, arrays, plan, options)
        transport, reason = self._choose(arrays, plan, prefer_lane)
        if transport != WIRE:
            try:
                result = self._send(transport, arrays, plan, options)
                result.reason = result.reason or reason
                return result
            except MemoryUnreachable as error:
                reason = self.refuse(error)
            except MemoryError as error:
                if transport != TRITON_SHM:
                    raise
                reason = str(error)
        result = self._send(WIRE, arrays, plan, options)
        result.reason = reason
        return result

    def open_lanes(self, timeout: float | None) -> Lanes:
        if (lanes := self.lanes) is None:
            lanes = Lanes(self._by_reference(LANE, timeout))
            lanes.idle.append(lanes.open(timeout))
            self.lanes = lanes
        return lanes

    def may_share(self) -> bool:
        return not self._refusal or time.monotonic() >= self._retry_at

    def refuse(self, error: MemoryUnreachable) -> str:
        self.lanes = None
        self._refusal, self._retry_at = str(error), time.monotonic() + RETRY_SECONDS
        return self._refusal

    def close(self) -> None:
        if self.lanes:
            self.lanes.close()

    def _choose(self, arrays: Mapping[str, Any], plan: Plan, prefer_lane: bool) -> tuple[str, str]:
        ours = self.signature.ours
        if not self.may_share():
            return WIRE, self._refusal
        if ours and prefer_lane:
            return LANE, ""
        output_bytes = max(
            self._last_output_bytes if ours else 0, sum([output.nbytes for output in plan.known])
        )
        worth_sharing = max(plan.input_bytes, output_bytes) >= SHARE_FROM_BYTES or any(
            type(array) is not np.ndarray or (ours and host.locate(array)) for array in arrays.values()
        )
        if not worth_sharing:
            return WIRE, _SMALL
        return (REFERENCE, "") if ours else (TRITON_SHM, "the model is not run by an amdinfer worker")

    def _send(self, transport: str, arrays: dict[str, Any], plan: Plan, options: wire.Options) -> Result:
        if transport == LANE:
            return self.open_lanes(options.timeout).infer(arrays, options.parameters, options.timeout)
        if transport == REFERENCE:
            result = self._by_reference(transport, options.timeout).infer(arrays, options)
        elif plan.rows == 0:
            result = self._send_no_rows(transport, arrays, options)
        else:
            result = result_of(self._through_triton(transport, arrays, plan, options), transport)
        self._last_output_bytes = sum([array.nbytes for array in result.values()])
        if (device := device_of(arrays)) is not None:
            outputs_to_device(result, device)
        return result

    def _through_triton(
        self, transport: str, arrays: dict[str, Any], plan: Plan, options: wire.Options
    ) -> dict[str, Any]:
        try:
            if transport == WIRE:
                return wire.infer(self._protocol, self.signature, arrays, options)
            return self._triton_shm.infer(self.signature, arrays, plan, options)
        except errors.BadStatus as error:
            if "Failed to increase the shared memory pool" not in str(error):
                raise
            raise errors.BadStatus(
                f"the server's /dev/shm is full: on this transport Triton needs room there for the inputs "
                f"({plan.input_bytes:,} bytes) and the outputs. Enlarge it (Docker: --shm-size), or call by "
                "reference, which needs none"
            ) from error

    def _send_no_rows(self, transport: str, arrays: dict[str, Any], options: wire.Options) -> Result:
        """Triton's Python backend never answers a batch of no rows, so ours go inside a descriptor."""
        if not self.signature.ours:
            if self.signature.backend == "python":
                raise errors.RequestRejectedError(f"model '{self.signature.name}' needs at least one row")
            return result_of(wire.infer(self._protocol, self.signature, arrays, options), transport)
        inline = {name: np.empty(array.shape, array.dtype) for name, array in arrays.items()}
        return result_of(self._by_reference(transport, options.timeout).infer(inline, options), transport)

    def _by_reference(self, transport: str, timeout: float | None) -> Reference:
        if not self.signature.ours:
            raise errors.TransportError(
                f"model '{self.signature.name}' is not run by an amdinfer worker that takes descriptors, "
                f"so it has no {transport!r} transport; use 'auto', 'triton-shm' or 'wire'"
            )
        self._reference = self._reference or Reference(self._protocol, self.signature, timeout)
        return self._reference
