"""This process's shareable host memory: sealed memfd regions, and the pool over them."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import mmap
import os
import weakref
from bisect import bisect_right
from typing import Any

import numpy as np

from shm.memory import exports
from shm.memory.pool import Block, Pool
from shm.memory.room import available_bytes
from shm.protocol import handshake

ARENA_BYTES = 64 << 20
SPARE_BYTES = 1 << 30
_RESERVE_STEP = 1 << 20
_ASK_FOR_ROOM_FROM = 8 << 20
# Some builds of Python lack these names, and `os.memfd_create`, although the system has them.
_MFD_CLOEXEC_ALLOW_SEALING = 3
_F_ADD_SEALS, _F_GET_SEALS, _F_SEAL_SHRINK = 1033, 1034, 2
_libc = ctypes.CDLL(None, use_errno=True)
_addressof = ctypes.addressof
_first_byte: Any = ctypes.c_char.from_buffer


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def sealed_file(nbytes: int) -> int:
    """The descriptor of a new memfd."""
    fd = _libc.memfd_create(b"amdinfer", _MFD_CLOEXEC_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        os.ftruncate(fd, nbytes)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK)
    except BaseException:
        os.close(fd)
        raise
    return fd


def is_sealed(fd: int) -> bool:
    """Whether the file can never shrink under its readers."""
    try:
        return bool(fcntl.fcntl(fd, _F_GET_SEALS) & _F_SEAL_SHRINK)
    except OSError:
        return False


def host_view(block: Block, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> np.ndarray:
    return np.ndarray(shape, dtype, np.asarray(block), offset)


class HostRegion:
    """It has no name, needs no room in /dev/shm, and is freed when its last user is gone."""

    view = staticmethod(host_view)

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._reserved = 0
        try:
            self._fd = sealed_file(nbytes)
            weakref.finalize(self, os.close, self._fd).atexit = False
            self.bytes = np.frombuffer(mmap.mmap(self._fd, nbytes), np.uint8)
        except OSError as error:
            raise _explain(error, nbytes) from error
        self.address = address_of(self.bytes)
        self.id = exports.add(self)
        _index.update(add=self)

    def reserve(self, end: int) -> None:
        if end <= self._reserved:
            return
        needed = min(end + -end % _RESERVE_STEP, self.nbytes) - self._reserved
        try:
            if needed >= _ASK_FOR_ROOM_FROM and needed > available_bytes():
                raise OSError(errno.ENOMEM, f"only {available_bytes():,} are available")
            os.posix_fallocate(self._fd, self._reserved, needed)
        except OSError as error:
            raise _explain(error, needed) from error
        self._reserved += needed

    def notice(self) -> handshake.Notice:
        return handshake.Notice(handshake.Kind.HOST, self.id, self.nbytes, fd=self._fd)

    def close(self) -> None:
        _index.update(remove=self)
        exports.withdraw(self.id)


def _explain(error: OSError, nbytes: int) -> Exception:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return OSError(error.errno, "no file descriptor is left for shared memory; raise `ulimit -n`")
    return MemoryError(
        f"cannot get {nbytes:,} bytes of shared memory ({error.strerror}); "
        "drop results that you no longer need, or raise the memory limit"
    )


class _Index:
    """The regions by address. Changed under the pool's lock, and replaced whole so that readers need none."""

    def __init__(self) -> None:
        self.table: tuple[list[int], list[HostRegion]] = ([], [])

    def update(self, add: HostRegion | None = None, remove: HostRegion | None = None) -> None:
        regions = [region for region in (*self.table[1], add) if region and region is not remove]
        regions.sort(key=lambda region: region.address)
        self.table = ([region.address for region in regions], regions)


def index_regions(add: Any = None, remove: Any = None) -> None:
    """For another process's region, which is mapped here but is not the pool's."""
    with pool.lock:
        _index.update(add, remove)


def locate(array: np.ndarray) -> tuple[int, int] | None:
    """The region and offset of an array that can travel by reference."""
    base: Any = array.base
    if base is None or (type(base) is np.ndarray and base.base is None):
        return None
    try:
        address = _addressof(_first_byte(array))  # A third of the cost of `address_of`.
    except (TypeError, ValueError):  # It is read-only, empty or strided.
        if not array.flags.c_contiguous:
            return None
        address = address_of(array)
    starts, regions = _index.table
    position = bisect_right(starts, address)
    if position and not address % array.itemsize:
        region = regions[position - 1]
        offset = address - region.address
        if offset + array.nbytes <= region.nbytes:
            return region.id, offset
    return None


_index = _Index()
pool = Pool(HostRegion, ARENA_BYTES, SPARE_BYTES)
os.register_at_fork(after_in_child=_index.__init__)  # type: ignore[misc]
