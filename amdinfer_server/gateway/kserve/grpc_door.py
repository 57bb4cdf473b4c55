"""Lets gRPC calls in within their limits, and gives each to a thread once its request is whole.

Each kind of call has its own threads, so that a flood of a kind that needs no key leaves the rest alone.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from time import monotonic
from typing import Any, NamedTuple

import grpc

from amdinfer_server.gateway.kserve import faults, heap
from amdinfer_server.gateway.kserve.budget import Charge
from amdinfer_server.gateway.kserve.faults import CallerLeft, Fault
from amdinfer_server.gateway.kserve.grpc_calls import Call, Server
from amdinfer_server.gateway.kserve.parts import Parts
from amdinfer_server.gateway.kserve.settings import MAX_HEADER_BYTES, MIB, SLOW_STEPS

_KINDS = {
    "inference": (512, 1 << 15),
    "streams": (256, 256),
    "probes": (16, 1024),
    "health": (64, 1024),
    "others": (128, 1024),
}
"""Threads, and calls under way."""
_UNREAD = ("streams", "probes")
"""A stream reads for itself. A probe's request says nothing, so nobody can hold one up."""
_YOUNG_SECONDS = 0.1
_OWN_BYTES = 256 * MIB

log = logging.getLogger(__name__)
Handler = Callable[[bytes, Call, Mapping[str, str]], bytes | None]
"""Gets the request and the headers for Triton, and gives the last message."""


class Method(NamedTuple):
    api: str
    kind: str
    handle: Handler
    hurry: Callable[[bytes, Call], bool] | None = None
    """Runs first, on the server's thread, and says whether it has taken the call."""


class Door:
    def __init__(self, parts: Parts, list_methods: Callable[[Door], Mapping[bytes, Method]]) -> None:
        """The methods are asked for at the first call: a server that gets none need not load protobuf."""
        self._parts = parts
        self._methods = cache(partial(list_methods, self))
        self._keys = parts.keys["grpc"]
        self._passes_headers = "grpc" in parts.settings.passes_headers
        self._limits = limits = parts.settings.limits
        self._calls: dict[str, set[Call]] = {kind: set() for kind in _KINDS}
        self._pools = {kind: ThreadPoolExecutor(threads) for kind, (threads, _) in _KINDS.items()}
        options = {
            "grpc.max_send_message_length": -1,
            "grpc.max_receive_message_length": min(limits.body_bytes, limits.in_flight_bytes, 2**31 - 1),
            "grpc.enable_channelz": 0,
            "grpc.http2.max_frame_size": 4 << 20,
            "grpc.max_metadata_size": MAX_HEADER_BYTES,
            "grpc.absolute_max_metadata_size": MAX_HEADER_BYTES,
            "grpc.max_allowed_incoming_connections": limits.connections,
            "grpc.max_connection_idle_ms": min(int(limits.idle_seconds * 1000), 2**31 - 1),
            "grpc.server_handshake_timeout_ms": min(int(limits.request_seconds * 1000), 2**31 - 1),
            **parts.settings.grpc_options,
        }
        self.server = Server(options, self._accept)

    def start(self) -> None:
        self.server.start(self._parts.settings.grpc_address, self._parts.settings.grpc_tls)

    def close(self) -> None:
        """Streams go on until Triton ends them."""
        self.server.close()

    def is_busy(self) -> bool:
        return any(calls for kind, calls in self._calls.items() if kind != "streams")

    def attend(self) -> None:
        """Cancel the late calls, and those that are still reading while the process holds too much.

        gRPC does not tell the size of a message until it is whole, so only the process's size shows it.
        """
        now, budget, reading = monotonic(), self._parts.budget, []
        for call in [call for calls in self._calls.values() for call in list(calls)]:
            if call.deadline < now:
                call.cancel()
            elif call.reading_since < now - _YOUNG_SECONDS:
                reading.append((call, _OWN_BYTES + (budget.used if call.is_small else budget.total)))
            if call.started < now - _YOUNG_SECONDS:
                call.watch()
        if reading and heap.held_bytes() > min(room for _, room in reading):
            heap.trim()
            held = heap.held_bytes()
            for call, room in reading:
                if held > room:
                    call.cancel()

    def hand_over(
        self, kind: str, handle: Handler, data: bytes, call: Call, headers: Mapping[str, str]
    ) -> None:
        try:
            self._pools[kind].submit(self._serve, handle, [data], call, headers)
        except RuntimeError as error:  # The call is in the queue, for the threads that there are.
            log.warning("%s", error)

    def _accept(self, event: Any) -> None:
        method = self._methods().get(event.call_details.method)
        kind = method.kind if method else "others"
        calls, (threads, most) = self._calls[kind], _KINDS[kind]
        # Requests that wait for a thread are too many to go uncounted.
        call = Call(event, Charge(self._parts.budget, is_spared=len(calls) < threads), calls)
        try:
            if not method:
                raise Fault(faults.UNSUPPORTED, "Method not found!")
            if len(calls) > most:
                raise Fault(
                    faults.BUSY, "the server has its limit of such calls under way; send it again shortly"
                )
            headers = self._admit(method.api, event)
        except Fault as fault:
            return self._refuse(call, fault)
        call.compresses = method.api == "inference" and self._parts.settings.compresses_grpc
        if kind in _UNREAD:
            return self.hand_over(kind, method.handle, b"", call, headers)
        call.is_small = kind != "inference"
        seconds = self._limits.request_seconds * (1 if call.is_small else SLOW_STEPS)
        call.receive(seconds, partial(self._arrived, method, call, headers))

    def _admit(self, api: str, event: Any) -> dict[str, str]:
        """The headers for Triton."""
        headers = {}
        if self._keys.locks(api) or self._passes_headers:
            headers = {key: value for key, value in event.invocation_metadata if type(value) is str}
            self._keys.check(api, headers)
        return (headers if self._passes_headers and api == "inference" else {}) | self._keys.for_triton(api)

    def _arrived(self, method: Method, call: Call, headers: Mapping[str, str], data: bytes | None) -> None:
        try:
            if data is None:
                raise faults.malformed("the call has no request")
            call.charge.add(len(data))
        except Fault as fault:
            return self._refuse(call, fault)
        if not (method.hurry and method.hurry(data, call)):
            self.hand_over(method.kind, method.handle, data, call, headers)

    def _serve(self, handle: Handler, data: list[bytes], call: Call, headers: Mapping[str, str]) -> None:
        """The request comes in a list, so that it is freed before gRPC copies the reply."""
        try:
            reply = handle(data.pop(), call, headers)
        except Exception as error:
            return self._refuse(call, error)
        call.charge.add(len(reply or b""), must=True)
        self.finish(call, reply)

    def _refuse(self, call: Call, error: Exception) -> None:
        if isinstance(error, Fault):
            code, details = grpc.StatusCode[error.code.grpc], str(error)
        elif isinstance(error, grpc.RpcError):
            code, details = error.code(), error.details() or ""
        elif isinstance(error, CallerLeft | grpc.FutureCancelledError):
            code, details = grpc.StatusCode.CANCELLED, "CANCELLED"
        else:
            log.error("a call met a fault in the gateway", exc_info=error)
            code, details = grpc.StatusCode.INTERNAL, "the gateway failed; see the server's log"
        self.finish(call, None, code.value[0], details.encode(errors="backslashreplace"))

    def finish(self, call: Call, reply: bytes | None, code: int = 0, details: bytes = b"") -> None:
        call.deadline = monotonic() + SLOW_STEPS * self._limits.request_seconds
        call.finish(reply, code, details)
