"""Files in /dev/shm, which Triton's own shared memory needs because it opens regions by name."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os
import re
import secrets
import shutil
import weakref
from functools import cache
from pathlib import Path

DIRECTORY = Path("/dev/shm")
_NAME = re.compile(r"amdinfer-[0-9a-f]{32}")


class NamedRegion:
    """A new file whose name is never used again. Its owner holds a lock on it for as long as it lives."""

    def __init__(self, nbytes: int) -> None:
        _sweep_once()
        self.name = f"amdinfer-{secrets.token_hex(16)}"
        self.key = f"/{self.name}"
        self.nbytes = nbytes
        size = max(nbytes, 1)
        fd = _create_locked(DIRECTORY / self.name)
        self._remove = weakref.finalize(self, _remove, DIRECTORY / self.name, fd, os.getpid())
        try:
            # Reserving now turns a later bus error into an error here.
            if size > shutil.disk_usage(DIRECTORY).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.posix_fallocate(fd, 0, size)
            self.memory = mmap.mmap(fd, size)
        except OSError as error:
            self._remove()
            if error.errno == errno.ENOMEM:
                raise MemoryError(
                    f"cannot get {size:,} bytes for Triton's shared memory; raise the memory limit"
                ) from error
            if error.errno != errno.ENOSPC:
                raise
            raise MemoryError(
                f"Triton's shared memory needs {size:,} bytes in {DIRECTORY}, which has "
                f"{shutil.disk_usage(DIRECTORY).free:,} free; enlarge it (Docker: --shm-size)"
            ) from error

    def close(self) -> None:
        """Remove the name. The memory stays valid for as long as anything refers to it."""
        self._remove()


def is_abandoned(name: str) -> bool:
    """Whether `name` is of our pattern and its owner has closed it or died."""
    if not _NAME.fullmatch(name):
        return False
    try:
        fd = os.open(DIRECTORY / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        return error.errno == errno.ENOENT
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    finally:
        os.close(fd)
    return True


def sweep() -> None:
    """Remove the files of owners that were killed."""
    for path in DIRECTORY.glob("amdinfer-*"):
        if is_abandoned(path.name):
            with contextlib.suppress(OSError):
                path.unlink()


_sweep_once = cache(sweep)


def _create_locked(path: Path) -> int:
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(fd, fcntl.LOCK_EX)
        if os.fstat(fd).st_nlink:  # Otherwise a sweep came between the two calls.
            return fd
        os.close(fd)


def _remove(path: Path, fd: int, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
    os.close(fd)
