"""The part of pyxrt that we call, with its limits, over the double in card.cpp. Debian has no pyxrt."""

import ctypes
import enum
import operator
from ctypes import c_size_t, c_uint64, c_void_p
from pathlib import Path

_card = ctypes.CDLL(str(Path(__file__).parents[1] / "lib/libxrt_coreutil.so.2"))


def _open(function, *arguments):
    function.restype = c_void_p
    handle = function(*arguments)
    if not handle:
        raise RuntimeError(f"{function.__name__} failed")
    return c_void_p(handle)


def _call(function, *arguments):
    if function(*arguments) < 0:
        raise RuntimeError(f"{function.__name__} failed")


class _Counted:
    """Freed with its last reference, like the C++ objects."""

    _handle = None

    def __del__(self):
        if self._handle:
            self._close(self._handle)


class xclBOSyncDirection(enum.Enum):
    XCL_BO_SYNC_BO_TO_DEVICE = 0
    XCL_BO_SYNC_BO_FROM_DEVICE = 1


class device(_Counted):
    _close = _card.xrtDeviceClose

    def __init__(self, name):
        if isinstance(name, str):
            self._handle = _open(_card.xrtDeviceOpenByBDF, name.encode())
        else:
            self._handle = _open(_card.xrtDeviceOpen, name)

    def load_xclbin(self, path):
        _call(_card.xrtDeviceLoadXclbinFile, self._handle, path.encode())
        return bytes(16)

    def register_xclbin(self, binary):
        self._registered = binary
        return bytes(16)


xclbin = str


class hw_context:
    """A test gives it `access_mode`, to stand for a release that deprecates `load_xclbin`."""

    def __init__(self, owner, uuid):
        _call(_card.xrtDeviceLoadXclbinFile, owner._handle, owner._registered.encode())
        self._owner, self._uuid = owner, uuid


class kernel(_Counted):
    _close = _card.xrtKernelClose

    def __init__(self, *arguments):
        *place, name = arguments
        owner, uuid = place if len(place) == 2 else (place[0]._owner, place[0]._uuid)
        self._owner, self._handle = owner, _open(_card.xrtPLKernelOpen, owner._handle, uuid, name.encode())

    def group_id(self, index):
        return _card.xrtKernelArgGroupId(self._handle, index)


class bo(_Counted):
    _close = _card.xrtBOFree
    normal, host_only = 0, 1 << 29

    def __init__(self, owner, size, flags_or_offset, bank=None):
        self._owner, self._size = owner, size
        if isinstance(owner, bo):
            self._handle = _open(
                _card.xrtBOSubAlloc, owner._handle, c_size_t(size), c_size_t(flags_or_offset)
            )
        else:
            self._handle = _open(
                _card.xrtBOAlloc, owner._handle, c_size_t(size), c_uint64(flags_or_offset), bank
            )

    def map(self):
        address = _open(_card.xrtBOMap, self._handle).value
        return memoryview((ctypes.c_char * self._size).from_address(address)).cast("B")

    def sync(self, direction, size, offset):
        _call(_card.xrtBOSync, self._handle, direction.value, c_size_t(size), c_size_t(offset))


class run(_Counted):
    _close = _card.xrtRunClose

    def __init__(self, owner):
        self._owner, self._handle = owner, _open(_card.xrtRunOpen, owner._handle)

    def set_arg(self, index, value):
        if isinstance(value, bo):
            _call(_card.xrtRunSetArg, self._handle, index, value._handle)
        elif -(2**31) <= operator.index(value) < 2**31:
            _call(_card.cardSetArgBytes, self._handle, index, value)
        else:
            raise TypeError("set_arg(): incompatible function arguments")

    def start(self):
        _call(_card.xrtRunStart, self._handle)

    def wait(self, milliseconds):
        return _card.xrtRunWaitFor(self._handle, milliseconds)
