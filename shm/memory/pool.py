"""Hands out blocks of a few large regions: fresh pages cost ten times as much to write as used ones."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from shm import forks
from shm.memory.free_list import FreeList

PAGE = 4096
_SMALL_GRAIN = 256
_SMALL_ARENA = 2 << 20


class Region(Protocol):
    address: int
    nbytes: int

    def reserve(self, end: int) -> None:
        """Make sure that the first `end` bytes can be written, or raise MemoryError."""

    def view(self, block: Block, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> Any:
        """An array, `offset` bytes into the block, that keeps the block alive."""

    def close(self) -> None:
        """May be called by the garbage collector on any thread, so it must not wait."""


@dataclass(eq=False, slots=True)
class _Arena:
    region: Region
    grain: int
    free: FreeList = field(init=False)
    blocks: int = 0
    has_retired: bool = False

    def __post_init__(self) -> None:
        self.free = FreeList(self.region.nbytes)


class Block:
    """A range of a region. It returns to the pool when the last array over it is gone."""

    __slots__ = ("_arena", "_epoch", "_pool", "nbytes", "offset", "region")

    def __init__(self, pool: Pool, arena: _Arena, offset: int, nbytes: int) -> None:
        self._pool = pool
        self._arena = arena
        self._epoch = pool.epoch
        self.region: Any = arena.region
        self.offset = offset
        self.nbytes = nbytes

    def view(self, shape: tuple[int, ...], dtype: np.dtype, offset: int = 0) -> Any:
        return self.region.view(self, shape, dtype, offset)

    def retire(self) -> None:
        """Never use this range again: a worker that did not answer may yet write to it."""
        self._epoch = -1

    def shrink(self, nbytes: int) -> None:
        """Give back all but the first `nbytes`. Call it before any view is made."""
        kept = -(-max(nbytes, 1) // self._arena.grain) * self._arena.grain
        if kept < self.nbytes:
            self._pool.release(self._arena, self.offset + kept, self.nbytes - kept, self._epoch, 0)
            self.nbytes = kept

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (self.region.address + self.offset, False)
        return {"version": 3, "typestr": "|u1", "shape": (self.nbytes,), "data": data}

    def __del__(self) -> None:
        self._pool.release(self._arena, self.offset, self.nbytes, self._epoch, 1)


class Pool:
    """Safe for threads. A block of a page or more starts on a page boundary.

    Up to `spare_bytes` of empty arenas are kept warm. An arena with a retired range is dropped as soon as it
    is empty, so retiring costs no memory for good.
    """

    def __init__(self, make_region: Callable[[int], Region], arena_bytes: int, spare_bytes: int) -> None:
        self.epoch = 0
        """Counts forks. A child can still see the blocks that were alive at one, so those are retired."""
        self._make_region = make_region
        self._arena_bytes = arena_bytes
        self._spare_bytes = spare_bytes
        self._arenas: list[_Arena] = []
        self._lock = threading.Lock()
        self._released: deque[tuple[_Arena, int, int, int, int]] = deque()
        forks.watch(self)
        _pools.add(self)

    def allocate(self, nbytes: int) -> Block:
        grain = PAGE if nbytes >= PAGE else _SMALL_GRAIN
        size = -(-nbytes // grain) * grain or grain
        with self._lock:
            if self._released:
                self._collect()
            for arena in self._arenas:
                if arena.grain == grain and (offset := arena.free.take(size)) is not None:
                    break
            else:
                arena, offset = self._grow(size, grain), 0
            arena.blocks += 1
            block = Block(self, arena, offset, size)
            arena.region.reserve(offset + size)
        return block

    def release(self, arena: _Arena, offset: int, nbytes: int, epoch: int, blocks: int) -> None:
        # The collector may call this while the same thread holds the lock, so it must never wait for it.
        self._released.append((arena, offset, nbytes, epoch, blocks))
        if self._lock.acquire(False):
            try:
                self._collect()
            finally:
                self._lock.release()

    def trim(self) -> None:
        with self._lock:
            self._collect()
            self._drop_empty(keep_bytes=0)

    def reset_in_child(self) -> None:
        self._arenas = []
        self._lock = threading.Lock()
        self._released = deque()

    def _grow(self, size: int, grain: int) -> _Arena:
        usual = self._arena_bytes if grain == PAGE else min(_SMALL_ARENA, self._arena_bytes)
        # Growing with what is in use keeps the number of regions, and so of open files, small.
        in_use = sum(arena.region.nbytes for arena in self._arenas if arena.grain == grain and arena.blocks)
        try:
            region = self._make_region(max(size, usual, in_use // 4 // PAGE * PAGE))
        except MemoryError:
            self._drop_empty(keep_bytes=0)
            region = self._make_region(-(-size // PAGE) * PAGE)
        arena = _Arena(region, grain)
        arena.free.take(size)
        self._arenas.append(arena)
        return arena

    def _collect(self) -> None:
        while self._released:
            arena, offset, nbytes, epoch, blocks = self._released.popleft()
            arena.blocks -= blocks
            if epoch == self.epoch:
                arena.free.give(offset, nbytes)
            else:
                arena.has_retired = True
            if not arena.blocks:
                self._drop_empty(self._spare_bytes)

    def _drop_empty(self, keep_bytes: int) -> None:
        for arena in self._arenas[::-1]:
            if arena.blocks:
                continue
            if arena.region.nbytes <= keep_bytes and not arena.has_retired:
                keep_bytes -= arena.region.nbytes
            else:
                self._arenas.remove(arena)
                arena.region.close()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def _count_fork() -> None:
    for pool in list(_pools):
        pool.epoch += 1


os.register_at_fork(before=_count_fork)
