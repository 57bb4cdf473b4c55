"""Triton's gRPC API, on tritonclient's generated messages and stub.

Its `InferenceServerClient` copies tensors and keeps its channel private. A second channel beside it could
reach another replica than the one that has our regions.
"""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
import warnings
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
from amdinfer_client._protocols.headers import GRPC, joined, key_header
from shm import forks
from shm.interruptible import start_thread
from shm.protocol.verdicts import split_status

_SERVICE = "/inference.GRPCInferenceService"
_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # A long Python traceback in a status would otherwise be replaced by a complaint about its size.
    ("grpc.max_metadata_size", 1 << 20),
    ("grpc.enable_http_proxy", 0),
)
_ANSWERS_AHEAD = 16
_CHANNEL_HEADERS = {"host": "grpc.default_authority", "user-agent": "grpc.primary_user_agent"}
"""gRPC drops these from a call, and takes them as options of a channel."""
_PROBE_SECONDS = 1.0


class _Channel:
    def __init__(self, address: str, credentials: grpc.ChannelCredentials | None, options: Any) -> None:
        parsed = common.parse_address(address)
        target = parsed.authority
        credentials = credentials or (grpc.ssl_channel_credentials() if parsed.tls else None)
        if credentials:
            self.channel = grpc.secure_channel(target, credentials, options)
        else:
            self.channel = grpc.insecure_channel(target, options)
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
        self._headers = joined(GRPC, key_header(api_key), headers)
        if key := self._headers.get(API_KEY_HEADER):
            self._headers.setdefault(f"triton-grpc-protocol-{API_KEY_HEADER}", key)
        self._options = _OPTIONS + tuple(
            (option, self._headers.pop(name))
            for name, option in _CHANNEL_HEADERS.items()
            if name in self._headers
        )
        self._metadata = tuple(self._headers.items())
        self._credentials = credentials
        self._inherited: list[_Channel] = []
        self._start_afresh()
        forks.watch(self)

    def infer(self, call: Call, timeout: float | None) -> dict[str, np.ndarray | SharedTensor]:
        request, metadata = grpc_messages.encode_request(call), self._metadata_for(call)
        if call.waiter is None:
            response = self._invoke(self._open().infer, request, timeout, metadata, runs_model=True)
        else:
            started = time.monotonic()
            try:
                response = call.waiter.until_done(
                    self._open(blocking=False).infer.future(request, timeout, metadata)
                )
            except grpc.RpcError as error:
                raise call.waiter.on_thread(self._translate, error, timeout, started) from None
            except grpc.FutureCancelledError:
                raise common.unreachable(self.address, "the client was closed", may_have_run=True) from None
        return grpc_messages.decode_response(response, call)

    def stream(
        self, call: Call, timeout: float | None, later_timeout: float | None
    ) -> Generator[dict[str, np.ndarray], None, None]:
        request = grpc_messages.encode_request(call)
        responses = self._invoke(
            self._open(blocking=False).stream, iter([request]), None, self._metadata_for(call)
        )
        # gRPC has a deadline only for a whole stream, so a thread reads and this one waits with a timeout.
        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        room: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(_ANSWERS_AHEAD):
            room.put(True)
        try:
            start_thread(threading.Thread(target=_pump, args=(responses, answers, room), daemon=True))
            while (answer := answers.get(timeout=timeout)) is not None:
                room.put(True)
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
            room.put(False)

    def close(self) -> None:
        channels = list(self._channels.values())
        self._start_afresh()
        for channel in channels:
            channel.channel.close()

    def reset_in_child(self) -> None:
        self._inherited += self._channels.values()  # Freeing one would wait for threads that the child lacks.
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Channels with equal options share a connection, and its back-off, which must not be inherited."""
        self._connection = ("amdinfer.connection", os.urandom(8).hex())
        self._channels: dict[bool, _Channel] = {}

    def _open(self, blocking: bool = True) -> _Channel:
        """An interrupt can leave a channel's lock held, so the main thread waits on one of its own."""
        if self._current_address and (address := self._current_address()) != self.address:
            self.address = address
            self._start_afresh()
        may_be_interrupted = blocking and threading.current_thread() is threading.main_thread()
        if (channel := self._channels.get(may_be_interrupted)) is None:
            channel = _Channel(self.address, self._credentials, (*self._options, self._connection))
            self._channels[may_be_interrupted] = channel
        return channel

    def _metadata_for(self, call: Call) -> tuple[tuple[str, str], ...]:
        if not call.headers:
            return self._metadata
        headers = joined(GRPC, self._headers, call.headers)
        for name in headers.keys() & _CHANNEL_HEADERS:
            warnings.warn(f"gRPC sends the header {name!r} only if it is given to the client", stacklevel=2)
        return tuple(headers.items())

    def _ask(self, method: str, timeout: float | None, **fields: Any) -> dict[str, Any]:
        request = getattr(messages, f"{method}Request")(**fields)
        answer = self._invoke(getattr(self._open().stub, method), request, timeout, self._metadata)
        return MessageToDict(answer, preserving_proto_field_name=True)

    def _invoke(
        self, method: Any, request: Any, timeout: float | None, metadata: Any, runs_model: bool = False
    ) -> Any:
        started = time.monotonic() if runs_model else None
        try:
            return method(request, timeout, metadata)
        except grpc.RpcError as error:
            raise self._translate(error, timeout, started) from None
        except BaseException:
            self._channels = {}  # The next ones share the connection, which an interrupted channel keeps.
            raise

    def _translate(self, error: Any, timeout: float | None, started: float | None = None) -> errors.BadStatus:
        """`started` is given for a call that runs a model, which may itself answer UNAVAILABLE."""
        status, message = error.code().name, error.details() or ""
        if status == "DEADLINE_EXCEEDED":
            return common.timed_out(self.address, timeout)
        failure = common.status_error(status, message)
        is_an_answer = split_status(message)[0] or wording.SENT_AS_UNAVAILABLE.match(message)
        if status not in ("UNAVAILABLE", "CANCELLED") or is_an_answer:
            return failure
        never_sent = wording.NEVER_SENT.match(message)
        if started and not never_sent and not wording.CONNECTION_CUT.match(message):
            left = min(started + timeout - time.monotonic(), _PROBE_SECONDS) if timeout else _PROBE_SECONDS
            with contextlib.suppress(errors.BadStatus):
                self.server_live(left)
                return failure
        self._start_afresh()
        return common.unreachable(self.address, message, may_have_run=not never_sent)


def _pump(responses: Any, answers: queue.SimpleQueue[Any], room: queue.SimpleQueue[bool]) -> None:
    try:
        for response in responses:
            answers.put(response)
            if not room.get():
                break
        answers.put(None)
    except grpc.RpcError as error:
        answers.put(error)
