"""Waiting for a server or a model, and other helpers that manage them."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import filterfalse
from urllib.parse import urlsplit

from amdinfer_client import _errors
from amdinfer_client._client import Client
from amdinfer_client._clients import HttpClient
from amdinfer_client._compat.parameters import (
    LoadParameters,
    ParameterMap,
    RequestParameters,
    load_parameters,
)
from amdinfer_client._control.server import Server
from amdinfer_client._limits import NOT_GIVEN, Timeout

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25
_SHORTEST_CALL = 0.25
"""A check that starts just before the deadline still gets this long."""


def waitUntilServerReady(client: Client, *, timeout: Timeout = NOT_GIVEN) -> None:
    """Wait for the server, which may not have started yet."""

    def obstacle(limit: float | None) -> str | None:
        try:
            return None if client.serverReady(timeout=limit) else "it is running, but is not ready"
        except (_errors.ConnectionError, _errors.TimeoutError) as error:
            return str(error)

    _wait("the server", obstacle, client._limit(timeout))


def waitUntilModelReady(
    client: Client, model: str, version: str = "", *, timeout: Timeout = NOT_GIVEN
) -> None:
    """Wait for `model`, or raise BadStatus with the cause if it failed to load."""

    def obstacle(limit: float | None) -> str | None:
        if client.modelReady(model, version, timeout=limit):
            return None
        if cause := client._control.load_error(model, limit):
            raise _errors.BadStatus(f"'{model}' failed to load: {cause}")
        return "it is not ready; check that it is being loaded, and under this name"

    _wait(f"'{model}'", obstacle, client._limit(timeout))


def waitUntilModelNotReady(
    client: Client, model: str, version: str = "", *, timeout: Timeout = NOT_GIVEN
) -> None:
    """Wait for `model` to be unloaded."""

    def obstacle(limit: float | None) -> str | None:
        ready = client.modelReady(model, version, timeout=limit)
        return "it is still ready; each unload removes one instance" if ready else None

    _wait(f"'{model}' to unload", obstacle, client._limit(timeout))


def loadEnsemble(
    client: Client,
    models: Iterable[str],
    parameters: Iterable[LoadParameters],
    *,
    timeout: Timeout = NOT_GIVEN,
) -> list[str]:
    """Load workers so that each one's outputs go to the next, and return their endpoints. Call the first.

    If a load fails, the endpoints that this call added are unloaded again. `timeout` is for each load.
    """
    if isinstance(models, str) or isinstance(parameters, RequestParameters | Mapping):
        raise TypeError("loadEnsemble takes a list of workers and a list of their parameters")
    models, steps = list(models), [load_parameters(each) for each in parameters]
    if len(models) != len(steps):
        raise _errors.InvalidArgumentError(
            f"got {len(models)} workers but {len(steps)} sets of parameters; give one for each, even if empty"
        )
    earlier = set(client.modelList(timeout=timeout)) if len(models) > 1 else set()
    endpoints: list[str] = []
    for model, step in zip(reversed(models), reversed(steps), strict=True):
        if endpoints:
            step["next"] = endpoints[0]
        try:
            endpoints.insert(0, client.workerLoad(model, ParameterMap(step, step.values()), timeout=timeout))
        except _errors.BadStatus as error:
            with contextlib.suppress(_errors.BadStatus):
                for endpoint in filterfalse(earlier.__contains__, endpoints):
                    client.modelUnload(endpoint, timeout=timeout)
            if len(models) > 1:
                error.args = (f"step {len(models) - len(endpoints)} of {len(models)} ({model}): {error}",)
            raise
    return endpoints


def unloadModels(client: Client, models: Iterable[str], version: str = "") -> None:
    if isinstance(models, str):
        raise TypeError("unloadModels takes a list of names; for one, call client.modelUnload")
    for model in models:
        client.modelUnload(model, version)


def serverHasExtension(client: Client, extension: str) -> bool:
    return extension in client.serverMetadata().extensions


def start_http_client_server(address: str, extension: str | None = None) -> tuple[HttpClient, Server | None]:
    """A client for `address`, and the Server that was started on its port if none was live there.

    As in amdinfer, this ends the program, with status 0, if the server lacks `extension`.
    """
    client = HttpClient(address)
    server = None
    if not client.serverLive():
        port = urlsplit(address if "://" in address else f"//{address}").port
        if port is None:
            raise _errors.InvalidArgumentError(f"{address!r} has no port to start a server on; add one")
        server = Server()
        server.startHttp(port)
        waitUntilServerReady(client)
    if extension and not serverHasExtension(client, extension):
        print(f"The server does not have the extension {extension}.")
        sys.exit(0)
    return client, server


def _wait(what: str, obstacle: Callable[[float | None], str | None], timeout: float | None) -> None:
    start = time.monotonic()
    pause = _FIRST_PAUSE
    left = timeout
    while reason := obstacle(None if left is None else max(left, _SHORTEST_CALL)):
        if timeout is not None:
            left = timeout - (time.monotonic() - start)
            if left <= 0:
                raise _errors.TimeoutError(f"gave up waiting for {what} after {timeout:g} s: {reason}")
        time.sleep(pause if left is None else min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE)
