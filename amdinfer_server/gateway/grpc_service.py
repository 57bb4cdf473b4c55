"""amdinfer's gRPC service, of 0.3 and 0.4. Each method converts, and makes one call of the client."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

import amdinfer_client
from amdinfer_server.gateway import codec
from amdinfer_server.gateway import grpc_messages as messages
from amdinfer_server.gateway.guard import API_KEY_HEADER, WRONG_KEY, Guard
from amdinfer_server.gateway.upstream import Upstream, trace_headers

_SERVICE = "inference.GRPCInferenceService"
_HEALTH_METHODS = ("ServerLive", "ServerReady")
_CODES = (
    (amdinfer_client.ConnectionError, grpc.StatusCode.UNAVAILABLE),
    (amdinfer_client.TimeoutError, grpc.StatusCode.DEADLINE_EXCEEDED),
    (amdinfer_client.ModelNotFoundError, grpc.StatusCode.NOT_FOUND),
    (amdinfer_client.InvalidArgumentError | DecodeError, grpc.StatusCode.INVALID_ARGUMENT),
    (Exception, grpc.StatusCode.UNKNOWN),
)
_LONGEST_ERROR = 2000
"""In bytes. gRPC may triple them, and a client replaces a status of over 8 KiB by a complaint."""

Metadata = dict[str, str]
Method = Callable[[Any, Metadata], Awaitable[dict[str, Any] | bytes | None]]


def make_server(upstream: Upstream, guard: Guard, max_body: int) -> grpc.aio.Server:
    handlers = {
        name: _handler(name, method, upstream, guard) for name, method in _Methods(upstream).table().items()
    }
    options = [("grpc.max_receive_message_length", max_body), ("grpc.so_reuseport", 0)]
    return grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(_SERVICE, handlers)], options=options
    )


def _handler(name: str, method: Method, upstream: Upstream, guard: Guard) -> grpc.RpcMethodHandler:
    request_class, response_class = (messages.message_class(name + end) for end in ("Request", "Response"))

    async def handle(body: bytes, context: grpc.aio.ServicerContext) -> bytes:
        upstream.metrics.grpc_requests += 1
        metadata: Any = dict(context.invocation_metadata() or ())
        if name not in _HEALTH_METHODS and not guard.accepts_key(metadata.get(API_KEY_HEADER, "")):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_KEY)
        try:
            answer = await method(request_class.FromString(body), metadata)
        except (amdinfer_client.RuntimeError, DecodeError) as error:
            text = str(error).encode(errors="replace")[:_LONGEST_ERROR].decode(errors="ignore")
            await context.abort(next(code for kind, code in _CODES if isinstance(error, kind)), text)
        return answer if isinstance(answer, bytes) else response_class(**(answer or {})).SerializeToString()

    return grpc.unary_unary_rpc_method_handler(handle)


class _Methods:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._client = upstream.client

    def table(self) -> dict[str, Method]:
        client, pooled = self._client, self._pooled
        return {
            "ServerLive": self._health("live", client.serverLive),
            "ServerReady": self._health("ready", client.serverReady),
            "ServerMetadata": pooled(lambda _: codec.server_document(client.serverMetadata())),
            "ModelList": pooled(lambda _: {"models": client.modelList()}),
            "ModelReady": pooled(lambda asked: {"ready": client.modelReady(asked.name, asked.version)}),
            "ModelMetadata": pooled(
                lambda asked: codec.metadata_document(
                    client.modelMetadata(asked.name, asked.version), asked.version
                )
            ),
            "ModelInfer": self._infer,
            "ModelLoad": pooled(lambda asked: client.modelLoad(asked.name, *messages.read_load(asked))),
            "ModelUnload": pooled(lambda asked: client.modelUnload(asked.name, asked.version)),
            "WorkerLoad": pooled(
                lambda asked: {
                    "endpoint": client.workerLoad(asked.name, messages.read_parameters(asked.parameters))
                }
            ),
            "WorkerUnload": pooled(lambda asked: client.workerUnload(asked.name)),
            "HasHardware": pooled(lambda asked: {"found": client.hasHardware(asked.name, asked.num)}),
        }

    def _pooled(self, answer: Callable[[Any], dict[str, Any] | None]) -> Method:
        return lambda asked, _: self._upstream.call(answer, asked)

    def _health(self, field: str, check: Callable[..., bool]) -> Method:
        async def answer(asked: Any, metadata: Metadata) -> dict[str, Any]:
            return {field: await self._upstream.passes(check)}

        return answer

    async def _infer(self, asked: Any, metadata: Metadata) -> bytes:
        with self._upstream.metrics.inference():
            return await self._upstream.call(self._answer, asked, trace_headers(metadata))

    def _answer(self, asked: Any, headers: Metadata) -> bytes:
        request, version = messages.read_request(asked), asked.model_version
        response = self._client.modelInfer(asked.model_name, request, version, headers=headers)
        return messages.response_message(response, version).SerializeToString()
