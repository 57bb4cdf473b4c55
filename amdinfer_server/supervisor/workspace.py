"""A supervisor's private folder and its share of /dev/shm, and the sweeping of those that dead ones left.

Each is held by a file lock, which the kernel drops with its owner. Unlike a process id, that also holds
between containers, so a live neighbour's files are never taken.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from amdinfer_server.errors import ServerError
from amdinfer_server.triton.quirks import POOL_PREFIX
from amdinfer_server.triton.stub_site import COMPLETED
from shm.memory.named import DIRECTORY as SHARED_MEMORY

_PREFIX = "amdinfer-server-"
_NAME = re.compile(_PREFIX + "[0-9a-f]{12}")
# Triton puts these paths on a shell line unquoted, and a socket's path is limited to 107 bytes.
_SAFE_FOLDER = re.compile(r"[A-Za-z0-9_./-]{1,56}")
_remove_folder = partial(shutil.rmtree, ignore_errors=True)


class Workspace:
    def __init__(self) -> None:
        parent = _temporary_folder()
        _sweep(parent, _remove_folder)
        _sweep(SHARED_MEMORY, _remove_shared_memory)
        self._locks: list[int] = []
        while not self._claim(parent):
            self.close()
        self.pulses = self.path / "pulses"
        self.grants = self.path / "grants"
        self.endpoints = self.path / "endpoints"
        self.relay_socket = self.path / "relay.sock"
        self.completed = self.path / COMPLETED
        for folder in (self.pulses, self.grants, self.completed):
            folder.mkdir()

    def _claim(self, parent: Path) -> bool:
        """False if a neighbour's sweep came between making an entry and locking it."""
        name = _PREFIX + secrets.token_hex(6)
        self.path = parent / name
        self._marker = SHARED_MEMORY / name
        self.pool_prefix = f"{POOL_PREFIX}{name}-"
        try:
            self.path.mkdir(mode=0o700)
            self._marker.touch(mode=0o600, exist_ok=False)
        except OSError as error:
            self.close()
            raise ServerError(f"Triton needs to write to {parent} and {SHARED_MEMORY}: {error}") from error
        with contextlib.suppress(FileNotFoundError):
            for entry in (self.path, self._marker):
                self._locks.append(os.open(entry, os.O_RDONLY))
                fcntl.flock(self._locks[-1], fcntl.LOCK_EX)
        return self.path.exists() and self._marker.exists()

    def clear_run(self) -> None:
        """Remove what a Triton that is now gone left behind."""
        for file in [*SHARED_MEMORY.glob(f"{self.pool_prefix}*"), *self.pulses.iterdir()]:
            file.unlink(missing_ok=True)

    def close(self) -> None:
        _remove_shared_memory(self._marker)
        _remove_folder(self.path)
        while self._locks:
            os.close(self._locks.pop())


def _temporary_folder() -> Path:
    for folder in (tempfile.gettempdir(), "/tmp", "/var/tmp"):
        usable = _SAFE_FOLDER.fullmatch(folder) and os.access(folder, os.W_OK | os.X_OK)
        if usable and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
            return Path(folder)
    raise ServerError(
        "found no temporary folder that Triton can use; set TMPDIR to a writable one that allows programs "
        "to run, with a short path of ASCII letters and digits"
    )


def _sweep(parent: Path, remove: Callable[[Path], None]) -> None:
    for entry in parent.glob(f"{_PREFIX}*"):
        # It is not ours to remove if it is locked or another user's, and a neighbour may get there first.
        with contextlib.suppress(OSError):
            if _NAME.fullmatch(entry.name) and entry.lstat().st_uid == os.geteuid():
                lock = os.open(entry, os.O_RDONLY | os.O_NOFOLLOW)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove(entry)
                finally:
                    os.close(lock)


def _remove_shared_memory(marker: Path) -> None:
    for file in [*marker.parent.glob(f"*{marker.name}-*"), marker]:
        with contextlib.suppress(OSError):
            file.unlink()
