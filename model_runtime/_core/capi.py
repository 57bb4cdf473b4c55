"""Capsules and the buffer protocol, which Python offers only through its C API."""

from __future__ import annotations

import ctypes
import logging
import sys
from ctypes import c_char_p, c_int, c_uint, c_void_p, py_object
from typing import Any

from shm.tensors.dlpack import c_function

_new_capsule = c_function("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
_set_context = c_function("PyCapsule_SetContext", c_int, py_object, c_void_p)
capsule_context = c_function("PyCapsule_GetContext", c_void_p, py_object)

Capsule = Any
CAPSULE_TYPE = type(_new_capsule(1, None, None))


def make_capsule(address: int, context: int) -> Capsule:
    capsule = _new_capsule(address, None, None)
    _set_context(capsule, context)
    return capsule


def _base_that_calls_dunder_buffer() -> type:
    """Make a base class through which `__buffer__` works before Python 3.12."""
    get_buffer = c_function("PyObject_GetBuffer", c_int, py_object, c_void_p, c_int)

    @ctypes.PYFUNCTYPE(c_int, py_object, c_void_p, c_int)
    def export(exporter: Any, view: int, flags: int) -> int:
        try:
            return int(get_buffer(exporter.__buffer__(flags), view, flags))
        except BufferError:
            return -1  # Consumers ask for a writable buffer first, and then settle for less.
        except BaseException as error:
            # No exception can cross a ctypes callback: the consumer raises one that lacks the reason.
            logging.getLogger("model_runtime").error("%s has no data: %s", type(exporter).__name__, error)
            return -1

    class Slot(ctypes.Structure):
        _fields_ = (("slot", c_int), ("function", c_void_p))

    class Spec(ctypes.Structure):
        _fields_ = (
            ("name", c_char_p),
            ("basicsize", c_int),
            ("itemsize", c_int),
            ("flags", c_uint),
            ("slots", ctypes.POINTER(Slot)),
        )

    bf_getbuffer, may_be_subclassed = 1, 1 << 10
    slots = (Slot * 2)(Slot(bf_getbuffer, ctypes.cast(export, c_void_p)))
    spec = Spec(b"model_runtime.BufferExporter", object.__basicsize__, 0, may_be_subclassed, slots)
    base = c_function("PyType_FromSpec", py_object, ctypes.POINTER(Spec))(spec)
    base._kept_alive = (export, spec)
    return base  # type: ignore[no-any-return,unused-ignore]


BufferExporter: Any = object if sys.version_info >= (3, 12) else _base_that_calls_dunder_buffer()
