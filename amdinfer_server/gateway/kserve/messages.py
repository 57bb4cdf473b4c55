"""An inference and its answer, whichever protocol carried them, and the checks that both make."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from amdinfer_server.gateway.kserve.faults import TOO_LARGE, Fault, brief, malformed
from amdinfer_server.gateway.kserve.settings import MAX_STRINGS
from shm import limits
from shm.tensors import dtypes

ITEM_BYTES = {name: dtype.itemsize for name, dtype in dtypes.BY_TRITON_NAME.items()} | {"BF16": 2, "BYTES": 0}
REGION = "shared_memory_region"
_REGION_NUMBERS = ("shared_memory_offset", "shared_memory_byte_size")
_MAX_REGION_BYTES = 1 << 46
_MAX_NAME, _MAX_PARAMETERS = 4096, 1024
_LENGTH = struct.Struct("<I")
_PARAMETER_TYPES: dict[str, tuple[type, ...]] = {
    "sequence_id": (int, str),
    "sequence_start": (bool,),
    "sequence_end": (bool,),
    "priority": (int,),
    "timeout": (int,),
    "binary_data_output": (bool,),
    "binary_data": (bool,),
    "binary_data_size": (int,),
    "classification": (int,),
    REGION: (str,),
    **dict.fromkeys(_REGION_NUMBERS, (int,)),
}
_TYPE_NAMES = {int: "a whole number of 0 or more", str: "a string", bool: "true or false"}


class Tensor(NamedTuple):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any
    """Its bytes, as a flat buffer. None if they lie in Triton's shared memory."""
    parameters: Mapping[str, Any] | None = None
    """Where in that memory."""


class Wanted(NamedTuple):
    """An output that the caller names."""

    name: str
    parameters: Mapping[str, Any]
    """Those that only Triton acts on: a region, or a number of classes."""
    is_binary: bool = True


class Trip(NamedTuple):
    """A request's way to a worker and back."""

    model: Any
    frame: bytes
    reply: Any
    """None if the worker died."""


@dataclass(slots=True)
class Inference:
    model: str
    version: str
    id: str
    parameters: Mapping[str, Any]
    inputs: Sequence[Tensor]
    outputs: Sequence[Wanted]
    trip: Trip | None = None
    """Set beforehand if it has run already. Set afterwards if it was quick, and lent none of our memory."""


class Answer(NamedTuple):
    version: str
    outputs: Sequence[Tensor]
    parameters: Mapping[str, Any] | None = None


def checked_text(value: Any, what: str, longest: int = _MAX_NAME) -> str:
    if type(value) is not str or len(value) > longest or "\0" in value or not _is_unicode(value):
        raise malformed(f"{what} must be a string of up to {longest:,} characters, not {brief(value)}")
    return value


def check_count(tensors: Sequence[Any], side: str) -> None:
    if len(tensors) > limits.MAX_TENSORS:
        raise malformed(f"a request may name {limits.MAX_TENSORS} {side}, and this one has {len(tensors):,}")


def checked_layout(name: str, datatype: Any, shape: Any) -> tuple[int, ...]:
    """The shape, once it and the type are known to describe a tensor that can exist."""
    if type(datatype) is not str or datatype not in ITEM_BYTES:
        raise malformed(
            f"the 'datatype' of input '{name}' must be one of {', '.join(ITEM_BYTES)}, not {brief(datatype)}"
        )
    is_list = type(shape) is list and len(shape) <= dtypes.MAX_RANK
    if not is_list or not all(type(axis) is int and axis >= 0 for axis in shape):
        raise malformed(
            f"the 'shape' of input '{name}' must be an array of up to {dtypes.MAX_RANK} whole numbers, "
            "each 0 or more"
        )
    if math.prod(filter(None, shape)) * (ITEM_BYTES[datatype] or 4) > limits.MAX_TENSOR_BYTES:
        raise malformed(f"the 'shape' of input '{name}' is past {limits.MAX_TENSOR_BYTES:,} bytes")
    if datatype == "BYTES" and math.prod(shape) > MAX_STRINGS:
        raise Fault(TOO_LARGE, f"input '{name}' has more than {MAX_STRINGS:,} strings; split the request")
    return tuple(shape)


