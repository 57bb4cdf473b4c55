"""Claims on devices that other processes see, and that the kernel ends when their holder dies."""

from __future__ import annotations

import fcntl
import io
import os
import weakref
from pathlib import Path

from model_runtime._errors import DeviceUnavailableError

_FOLDER_VARIABLE = "MODEL_RUNTIME_LEASE_DIR"


class Lease:
    """An `flock` on a device's file, held until `release` or until this object is collected."""

    def __init__(self, file: io.FileIO) -> None:
        self.release = weakref.finalize(self, file.close)
        self.release.atexit = False  # Requests may still be finishing; the kernel unlocks at exit.


def try_lease(device_key: str, *, exclusive: bool) -> Lease | None:
    # Not TMPDIR: processes that differ in it must still meet at the same file.
    path = Path(os.environ.get(_FOLDER_VARIABLE) or "/tmp") / f"model_runtime-{device_key}.lease"
    try:
        file = io.FileIO(_open_for_all_users(path))
    except OSError as error:
        raise DeviceUnavailableError(
            f"cannot open '{path}' ({error.strerror}); set {_FOLDER_VARIABLE} to a writable folder"
        ) from error
    lease = Lease(file)
    try:
        fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        lease.release()
        return None
    return lease


def _open_for_all_users(path: Path) -> int:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, flags)  # In a sticky folder, O_CREAT is refused on another user's file.
    os.fchmod(descriptor, 0o644)
    return descriptor
