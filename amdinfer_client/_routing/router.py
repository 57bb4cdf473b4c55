"""Keeps a route to each model, and holds the one loop that sends a request again."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from typing import Any

from amdinfer_client import _errors as errors
from amdinfer_client._control.operations import Absence, Control, endpoint_apart
from amdinfer_client._protocols.base import Protocol, garbled
from amdinfer_client._protocols.common import GARBLED
from amdinfer_client._routing.request import Request
from amdinfer_client._routing.route import Route
from amdinfer_client._routing.signature import Signature, names_our_worker
from amdinfer_client._routing.triton_shm import Outgrown, TritonShm
from amdinfer_client._routing.unsent import MemoryUnreachable, NoRoom, NotAttached, NotOurs, Stale, asking
from shm.link import beacon, owner

_MISSES = 2
"""How often one request may find that the server is not as this client knew it."""
_ATTACH_WAITS = 100
_LONGEST_PAUSE = 0.1


class Router:
    """Safe to share between threads and across `fork`."""

    def __init__(self, protocol: Protocol, control: Control) -> None:
        self._protocol = protocol
        self._control = control
        self._routes: dict[tuple[str, str], Route] = {}
        self._triton_shm = TritonShm(protocol)

    def run(self, request: Request, attempt: Callable[[Route, Request], Any] = Route.infer) -> Any:
        """Make attempts until one succeeds, `recover` gives up, or the request's deadline passes."""
        while True:
            route = None
            try:
                route = self._routes.get(request.key) or self.route(request)
                return attempt(route, request)
            except errors.BadStatus as error:
                self.recover(error, route, request)

    def recover(self, error: errors.BadStatus, route: Route | None, request: Request) -> None:
        """Return if the request is to be sent again, and raise if not."""
        try:
            if not (route and request.blocking(self._adapt, error, route, request)):
                raise error
        except errors.TimeoutError:
            raise errors.TimeoutError(
                f"no answer from model '{request.key[0]}' at {self._protocol.address} within "
                f"{request.timeout} s; pass a longer timeout"
            ) from None
        except errors.ConnectionError as loss:
            request.lost_runs += loss.may_have_run
            if not _wait_out(request, is_coming=True):
                raise
        except errors.ModelNotFoundError as missing:
            coming, cause = request.blocking(self._absence, request)
            if cause and not coming:
                raise errors.ModelNotFoundError(f"{missing}. It failed to load: {cause}") from None
            if not _wait_out(request, coming):
                raise
        finally:
            del error  # Its traceback holds this frame, and a cycle would keep the request's memory.

    def stream(self, request: Request, strict: bool) -> Generator[Any, None, None]:
        """Only what fails before the first answer can be sent again."""

        def answers(seconds_left: float) -> Generator[Any, None, None]:
            request.end = time.monotonic() + seconds_left  # The clock stands until the caller asks.
            first, rest = self.run(request, partial(Route.stream, strict=strict))
            try:
                if first is not None:
                    yield first
                    yield from rest or ()
            finally:
                if rest:
                    rest.close()

        return answers(request.end - time.monotonic())

    def signature(self, request: Request, refresh: bool = False) -> Signature:
        def attempt(route: Route, _: Request) -> Signature:
            return request.blocking(self._refresh, route, request, False) if is_cached else route.signature

        is_cached = refresh and request.key in self._routes
        return self.run(request, attempt)

    def route(self, request: Request) -> Route:
        def known_or_found() -> Route:
            return self._routes.get(request.key) or request.blocking(self._find, request)

        # Of a thousand first calls on a loop, one asks the server.
        waiter = request.waiter
        return waiter.in_turn((self, request.key), 1, known_or_found) if waiter else known_or_found()

    def forget(self, model: str) -> None:
        for route in list(self._routes.values()):
            if route.signature.name == model:
                self._drop(route)

    def close(self) -> None:
        for route in list(self._routes.values()):
            self._drop(route)
        self._triton_shm.close()

    def _adapt(self, error: errors.BadStatus, route: Route, request: Request) -> bool:
        """Learn from a failure. True only if the request did not run, and another attempt will differ."""
        if isinstance(error, NotAttached) and request.waits < _ATTACH_WAITS:
            pause = min(0.001 * 2**request.waits, _LONGEST_PAUSE)
            request.waits += 1
            if not (pause == _LONGEST_PAUSE and owner.current().last_refusal):
                time.sleep(min(pause, request.left() or pause))
                return True
        if isinstance(error, NotAttached) and (cause := owner.current().last_refusal):
            error.args = (f"{error}. {cause}",)
        if isinstance(error, MemoryUnreachable):
            if request.transport != "auto" or request.refusal:
                return False
            request.refusal = str(error)
            if not isinstance(error, NoRoom):
                route.chooser.refuse(request.refusal)
            return True
        request.misses += 1
        if isinstance(error, errors.ConnectionError | errors.ModelNotFoundError | Outgrown):
            self._drop(route)
            if isinstance(error, NotOurs) and self._config(request) == route.signature.config:
                self._keep(replace(route.signature, has_worker=False))
            # A version may have moved to or from an endpoint of its own.
            may_have_moved = isinstance(error, errors.ModelNotFoundError) and bool(request.key[1])
            request.key = request.asked_key or request.key
            return (may_have_moved or isinstance(error, Stale)) and request.misses <= _MISSES
        refused = isinstance(error, errors.RequestRejectedError | errors.TransportError)
        if getattr(error, "model_may_differ", refused) and request.misses <= _MISSES:
            # If the model is still called in the same way, it was the model itself that refused.
            return self._refresh(route, request, thorough=True).manner != route.signature.manner
        return False

    def _find(self, request: Request) -> Route:
        model, version = request.key
        if version and self._runs_apart(request):
            request.asked_key, request.key = request.key, (endpoint_apart(model, version), version)
        return self._routes.get(request.key) or self._keep(self._read(request, self._config(request)))

    def _absence(self, request: Request) -> Absence:
        model, version = request.asked_key or request.key
        try:
            return self._control.absence(model, request.left(), version)
        except errors.BadStatus as error:
            return Absence(isinstance(error, errors.ConnectionError), None)

    def _runs_apart(self, request: Request) -> bool:
        model, version = request.key
        if not (isinstance(model, str) and isinstance(version, str)):
            return False
        if (endpoint_apart(model, version), version) in self._routes:
            return True
        with asking():
            ready = partial(self._protocol.model_ready, version=version, timeout=request.left())
            return not ready(model) and ready(endpoint_apart(model, version))

    def _refresh(self, route: Route, request: Request, thorough: bool) -> Signature:
        """The same config may hide another `model.py`, which only a `thorough` look can tell."""
        known = route.signature
        try:
            config = self._config(request)
        except errors.ModelNotFoundError:
            self._drop(route)
            raise
        if (thorough or config != known.config) and (found := self._read(request, config)) != known:
            self._drop(route)
            return self._keep(found).signature
        return known

    def _read(self, request: Request, config: dict[str, Any]) -> Signature:
        has_worker = names_our_worker(config)
        if not has_worker and config.get("backend") == "python":
            # Nothing in its config tells a worker from another Python model, and a trial would run that.
            with asking():
                vouched = self._control.runs_worker(request.key[0], request.left())
            has_worker = beacon.is_lit(config) if vouched is None else vouched
        try:
            return Signature(*request.key, config, has_worker)
        except GARBLED as error:
            raise garbled(error) from None

    def _config(self, request: Request) -> dict[str, Any]:
        model, version = request.key
        if not (isinstance(model, str) and model and isinstance(version, str)):
            raise errors.RequestRejectedError(
                f"a model's name and version are text, not {model!r} and {version!r}"
            )
        try:
            with asking():
                return self._protocol.model_config(model, version, request.left())
        except errors.RequestRejectedError as error:
            raise errors.ModelNotFoundError(
                f"model '{model}' is not loaded, or was unloaded: {error}"
            ) from None

    def _keep(self, signature: Signature) -> Route:
        route = Route(self._protocol, signature, self._triton_shm)
        return self._routes.setdefault((signature.name, signature.version), route)

    def _drop(self, route: Route) -> None:
        key = route.signature.name, route.signature.version
        if self._routes.get(key) is route:
            self._routes.pop(key, None)
        route.close()


def _wait_out(request: Request, is_coming: bool) -> bool:
    """Pause while a stage's worker or server comes back. False if it may not wait, or not any longer."""
    if (patience := request.patience) is None:
        return False
    if is_coming:
        patience.down_since = patience.down_since or time.monotonic()
    # Otherwise a missing model is awaited only if its worker or server has just been lost.
    if (since := patience.down_since) is None:
        request.second_looks += 1  # It may have arrived between the failure and the question.
        return request.second_looks == 1
    if request.lost_runs > patience.resends or time.monotonic() - since > patience.reconnect:
        return False
    time.sleep(_LONGEST_PAUSE)
    request.misses = 0
    request.restart()
    return True
