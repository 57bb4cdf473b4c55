"""amdinfer's HTTP routes. Each converts, and makes one call of the client."""

from __future__ import annotations

from typing import Any

import numpy as np
from aiohttp import web

from amdinfer_client import ModelNotFoundError
from amdinfer_server.gateway import codec, embeddings
from amdinfer_server.gateway.upstream import Upstream, trace_headers

HEALTH_PATHS = ("/v2/health/live", "/v2/health/ready")


class Routes:
    def __init__(self, upstream: Upstream) -> None:
        self._call = upstream.call
        self._passes = upstream.passes
        self._client = upstream.client
        self._metrics = upstream.metrics

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/v2", self._server_metadata),
            web.get("/v2/health/live", self._live),
            web.get("/v2/health/ready", self._ready),
            web.get("/v2/models", self._model_list),
            *(
                route
                for model in ("models/{name}", "models/{name}/versions/{version}")
                for route in (
                    web.get(f"/v2/{model}", self._model_metadata),
                    web.get(f"/v2/{model}/ready", self._model_ready),
                    web.post(f"/v2/{model}/infer", self._infer),
                    web.post(f"/v2/repository/{model}/load", self._model_load),
                    web.post(f"/v2/repository/{model}/unload", self._unload),
                )
            ),
            web.post("/v2/workers/{name}/load", self._worker_load),
            web.post("/v2/workers/{name}/unload", self._unload),
            web.post(embeddings.PATH, self._embed),
            web.post("/v2/hardware", self._hardware),
            web.get("/metrics", self._scrape),
        ]

    async def _server_metadata(self, request: web.Request) -> web.Response:
        return reply(codec.server_document(await self._call(self._client.serverMetadata)))

    async def _live(self, request: web.Request) -> web.Response:
        return web.Response(status=200 if await self._passes(self._client.serverLive) else 503)

    async def _ready(self, request: web.Request) -> web.Response:
        return web.Response(status=200 if await self._passes(self._client.serverReady) else 503)

    async def _model_list(self, request: web.Request) -> web.Response:
        return reply({"models": await self._call(self._client.modelList)})

    async def _model_metadata(self, request: web.Request) -> web.Response:
        name, version = _model_of(request)
        return reply(
            codec.metadata_document(await self._call(self._client.modelMetadata, name, version), version)
        )

    async def _model_ready(self, request: web.Request) -> web.Response:
        ready = await self._call(self._client.modelReady, *_model_of(request))
        return web.Response(status=200 if ready else 400)

    async def _infer(self, request: web.Request) -> web.Response:
        body = await request.read()
        with self._metrics.inference():
            answer = await self._call(self._answer, *_model_of(request), body, trace_headers(request.headers))
        return web.Response(body=answer, content_type="application/json")

    def _answer(self, model: str, version: str, body: bytes, headers: dict[str, str]) -> bytes:
        response = self._client.modelInfer(
            model, codec.read_request(codec.loads(body)), version, headers=headers
        )
        return codec.dumps(codec.response_document(response, version))

    async def _embed(self, request: web.Request) -> web.Response:
        body = await request.read()
        with self._metrics.inference():
            return await self._call(self._embeddings, body, trace_headers(request.headers))

    def _embeddings(self, body: bytes, headers: dict[str, str]) -> web.Response:
        asked = embeddings.read(codec.loads(body))
        try:
            outputs = self._client.infer(
                asked.model, {"text": np.array(asked.texts, object)}, headers=headers
            )
        except ModelNotFoundError:
            raise embeddings.no_such_model(asked.model) from None
        return reply(embeddings.answer(asked, outputs))

    async def _model_load(self, request: web.Request) -> web.Response:
        parameters = codec.read_parameters(codec.loads(await request.read()))
        name, version = _model_of(request)
        await self._call(self._client.modelLoad, name, parameters, version)
        return web.Response()

    async def _worker_load(self, request: web.Request) -> web.Response:
        parameters = codec.read_parameters(codec.loads(await request.read()))
        endpoint = await self._call(self._client.workerLoad, request.match_info["name"], parameters)
        return web.Response(text=endpoint)

    async def _unload(self, request: web.Request) -> web.Response:
        await self._call(self._client.modelUnload, *_model_of(request))
        return web.Response()

    async def _hardware(self, request: web.Request) -> web.Response:
        query = codec.loads(await request.read())
        name, count = codec.field(query, "name", str), codec.field(query, "num", int, 1)
        return web.Response(status=200 if await self._call(self._client.hasHardware, name, count) else 404)

    async def _scrape(self, request: web.Request) -> web.Response:
        return web.Response(text=self._metrics.text())


def _model_of(request: web.Request) -> tuple[str, str]:
    return request.match_info["name"], request.match_info.get("version", "")


def reply(document: Any, status: int = 200) -> web.Response:
    return web.Response(body=codec.dumps(document), status=status, content_type="application/json")
