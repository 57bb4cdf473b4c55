"""Inference calls as gRPC messages.

Protobuf would copy each tensor three times, so raw contents are joined to and cut from the encoded
message here. That is safe because protobuf reads a message's fields in any order.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from tritonclient.grpc import service_pb2

from amdinfer_client._protocols import common
from amdinfer_client._protocols.base import Call, SharedTensor, garbled
from amdinfer_client._protocols.raw_contents import (
    RAW_INPUTS,
    RAW_OUTPUTS,
    cut_raw_contents,
    raw_content_head,
)

_CACHED_HEADS, _CACHED_BYTES = 256, 4096
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def encode_request(call: Call) -> bytes:
    tensors: list[Any] = []
    contents: list[bytes | memoryview] = []
    size = 0
    for name, tensor in call.inputs.items():
        if isinstance(tensor, SharedTensor):
            tensors.append((name, tensor.dtype, tensor.shape, tensor))
        else:
            tensors.append((name, tensor.dtype, tensor.shape, None))
            raw = common.raw_bytes(tensor)
            size += len(raw)
            contents += raw_content_head(RAW_INPUTS, len(raw)), raw
    common.check_wire_size(size)
    head = _encode_tensors(call.model, call.version, tuple(tensors), call.asked_outputs())
    if call.parameters or call.request_id:
        varying = service_pb2.ModelInferRequest(id=call.request_id)
        _set_parameters(varying.parameters, call.parameters or {})
        head += varying.SerializeToString()
    return b"".join([head, *contents])


@lru_cache(_CACHED_HEADS)
def _encode_tensors(model: str, version: str, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=model, model_version=version)
    for name, dtype, shape, place in inputs:
        entry = request.inputs.add(name=name, datatype=common.triton_type(dtype), shape=shape)
        if place:
            _set_parameters(entry.parameters, common.shared_parameters(place))
    for name, asked in outputs:
        _set_parameters(request.outputs.add(name=name).parameters, common.output_parameters(asked))
    return request.SerializeToString()


def decode_response(message: bytes, call: Call) -> dict[str, np.ndarray | SharedTensor]:
    try:
        rest, contents = cut_raw_contents(memoryview(message), RAW_OUTPUTS)
        call.answered_version, described, uncut = (_decode_cached if len(rest) < _CACHED_BYTES else _decode)(
            rest
        )
    except (DecodeError, IndexError) as error:
        raise garbled(error) from None
    return _read(described, [*contents, *uncut], call)


def read_outputs(response: Any, call: Call) -> dict[str, Any]:
    """From a response that protobuf has parsed whole."""
    call.answered_version, described, contents = _describe(response)
    return _read(described, contents, call)


def _describe(response: Any) -> tuple[str, list[Any], list[bytes]]:
    described = [(output.name, output.datatype, tuple(output.shape)) for output in response.outputs]
    return response.model_version, described, list(response.raw_output_contents)


def _decode(message: bytes) -> tuple[str, list[Any], list[bytes]]:
    return _describe(service_pb2.ModelInferResponse.FromString(message))


_decode_cached = lru_cache(_CACHED_HEADS)(_decode)


def _read(described: list[Any], contents: list[Any], call: Call) -> dict[str, Any]:
    outputs: dict[str, np.ndarray | SharedTensor] = {}
    for index, (name, datatype, shape) in enumerate(described):
        try:
            if place := call.shared_outputs.get(name):
                outputs[name] = common.placed(place, datatype, shape)
            else:
                raw = np.frombuffer(contents[index] if index < len(contents) else b"", np.uint8)
                outputs[name] = raw if call.opaque_output else common.from_raw(datatype, shape, raw.copy())
        except common.GARBLED as error:
            raise garbled(error) from None
    return outputs


def _set_parameters(target: Any, parameters: Mapping[str, Any]) -> None:
    for key, value in parameters.items():
        setattr(target[key], _PARAMETER_FIELDS[type(value)], value)
