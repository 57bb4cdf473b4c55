"""Triton's gRPC API, on tritonclient's generated messages."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Generator, Mapping
from typing import Any

import grpc
import numpy as np
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc import service_pb2_grpc

from amdinfer_client import _errors as errors
from amdinfer_client._protocols import common, grpc_messages, wording
from amdinfer_client._protocols.base import API_KEY_HEADER, Call, Protocol, SharedTensor
from shm import forks
from shm.protocol.verdicts import split_status

_SERVICE = "/inference.GRPCInferenceService"
_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # A new channel must not inherit an old one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
    # A long Python traceback in a status would otherwise be replaced by a complaint about its size.
    ("grpc.max_metadata_size", 1 << 20),
    ("grpc.enable_http_proxy", 0),
)
_ANSWERS_AHEAD = 16
_TRITONS_OWN = (
    "[request id:",
    "Request for",
    "Request timeout",
    "Server not",
    "This protocol",
    "Exceeds max",
)
"""Triton too answers UNAVAILABLE, which from gRPC itself means a lost connection."""


class _Channel:
    def __init__(self, address: str, credentials: grpc.ChannelCredentials | None) -> None:
        self.address = address
        parsed = common.parse_address(address)
        target = parsed.authority
        credentials = credentials or (grpc.ssl_channel_credentials() if parsed.tls else None)
        if credentials:
            self.channel = grpc.secure_channel(target, credentials, _OPTIONS)
        else:
            self.channel = grpc.insecure_channel(target, _OPTIONS)
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)
        self.infer = self.channel.unary_unary(f"{_SERVICE}/ModelInfer")
        self.stream = self.channel.stream_stream(
            f"{_SERVICE}/ModelStreamInfer", response_deserializer=messages.ModelStreamInferResponse.FromString
        )


class GrpcProtocol(Protocol):
    def __init__(
        self,
        address: str | Callable[[], str],
        *,
        headers: Mapping[str, str] | None = None,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        self._current_address = address if callable(address) else None
        self.address = "the server" if callable(address) else address
        if isinstance(address, str):
            common.parse_address(address)
        api_key = common.default_api_key(api_key)
        self._headers = {
            name.lower(): value for name, value in common.checked_headers(headers, api_key).items()
        }
        if api_key:
            self._headers.setdefault(f"triton-grpc-protocol-{API_KEY_HEADER}", api_key)
        self._metadata = tuple(self._headers.items())
        self._credentials = credentials
        self._channel: _Channel | None = None
        self._inherited: list[_Channel | None] = []
        forks.watch(self)

    def server_live(self, timeout: float | None) -> bool:
        return self._call("ServerLive", timeout).live

    def server_ready(self, timeout: float | None) -> bool:
        return self._call("ServerReady", timeout).ready

    def server_metadata(self, timeout: float | None) -> dict[str, Any]:
        return _as_dict(self._call("ServerMetadata", timeout))

    def model_ready(self, model: str, version: str, timeout: float | None) -> bool:
        try:
            return self._call("ModelReady", timeout, name=model, version=version).ready
        except errors.RequestRejectedError:
            return False

    def model_config(self, model: str, version: str, timeout: float | None) -> dict[str, Any]:
        return _as_dict(self._call("ModelConfig", timeout, name=model, version=version).config)

    def loaded_models(self, timeout: float | None) -> list[str]:
        return list(dict.fromkeys(model.name for model in self._call("ModelStatistics", timeout).model_stats))

    def repository_index(self, timeout: float | None) -> list[dict[str, Any]]:
        return [_as_dict(model) for model in self._call("RepositoryIndex", timeout).models]

    def load_model(self, model: str, timeout: float | None) -> None:
        self._call("RepositoryModelLoad", timeout, model_name=model)

    def unload_model(self, model: str, timeout: float | None) -> None:
        self._call("RepositoryModelUnload", timeout, model_name=model)

    def register_host_region(self, name: str, key: str, size: int, timeout: float | None) -> None:
        self._call("SystemSharedMemoryRegister", timeout, name=name, key=key, byte_size=size)

    def register_cuda_region(
        self, name: str, handle: bytes, device: int, size: int, timeout: float | None
    ) -> None:
        fields = {"name": name, "raw_handle": handle, "device_id": device, "byte_size": size}
        self._call("CudaSharedMemoryRegister", timeout, **fields)

    def registered_regions(self, cuda: bool, timeout: float | None) -> list[str]:
        return list(self._call(f"{'Cuda' if cuda else 'System'}SharedMemoryStatus", timeout).regions)

    def unregister_region(self, name: str, cuda: bool, timeout: float | None) -> None:
        self._call(f"{'Cuda' if cuda else 'System'}SharedMemoryUnregister", timeout, name=name)

    def infer(self, call: Call, timeout: float | None) -> dict[str, np.ndarray | SharedTensor]:
        request = grpc_messages.encode_request(call)
        try:
            response = self._open().infer(request, timeout, self._metadata_for(call))
        except grpc.RpcError as error:
            raise self._translate(error, timeout) from None
        return grpc_messages.decode_response(response, call)

    def stream(
        self, call: Call, timeout: float | None, later_timeout: float | None
    ) -> Generator[dict[str, np.ndarray], None, None]:
        request = grpc_messages.encode_request(call)
        responses = self._open().stream(iter([request]), None, self._metadata_for(call))
        # gRPC has a deadline only for a whole stream, so a thread reads and this one waits with a timeout.
        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        room = threading.Semaphore(_ANSWERS_AHEAD)
        threading.Thread(target=_pump, args=(responses, answers, room), daemon=True).start()
        try:
            while (answer := answers.get(timeout=timeout)) is not None:
                room.release()
                timeout = later_timeout
                if isinstance(answer, grpc.RpcError):
                    raise self._translate(answer, timeout)
                if answer.error_message:
                    raise common.status_error("INTERNAL", answer.error_message)
                if (response := answer.infer_response).outputs:
                    yield grpc_messages.read_outputs(response, call)
        except queue.Empty:
            raise common.timed_out(self.address, timeout) from None
        finally:
            responses.cancel()
            room.release(_ANSWERS_AHEAD)

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.channel.close()

    def reset_in_child(self) -> None:
        self._inherited.append(self._channel)  # Freeing it would wait for threads that the child lacks.
        self._channel = None

    def _open(self) -> _Channel:
        if self._current_address:
            self.address = self._current_address()
        channel = self._channel
        if channel is None or channel.address != self.address:
            channel = self._channel = _Channel(self.address, self._credentials)
        return channel

    def _metadata_for(self, call: Call) -> tuple[tuple[str, str], ...]:
        if not call.headers:
            return self._metadata
        added = {name.lower(): value for name, value in common.checked_headers(call.headers).items()}
        return tuple((self._headers | added).items())

    def _call(self, method: str, timeout: float | None, **fields: Any) -> Any:
        request = getattr(messages, f"{method}Request")(**fields)
        try:
            return getattr(self._open().stub, method)(request, timeout, self._metadata)
        except grpc.RpcError as error:
            raise self._translate(error, timeout) from None

    def _translate(self, error: Any, timeout: float | None) -> errors.BadStatus:
        status, message = error.code().name, error.details() or ""
        if status == "DEADLINE_EXCEEDED":
            return common.timed_out(self.address, timeout)
        from_triton = message.startswith(_TRITONS_OWN) or split_status(message)[0]
        if status == "CANCELLED" or (status == "UNAVAILABLE" and not from_triton):
            self._channel = None
            never_sent = wording.NEVER_SENT.match(message)
            return common.unreachable(self.address, message, may_have_run=not never_sent)
        return common.status_error(status, message)


def _pump(responses: Any, answers: queue.SimpleQueue[Any], room: threading.Semaphore) -> None:
    try:
        for response in responses:
            answers.put(response)
            room.acquire()
        answers.put(None)
    except grpc.RpcError as error:
        answers.put(error)


def _as_dict(message: Any) -> dict[str, Any]:
    return MessageToDict(message, preserving_proto_field_name=True)
