"""The client behind the gateway, made fit to call from the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from amdinfer_client import Client, ConnectionError, GrpcClient, HttpClient, TimeoutError
from amdinfer_server.gateway.metrics import Metrics

MAX_CALLS = 64
"""HTTP and gRPC requests that are served at once; more wait their turn."""
MAX_STREAMS = 128
"""WebSocket requests that are served at once, over all connections; more wait their turn."""
_HEALTH_TIMEOUT = 5
_TRACE_HEADERS = ("traceparent", "tracestate", "baggage")

Answer = TypeVar("Answer")


class Upstream:
    def __init__(self, address: str, api_key: str | None, timeout: float) -> None:
        self.client: Client
        if address.lower().startswith(("grpc://", "grpcs://")):
            self.client = GrpcClient(address, api_key=api_key, timeout=timeout)
        else:
            connections = MAX_CALLS + MAX_STREAMS + 1
            self.client = HttpClient(address, parallelism=connections, api_key=api_key, timeout=timeout)
        self.metrics = Metrics()
        self.streams = asyncio.Semaphore(MAX_STREAMS)
        self._threads = ThreadPoolExecutor(MAX_CALLS, "gateway")

    async def call(self, function: Callable[..., Answer], *args: Any) -> Answer:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *args)

    async def passes(self, health_check: Callable[..., bool]) -> bool:
        """Runs outside the pool, so that it does not wait behind slow requests."""
        try:
            return await asyncio.to_thread(health_check, timeout=_HEALTH_TIMEOUT)
        except (ConnectionError, TimeoutError):
            return False

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.client.close()


def trace_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in _TRACE_HEADERS if name in headers}
