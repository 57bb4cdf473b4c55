"""Hands out blocks of a few large regions: fresh pages cost ten times as much to write as used ones."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from shm import forks
from shm.interruptible import start_thread
from shm.memory.free_list import FreeList

PAGE = 4096
_SMALL_GRAIN = 256
_SMALL_ARENA = 2 << 20
_TEND_SECONDS = 0.5


class Region(Protocol):
    address: int
    nbytes: int

    def reserve(self, end: int) -> None:
        """Make sure that the first `end` bytes can be written, or raise MemoryError."""

    def view(self, block: Block, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> Any:
        """An array, `offset` bytes into the block, that keeps the block alive."""

    def close(self) -> None:
        """May be called on any thread, under the pool's lock, so it must not wait."""


@dataclass(eq=False, slots=True)
class _Arena:
    region: Region
    grain: int
    free: FreeList = field(init=False)
    taken: set[_Range] = field(default_factory=set)
    has_retired: bool = False

    def __post_init__(self) -> None:
        self.free = FreeList(self.region.nbytes)


class _Range(weakref.ref):
    """What outlives a block. A finaliser written in Python would swallow a KeyboardInterrupt."""

    __slots__ = ("arena", "epoch", "nbytes", "offset")
    __hash__, __eq__ = object.__hash__, object.__eq__  # A dead reference has no hash of its own.
    arena: _Arena
    epoch: int
    nbytes: int
    offset: int


class Block:
    """A range of a region. It returns to the pool when the last array over it is gone."""

    __slots__ = ("__weakref__", "_pool", "_range", "nbytes", "offset", "region")

    def __init__(self, pool: Pool, arena: _Arena, offset: int, nbytes: int) -> None:
        self._pool = pool
        self.region: Any = arena.region
        self._range = taken = _Range(self, pool.on_release)
        taken.arena, taken.epoch = arena, pool.epoch
        self.offset = taken.offset = offset
        self.nbytes = taken.nbytes = nbytes
        arena.taken.add(taken)

    def view(self, shape: tuple[int, ...], dtype: np.dtype, offset: int = 0) -> Any:
        return self.region.view(self, shape, dtype, offset)

    def retire(self) -> None:
        """Never use this range again: a worker that did not answer may yet write to it."""
        self._range.epoch = -1

    def shrink(self, nbytes: int) -> None:
        """Give back all but the first `nbytes`. Call it before any view is made."""
        taken, pool = self._range, self._pool
        kept = -(-max(nbytes, 1) // taken.arena.grain) * taken.arena.grain
        if (spare := self.nbytes - kept) > 0 and taken.epoch == pool.epoch:
            self.nbytes = taken.nbytes = kept
            with pool.lock:
                taken.arena.free.give(self.offset + kept, spare)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (self.region.address + self.offset, False)
        return {"version": 3, "typestr": "|u1", "shape": (self.nbytes,), "data": data}


class Pool:
    """Safe for threads. A block of a page or more starts on a page boundary.

    Up to `spare_bytes` of empty arenas are kept warm. An arena with a retired range is dropped as soon as it
    is empty, so retiring costs no memory for good. An interrupt at any point loses at most one range, and
    only until its arena is empty.
    """

    def __init__(self, make_region: Callable[[int], Region], arena_bytes: int, spare_bytes: int) -> None:
        self.epoch = 0
        """Counts forks. A child can still see the blocks that were alive at one, so those are retired."""
        self._make_region = make_region
        self._arena_bytes = arena_bytes
        self._spare_bytes = spare_bytes
        self.reset_in_child()
        forks.watch(self)
        _pools.add(self)

    def allocate(self, nbytes: int) -> Block:
        grain = PAGE if nbytes >= PAGE else _SMALL_GRAIN
        size = -(-nbytes // grain) * grain or grain
        with self.lock:
            if self._released:
                self._collect()
            for arena in self._arenas:
                if arena.grain == grain and (offset := arena.free.take(size)) is not None:
                    break
            else:
                arena, offset = self._grow(size, grain), 0
            block = Block(self, arena, offset, size)
            arena.region.reserve(offset + size)
        return block

    def collect(self) -> None:
        """Take back the blocks that are gone. The next `allocate` does so too."""
        with self.lock:
            self._collect()

    def trim(self) -> None:
        with self.lock:
            self._collect()
            self._drop_empty(keep_bytes=0)

    def reset_in_child(self) -> None:
        self.lock = threading.Lock()
        self._arenas: list[_Arena] = []
        self._released: deque[_Range] = deque()
        self.on_release = self._released.append
        self._is_tended = False

    def _holds_too_much(self) -> bool:
        return sum(arena.region.nbytes for arena in self._arenas) > self._spare_bytes

    def _grow(self, size: int, grain: int) -> _Arena:
        usual = self._arena_bytes if grain == PAGE else min(_SMALL_ARENA, self._arena_bytes)
        # Growing with what is in use keeps the number of regions, and so of open files, small.
        in_use = sum(arena.region.nbytes for arena in self._arenas if arena.grain == grain and arena.taken)
        try:
            region = self._make_region(max(size, usual, in_use // 4 // PAGE * PAGE))
        except MemoryError:
            self._drop_empty(keep_bytes=0)
            region = self._make_region(-(-size // PAGE) * PAGE)
        arena = _Arena(region, grain)
        arena.free.take(size)
        self._arenas.append(arena)
        if not self._is_tended and self._holds_too_much():
            with contextlib.suppress(RuntimeError):  # No room for a thread.
                start_thread(threading.Thread(None, _tend, "shm-pool", (weakref.ref(self),), daemon=True))
                self._is_tended = True
        return arena

    def _collect(self) -> None:
        while self._released:
            taken = self._released[0]
            arena = getattr(taken, "arena", None)  # An interrupt may have left it half made.
            if arena and taken in arena.taken:
                arena.has_retired |= taken.epoch != self.epoch
                arena.taken.remove(taken)
                if arena.taken and taken.epoch == self.epoch:
                    arena.free.give(taken.offset, taken.nbytes)
            if arena and not arena.taken:
                arena.free = FreeList(0 if arena.has_retired else arena.region.nbytes)
                self._drop_empty(self._spare_bytes)
            self._released.popleft()

    def _drop_empty(self, keep_bytes: int) -> None:
        for arena in self._arenas[::-1]:
            if arena.taken:
                continue
            if arena.region.nbytes <= keep_bytes and not arena.has_retired:
                keep_bytes -= arena.region.nbytes
            else:
                self._arenas.remove(arena)
                arena.region.close()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def collect_all() -> None:
    for pool in list(_pools):
        pool.collect()


def _tend(reference: weakref.ref[Pool]) -> None:
    """While a pool has more than it may keep, freed memory goes back to the system with no further call."""
    while pool := reference():
        with pool.lock:
            pool._collect()
            if not pool._holds_too_much():
                pool._is_tended = False
                return
        del pool
        time.sleep(_TEND_SECONDS)


def _count_fork() -> None:
    for pool in list(_pools):
        if not pool.lock.locked():
            pool.collect()
        pool.epoch += 1


os.register_at_fork(before=_count_fork)
