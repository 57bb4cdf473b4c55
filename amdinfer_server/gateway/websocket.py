"""amdinfer's WebSocket protocol: a JSON request in, and one frame out for each answer."""

from __future__ import annotations

import asyncio
import logging
from contextlib import aclosing, suppress

import numpy as np
from aiohttp import WSCloseCode, WSMsgType, web

import amdinfer_client
from amdinfer_client import InferenceRequest
from amdinfer_server.gateway import codec
from amdinfer_server.gateway.upstream import Upstream, trace_headers

PATH = "/models/infer"
MAX_PENDING = 1024
"""Unanswered requests on one connection. Together they may also be no larger than one body may be."""

_log = logging.getLogger(__name__)


class WebSockets:
    def __init__(self, upstream: Upstream, max_body: int) -> None:
        self._upstream = upstream
        self._max_body = max_body
        self._open: set[web.WebSocketResponse] = set()

    async def handle(self, request: web.Request) -> web.WebSocketResponse:
        # JPEG in base64 is not worth deflating.
        socket = web.WebSocketResponse(max_msg_size=self._max_body, compress=False)
        await socket.prepare(request)
        self._open.add(socket)
        try:
            await _Connection(self._upstream, socket, trace_headers(request.headers), self._max_body).serve()
        finally:
            self._open.discard(socket)
        return socket

    async def close_all(self, app: web.Application) -> None:
        await asyncio.gather(*(socket.close(code=WSCloseCode.GOING_AWAY) for socket in list(self._open)))


class _Connection:
    def __init__(
        self, upstream: Upstream, socket: web.WebSocketResponse, headers: dict[str, str], max_bytes: int
    ) -> None:
        self._upstream = upstream
        self._socket = socket
        self._headers = headers
        self._max_bytes = max_bytes
        self._pending: dict[asyncio.Task[None], int] = {}
        self._latest: dict[str, asyncio.Task[None]] = {}

    async def serve(self) -> None:
        try:
            async for frame in self._socket:
                if frame.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                    await self._accept(frame.data)
        finally:
            for task in list(self._pending):
                task.cancel()

    async def _accept(self, body: str | bytes) -> None:
        try:
            if len(self._pending) >= MAX_PENDING or sum(self._pending.values()) + len(body) > self._max_bytes:
                raise amdinfer_client.BadStatus("too many requests are unanswered; read some answers first")
            model, request = await self._upstream.call(_read, body)
        except amdinfer_client.RuntimeError as error:
            await self._send_error(str(error))
            return
        task = asyncio.create_task(self._answer(model, request, self._latest.get(model.lower())))
        self._pending[task] = len(body)
        self._latest[model.lower()] = task

    async def _answer(
        self, model: str, request: InferenceRequest, earlier: asyncio.Task[None] | None
    ) -> None:
        try:
            # Frames carry no id, so one model's answers must keep the order of its requests.
            if earlier:
                await asyncio.wait([earlier])
            async with self._upstream.streams:
                with self._upstream.metrics.inference():
                    await self._relay(model, request)
        except amdinfer_client.RuntimeError as error:
            await self._send_error(str(error))
        except ConnectionError:  # the caller has gone
            pass
        except Exception:
            _log.exception("a WebSocket request for %r failed", model)
            await self._send_error("the gateway failed; its log has the cause")
        finally:
            task = asyncio.current_task()
            assert task is not None
            del self._pending[task]
            if self._latest.get(model.lower()) is task:
                del self._latest[model.lower()]

    async def _relay(self, model: str, request: InferenceRequest) -> None:
        client = self._upstream.client
        if model != model.lower() and not await self._upstream.call(client.modelReady, model):
            model = model.lower()
        async with aclosing(client.modelInferStreamAsync(model, request, headers=self._headers)) as answers:
            async for response in answers:
                for output in response.getOutputs()[:1]:
                    await self._send(np.asarray(output).tobytes())

    async def _send(self, message: bytes) -> None:
        try:
            text = message.decode()
        except UnicodeDecodeError:  # a text frame must be UTF-8, or a browser drops the connection
            await self._socket.send_bytes(message)
        else:
            await self._socket.send_str(text)

    async def _send_error(self, text: str) -> None:
        with suppress(ConnectionError):
            await self._send(text.encode(errors="replace"))


def _read(body: str | bytes) -> tuple[str, InferenceRequest]:
    document = codec.loads(body)
    return codec.field(document, "model", str), codec.read_request(document)
