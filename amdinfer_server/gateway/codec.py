"""amdinfer's JSON, to and from its request and response objects."""

from __future__ import annotations

import json
import math
import sys
from typing import Any

import numpy as np

from amdinfer_client import (
    DataType,
    InferenceRequest,
    InferenceRequestInput,
    InferenceRequestOutput,
    InferenceResponse,
    InvalidArgumentError,
    ModelMetadata,
    ModelMetadataTensor,
    RequestParameters,
    ServerMetadata,
)
from shm.tensors import dtypes

MAX_TENSORS = 1024
_KIND_NAMES = {dict: "an object", list: "an array", str: "a string", int: "a whole number"}
_REQUIRED: Any = object()


def loads(body: bytes | str) -> dict[str, Any]:
    """A JSON object. amdinfer writes binary data into strings as it is, so the body need not be UTF-8."""
    text = body if isinstance(body, str) else body.decode(errors="surrogateescape")
    try:
        document = json.loads(text.removeprefix("\ufeff").strip() or "null")
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"the request is not JSON: {error}") from error
    if document is not None and not isinstance(document, dict):
        raise InvalidArgumentError("the request must be a JSON object")
    return document or {}


def dumps(document: Any) -> bytes:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogateescape")


def field(document: Any, key: str, kind: type, default: Any = _REQUIRED) -> Any:
    if not isinstance(document, dict):
        raise InvalidArgumentError(f"expected an object with {key!r}")
    value = document.get(key)
    if value is None and default is not _REQUIRED:
        return default
    if type(value) is not kind:
        raise InvalidArgumentError(f"{key!r} must be given, as {_KIND_NAMES[kind]}")
    return _unicode(value, repr(key)) if isinstance(value, str) else value


def read_parameters(document: dict[str, Any]) -> RequestParameters:
    for key, value in document.items():
        _unicode(key, "a parameter's name")
        if isinstance(value, str):
            _unicode(value, f"the parameter {key!r}")
    try:
        return RequestParameters(document.keys(), document.values())
    except TypeError as error:
        raise InvalidArgumentError(str(error)) from error


def read_request(document: dict[str, Any]) -> InferenceRequest:
    request = InferenceRequest()
    request.id = field(document, "id", str, "")
    request.parameters = read_parameters(field(document, "parameters", dict, {}))
    inputs, outputs = field(document, "inputs", list), field(document, "outputs", list, [])
    if len(inputs) + len(outputs) > MAX_TENSORS:
        raise InvalidArgumentError(f"a request may have at most {MAX_TENSORS} tensors")
    for entry in inputs:
        request.addInputTensor(_read_input(entry))
    for entry in outputs:
        output = InferenceRequestOutput()
        output.name = field(entry, "name", str, "")
        request.addOutputTensor(output)
    return request


def response_document(response: InferenceResponse, version: str = "") -> dict[str, Any]:
    outputs = [
        {**tensor_document(output, version), "parameters": {}, "data": _values(output)}
        for output in response.getOutputs()
    ]
    return {
        "model_name": response.model,
        "model_version": response.version,
        "id": response.id,
        "outputs": outputs,
    }


def server_document(server: ServerMetadata) -> dict[str, Any]:
    return {"name": server.name, "version": server.version, "extensions": sorted(server.extensions)}


def metadata_document(metadata: ModelMetadata, version: str = "") -> dict[str, Any]:
    return {
        "name": metadata.name,
        "versions": [version] if version else [],
        "platform": metadata.getPlatform(),
        "inputs": [tensor_document(tensor, version) for tensor in metadata.getInputs()],
        "outputs": [tensor_document(tensor, version) for tensor in metadata.getOutputs()],
    }


def tensor_document(tensor: InferenceRequestInput | ModelMetadataTensor, version: str) -> dict[str, Any]:
    """Each release's client fails on the other's name for text, and only 0.4 names versions."""
    datatype = DataType.BYTES if version and tensor.datatype == DataType.STRING else tensor.datatype
    return {"name": tensor.name, "datatype": datatype.str(), "shape": tensor.shape}


def numpy_type(datatype: DataType) -> np.dtype:
    return dtypes.from_name(datatype.str())


def _unicode(text: str, what: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{what} must be UTF-8 text") from error
    return text


def _read_input(entry: Any) -> InferenceRequestInput:
    name, shape, values = (
        field(entry, "name", str, ""),
        field(entry, "shape", list),
        field(entry, "data", list),
    )
    if len(shape) > dtypes.MAX_RANK or any(type(axis) is not int or not 0 <= axis < 2**63 for axis in shape):
        raise InvalidArgumentError(f"'shape' must be at most {dtypes.MAX_RANK} sizes, none of them negative")
    datatype = DataType(field(entry, "datatype", str))
    data = _read_text(values) if datatype == DataType.STRING else _read_numbers(values, datatype)
    tensor = InferenceRequestInput(data, shape, datatype, name)
    tensor.parameters = read_parameters(field(entry, "parameters", dict, {}))
    return tensor


def _read_text(values: list[Any]) -> bytes:
    """One string, or the byte values that `inference_request_to_dict` gives."""
    if len(values) == 1 and isinstance(values[0], str):
        try:
            return values[0].encode(errors="surrogateescape")
        except UnicodeEncodeError as error:
            raise InvalidArgumentError("STRING data holds half of a surrogate pair") from error
    if not all(type(value) is int and -128 <= value <= 255 for value in values):
        raise InvalidArgumentError("STRING data must be an array of one string")
    return bytes(value & 0xFF for value in values)


def _read_numbers(values: list[Any], datatype: DataType) -> np.ndarray:
    dtype = numpy_type(datatype)
    is_float = dtype.kind not in "biu"
    kinds = set(map(type, values))
    # amdinfer writes NaN as null.
    if not kinds <= ({bool, int, float, type(None)} if is_float else {bool, int, float}):
        raise InvalidArgumentError(f"{datatype} data must be a flat array of numbers")
    if not is_float and values:
        if float in kinds and not all(type(value) is not float or value.is_integer() for value in values):
            raise InvalidArgumentError(f"{datatype} data must be whole numbers")
        lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if min(values) < lowest or max(values) > highest:
            raise InvalidArgumentError(f"{datatype} data must lie from {lowest} to {highest}")
    try:
        with np.errstate(over="ignore"):
            return np.array(values, float if is_float else dtype).astype(dtype, copy=False)
    except OverflowError as error:
        raise InvalidArgumentError(f"a number is too large for {datatype}") from error


def _values(output: InferenceRequestInput) -> list[Any]:
    array = np.asarray(output).reshape(-1)
    if output.datatype == DataType.STRING:
        return [array.tobytes().decode(errors="surrogateescape")]
    values: list[Any] = array.tolist()
    if array.dtype.kind not in "biu":
        # JSON has neither, and amdinfer's client crashes on Python's spelling of them.
        for index in np.flatnonzero(~np.isfinite(array)):
            value = values[index]
            values[index] = None if math.isnan(value) else math.copysign(sys.float_info.max, value)
    return values
