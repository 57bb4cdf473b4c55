"""XRT's C API through ctypes: the only binding that can wrap memory that it did not allocate."""

from __future__ import annotations

import ctypes
import os
from ctypes import c_char_p, c_double, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from shm.xrt.errors import XrtError
from shm.xrt.installation import Installation
from shm.xrt.xclbin import Argument

_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result's type, then the arguments'
    "xrtDeviceOpen": (c_void_p, c_uint),
    "xrtDeviceOpenByBDF": (c_void_p, c_char_p),
    "xrtDeviceLoadXclbinFile": (c_int, c_void_p, c_char_p),
    "xrtDeviceGetXclbinUUID": (c_int, c_void_p, c_char_p),
    "xrtDeviceClose": (c_int, c_void_p),
    "xrtPLKernelOpen": (c_void_p, c_void_p, c_char_p, c_char_p),
    "xrtKernelArgGroupId": (c_int, c_void_p, c_int),
    "xrtKernelClose": (c_int, c_void_p),
    "xrtRunOpen": (c_void_p, c_void_p),
    "xrtRunSetArg": (c_int, c_void_p, c_int),  # variadic: the value follows
    "xrtRunStart": (c_int, c_void_p),
    "xrtRunWaitFor": (c_int, c_void_p, c_uint),
    "xrtRunClose": (c_int, c_void_p),
    "xrtBOAlloc": (c_void_p, c_void_p, c_size_t, c_uint64, c_uint32),
    "xrtBOAllocUserPtr": (c_void_p, c_void_p, c_void_p, c_size_t, c_uint64, c_uint32),
    "xrtBOSubAlloc": (c_void_p, c_void_p, c_size_t, c_size_t),
    "xrtBOMap": (c_void_p, c_void_p),
    "xrtBOSync": (c_int, c_void_p, c_int, c_size_t, c_size_t),
    "xrtBOFree": (c_int, c_void_p),
}
_NO_FLAGS, _HOST_ONLY = 0, 1 << 29
_TO_DEVICE, _FROM_DEVICE = 0, 1


def _checked(result: int | None, action: str) -> int:
    # The C API has no error text, and its errno is often stale.
    if result is None or result < 0:
        raise XrtError(f"XRT could not {action}; it wrote the reason to standard error (the server's log)")
    return result


class CBinding:
    widest_scalar = 8

    def __init__(self, installation: Installation, device: int | str) -> None:
        self._xrt = installation.library
        for name, (result, *arguments) in _FUNCTIONS.items():
            function = getattr(self._xrt, name, None)
            if function is None:
                raise XrtError(f"the XRT in {installation.root} lacks {name}; install XRT 2.13 or later")
            function.restype, function.argtypes = result, arguments
        if isinstance(device, int):
            handle = self._xrt.xrtDeviceOpen(device)
        else:
            handle = self._xrt.xrtDeviceOpenByBDF(device.encode())
        self._device = _checked(handle, f"open device {device} (`xrt-smi examine` lists the cards)")

    def open_kernel(self, xclbin: Path, name: str) -> int:
        _checked(self._xrt.xrtDeviceLoadXclbinFile(self._device, os.fsencode(xclbin)), f"load {xclbin}")
        uuid = ctypes.create_string_buffer(16)
        _checked(self._xrt.xrtDeviceGetXclbinUUID(self._device, uuid), f"identify {xclbin}")
        return _checked(self._xrt.xrtPLKernelOpen(self._device, uuid, name.encode()), f"open kernel '{name}'")

    def bank(self, kernel: int, index: int) -> int:
        return _checked(self._xrt.xrtKernelArgGroupId(kernel, index), f"find the bank of argument {index}")

    def open_run(self, kernel: int) -> int:
        return _checked(self._xrt.xrtRunOpen(kernel), "prepare a run")

    def set_buffer(self, run: int, argument: Argument, buffer: int) -> None:
        _checked(self._xrt.xrtRunSetArg(run, argument.index, c_void_p(buffer)), "set a buffer argument")

    def set_scalar(self, run: int, argument: Argument, value: np.generic) -> None:
        # XRT reads a double for exactly these two type names, and an integer's bits for any other.
        passed: c_double | c_uint64 | c_uint32
        if argument.c_type in ("float", "double"):
            passed = c_double(value.item())
        else:
            bits = int.from_bytes(value.tobytes(), "little")
            passed = c_uint32(bits) if argument.nbytes == 4 else c_uint64(bits)
        _checked(self._xrt.xrtRunSetArg(run, argument.index, passed), "set a scalar argument")

    def start(self, run: int) -> None:
        _checked(self._xrt.xrtRunStart(run), "start the kernel")

    def wait(self, run: int, milliseconds: int) -> int:
        return self._xrt.xrtRunWaitFor(run, milliseconds)

    def allocate(self, nbytes: int, bank: int, host_only: bool) -> int:
        handle = self._xrt.xrtBOAlloc(self._device, nbytes, _HOST_ONLY if host_only else _NO_FLAGS, bank)
        return _checked(handle, f"allocate {nbytes} bytes in bank {bank}")

    def wrap(self, address: int, nbytes: int, bank: int) -> int | None:
        return self._xrt.xrtBOAllocUserPtr(self._device, address, nbytes, _NO_FLAGS, bank)

    def slice(self, buffer: int, offset: int, nbytes: int) -> int:
        return _checked(self._xrt.xrtBOSubAlloc(buffer, nbytes, offset), "make a sub-buffer")

    def host_address(self, buffer: int) -> int:
        return _checked(self._xrt.xrtBOMap(buffer), "map a buffer")

    def sync(self, buffer: int, to_device: bool, offset: int, nbytes: int) -> None:
        direction = _TO_DEVICE if to_device else _FROM_DEVICE
        _checked(self._xrt.xrtBOSync(buffer, direction, nbytes, offset), "sync a buffer")

    def close_run(self, run: int) -> None:
        self._xrt.xrtRunClose(run)

    def close_buffer(self, buffer: int) -> None:
        self._xrt.xrtBOFree(buffer)

    def close_kernel(self, kernel: int) -> None:
        self._xrt.xrtKernelClose(kernel)

    def close(self) -> None:
        self._xrt.xrtDeviceClose(self._device)
