"""KServe's HTTP bodies: JSON, with or without binary tensors behind it."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from amdinfer_server.gateway.kserve import messages
from amdinfer_server.gateway.kserve.budget import PARSED_FACTOR, Charge
from amdinfer_server.gateway.kserve.control import check_region
from amdinfer_server.gateway.kserve.faults import brief, malformed
from amdinfer_server.gateway.kserve.messages import Answer, Inference, Tensor, Wanted
from shm.caches import keep
from shm.limits import INLINE_BYTES, MAX_REQUEST_BYTES
from shm.memory import host
from shm.tensors import dtypes, strings

_EXAMPLE = '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}'
_CACHED_BYTES = 2048
_CUDA_HANDLE = re.compile(r"[A-Za-z0-9+/]{86}==\n?")
_UINT8 = np.dtype(np.uint8)
_JSON_TYPES: dict[str, set[type]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
    "V": {int, float},
    "O": {str},
}
_WORDS = {"b": "true or false", "i": "whole numbers", "u": "whole numbers", "O": "strings"}
_NOT_FINITE: dict[str, dict[str, Any]] = {
    "null": {"nan": None, "inf": None, "-inf": None},
    "string": {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"},
}
_dumps = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


class Source(Protocol):
    left: int

    def read(self, nbytes: int) -> bytes | bytearray: ...

    def read_into(self, target: memoryview) -> None: ...


class Header(NamedTuple):
    """The JSON of a request. The `data` of a binary input is the number of its bytes."""

    id: str
    parameters: Mapping[str, Any]
    inputs: Sequence[Tensor]
    outputs: Sequence[Wanted]
    binary_bytes: int
    is_binary: bool
    """Whether all outputs are to come as binary, or in shared memory."""
    text: bytes = b""
    """If it is short, and all tensors travel as binary."""


_headers: dict[bytes | bytearray, Header] = {}
_reply_heads: dict[tuple[Any, ...], bytes] = {}


def encode(value: Any) -> bytes:
    return _dumps(value).encode(errors="surrogateescape")


def parse_object(text: bytes | bytearray, example: str) -> dict[str, Any]:
    try:
        value = json.loads(text.decode(errors="surrogateescape"))
    except (ValueError, RecursionError) as error:
        raise malformed(f"the body is not JSON ({error!s:.100}); send one like {example}") from None
    if type(value) is not dict:
        raise malformed(f"the body must be a JSON object like {example}")
    return value


def read_request(
    source: Source, json_bytes: int, model: str, version: str, charge: Charge
) -> tuple[Inference, Header]:
    """Each large binary tensor goes straight from `source` into a block that a worker can map."""
    charge.add(json_bytes * PARSED_FACTOR + source.left - json_bytes)
    text = source.read(json_bytes)
    if json_bytes > _CACHED_BYTES:
        header = parse_header(text)
    else:
        header = _headers.get(text := bytes(text)) or keep(_headers, text, parse_header(text))
    if header.binary_bytes != source.left:
        raise malformed(
            f"the inputs' 'binary_data_size' add up to {header.binary_bytes:,} bytes, and {source.left:,} "
            "follow the JSON, whose own length belongs in Inference-Header-Content-Length"
        )
    inputs = []
    for tensor in header.inputs:
        name, datatype, shape, size, _ = tensor
        if type(size) is not int:
            inputs.append(tensor)
            continue
        if size <= INLINE_BYTES or datatype == "BYTES":
            data: Any = source.read(size)
        else:
            data = host.pool.allocate(size).view((size,), _UINT8)
            source.read_into(data.data)
        if datatype == "BYTES":
            messages.check_strings(name, shape, data)
        inputs.append(Tensor(name, datatype, shape, data))
    return Inference(model, version, header.id, header.parameters, inputs, header.outputs), header


def parse_header(text: bytes | bytearray) -> Header:
    request = parse_object(text, _EXAMPLE)
    parameters = messages.checked_parameters(request.get("parameters", {}), "the request")
    is_binary = parameters.pop("binary_data_output", False)
    inputs = [_input(entry) for entry in _entries(request.get("inputs"), "inputs")]
    outputs = [
        messages.wanted_output(entry.get("name"), entry.get("parameters", {}), False)
        for entry in _entries(request.get("outputs", []), "outputs")
    ]
    if outputs:
        is_binary = all(output.is_binary or messages.REGION in output.parameters for output in outputs)
    request_id = messages.checked_text(request.get("id", ""), "'id'", MAX_REQUEST_BYTES)
    binary_bytes = sum(tensor.data for tensor in inputs if type(tensor.data) is int)
    is_plain = is_binary and len(text) <= _CACHED_BYTES and all(type(each.data) is int for each in inputs)
    return Header(
        request_id, parameters, inputs, outputs, binary_bytes, is_binary, bytes(text) if is_plain else b""
    )


def for_triton(request: Inference) -> list[Any]:
    """The parts of a new body, which has binary inputs and asks for binary outputs."""
    inputs = [
        {
            "name": name,
            "datatype": datatype,
            "shape": shape,
            "parameters": place or {"binary_data_size": len(data)},
        }
        for name, datatype, shape, data, place in request.inputs
    ]
    head: dict[str, Any] = {
        "inputs": inputs,
        "parameters": {**request.parameters, "binary_data_output": True},
    }
    if request.id:
        head["id"] = request.id
    if request.outputs:
        head["outputs"] = [
            {
                "name": name,
                "parameters": given if messages.REGION in given else {**given, "binary_data": True},
            }
            for name, given, _ in request.outputs
        ]
    return [encode(head), *(tensor.data for tensor in request.inputs if tensor.data is not None)]


def for_generate(request: dict[str, Any]) -> bytes:
    """Triton reads this route's values by recursion, so only shallow ones reach it."""
    messages.checked_parameters(request.get("parameters", {}), "the request")
    messages.check_count(list(request), "inputs")
    for name, value in request.items():
        types = set(map(type, value if type(value) is list else [value]))
        if name != "parameters" and not types <= {bool, int, float, str}:
            raise malformed(f"{brief(name)} must be a string, a number, true, false or a flat array of those")
    try:
        return encode(request)
    except UnicodeError:
        raise malformed("a string has half of a surrogate pair") from None


