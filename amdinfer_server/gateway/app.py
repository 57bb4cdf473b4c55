"""The gateway as an aiohttp application, and the loop that serves it."""

from __future__ import annotations

import asyncio
import logging
import signal
from contextlib import AsyncExitStack
from dataclasses import dataclass

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

import amdinfer_client
from amdinfer_server.errors import ServerError
from amdinfer_server.gateway import embeddings, websocket
from amdinfer_server.gateway.guard import API_KEY_HEADER, WRONG_KEY, Guard
from amdinfer_server.gateway.kserve.faults import Fault
from amdinfer_server.gateway.metrics import Metrics
from amdinfer_server.gateway.routes import HEALTH_PATHS, Routes, reply
from amdinfer_server.gateway.upstream import Upstream

_SHUTDOWN_SECONDS = 10
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options:
    server: str
    host: str
    port: int
    grpc_port: int | None = None
    api_key: str | None
    origins: list[str]
    max_body: int
    timeout: float


async def serve(options: Options) -> None:
    """Run until SIGINT or SIGTERM."""
    guard = Guard(options.api_key, options.origins)
    upstream = Upstream(options.server, options.api_key, options.timeout)
    sockets = websocket.WebSockets(upstream, options.max_body)
    app = web.Application(
        client_max_size=options.max_body,
        middlewares=[_error_replies(options.max_body), _admission(guard, upstream.metrics, options.max_body)],
    )
    app.add_routes([*Routes(upstream).table(), web.get(websocket.PATH, sockets.handle)])
    app.on_shutdown.append(sockets.close_all)

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    async with AsyncExitStack() as stack:
        stack.callback(upstream.close)
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, options.host, options.port).start()
        except OSError as error:
            raise _cannot_listen(options.host, options.port, f" ({error.strerror})", "--port") from error
        # amdinfer's launch scripts wait for the first line.
        lines = [f"HTTP server starting at port {runner.addresses[0][1]}"]
        if options.grpc_port is not None:
            lines.append(f"gRPC server starting at port {await _start_grpc(options, upstream, guard, stack)}")
        print(*lines, sep="\n", flush=True)
        if not await upstream.passes(upstream.client.serverLive):
            _log.warning("nothing answers at %s yet; requests get status 503 until it does", options.server)
        await stop.wait()


async def _start_grpc(options: Options, upstream: Upstream, guard: Guard, stack: AsyncExitStack) -> int:
    from amdinfer_server.gateway.grpc_service import make_server

    server = make_server(upstream, guard, options.max_body)
    host = f"[{options.host}]" if ":" in options.host else options.host or "[::]"
    try:
        port = server.add_insecure_port(f"{host}:{options.grpc_port}")
    except RuntimeError:
        raise _cannot_listen(options.host, options.grpc_port, "", "--grpc-port") from None
    await server.start()
    stack.push_async_callback(server.stop, _SHUTDOWN_SECONDS)
    return port


def _cannot_listen(host: str, port: int | None, cause: str, flag: str) -> ServerError:
    return ServerError(f"cannot listen on {host}:{port}{cause}; free it, or choose another --host or {flag}")


def _admission(guard: Guard, metrics: Metrics, max_body: int) -> Middleware:
    @web.middleware
    async def admit(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method in metrics.requests:
            metrics.requests[request.method] += 1
        if not guard.accepts_origin(request.headers.get("Origin"), request.host):
            return _error(
                request, 403, "pages of this origin may not call the gateway; list it with --allow-origin"
            )
        if request.path not in HEALTH_PATHS and not guard.accepts_key(_key_of(request)):
            return _error(request, 401, WRONG_KEY)
        if (request.content_length or 0) > max_body:
            raise web.HTTPRequestEntityTooLarge(max_body, request.content_length or 0)
        return await handler(request)

    return admit


def _error_replies(max_body: int) -> Middleware:
    @web.middleware
    async def reply_with_error(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            return _error(
                request, 413, f"the body is over {max_body:,} bytes; raise the gateway's --max-body-mb"
            )
        except web.HTTPError as error:
            return _error(
                request, error.status, f"{error.reason}: {request.method} {request.rel_url.raw_path}"
            )
        except web.RequestPayloadError as error:
            return _error(request, 400, f"the body cannot be read: {error}")
        except Fault as fault:
            return _error(request, fault.code.http, str(fault))
        except amdinfer_client.ConnectionError as error:
            return _error(request, 503, str(error))
        except amdinfer_client.TimeoutError as error:
            return _error(request, 504, str(error))
        except amdinfer_client.RuntimeError as error:
            return _error(request, 400, str(error))
        except ConnectionError:
            return _error(request, 400, "the connection closed before the body ended")

    return reply_with_error


def _key_of(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return request.headers.get(API_KEY_HEADER, token.strip() if scheme.lower() == "bearer" else "")


def _error(request: web.Request, status: int, text: str) -> web.Response:
    text = text.encode(errors="replace").decode()
    return reply(
        embeddings.refusal(status, text) if request.path == embeddings.PATH else {"error": text}, status
    )
