"""amdinfer's HTTP routes. Each converts, and makes one call of the client."""

from __future__ import annotations

from typing import Any

from aiohttp import web

from amdinfer_server.gateway import codec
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
            web.get("/v2/models/{name}", self._model_metadata),
            web.get("/v2/models/{name}/ready", self._model_ready),
            web.post("/v2/models/{name}/infer", self._infer),
            web.post("/v2/repository/models/{name}/load", self._model_load),
            web.post("/v2/repository/models/{name}/unload", self._unload),
            web.post("/v2/workers/{name}/load", self._worker_load),
            web.post("/v2/workers/{name}/unload", self._unload),
            web.post("/v2/hardware", self._hardware),
            web.get("/metrics", self._scrape),
        ]

    async def _server_metadata(self, request: web.Request) -> web.Response:
        server = await self._call(self._client.serverMetadata)
        return reply(
            {"name": server.name, "version": server.version, "extensions": sorted(server.extensions)}
        )

    async def _live(self, request: web.Request) -> web.Response:
        return web.Response(status=200 if await self._passes(self._client.serverLive) else 503)

    async def _ready(self, request: web.Request) -> web.Response:
        return web.Response(status=200 if await self._passes(self._client.serverReady) else 503)

    async def _model_list(self, request: web.Request) -> web.Response:
        return reply({"models": await self._call(self._client.modelList)})

    async def _model_metadata(self, request: web.Request) -> web.Response:
        metadata = await self._call(self._client.modelMetadata, request.match_info["name"])
        return reply(codec.metadata_document(metadata))

    async def _model_ready(self, request: web.Request) -> web.Response:
        ready = await self._call(self._client.modelReady, request.match_info["name"])
        return web.Response(status=200 if ready else 400)

    async def _infer(self, request: web.Request) -> web.Response:
        body = await request.read()
        with self._metrics.inference():
            answer = await self._call(self._answer, request.match_info["name"], body, trace_headers(request))
        return web.Response(body=answer, content_type="application/json")

    def _answer(self, model: str, body: bytes, headers: dict[str, str]) -> bytes:
        response = self._client.modelInfer(model, codec.read_request(codec.loads(body)), headers=headers)
        return codec.dumps(codec.response_document(response))

    async def _model_load(self, request: web.Request) -> web.Response:
        parameters = codec.read_parameters(codec.loads(await request.read()))
        await self._call(self._client.modelLoad, request.match_info["name"], parameters)
        return web.Response()

    async def _worker_load(self, request: web.Request) -> web.Response:
        parameters = codec.read_parameters(codec.loads(await request.read()))
        endpoint = await self._call(self._client.workerLoad, request.match_info["name"], parameters)
        return web.Response(text=endpoint)

    async def _unload(self, request: web.Request) -> web.Response:
        await self._call(self._client.modelUnload, request.match_info["name"])
        return web.Response()

    async def _hardware(self, request: web.Request) -> web.Response:
        query = codec.loads(await request.read())
        name, count = codec.field(query, "name", str), codec.field(query, "num", int, 1)
        return web.Response(status=200 if await self._call(self._client.hasHardware, name, count) else 404)

    async def _scrape(self, request: web.Request) -> web.Response:
        return web.Response(text=self._metrics.text())


def reply(document: Any, status: int = 200) -> web.Response:
    return web.Response(body=codec.dumps(document), status=status, content_type="application/json")