def for_region(given: Mapping[str, Any], is_cuda: bool) -> bytes:
    numbers = ("device_id", "byte_size") if is_cuda else ("offset", "byte_size")
    region = {name: given.get(name, 0 if name == "offset" else None) for name in numbers}
    if not is_cuda:
        check_region(key := messages.checked_text(given.get("key"), "'key'"), *region.values())
        return encode({"key": key, **region})
    check_region("", *region.values())
    handle = given["raw_handle"].get("b64") if type(given.get("raw_handle")) is dict else None
    if type(handle) is not str or not _CUDA_HANDLE.fullmatch(handle):
        raise malformed("'raw_handle' must be an object whose 'b64' is a CUDA IPC handle of 64 bytes")
    return encode({"raw_handle": {"b64": handle}, **region})


def read_answer(body: memoryview, json_bytes: int) -> Answer:
    """Triton's answer to a request from `for_triton`."""
    head, start, outputs = json.loads(bytes(body[:json_bytes])), json_bytes, []
    for entry in head["outputs"]:
        size = entry.get("parameters", {}).get("binary_data_size")
        data = None if size is None else body[start : start + size]
        outputs.append(Tensor(entry["name"], entry["datatype"], tuple(entry["shape"]), data))
        start += size or 0
    return Answer(head["model_version"], outputs, head.get("parameters"))


