"""Sends amdinfer requests through a Router, with a cache of plans."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from amdinfer_client._compat.datatype import Value
from amdinfer_client._compat.messages import InferenceRequest, InferenceResponse
from amdinfer_client._compat.translation.plan import Plan
from amdinfer_client._errors import RequestRejectedError
from shm.caches import keep

if TYPE_CHECKING:
    from amdinfer_client._routing import Router, Signature

_PATH_MAX = 4096


class Translator:
    def __init__(self, router: Router, allow_file: Callable[[str], None]) -> None:
        self._allow_file = allow_file
        self._router = router
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def infer(
        self,
        model: str,
        request: InferenceRequest,
        version: str,
        transport: str,
        headers: Mapping[str, str] | None,
        timeout: float | None,
    ) -> InferenceResponse:
        router = self._router
        signature = router.signature(model, version, timeout=timeout)
        while True:
            try:
                plan = self._plan(signature, request)
                inputs, parameters = plan.arguments(request)
                result = router.infer(
                    model, inputs, transport, version, parameters, request._id, headers, timeout
                )
                break
            except RequestRejectedError:
                # Another client may have put a different model behind this endpoint.
                stale, signature = signature, router.signature(model, version, refresh=True, timeout=timeout)
                if signature.inputs == stale.inputs:
                    raise
        if not plan.known_outputs.issuperset(result):
            plan = self._plan(router.signature(model, version, refresh=True, timeout=timeout), request)
        return plan.response(request, result, result.transport)

    def answers(
        self,
        model: str,
        request: InferenceRequest,
        version: str,
        transport: str,
        headers: Mapping[str, str] | None,
        timeout: float | None,
    ) -> Generator[InferenceResponse, None, None]:
        """Every answer to a request: any number from a streaming model, one from another."""
        signature = self._router.signature(model, version, refresh=True, timeout=timeout)
        if not signature.streaming:
            yield self.infer(model, request, version, transport, headers, timeout)
            return
        plan = self._plan(signature, request)
        inputs, parameters = plan.arguments(request)
        # A stream's text input names a video, which may be any file of a script that runs its own Server.
        for tensor in request._inputs:
            if (
                tensor._datatype is Value.STRING
                and tensor._data is not None
                and tensor._data.size < _PATH_MAX
            ):
                self._allow_file(os.fsdecode(tensor._data.tobytes()))
        stream = self._router.stream(
            model,
            inputs,
            version=version,
            parameters=parameters,
            request_id=request._id,
            headers=headers,
            timeout=timeout,
        )
        with closing(stream):
            for arrays in stream:
                yield plan.response(request, arrays, "wire")

    def _plan(self, signature: Signature, request: InferenceRequest) -> Plan:
        if not isinstance(request, InferenceRequest):
            raise TypeError(f"expected an InferenceRequest, not {type(request).__name__}; see also infer()")
        # A plan keeps its signature alive, so that no other can take the same id.
        key: tuple[Any, ...] = (id(signature),)
        for tensor in request._inputs:
            data = tensor._data
            if data is None:
                return Plan(signature, request)  # which refuses it
            key += (tensor._name, tensor._shape, tensor._datatype, data.dtype, data.shape)
        for output in request._outputs:
            key += (output._name,)
        return self._plans.get(key) or keep(self._plans, key, Plan(signature, request))
