"""The one client implementation. Its subclasses only choose how to reach the server."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from amdinfer_client import _errors
from amdinfer_client._compat.messages import InferenceRequest, InferenceResponse
from amdinfer_client._compat.metadata import ModelMetadata, ServerMetadata
from amdinfer_client._compat.parameters import LoadParameters, ParameterMap, load_parameters
from amdinfer_client._compat.releases import chosen_release
from amdinfer_client._compat.translation import Translator, model_metadata
from amdinfer_client._control.operations import Control
from amdinfer_client._limits import LIVENESS_TIMEOUT, NOT_GIVEN, Timeout, checked_timeout
from amdinfer_client._protocols.base import Parameters, Protocol
from amdinfer_client._routing.choosing import check_transport
from amdinfer_client._routing.inputs import with_scheduling
from amdinfer_client._routing.request import Request
from amdinfer_client._routing.result import Result
from amdinfer_client._routing.router import Router
from amdinfer_client._threads import Threads, iterate

if TYPE_CHECKING:
    import numpy as np

API_NAME = "amdinfer"

_LOOP_HELPERS = 4
"""Threads for the steps of asyncio calls that can only block: connecting, and reading a config."""

Answer = TypeVar("Answer")
SomeClient = TypeVar("SomeClient", bound="Client")


class Client:
    """What all clients can do. Threads may share one.

    Each call takes a `timeout` in seconds. Left out, it is the client's; None is no limit.
    """

    def __init__(
        self,
        protocol: Protocol,
        transport: str,
        timeout: float | None,
        *,
        parallelism: int = 64,
        prefer_lane: bool = False,
    ) -> None:
        check_transport(transport)
        if parallelism < 1:
            raise _errors.InvalidArgumentError(f"parallelism must be at least 1, not {parallelism}")
        self._transport = transport
        self._timeout = checked_timeout(timeout)
        self._protocol = protocol
        self._prefer_lane = prefer_lane
        self._control = Control(protocol)
        self._router = Router(protocol, self._control)
        self._translator = Translator(self._router, self._control.allow_file)
        self._threads = Threads(parallelism)
        self._loop_helpers = Threads(_LOOP_HELPERS)

    def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        transport: str | None = None,
        *,
        version: str = "",
        parameters: Parameters | None = None,
        request_id: str = "",
        headers: Mapping[str, str] | None = None,
        timeout: Timeout = NOT_GIVEN,
        sequence_id: int | str = 0,
        sequence_start: bool = False,
        sequence_end: bool = False,
        priority: int = 0,
    ) -> Result:
        """Run `model` on arrays given by name, in the shapes that it declares."""
        if sequence_id or sequence_start or sequence_end or priority:
            parameters = with_scheduling(parameters, sequence_id, sequence_start, sequence_end, priority)
        request = self._request(model, version, timeout, transport, headers, inputs, parameters, request_id)
        return self._router.run(request)

    def stream(
        self,
        model: str,
        inputs: Mapping[str, Any],
        transport: str | None = None,
        *,
        version: str = "",
        parameters: Parameters | None = None,
        request_id: str = "",
        headers: Mapping[str, str] | None = None,
        timeout: Timeout = NOT_GIVEN,
    ) -> Generator[dict[str, np.ndarray], None, None]:
        """Yield a streaming model's answers. `timeout` is for each; closing the generator cancels."""
        request = self._request(model, version, timeout, transport, headers, inputs, parameters, request_id)
        request.check(self._router.signature(request, refresh=True))
        return self._router.stream(request, bool(transport))

    def modelInfer(
        self,
        model: str,
        request: InferenceRequest,
        version: str = "",
        *,
        transport: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Timeout = NOT_GIVEN,
    ) -> InferenceResponse:
        """Run `model` on a request whose tensors may be unnamed, flat and without a batch axis."""
        return self._translator.infer(request, self._request(model, version, timeout, transport, headers))

    def modelInferStream(
        self,
        model: str,
        request: InferenceRequest,
        version: str = "",
        *,
        transport: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Timeout = NOT_GIVEN,
    ) -> Generator[InferenceResponse, None, None]:
        """Yield every answer to `request`: any number from a streaming model, one from another."""
        sent = self._request(model, version, timeout, transport, headers)
        return self._translator.answers(request, sent, strict=bool(transport))

    async def infer_async(
        self,
        model: str,
        inputs: Mapping[str, Any],
        transport: str | None = None,
        *,
        version: str = "",
        parameters: Parameters | None = None,
        request_id: str = "",
        headers: Mapping[str, str] | None = None,
        timeout: Timeout = NOT_GIVEN,
        sequence_id: int | str = 0,
        sequence_start: bool = False,
        sequence_end: bool = False,
        priority: int = 0,
    ) -> Result:
        """`infer`, for asyncio. A call that waits takes no thread."""
        if sequence_id or sequence_start or sequence_end or priority:
            parameters = with_scheduling(parameters, sequence_id, sequence_start, sequence_end, priority)
        request = self._request(model, version, timeout, transport, headers, inputs, parameters, request_id)
        return await self._on_the_loop(self._router.run, request)

    def stream_async(
        self, model: str, inputs: Mapping[str, Any], **options: Any
    ) -> AsyncGenerator[dict[str, np.ndarray], None]:
        """`stream`, for asyncio."""
        return iterate(partial(self.stream, model, inputs, **options))

    async def modelInferAsync(
        self,
        model: str,
        request: InferenceRequest,
        version: str = "",
        *,
        transport: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Timeout = NOT_GIVEN,
    ) -> InferenceResponse:
        """`modelInfer`, for asyncio. A call that waits takes no thread."""
        sent = self._request(model, version, timeout, transport, headers)
        return await self._on_the_loop(partial(self._translator.infer, request), sent)

    def modelInferStreamAsync(
        self, model: str, request: InferenceRequest, version: str = "", **options: Any
    ) -> AsyncGenerator[InferenceResponse, None]:
        """`modelInferStream`, for asyncio."""
        return iterate(partial(self.modelInferStream, model, request, version, **options))

    def serverLive(self, *, timeout: Timeout = NOT_GIVEN) -> bool:
        """False, not an error, if the server is down or takes over ten seconds to answer."""
        if timeout is NOT_GIVEN:
            timeout = min(self._timeout or LIVENESS_TIMEOUT, LIVENESS_TIMEOUT)
        try:
            return self._protocol.server_live(self._limit(timeout))
        except (_errors.ConnectionError, _errors.TimeoutError):
            return False

    def serverReady(self, *, timeout: Timeout = NOT_GIVEN) -> bool:
        return self._protocol.server_ready(self._limit(timeout))

    def serverMetadata(self, *, timeout: Timeout = NOT_GIVEN) -> ServerMetadata:
        """A server of ours gives the version of amdinfer that it stands in for; a plain Triton, its own."""
        limit = self._limit(timeout)
        triton = self._protocol.server_metadata(limit)
        extensions = set(triton.get("extensions", ())) | set(self._control.extensions(limit))
        if triton["name"] in ("triton", API_NAME) and self._control.has_supervisor(limit):
            return ServerMetadata(API_NAME, f"{chosen_release()}.0", extensions)
        return ServerMetadata(triton["name"], triton["version"], extensions)

    def hasHardware(self, name: str, num: int, *, timeout: Timeout = NOT_GIVEN) -> bool:
        """Whether the server has at least `num` devices or kernels called `name`."""
        return self._control.has_hardware(name, num, self._limit(timeout))

    def modelList(self, *, timeout: Timeout = NOT_GIVEN) -> list[str]:
        """The endpoints that are loaded."""
        return self._control.model_list(self._limit(timeout))

    def modelReady(self, model: str, version: str = "", *, timeout: Timeout = NOT_GIVEN) -> bool:
        """False for an unknown model too."""
        return self._control.model_ready(model, version, self._limit(timeout))

    def modelMetadata(self, model: str, version: str = "", *, timeout: Timeout = NOT_GIVEN) -> ModelMetadata:
        request = Request(model, version, self._limit(timeout))
        signature = self._router.signature(request, refresh=True)
        return model_metadata(signature, self._translator.loaded_as_0_4.get(signature.name, False))

    def modelLoad(
        self,
        model: str,
        parameters: LoadParameters = None,
        version: str = "",
        *,
        switch: bool = False,
        timeout: Timeout = NOT_GIVEN,
    ) -> None:
        """Load a model of the server's repository, and wait until it is ready.

        A `version` runs beside those that are loaded. With `switch` it takes their place, and that lasts.
        """
        limit = self._limit(timeout)
        self._forget(self._control.model_load(model, load_parameters(parameters), limit, version, switch))

    def workerLoad(
        self, model: str, parameters: LoadParameters = None, *, timeout: Timeout = NOT_GIVEN
    ) -> str:
        """Load the worker named `model`, wait until it is ready, and return its endpoint."""
        endpoint = self._control.worker_load(model, load_parameters(parameters), self._limit(timeout))
        self._forget(endpoint)
        self._translator.loaded_as_0_4[endpoint] = isinstance(parameters, ParameterMap)
        return endpoint

    def modelUnload(self, model: str, version: str = "", *, timeout: Timeout = NOT_GIVEN) -> None:
        """Remove one instance of an endpoint, or one of its versions. An unknown one is no error."""
        self._control.model_unload(model, self._limit(timeout), version)
        self._forget(model)

    def workerUnload(self, model: str, *, timeout: Timeout = NOT_GIVEN) -> None:
        """The same as `modelUnload`."""
        self.modelUnload(model, timeout=timeout)

    def close(self) -> None:
        """Drop the connections. Harmless to repeat."""
        self._threads.close()
        self._loop_helpers.close()
        self._router.close()
        self._protocol.close()

    def __enter__(self: SomeClient) -> SomeClient:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _on_the_loop(self, run: Callable[[Request], Answer], request: Request) -> Answer:
        from amdinfer_client._protocols.cooperative import Waiter

        request.waiter = Waiter(request, self._loop_helpers)
        try:
            return await request.waiter.run(run, request)
        finally:
            request.waiter = None  # They refer to each other, and the request holds its inputs.

    def _request(
        self,
        model: str,
        version: str,
        timeout: Timeout,
        transport: str | None,
        headers: Mapping[str, str] | None,
        inputs: Mapping[str, Any] | None = None,
        parameters: Parameters | None = None,
        request_id: str = "",
    ) -> Request:
        limit, way = self._limit(timeout), transport or self._transport
        return Request(model, version, limit, inputs, way, self._prefer_lane, parameters, request_id, headers)

    def _limit(self, timeout: Timeout) -> float | None:
        return self._timeout if timeout is NOT_GIVEN else checked_timeout(timeout)

    def _forget(self, model: str) -> None:
        for name in {model, model.lower()}:
            self._router.forget(name)
