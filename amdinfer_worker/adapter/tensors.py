"""Triton's tensors and errors to and from ours.

Numbers go through DLPack: under NumPy 2, older Python backends give wrong data from `as_numpy()`.
"""

from __future__ import annotations

import ctypes
import json
from types import MappingProxyType
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from amdinfer_worker.worker import Arrays, Inputs
from shm.protocol.frames import Status
from shm.protocol.verdicts import with_status

_ERROR_CODES = {
    Status.REJECTED: pb_utils.TritonError.INVALID_ARG,
    Status.OVERLOADED: pb_utils.TritonError.UNAVAILABLE,
}
_rename_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)
# A capsule keeps only a pointer to its name, so this copy is never freed.
_USED_NAME = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("strdup", ctypes.CDLL(None)))(
    b"used_dltensor"
)


class _Capsule:
    """Hands over a ready capsule, whichever keywords this NumPy asks with."""

    __slots__ = ("capsule",)

    def __init__(self, capsule: Any) -> None:
        self.capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


def to_array(tensor: Any) -> np.ndarray:
    if not tensor.is_cpu():
        import cupy

        return cupy.from_dlpack(tensor).get()
    try:
        array = np.from_dlpack(_Capsule(tensor.to_dlpack()))
    except pb_utils.TritonModelException:  # BYTES has no DLPack form.
        array = tensor.as_numpy()
        if not array.dtype.hasobject:
            raise
    array.flags.writeable = False
    return array


def to_tensor(name: str, array: np.ndarray) -> Any:
    """`array` must be writable and contiguous."""
    if array.dtype.hasobject:
        return pb_utils.Tensor(name, array)
    if not array.size:  # Triton checks the strides even of an empty array.
        strides = [array.itemsize * int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim)]
        array = np.lib.stride_tricks.as_strided(np.empty(1, array.dtype), array.shape, strides)
    capsule = array.__dlpack__()
    tensor = pb_utils.Tensor.from_dlpack(name, capsule)
    _rename_capsule(capsule, _USED_NAME)  # Triton marks it as used under a name that NumPy does not know.
    return tensor


def can_carry_bytes() -> bool:
    """BYTES inputs come through `as_numpy()`. A tensor made from an array would only hand that array back."""
    try:
        return to_tensor("probe", np.array([1, 2, 3], np.uint8)).as_numpy().tolist() == [1, 2, 3]
    except Exception:
        return False


def request_parameters(request: Any) -> dict[str, Any]:
    return {} if (text := request.parameters()) == "{}" else json.loads(text)


def request_inputs(request: Any, parameters: dict[str, Any]) -> Inputs:
    inputs = Inputs({tensor.name(): to_array(tensor) for tensor in request.inputs()})
    if parameters:
        inputs.parameters = MappingProxyType(parameters)
    return inputs


def response(outputs: Arrays) -> Any:
    return pb_utils.InferenceResponse([to_tensor(name, array) for name, array in outputs.items()])


def error_response(status: str, message: str) -> Any:
    code = _ERROR_CODES.get(status, pb_utils.TritonError.INTERNAL)
    printable = message.replace("\0", " ").encode(errors="backslashreplace").decode()
    return pb_utils.InferenceResponse([], pb_utils.TritonError(with_status(status, printable), code))


def log_error(message: str) -> None:
    pb_utils.Logger.log_error(message.encode(errors="backslashreplace").decode())


def log_warning(model: str, message: str) -> None:
    pb_utils.Logger.log_warn(f"model '{model}': {message}".encode(errors="backslashreplace").decode())
