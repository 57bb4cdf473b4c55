"""Ordinary Triton requests, with the tensors in the message."""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._protocols import wording
from amdinfer_client._protocols.base import Call, Protocol
from amdinfer_client._routing.request import Request
from amdinfer_client._routing.signature import Signature
from shm.tensors.spec import Tensor


def in_wire_shapes(signature: Signature, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Triton has no scalars, and a config may ask for another shape on the wire than its model's."""
    shaped = {name: array if array.ndim else array.reshape(1) for name, array in arrays.items()}
    if signature.wire_dims:
        for tensor in signature.inputs:
            if (dims := signature.wire_dims.get(("input", tensor.name))) and tensor.name in shaped:
                shaped[tensor.name] = _reshaped(shaped[tensor.name], tensor.dims, dims)
    return shaped


def in_model_shapes(signature: Signature, outputs: dict[str, Any]) -> dict[str, Any]:
    if signature.wire_dims:
        for tensor in signature.outputs:
            if (dims := signature.wire_dims.get(("output", tensor.name))) and tensor.name in outputs:
                outputs[tensor.name] = _reshaped(outputs[tensor.name], dims, tensor.dims)
    return outputs


def on_host(array: Any) -> np.ndarray:
    return np.ascontiguousarray(array if type(array) is np.ndarray else array.get())


def infer(protocol: Protocol, signature: Signature, request: Request) -> dict[str, Any]:
    return in_model_shapes(signature, send(protocol, _call(signature, request), request))


def send(protocol: Protocol, call: Call, request: Request) -> dict[str, Any]:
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


def stream(
    protocol: Protocol, signature: Signature, request: Request
) -> Generator[dict[str, np.ndarray], None, None]:
    call = _call(signature, request)
    answers = protocol.stream(call, request.left(), request.timeout)
    if protocol.streams_keep_shapes:
        yield from answers
        return
    for tensor in (
        *(tensor for tensor in signature.inputs if tensor.name in call.inputs),
        *signature.outputs,
    ):
        if tensor.dims.count(-1) > 1 or tensor.dtype == np.float16:
            raise errors.TransportError(f"Triton cannot stream {tensor} over HTTP; use GrpcClient")
    try:
        for answer in answers:
            found = [tensor for tensor in signature.outputs if tensor.name in answer]
            if found:
                yield {tensor.name: _from_json(answer[tensor.name], tensor) for tensor in found}
    finally:
        answers.close()


def _call(signature: Signature, request: Request) -> Call:
    arrays = in_wire_shapes(signature, request.check(signature)[0])
    return request.call({name: on_host(array) for name, array in arrays.items()})


def _from_json(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    if tensor.dtype.hasobject:
        values = np.array([text.encode() for text in values], object)
    fixed = math.prod(size for size in tensor.dims if size != -1)
    shape = [values.size // max(fixed, 1) if size == -1 else size for size in tensor.dims]
    return values.astype(tensor.dtype).reshape(shape)


def _reshaped(array: Any, dims: Sequence[int], new_dims: Sequence[int]) -> Any:
    """Triton's rule for a reshape: the axes that vary keep their order."""
    varying = iter([size for size, declared in zip(array.shape, dims, strict=False) if declared == -1])
    return array.reshape([next(varying) if size == -1 else size for size in new_dims])
