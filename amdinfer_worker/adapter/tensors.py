"""Triton's tensors and errors to and from ours.

Under NumPy 2, an older Python backend that our supervisor has not mended gives wrong data from `as_numpy()`.
Numbers then go through DLPack, as BF16 always does.
"""

from __future__ import annotations

import ctypes
import json
from functools import cache
from types import MappingProxyType
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from amdinfer_worker.worker import Arrays, Inputs
from shm.protocol.frames import Status
from shm.protocol.reserved import EMPTY_INPUTS_PARAMETER
from shm.protocol.verdicts import with_status
from shm.tensors import dtypes

_ERROR_CODES = {
    Status.REJECTED: pb_utils.TritonError.INVALID_ARG,
    Status.OVERLOADED: pb_utils.TritonError.UNAVAILABLE,
}
_rename_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_TYPE_CODE_OFFSET, _DL_UINT, _DL_BFLOAT = 20, 1, 4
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


def _type_code(capsule: Any) -> ctypes.c_uint8:
    """NumPy's DLPack has no BF16, so that crosses as uint16."""
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, b"dltensor") + _TYPE_CODE_OFFSET)


def _from_dlpack(tensor: Any) -> np.ndarray:
    capsule = tensor.to_dlpack()
    if _type_code(capsule).value != _DL_BFLOAT:
        return np.from_dlpack(_Capsule(capsule))
    _type_code(capsule).value = _DL_UINT
    return np.from_dlpack(_Capsule(capsule)).view(dtypes.from_name("BF16"))


def to_array(tensor: Any) -> np.ndarray:
    if not tensor.is_cpu():
        import cupy

        return cupy.from_dlpack(tensor).get()
    try:
        array = tensor.as_numpy() if can_carry_bytes() else _from_dlpack(tensor)
    except pb_utils.TritonModelException:  # `as_numpy` refuses BF16.
        array = _from_dlpack(tensor)
    array.flags.writeable = False
    return array


def to_tensor(name: str, array: np.ndarray) -> Any:
    """`array` must be writable and contiguous."""
    if array.dtype.hasobject:
        return pb_utils.Tensor(name, array)
    if can_carry_bytes() and array.dtype.kind != "V":
        return pb_utils.Tensor(name, array)
    return _through_dlpack(name, array)


def _through_dlpack(name: str, array: np.ndarray) -> Any:
    if not array.size:  # Triton checks the strides even of an empty array.
        strides = [array.itemsize * int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim)]
        array = np.ndarray(array.shape, array.dtype, bytearray(array.itemsize), strides=strides)
    if array.dtype.kind == "V":
        capsule = array.view(np.uint16).__dlpack__()
        _type_code(capsule).value = _DL_BFLOAT
    else:
        capsule = array.__dlpack__()
    tensor = pb_utils.Tensor.from_dlpack(name, capsule)
    _rename_capsule(capsule, _USED_NAME)  # Triton marks it as used under a name that NumPy does not know.
    return tensor


@cache
def can_carry_bytes() -> bool:
    """BYTES inputs come through `as_numpy()`. A tensor made from an array would only hand that array back."""
    try:
        return _through_dlpack("probe", np.array([1, 2, 3], np.uint8)).as_numpy().tolist() == [1, 2, 3]
    except Exception:
        return False


def request_parameters(request: Any) -> dict[str, Any]:
    return {} if (text := request.parameters()) == "{}" else json.loads(text)


def request_inputs(request: Any, parameters: dict[str, Any]) -> Inputs:
    inputs = Inputs({tensor.name(): to_array(tensor) for tensor in request.inputs()})
    if axes := parameters.pop(EMPTY_INPUTS_PARAMETER, None):
        inputs.update({name: inputs[name].take([], axis) for name, axis in json.loads(axes).items()})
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
