"""Ordinary Triton requests, with the tensors in the message."""

from __future__ import annotations

import json
import math
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._protocols import wording
from amdinfer_client._protocols.base import Call, Protocol, garbled
from amdinfer_client._protocols.common import GARBLED, check_wire_size
from amdinfer_client._routing.request import Request
from amdinfer_client._routing.result import WIRE, Result
from amdinfer_client._routing.signature import Signature
from shm.protocol.reserved import EMPTY_INPUTS_PARAMETER
from shm.tensors.spec import Tensor


def in_wire_shapes(signature: Signature, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Triton has no scalars, and a config may ask for another shape on the wire than its model's."""
    shaped = {name: array if array.ndim else array.reshape(1) for name, array in arrays.items()}
    return shaped | signature.to_config_shapes("input", arrays) if signature.wire_dims else shaped


def as_result(signature: Signature, outputs: dict[str, Any], call: Call, transport: str) -> Result:
    result = Result(outputs)
    result.transport, result.version = transport, call.answered_version
    if signature.wire_dims:
        result.update(signature.to_model_shapes(outputs))
    return result


def on_host(array: Any) -> np.ndarray:
    return np.ascontiguousarray(array if type(array) is np.ndarray else array.get())


def infer(protocol: Protocol, signature: Signature, request: Request) -> Result:
    call = _call(signature, request)
    return as_result(signature, send(protocol, call, request), call, WIRE)


def send(protocol: Protocol, call: Call, request: Request) -> dict[str, Any]:
    call.waiter = request.waiter
    try:
        return protocol.infer(call, request.left())
    except errors.BadStatus as error:
        if not wording.POOL_FULL.search(str(error)):
            raise
        size = sum(tensor.nbytes for tensor in call.inputs.values())
        raise errors.BadStatus(
            f"the server's /dev/shm is full: Triton needs room there for the request's tensors ({size:,} "
            "bytes) and the outputs. Enlarge it (Docker: --shm-size), or call by reference, which needs none "
            "for inputs of free size"
        ) from error


def stream(protocol: Protocol, signature: Signature, request: Request) -> Generator[Result, None, None]:
    call = _call(signature, request)
    answers = protocol.stream(call, request.left(), request.timeout)
    if not protocol.streams_keep_shapes:
        sent = [tensor for tensor in signature.inputs if tensor.name in call.inputs]
        for tensor in (*sent, *signature.outputs):
            if tensor.dims.count(-1) > 1 or tensor.dtype.name in ("float16", "bfloat16"):
                raise errors.TransportError(f"Triton cannot stream {tensor} over HTTP; use GrpcClient")
        if signature.has_worker:
            _stand_in_for_empty_inputs(call)
    with closing(answers):
        for answer in answers:
            if outputs := answer if protocol.streams_keep_shapes else _typed(answer, signature):
                yield as_result(signature, outputs, call, WIRE)


def _typed(answer: Mapping[str, np.ndarray], signature: Signature) -> dict[str, np.ndarray]:
    try:
        return {t.name: _from_json(answer[t.name], t) for t in signature.outputs if t.name in answer}
    except GARBLED as error:
        raise garbled(error) from None


def _stand_in_for_empty_inputs(call: Call) -> None:
    """Over HTTP, Triton 2.70 drops the shape of a stream's empty input, and then refuses it."""
    inputs: dict[str, Any] = dict(call.inputs)
    if axes := {name: array.shape.index(0) for name, array in inputs.items() if not array.size}:
        for name in axes:
            shape, dtype = [size or 1 for size in inputs[name].shape], inputs[name].dtype
            inputs[name] = np.full(shape, b"" if dtype.hasobject else 0, dtype)
        call.inputs = inputs
        call.parameters = {**(call.parameters or {}), EMPTY_INPUTS_PARAMETER: json.dumps(axes)}


def _call(signature: Signature, request: Request) -> Call:
    arrays, plan = request.check(signature)
    check_wire_size(plan.input_bytes)  # Before a strided array is copied.
    return request.call({name: on_host(array) for name, array in in_wire_shapes(signature, arrays).items()})


def _from_json(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    if tensor.dtype.hasobject:
        values = np.array([text.encode(errors="surrogateescape") for text in values], object)
    fixed = math.prod(size for size in tensor.dims if size != -1)
    shape = [values.size // max(fixed, 1) if size == -1 else size for size in tensor.dims]
    return values.astype(tensor.dtype).reshape(shape)
