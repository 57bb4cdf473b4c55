"""A model's version folders, and which of them its config's policy serves."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from amdinfer_server.errors import InvalidRequest

# Triton passes over a folder with leading zeros.
_VERSION = re.compile(r"0|[1-9][0-9]{0,17}")


def is_version(name: str) -> bool:
    return _VERSION.fullmatch(name) is not None


def version_number(text: str) -> int:
    if not is_version(text):
        raise InvalidRequest(f"a version is a whole number such as 2, not {text[:40]!r}")
    return int(text)


def versions_in(folder: Path) -> tuple[int, ...]:
    """In rising order. Empty for a folder that is gone or unreadable."""
    try:
        names = os.listdir(folder)
    except OSError:
        return ()
    return tuple(sorted(int(name) for name in names if is_version(name) and os.path.isdir(folder / name)))


def selected(policy: Any, present: Iterable[int]) -> tuple[int, ...]:
    """What Triton would serve under this `version_policy`."""
    newest_first = sorted(present, reverse=True)
    if policy.HasField("specific"):
        newest_first = [version for version in newest_first if version in policy.specific.versions]
    elif not policy.HasField("all"):
        newest_first = newest_first[: policy.latest.num_versions if policy.HasField("latest") else 1]
    return tuple(reversed(newest_first))


def listed(versions: Iterable[int]) -> str:
    return ", ".join(map(str, versions))
