"""A private copy of a model's folder, from which it can be restarted whatever becomes of the original."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from amdinfer_server.errors import ServerError
from amdinfer_server.repository.folders import NOT_THE_MODELS, fingerprint_of


def copy_items(items: list[Path], target: Path, limit: int) -> list[Path]:
    """Copy files and folders into `target`. Returns those that were too large, which are linked instead."""
    room, linked = room_in(target, limit), []
    for size, item in sorted((_size(item), item) for item in items):
        if size > room:
            (target / item.name).symlink_to(item)
            linked.append(item)
            continue
        room -= size
        try:
            _copy(item, target / item.name, frozenset())
        except OSError as error:
            raise ServerError(
                f"cannot copy {item} to the server's temporary folder ({error.strerror}); "
                "set TMPDIR, or lower --copy-limit-mb"
            ) from None
    return linked


def room_in(folder: Path, limit: int) -> int:
    return min(limit, shutil.disk_usage(folder).free // 2)


def _size(item: Path) -> int:
    return item.stat().st_size if item.is_file() else sum(size for _, size, _ in fingerprint_of(item))


def _copy(source: Path, target: Path, within: frozenset[str]) -> None:
    """Follows links, since what they lead to may change too."""
    real = os.path.realpath(source)
    if not os.path.exists(real) or source.name in NOT_THE_MODELS:
        return
    if os.path.isfile(real) and os.access(real, os.R_OK):
        shutil.copy(real, target)
    elif os.path.isdir(real) and os.access(real, os.R_OK | os.X_OK) and real not in within:
        target.mkdir()
        for child in source.iterdir():
            _copy(child, target / child.name, within | {real})
    else:  # Such as a pipe, or a link to a folder above.
        target.symlink_to(real)
