"""Triton's gRPC service."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from urllib.parse import unquote

import grpc
from google.protobuf.json_format import MessageToDict, ParseDict
from tritonclient.grpc import service_pb2

from amdinfer_client.admin import wording
from amdinfer_server.gateway.kserve import control, faults, grpc_messages, messages, shortcuts
from amdinfer_server.gateway.kserve.budget import Budget, Charge
from amdinfer_server.gateway.kserve.express import Rider
from amdinfer_server.gateway.kserve.faults import CallerLeft, Fault
from amdinfer_server.gateway.kserve.grpc_calls import Call
from amdinfer_server.gateway.kserve.grpc_door import Door, Method
from amdinfer_server.gateway.kserve.keys import REPOSITORY
from amdinfer_server.gateway.kserve.listener import is_loopback
from amdinfer_server.gateway.kserve.messages import Trip
from amdinfer_server.gateway.kserve.parts import Parts
from amdinfer_server.gateway.kserve.shortcuts import Shortcut
from shm.caches import keep

_SERVICE, _CHECK = "inference.GRPCInferenceService", "/grpc.health.v1.Health/Check"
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
_KINDS = {"ServerLive": "probes", "ServerReady": "probes", "ModelReady": "health"}
_TO_TRITON = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_metadata_size", 1 << 20),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
)


class _Hurried(Rider):
    def __init__(
        self, service: GrpcService, data: bytes, call: Call, shortcut: Shortcut, frame: bytes
    ) -> None:
        self.express, self.shortcut, self.frame = service.parts.express, shortcut, frame
        self._service, self._data, self._call = service, data, call
        call.on_leaving(self._withdraw)

    def answer(self, answer: bytes) -> None:
        self._service.door.finish(self._call, answer)

    def divert(self, trip: Trip | None) -> None:
        service = self._service
        headers = service.parts.keys["grpc"].for_triton("inference")
        service.door.hand_over(
            "inference", partial(service.infer, trip=trip), self._data, self._call, headers
        )

    def _withdraw(self) -> None:
        if self.shortcut.model.turnstile.withdraw(self):
            self._service.door.finish(self._call, None, grpc.StatusCode.CANCELLED.value[0])


class GrpcService:
    def __init__(self, parts: Parts, door: Door) -> None:
        self.parts = parts
        self.door = door
        self._settings = parts.settings
        self._channel: grpc.Channel | None = None
        self._shortcuts: dict[tuple[int, bytes], Shortcut] = {}
        self._unhurried = itertools.count(1)

    def methods(self) -> dict[bytes, Method]:
        methods = {
            name: Method(api, _KINDS.get(name, "others"), partial(self._ask, name))
            for name, api in _APIS.items()
        }
        methods["ModelInfer"] = Method("inference", "inference", self.infer, self._hurry)
        methods["ModelStreamInfer"] = Method("inference", "streams", self._stream)
        paths = {f"/{_SERVICE}/{name}".encode(): method for name, method in methods.items()}
        paths[_CHECK.encode()] = Method("health", "probes", partial(self._send_on, _CHECK))
        return paths

    def infer(self, data: bytes, call: Call, headers: Mapping[str, str], trip: Trip | None = None) -> bytes:
        # With a trip it is small and has run, so it is too late to refuse it.
        request = grpc_messages.read_request(data, Charge(Budget(sys.maxsize)) if trip else call.charge)
        request.trip = trip
        # Triton's C++ client sends this with every call, though it means something only in a stream.
        request.parameters = {k: v for k, v in request.parameters.items() if k != _ONLY_FOR_STREAMS}
        passes_headers = "grpc" in self._settings.passes_headers
        if passes_headers or not (answer := self.parts.plane.infer(request, call.charge, call.has_left)):
            return self._send_on(f"/{_SERVICE}/ModelInfer", self._for_triton(request, call), call, headers)
        written = grpc_messages.write_answer(request, answer)
        if (
            request.trip
            and not next(self._unhurried) % shortcuts.LEARN_EVERY
            and (shortcut := grpc_messages.shortcut(request, answer, data, written))
            and self.parts.express.serves(shortcut.model)
        ):
            keep(self._shortcuts, grpc_messages.size_and_model(data), shortcut)
        return written

    def _hurry(self, data: bytes, call: Call) -> bool:
        shortcut = self._shortcuts.get(grpc_messages.size_and_model(data))
        if not shortcut or shortcut.model.is_retired or not (frame := shortcut.frame_for(data)):
            return False
        express = self.parts.express
        with express.lock:
            express.submit(_Hurried(self, data, call, shortcut, frame))
            express.send()
        return True

    def _stream(self, _: bytes, call: Call, headers: Mapping[str, str]) -> None:
        refusals = grpc_messages.Refusals()

        def rewritten() -> Iterator[bytes]:
            while (data := call.read()) is not None:
                charge = Charge(self.parts.budget)
                try:
                    charge.add(len(data))
                    data = self._for_triton(grpc_messages.read_request(data, charge), call)
                except Fault as fault:
                    data = refusals.stand_in(data, fault)
                finally:
                    charge.release()
                yield data

        with self._triton() as channel:
            method = channel.stream_stream(f"/{_SERVICE}/ModelStreamInfer")
            answers = method(rewritten(), metadata=tuple(headers.items()))
            call.on_leaving(answers.cancel)
            call.watch()
            for answer in answers:
                if not call.write(refusals.put_back(answer)):
                    answers.cancel()
                    raise CallerLeft

    def _ask(self, method: str, data: bytes, call: Call, headers: Mapping[str, str]) -> bytes:
        request = grpc_messages.parse(getattr(service_pb2, f"{method}Request"), data, call.charge)
        reply = getattr(service_pb2, f"{method}Response")()
        if method == "RepositoryIndex":
            control.check_repository_name(request.repository_name)
            return ParseDict({"models": self.parts.control.index(request.ready)}, reply).SerializeToString()
        if _APIS[method] == REPOSITORY and not self.parts.keys["grpc"].has_own_repository_key:
            control.check_repository_name(request.repository_name)
            change = self.parts.control.load if method.endswith("Load") else self.parts.control.unload
            change(request.model_name, grpc_messages.read_parameters(request.parameters))
            return b""
        if _APIS[method] == "shared-memory":
            control.check_may_share(self._may_share(call))
        if method == "SystemSharedMemoryRegister":
            control.check_region(request.key, request.offset, request.byte_size)
        if method == "CudaSharedMemoryRegister" and len(request.raw_handle) != 64:
            raise faults.malformed("raw_handle must be a CUDA IPC handle of 64 bytes")
        answer = self._send_on(f"/{_SERVICE}/{method}", request.SerializeToString(), call, headers)
        if method != "ModelStatistics":
            return answer
        figures = MessageToDict(reply.FromString(answer), preserving_proto_field_name=True)
        return ParseDict(self.parts.books.statistics(figures), reply).SerializeToString()

    def _for_triton(self, request: messages.Inference, call: Call) -> bytes:
        if messages.names_a_region(request):
            control.check_may_share(self._may_share(call))
        return grpc_messages.for_triton(request)

    def _may_share(self, call: Call) -> bool:
        kind, _, address = unquote(call.peer().decode()).partition(":")
        is_local = kind.startswith("unix") or is_loopback(address.rpartition(":")[0].strip("[]"))
        return is_local or self._settings.shares_memory_remotely

    def _send_on(self, method: str, data: bytes, call: Call, headers: Mapping[str, str]) -> bytes:
        with self._triton() as channel:
            answer = channel.unary_unary(method).future(data, metadata=tuple(headers.items()))
            call.on_leaving(answer.cancel)
            return answer.result()

    @contextlib.contextmanager
    def _triton(self) -> Iterator[grpc.Channel]:
        channel = self._channel or grpc.insecure_channel(f"unix:{self._settings.triton['grpc']}", _TO_TRITON)
        self._channel = channel
        try:
            yield channel
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE and wording.NEVER_SENT.match(
                error.details() or ""
            ):
                self._channel = None  # A new one has no back-off.
                raise faults.not_serving() from None
            raise
