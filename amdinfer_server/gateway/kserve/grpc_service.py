"""Triton's gRPC service.

Each method is served as if its requests were a stream. That is the same on the wire, and lets us check the
key before gRPC reads a message.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.json_format import MessageToDict, ParseDict
from tritonclient.grpc import service_pb2

from amdinfer_client.admin import wording
from amdinfer_server.gateway.kserve import control, faults, grpc_messages, messages
from amdinfer_server.gateway.kserve.budget import Charge
from amdinfer_server.gateway.kserve.faults import CallerLeft, Fault
from amdinfer_server.gateway.kserve.grpc_pools import CallPool, check_room
from amdinfer_server.gateway.kserve.grpc_reads import Reads
from amdinfer_server.gateway.kserve.keys import REPOSITORY
from amdinfer_server.gateway.kserve.listener import is_loopback
from amdinfer_server.gateway.kserve.parts import Parts
from amdinfer_server.gateway.kserve.settings import MAX_HEADER_BYTES, SLOW_STEPS, Tls

_SERVICE, _HEALTH = "inference.GRPCInferenceService", "grpc.health.v1.Health"
_APIS = {
    **dict.fromkeys(("ServerLive", "ServerReady", "ModelReady"), "health"),
    **dict.fromkeys(("ServerMetadata", "ModelMetadata"), "metadata"),
    **dict.fromkeys(("RepositoryIndex", "RepositoryModelLoad", "RepositoryModelUnload"), REPOSITORY),
    **{
        f"{memory}SharedMemory{action}": "shared-memory"
        for memory in ("System", "Cuda")
        for action in ("Status", "Register", "Unregister")
    },
    "ModelConfig": "model-config",
    "ModelStatistics": "statistics",
    "TraceSetting": "trace",
    "LogSettings": "logging",
}
_ONLY_FOR_STREAMS = "triton_enable_empty_final_response"
MAX_STREAMS = 256
_PROBES = ("ServerLive", "ServerReady", "Check")
"""Their requests say nothing and are not read, so nobody can hold up their threads."""
_POOLS = {"inference": (512, 1 << 15), "probes": (16, 1024), "health": (64, 1024), "": (128, 1024)}
"""Threads, and calls under way."""
_TO_TRITON = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_metadata_size", 1 << 20),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
)

log = logging.getLogger(__name__)
Handler = Callable[[bytes, Any, Mapping[str, str], Charge], bytes]


class GrpcService:
    def __init__(self, parts: Parts) -> None:
        self.reads = Reads(parts.settings.limits, parts.budget)
        self._parts = parts
        self._settings = settings = parts.settings
        self._keys = parts.keys["grpc"]
        self._passes_headers = "grpc" in settings.passes_headers
        self._channel: grpc.Channel | None = None
        self._calls: set[Any] = set()
        self._pools = {api: CallPool(*sizes) for api, sizes in _POOLS.items()}
        limits = settings.limits
        options = {
            "grpc.max_send_message_length": -1,
            "grpc.max_receive_message_length": min(limits.body_bytes, limits.in_flight_bytes, 2**31 - 1),
            "grpc.http2.max_frame_size": 4 << 20,
            "grpc.max_metadata_size": MAX_HEADER_BYTES,
            "grpc.absolute_max_metadata_size": MAX_HEADER_BYTES,
            "grpc.max_allowed_incoming_connections": limits.connections,
            "grpc.max_connection_idle_ms": min(int(limits.idle_seconds * 1000), 2**31 - 1),
            "grpc.server_handshake_timeout_ms": min(int(limits.request_seconds * 1000), 2**31 - 1),
            **settings.grpc_options,
        }
        stream = grpc.stream_stream_rpc_method_handler(self._stream)
        methods = {name: self._unary(name, api, partial(self._ask, name)) for name, api in _APIS.items()}
        methods |= {
            "ModelInfer": self._unary("ModelInfer", "inference", self._infer),
            "ModelStreamInfer": stream,
        }
        self._server = grpc.server(
            CallPool(MAX_STREAMS, MAX_STREAMS),
            [
                grpc.method_handlers_generic_handler(_SERVICE, methods),
                grpc.method_handlers_generic_handler(
                    _HEALTH, {"Check": self._unary("Check", "health", self._check)}
                ),
            ],
            options=list(options.items()),
        )

    def start(self) -> None:
        address, tls = self._settings.grpc_address, self._settings.grpc_tls
        if tls:
            self._server.add_secure_port(address, _credentials(tls))
        else:
            self._server.add_insecure_port(address)
        self._server.start()

    def close(self) -> None:
        """Refuse new calls. Streams go on until Triton ends them."""
        self._server.stop(grace=1e7)

    def is_busy(self) -> bool:
        return bool(self._calls)

    def _unary(self, name: str, api: str, handle: Handler) -> Any:
        is_probe, steps = name in _PROBES, SLOW_STEPS if api == "inference" else 1

        def behaviour(requests: Iterator[bytes], context: Any) -> bytes:
            charge = Charge(self._parts.budget)
            self._calls.add(context)
            try:
                with self._as_status(context):
                    headers = self._admit(api, context)
                    if (data := b"" if is_probe else self.reads.next(requests, context, steps)) is None:
                        raise faults.malformed("the call has no request")
                    reply = handle(data, context, headers, charge)
                    charge.add(len(reply), must=True)
                    return reply
            finally:
                # A reply is held until its caller has taken it.
                if not context.add_callback(partial(self._end, context, charge)):
                    self._end(context, charge)

        pool = self._pools.get("probes" if is_probe else api, self._pools[""])
        behaviour.experimental_thread_pool = pool  # type: ignore[attr-defined]
        return grpc.stream_unary_rpc_method_handler(behaviour)

    def _end(self, context: Any, charge: Charge) -> None:
        charge.release()
        self._calls.discard(context)

    @contextlib.contextmanager
    def _as_status(self, context: Any) -> Iterator[None]:
        try:
            yield
            return
        except Fault as fault:
            code, details = grpc.StatusCode[fault.code.grpc], str(fault)
        except grpc.RpcError as error:
            code, details = error.code(), error.details() or ""
            if code == grpc.StatusCode.UNAVAILABLE and wording.NEVER_SENT.match(details):
                self._channel, details = None, str(faults.not_serving())  # A new one has no back-off.
        except (CallerLeft, grpc.FutureCancelledError):
            code, details = grpc.StatusCode.CANCELLED, "CANCELLED"
        except Exception:
            log.exception("a call met a fault in the gateway")
            code, details = grpc.StatusCode.INTERNAL, "the gateway failed; see the server's log"
        context.abort(code, details.encode(errors="backslashreplace").decode())

    def _admit(self, api: str, context: Any) -> dict[str, str]:
        """The headers for Triton."""
        check_room()
        headers = {}
        if self._keys.locks(api) or self._passes_headers:
            headers = {key: value for key, value in context.invocation_metadata() if type(value) is str}
            self._keys.check(api, headers)
        if api == "inference" and self._settings.compresses_grpc:
            context.set_compression(grpc.Compression.Gzip)
        return (headers if self._passes_headers and api == "inference" else {}) | self._keys.for_triton(api)

    def _infer(self, data: bytes, context: Any, headers: Mapping[str, str], charge: Charge) -> bytes:
        request = grpc_messages.read_request(data, charge)
        # Triton's C++ client sends this with every call, though it means something only in a stream.
        request.parameters = {k: v for k, v in request.parameters.items() if k != _ONLY_FOR_STREAMS}
        if not self._passes_headers:
            answer = self._parts.plane.infer(request, charge, lambda: not context.is_active())
            if answer:
                return grpc_messages.write_answer(request, answer)
        return self._send_on(f"/{_SERVICE}/ModelInfer", self._for_triton(request, context), context, headers)

    def _stream(self, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        refusals = grpc_messages.Refusals()

        def rewritten() -> Iterator[bytes]:
            with contextlib.suppress(CallerLeft):
                while (data := self.reads.next(requests, context, math.inf)) is not None:
                    charge = Charge(self._parts.budget)
                    try:
                        data = self._for_triton(grpc_messages.read_request(data, charge), context)
                    except Fault as fault:
                        data = refusals.stand_in(data, fault)
                    finally:
                        charge.release()
                    yield data

        with self._as_status(context):
            headers = self._admit("inference", context)
            method = self._open().stream_stream(f"/{_SERVICE}/ModelStreamInfer")
            answers = method(rewritten(), metadata=tuple(headers.items()))
            if not context.add_callback(answers.cancel):
                answers.cancel()
            for answer in answers:
                yield refusals.put_back(answer)

    def _ask(
        self, method: str, data: bytes, context: Any, headers: Mapping[str, str], charge: Charge
    ) -> bytes:
        request = grpc_messages.parse(getattr(service_pb2, f"{method}Request"), data, charge)
        reply = getattr(service_pb2, f"{method}Response")()
        if method == "RepositoryIndex":
            control.check_repository_name(request.repository_name)
            return ParseDict({"models": self._parts.control.index(request.ready)}, reply).SerializeToString()
        if _APIS[method] == REPOSITORY and not self._keys.has_own_repository_key:
            control.check_repository_name(request.repository_name)
            change = self._parts.control.load if method.endswith("Load") else self._parts.control.unload
            change(request.model_name, grpc_messages.read_parameters(request.parameters))
            return b""
        if _APIS[method] == "shared-memory":
            control.check_may_share(self._may_share(context))
        if method == "SystemSharedMemoryRegister":
            control.check_region(request.key, request.offset, request.byte_size)
        if method == "CudaSharedMemoryRegister" and len(request.raw_handle) != 64:
            raise faults.malformed("raw_handle must be a CUDA IPC handle of 64 bytes")
        answer = self._send_on(f"/{_SERVICE}/{method}", request.SerializeToString(), context, headers)
        if method != "ModelStatistics":
            return answer
        figures = MessageToDict(reply.FromString(answer), preserving_proto_field_name=True)
        return ParseDict(self._parts.books.statistics(figures), reply).SerializeToString()

    def _check(self, data: bytes, context: Any, headers: Mapping[str, str], charge: Charge) -> bytes:
        return self._send_on(f"/{_HEALTH}/Check", b"", context, headers)

    def _for_triton(self, request: messages.Inference, context: Any) -> bytes:
        if messages.names_a_region(request):
            control.check_may_share(self._may_share(context))
        return grpc_messages.for_triton(request)

    def _may_share(self, context: Any) -> bool:
        kind, _, address = unquote(context.peer()).partition(":")
        is_local = kind.startswith("unix") or is_loopback(address.rpartition(":")[0].strip("[]"))
        return is_local or self._settings.shares_memory_remotely

    def _send_on(self, method: str, data: bytes, context: Any, headers: Mapping[str, str]) -> bytes:
        call = self._open().unary_unary(method).future(data, metadata=tuple(headers.items()))
        if not context.add_callback(call.cancel):
            call.cancel()
        return call.result()

    def _open(self) -> grpc.Channel:
        channel = self._channel or grpc.insecure_channel(f"unix:{self._settings.triton['grpc']}", _TO_TRITON)
        self._channel = channel
        return channel


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    pair = Path(tls.key).read_bytes(), Path(tls.certificate).read_bytes()
    authority = Path(tls.authority).read_bytes() if tls.authority else None
    return grpc.ssl_server_credentials([pair], authority, require_client_auth=bool(authority))