def write_answer(request: Inference, header: Header, answer: Answer, nan: str, charge: Charge) -> list[Any]:
    """The JSON, then the binary tensors that have any bytes."""
    key = None
    if header.is_binary and not (request.id or answer.parameters):
        sizes = [(*tensor[:3], tensor.data is None or len(tensor.data)) for tensor in answer.outputs]
        key = request.model, answer.version, *sizes
        if known := _reply_heads.get(key):
            return [known, *[t.data for t in answer.outputs if t.data is not None and len(t.data)]]
    binary = {output.name for output in request.outputs if output.is_binary}
    entries, parts = [], []
    for name, datatype, shape, data, _ in answer.outputs:
        entry: dict[str, Any] = {"name": name, "datatype": datatype, "shape": shape}
        if data is not None and (header.is_binary or name in binary):
            entry["parameters"] = {"binary_data_size": len(data)}
            parts += [data] if len(data) else []
        elif data is not None:
            charge.add(len(data) + math.prod(shape) * 2 * PARSED_FACTOR)
            entry["data"] = _values(name, datatype, shape, data, nan)
        entries.append(entry)
    head: dict[str, Any] = {"id": request.id} if request.id else {}
    head |= {"model_name": request.model, "model_version": answer.version}
    if answer.parameters:
        head["parameters"] = answer.parameters
    text = encode({**head, "outputs": entries})
    if key and len(text) <= _CACHED_BYTES and all(t.data is not None for t in answer.outputs):
        keep(_reply_heads, key, text)
    return [text, *parts]


def _entries(listed: Any, side: str) -> list[dict[str, Any]]:
    if type(listed) is list:
        messages.check_count(listed, side)
    if type(listed) is not list or not all(type(entry) is dict for entry in listed):
        raise malformed(f"'{side}' must be an array of objects, as in {_EXAMPLE}")
    return listed


def _input(entry: dict[str, Any]) -> Tensor:
    name = messages.checked_text(entry.get("name"), "the 'name' of an input")
    datatype: Any = entry.get("datatype")
    shape, owner = messages.checked_layout(name, datatype, entry.get("shape")), f"input '{name}'"
    parameters = messages.checked_parameters(entry.get("parameters", {}), owner)
    place, size = messages.place_in(parameters, owner), parameters.get("binary_data_size")
    if ("data" in entry) + bool(place) + (size is not None) != 1:
        raise malformed(
            f"{owner} needs exactly one of 'data', and the parameters 'binary_data_size' and "
            "'shared_memory_region'"
        )
    if size is not None:
        messages.check_size(name, datatype, shape, size)
        return Tensor(name, datatype, shape, size)
    return Tensor(
        name, datatype, shape, None if place else _data(name, datatype, shape, entry["data"]), place
    )


def _data(name: str, datatype: str, shape: tuple[int, ...], values: Any) -> Any:
    if type(values) is not list:
        raise malformed(f"the 'data' of input '{name}' must be an array, not {brief(values)}")
    for _ in range(dtypes.MAX_RANK + 1):
        if list not in (types := set(map(type, values))):
            break
        values = list(itertools.chain.from_iterable(v if type(v) is list else (v,) for v in values))
    kind = dtypes.from_name(datatype).kind
    if not types <= _JSON_TYPES[kind]:
        raise malformed(f"input '{name}' is {datatype}, so its 'data' must be {_WORDS.get(kind, 'numbers')}")
    if len(values) != math.prod(shape):
        raise malformed(
            f"input '{name}' has {len(values):,} values in its 'data', and the shape {list(shape)} "
            f"takes {math.prod(shape):,}"
        )
    if datatype != "BYTES":
        return messages.as_numbers(name, datatype, values)
    try:
        return strings.joined([text.encode(errors="surrogateescape") for text in values])
    except UnicodeError:
        raise malformed(f"input '{name}' has half of a surrogate pair in a string") from None


def _values(name: str, datatype: str, shape: tuple[int, ...], data: Any, nan: str) -> list[Any]:
    try:
        if datatype == "BYTES":
            items = strings.unflatten(np.frombuffer(data, np.uint8), [math.prod(shape)])
            return [item.decode(errors="surrogateescape") for item in items]
        array = np.frombuffer(data, dtypes.from_name(datatype)).reshape(math.prod(shape))
    except ValueError:
        raise malformed(f"output '{name}' is not of the type and shape it claims; ask for binary") from None
    if array.dtype.kind not in "fV":
        return array.tolist()
    with np.errstate(invalid="ignore"):
        values = (array := array.astype(np.float64)).tolist()
    if words := _NOT_FINITE.get(nan):
        for index in np.flatnonzero(~np.isfinite(array)).tolist():
            values[index] = words[str(values[index])]
    return values
