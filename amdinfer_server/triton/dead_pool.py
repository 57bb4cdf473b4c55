"""The /dev/shm pool of a stub that died. Triton keeps it mapped for as long as it keeps the zombie."""

from __future__ import annotations

import contextlib
import mmap
from pathlib import Path


class DeadPool:
    """Removes the pool's name at once, and can give its pages back later."""

    def __init__(self, path: Path) -> None:
        self._memory: mmap.mmap | None = None
        with contextlib.suppress(OSError, ValueError), path.open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        path.unlink(missing_ok=True)

    def free_pages(self) -> None:
        """Zeroes the pool, so Triton must have finished with it. Truncating would risk a bus error."""
        memory, self._memory = self._memory, None
        if memory is not None:
            with memory, contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_REMOVE)