def check_size(name: str, datatype: str, shape: tuple[int, ...], nbytes: int) -> None:
    if datatype != "BYTES" and nbytes != (needed := math.prod(shape) * ITEM_BYTES[datatype]):
        raise malformed(
            f"input '{name}' has {nbytes:,} bytes, and {datatype} of shape {list(shape)} takes {needed:,}"
        )


def check_strings(name: str, shape: tuple[int, ...], data: Any) -> None:
    end, length = 0, _LENGTH.unpack_from
    try:
        for _ in range(math.prod(shape)):
            end += 4 + length(data, end)[0]
    except struct.error:
        end = -1
    if end != len(data):
        raise malformed(
            f"input '{name}' must be {math.prod(shape):,} strings, each after its length in 4 bytes, "
            "little-endian, and nothing else"
        )


def as_numbers(name: str, datatype: str, values: Sequence[Any]) -> Any:
    """The flat bytes of these values. Triton would let a whole number wrap around."""
    dtype = dtypes.from_name(datatype)
    try:
        if dtype.kind in "iu" and len(values):
            span = np.iinfo(dtype)
            if min(values) < span.min or max(values) > span.max:
                raise OverflowError
        with np.errstate(over="ignore"):
            wide = np.float64 if dtype.kind in "fV" else dtype
            return np.fromiter(values, wide, len(values)).astype(dtype, copy=False).view(np.uint8)
    except OverflowError:
        raise malformed(f"input '{name}' has a value outside the range of {datatype}") from None


def checked_parameters(parameters: Any, owner: str) -> dict[str, Any]:
    if type(parameters) is not dict or len(parameters) > _MAX_PARAMETERS:
        raise malformed(f"the 'parameters' of {owner} must be an object with up to {_MAX_PARAMETERS} members")
    for key, value in parameters.items():
        checked_text(key, "a parameter's name")
        kind, wanted = type(value), _PARAMETER_TYPES.get(key)
        if wanted and (kind not in wanted or (kind is int and not 0 <= value < 2**64)):
            words = " or ".join(_TYPE_NAMES[each] for each in wanted)
            raise malformed(f"the parameter '{key}' of {owner} must be {words}, not {brief(value)}")
        if kind not in (bool, int, float, str) or (kind is str and not _is_unicode(value)):
            raise malformed(
                f"the parameter '{key}' of {owner} must be a string, a number, true or false, "
                f"not {brief(value)}"
            )
    return parameters


def place_in(parameters: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """The parameters that put a tensor in Triton's shared memory, or none."""
    if REGION not in parameters:
        if stray := [key for key in _REGION_NUMBERS if key in parameters]:
            raise malformed(f"{owner} has '{stray[0]}', so it needs '{REGION}' too")
        return {}
    place = {key: parameters[key] for key in _REGION_NUMBERS if key in parameters}
    if "shared_memory_byte_size" not in place or max(place.values()) > _MAX_REGION_BYTES:
        raise malformed(f"{owner} needs a 'shared_memory_byte_size' and an offset within its region")
    return {REGION: checked_text(parameters[REGION], f"'{REGION}'"), **place}


def wanted_output(name: Any, parameters: Any, is_binary: bool) -> Wanted:
    owner = f"output '{checked_text(name, 'the name of an output')}'"
    kept = place_in(checked_parameters(parameters, owner), owner)
    is_binary = parameters.get("binary_data", is_binary and not kept)
    if kept and (is_binary or "classification" in parameters):
        raise malformed(f"{owner} lies in shared memory, so it can be neither binary nor a classification")
    if classes := parameters.get("classification"):
        kept["classification"] = min(classes, 1 << 30)
    return Wanted(name, kept, is_binary)


def names_a_region(request: Inference) -> bool:
    places = [*(tensor.parameters for tensor in request.inputs), *(out.parameters for out in request.outputs)]
    return any(place and REGION in place for place in places)


def _is_unicode(text: str) -> bool:
    return text.isascii() or text.encode(errors="replace").decode() == text
