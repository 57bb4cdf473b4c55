"""Keeps a route for each model, and notices when a model has changed under it."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from typing import Any

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._protocols.base import Parameters, Protocol
from amdinfer_client._routing import wire
from amdinfer_client._routing.inputs import as_arrays, checked_parameters
from amdinfer_client._routing.packing import MemoryUnreachable, Stale
from amdinfer_client._routing.result import LANE, Result
from amdinfer_client._routing.route import Route
from amdinfer_client._routing.signature import Signature
from amdinfer_client._routing.triton_shm import Outgrown, TritonShm

_ATTEMPTS = 3


class Router:
    """Safe to share between threads and across `fork`."""

    def __init__(self, protocol: Protocol, *, prefer_lane: bool = False) -> None:
        self._protocol = protocol
        self._prefer_lane = prefer_lane
        self._routes: dict[tuple[str, str], Route] = {}
        self._triton_shm = TritonShm(protocol)

    def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        transport: str = "auto",
        version: str = "",
        parameters: Parameters | None = None,
        request_id: str = "",
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        prefer_lane: bool = False,
    ) -> Result:
        """A request is sent again only if it is known not to have run."""
        # Headers are for Triton and the proxies before it, which a lane passes by.
        prefer_lane = (prefer_lane or self._prefer_lane) and not headers
        attempts = _ATTEMPTS
        while True:
            route = self._routes.get((model, version)) or self.route(model, version, timeout)
            attempts -= 1
            try:
                if route.lanes and (transport == LANE or (prefer_lane and transport == "auto")):
                    return route.lanes.infer(inputs, parameters, timeout)
                return route.infer(
                    inputs, transport, prefer_lane, wire.Options(parameters, request_id, headers, timeout)
                )
            except Stale as error:
                self.drop(route)
                if not attempts:
                    raise errors.ConnectionError(str(error)) from None
            except MemoryUnreachable as error:
                if transport != "auto" or not attempts:
                    raise errors.TransportError(str(error)) from None
                route.refuse(error)
            except (errors.ModelNotFoundError, errors.ConnectionError, Outgrown):
                self.drop(route)
                raise
            except (errors.RequestRejectedError, errors.TransportError) as error:
                if not attempts or hasattr(error, "from_live_lane") or not self._has_changed(route, timeout):
                    raise
                # If the model is still called in the same way, it was the worker itself that refused.
                if _manner(self.route(model, version, timeout).signature) == _manner(route.signature):
                    raise

    def stream(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        version: str = "",
        parameters: Parameters | None = None,
        request_id: str = "",
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Generator[dict[str, np.ndarray], None, None]:
        signature = self.signature(model, version, refresh=True, timeout=timeout)
        arrays = as_arrays(inputs, signature)
        signature.plan_for(arrays)
        options = wire.Options(checked_parameters(parameters), request_id, headers, timeout)
        if signature.streaming:
            return wire.stream(self._protocol, signature, arrays, options)
        return (self.infer(model, arrays, "auto", version, *options) for _ in range(1))

    def signature(
        self, model: str, version: str = "", *, refresh: bool = False, timeout: float | None = None
    ) -> Signature:
        route = self._routes.get((model, version))
        if route and not (refresh and self._has_changed(route, timeout)):
            return route.signature
        return self.route(model, version, timeout).signature

    def route(self, model: str, version: str, timeout: float | None) -> Route:
        if route := self._routes.get((model, version)):
            return route
        signature = Signature.from_config(model, version, self._config(model, version, timeout))
        return self._routes.setdefault((model, version), Route(self._protocol, signature, self._triton_shm))

    def drop(self, route: Route) -> None:
        key = route.signature.name, route.signature.version
        if self._routes.get(key) is route:
            self._routes.pop(key, None)
        route.close()

    def forget(self, model: str) -> None:
        for route in list(self._routes.values()):
            if route.signature.name == model:
                self.drop(route)

    def close(self) -> None:
        for route in list(self._routes.values()):
            self.drop(route)
        self._triton_shm.close()

    def _config(self, model: str, version: str, timeout: float | None) -> dict[str, Any]:
        if not (isinstance(model, str) and model and isinstance(version, str)):
            raise errors.RequestRejectedError(
                f"a model's name and version are text, not {model!r} and {version!r}"
            )
        try:
            return self._protocol.model_config(model, version, timeout)
        except errors.ConnectionError as error:
            error.may_have_run = False
            raise
        except errors.RequestRejectedError as error:
            raise errors.ModelNotFoundError(
                f"model '{model}' is not loaded, or was unloaded: {error}"
            ) from None

    def _has_changed(self, route: Route, timeout: float | None) -> bool:
        try:
            changed = (
                self._config(route.signature.name, route.signature.version, timeout) != route.signature.config
            )
        except errors.ModelNotFoundError:
            changed = True
        if changed:
            self.drop(route)
        return changed


def _manner(signature: Signature) -> tuple[Any, ...]:
    """All that decides whether a request gets as far as the model."""
    outputs = [tensor.name for tensor in signature.outputs]
    wire_dims = [dims for (key, _), dims in signature.wire_dims.items() if key == "input"]
    return signature.inputs, outputs, wire_dims, signature.max_batch_size, signature.ours, signature.streaming
