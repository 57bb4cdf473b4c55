"""The /dev/shm pool of a stub that died. Triton keeps it mapped for as long as it keeps the zombie."""

from __future__ import annotations

import contextlib
import mmap
import time
import zlib
from pathlib import Path

# Triton offers a dead stub a queued batch each second, and each offer changes the start of the pool.
_QUIET_SECONDS = 5.0
_START_BYTES = 1 << 16


class DeadPool:
    """Removes the pool's name at once, and can give its pages back later."""

    def __init__(self, path: Path) -> None:
        self._memory: mmap.mmap | None = None
        self._checksum, self._changed_at = 0, 0.0
        with contextlib.suppress(OSError, ValueError), path.open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        path.unlink(missing_ok=True)

    def is_in_use(self) -> bool:
        """Whether Triton may still be failing the queue. Ask again and again."""
        if (
            self._memory is not None
            and (checksum := zlib.crc32(self._memory[:_START_BYTES])) != self._checksum
        ):
            self._checksum, self._changed_at = checksum, time.monotonic()
        return time.monotonic() < self._changed_at + _QUIET_SECONDS

    def free_pages(self) -> None:
        """Zeroes the pool, so Triton must have finished with it. Truncating would risk a bus error."""
        memory, self._memory = self._memory, None
        if memory is not None:
            with memory, contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_REMOVE)
