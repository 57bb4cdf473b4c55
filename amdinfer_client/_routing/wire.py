"""Ordinary Triton requests, with the tensors in the message."""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._protocols.base import Call, Parameters, Protocol
from amdinfer_client._routing.signature import Signature
from shm.tensors.spec import Tensor


class Options(NamedTuple):
    parameters: Parameters | None = None
    request_id: str = ""
    headers: Mapping[str, str] | None = None
    timeout: float | None = None

    def call(self, signature: Signature, inputs: Mapping[str, Any]) -> Call:
        return Call(signature.name, inputs, signature.version, self.parameters, self.request_id, self.headers)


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


def infer(
    protocol: Protocol, signature: Signature, arrays: Mapping[str, Any], options: Options
) -> dict[str, Any]:
    inputs = {name: on_host(array) for name, array in in_wire_shapes(signature, arrays).items()}
    return in_model_shapes(signature, protocol.infer(options.call(signature, inputs), options.timeout))


def stream(
    protocol: Protocol, signature: Signature, arrays: Mapping[str, Any], options: Options
) -> Generator[dict[str, np.ndarray], None, None]:
    inputs = {name: on_host(array) for name, array in in_wire_shapes(signature, arrays).items()}
    if protocol.streams_keep_shapes:
        yield from protocol.stream(options.call(signature, inputs), options.timeout, options.timeout)
        return
    for tensor in (*(tensor for tensor in signature.inputs if tensor.name in inputs), *signature.outputs):
        if tensor.dims.count(-1) > 1 or tensor.dtype == np.float16:
            raise errors.TransportError(f"Triton cannot stream {tensor} over HTTP; use GrpcClient")
    answers = protocol.stream(options.call(signature, inputs), options.timeout, options.timeout)
    try:
        for answer in answers:
            found = [tensor for tensor in signature.outputs if tensor.name in answer]
            if found:
                yield {tensor.name: _from_json(answer[tensor.name], tensor) for tensor in found}
    finally:
        answers.close()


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
