"""The gateway's private memory. gRPC makes each message anew, and fresh pages cost more than used ones."""

from __future__ import annotations

import ctypes
from pathlib import Path

from amdinfer_server.gateway.kserve.settings import MIB
from shm.memory.pool import PAGE

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
_libc = ctypes.CDLL(None)


def keep_warm() -> None:
    for option, value in ((_MMAP_THRESHOLD, 32 * MIB), (_TRIM_THRESHOLD, 1024 * MIB), (_ARENA_MAX, 1)):
        _libc.mallopt(option, value)


def trim() -> None:
    _libc.malloc_trim(0)


def held_bytes() -> int:
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
    return (resident - shared) * PAGE
