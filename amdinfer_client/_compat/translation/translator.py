"""Sends amdinfer requests through a Router, with a cache of plans."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from amdinfer_client._compat.datatype import Value
from amdinfer_client._compat.messages import InferenceRequest, InferenceResponse
from amdinfer_client._compat.translation.plan import Plan
from amdinfer_client._routing.request import Request
from amdinfer_client._routing.router import Router
from amdinfer_client._routing.signature import Signature
from shm.caches import keep

_PATH_MAX = 4096


class Translator:
    def __init__(self, router: Router, allow_file: Callable[[str], None]) -> None:
        self._allow_file = allow_file
        self._router = router
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self.loaded_as_0_4: dict[str, bool] = {}
        """By endpoint, whether this client loaded it with 0.4's ParameterMap."""

    def infer(self, request: InferenceRequest, sent: Request) -> InferenceResponse:
        sent.source, sent.translate = request, self._translate
        result = self._router.run(sent)
        plan = sent.translation
        if not plan.known_outputs.issuperset(result):
            plan = self._plan(self._router.signature(sent, refresh=True), request)
        return plan.response(request, result, result.transport)

    def answers(
        self, request: InferenceRequest, sent: Request, strict: bool
    ) -> Generator[InferenceResponse, None, None]:
        """Every answer to a request: any number from a streaming model, one from another."""
        sent.restart()
        signature = self._router.signature(sent, refresh=True)
        sent.source, sent.translate = request, self._translate
        self._plan(signature, request)
        # A stream's text input names a video, which may be any file of a script that runs its own Server.
        for tensor in request._inputs if signature.streaming else ():
            data = tensor._data
            if tensor._datatype is Value.STRING and data is not None and data.size < _PATH_MAX:
                self._allow_file(os.fsdecode(data.tobytes()))
        with closing(self._router.stream(sent, strict)) as stream:
            for arrays in stream:
                yield sent.translation.response(request, arrays, getattr(arrays, "transport", "wire"))

    def _translate(self, sent: Request, signature: Signature) -> None:
        """Each attempt does this, as another client may have put a different model behind the endpoint."""
        sent.translation = plan = self._plan(signature, sent.source)
        sent.inputs, sent.parameters = plan.arguments(sent.source)
        sent.id = sent.source._id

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
        return self._plans.get(key) or keep(
            self._plans, key, Plan(signature, request, self.loaded_as_0_4.get(signature.name, False))
        )
