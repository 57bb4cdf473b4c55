"""Turns what callers pass into arrays and parameters that every transport can carry."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._routing.signature import Signature
from shm import limits
from shm.tensors import any_array, strings
from shm.tensors.spec import Tensor

_RESERVED_PARAMETERS = ("binary_data_output", "headers")


def as_arrays(inputs: Mapping[str, Any], signature: Signature) -> dict[str, Any]:
    if not isinstance(inputs, Mapping):
        names = ", ".join(f"{tensor.name!r}: array" for tensor in signature.inputs)
        raise errors.InvalidArgumentError(f"pass the inputs by name, like {{{names}}}")
    return {name: as_array(name, value, signature) for name, value in inputs.items()}


def as_array(name: str, value: Any, signature: Signature) -> Any:
    """A NumPy array, or a CuPy one for device memory, over the same bytes where there are any."""
    if type(value) is np.ndarray and value.dtype.isnative and value.dtype.kind in "biuf":
        return value
    if type(value).__module__ == "cupy":
        return value
    declared = next((tensor for tensor in signature.inputs if tensor.name == name), None)
    try:
        array = _convert(value, declared)
    except (TypeError, ValueError, BufferError, OverflowError) as error:
        expected = f"; expected {declared}" if declared else ""
        raise errors.RequestRejectedError(f"input '{name}' cannot be sent: {error}{expected}") from None
    if array.dtype.isnative:
        return array
    if array.nbytes > limits.MAX_TENSOR_BYTES:
        raise errors.RequestRejectedError(
            f"input '{name}' is {array.nbytes:,} bytes; the limit is {limits.MAX_TENSOR_BYTES:,}"
        )
    return array.astype(array.dtype.newbyteorder("="))


def _convert(value: Any, declared: Tensor | None) -> Any:
    if declared and declared.dtype.hasobject:
        array = strings.as_bytes(value)
        return array.reshape(array.shape or (1,) * len(declared.shape))
    if isinstance(value, str | bytes | bytearray):
        return np.frombuffer(value.encode() if isinstance(value, str) else value, np.uint8)
    if declared is None:
        return any_array.as_array(value)
    # Python's numbers have no width, so they take the declared one if their values survive.
    if isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic):
        return any_array.as_type(value, declared)
    return any_array.as_array(value, declared.dtype, declared.dims)


def device_of(arrays: Mapping[str, Any]) -> int | None:
    """The GPU of the first input that is on one."""
    for array in arrays.values():
        if type(array) is not np.ndarray:
            return array.device.id
    return None


def outputs_to_device(outputs: dict[str, Any], device: int) -> None:
    """A caller that sends device arrays gets device arrays back, however they travelled."""
    from shm.cuda import memory

    for name, array in outputs.items():
        if type(array) is np.ndarray and not array.dtype.hasobject:
            outputs[name] = memory.upload(array, device)


def checked_parameters(parameters: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Only what the wire carries unchanged is let through, so that all transports behave alike."""
    if not parameters:
        return None
    checked = {}
    for key, value in parameters.items():
        value = value.item() if isinstance(value, np.generic) else value
        valid = (
            type(value) is bool
            or (type(value) is int and -(2**63) <= value < 2**63)
            or (type(value) is float and math.isfinite(value))
            or (type(value) is str and _is_plain_text(value))
        )
        if not (valid and isinstance(key, str) and _is_plain_text(key)):
            raise errors.InvalidArgumentError(
                f"the parameter {key!r} must be a bool, a 64-bit integer, a finite float or text with no NUL"
            )
        if key in _RESERVED_PARAMETERS or key.startswith(("triton_", "__amdinfer")):
            raise errors.InvalidArgumentError(f"the parameter name {key!r} is reserved; choose another")
        checked[key] = value
    if (size := len(json.dumps(checked, ensure_ascii=False).encode())) > limits.MAX_HEAD_BYTES // 2:
        raise errors.InvalidArgumentError(
            f"parameters hold up to {limits.MAX_HEAD_BYTES // 2:,} bytes and these have {size:,}; "
            "send large values as tensors"
        )
    return checked


def with_scheduling(
    parameters: Mapping[str, Any] | None, sequence_id: int | str, start: bool, end: bool, priority: int
) -> dict[str, Any]:
    """Triton takes these as parameters."""
    if (start or end) and not sequence_id:
        raise errors.InvalidArgumentError("sequence_start and sequence_end need a sequence_id other than 0")
    if not (isinstance(priority, Integral) and priority >= 0):
        raise errors.InvalidArgumentError(
            f"a priority is a whole number from 1, the highest, not {priority!r}"
        )
    if not (isinstance(sequence_id, str) or (isinstance(sequence_id, Integral) and sequence_id >= 0)):
        raise errors.InvalidArgumentError(f"a sequence_id is text or a number above 0, not {sequence_id!r}")
    flags = {"sequence_id": sequence_id, "sequence_start": bool(start), "sequence_end": bool(end)}
    return {
        **(parameters or {}),
        **(flags if sequence_id else {}),
        **({"priority": priority} if priority else {}),
    }


def _is_plain_text(text: str) -> bool:
    return "\0" not in text and (text.isascii() or text.encode(errors="replace").decode() == text)
