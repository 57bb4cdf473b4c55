"""amdinfer's helper for finding test assets."""

from __future__ import annotations

import os
from pathlib import Path

from amdinfer_client import _errors
from amdinfer_client._compat.releases import follows_0_4

__all__ = ["getPathToAsset"]

_ROOT_VARIABLE = "AMDINFER_ROOT"
_INDEXES = ("external/artifacts/artifacts.txt", "tests/assets/artifacts.txt")
"""Where 0.3 and 0.4 keep it."""


def getPathToAsset(key: str) -> str:
    """The path for `key` among the `key:path` lines of the asset list under $AMDINFER_ROOT.

    With no such key, the first one that starts with `key` is taken.
    """
    root = os.environ.get(_ROOT_VARIABLE)
    if not root:
        raise _errors.EnvironmentNotSetError(f"set {_ROOT_VARIABLE} to the folder that holds {_INDEXES[0]}")
    indexes = [Path(root, name) for name in (reversed(_INDEXES) if follows_0_4() else _INDEXES)]
    index = next(filter(os.path.exists, indexes), indexes[0])
    assets = _read_index(index)
    name = key if key in assets else next((name for name in assets if name.startswith(key)), None)
    if name is None:
        raise _errors.InvalidArgumentError(f"{index} has no asset {key!r}")
    return os.path.join(root, assets[name])


def _read_index(index: Path) -> dict[str, str]:
    import webencodings

    try:
        content = index.read_bytes()
    except FileNotFoundError as error:
        raise _errors.FileNotFoundError(f"{index} does not exist; check {_ROOT_VARIABLE}") from error
    except OSError as error:
        raise _errors.FileReadError(f"cannot read {index}: {error.strerror}") from error
    try:
        text = webencodings.decode(content, "utf-8", errors="surrogateescape")[0]
    except UnicodeDecodeError as error:
        raise _errors.FileReadError(f"{index} is not text; save it as UTF-8") from error
    assets: dict[str, str] = {}
    for line in text.splitlines():
        name, colon, path = line.partition(":")
        if colon and not name.lstrip().startswith("#"):
            assets.setdefault(name.strip(), path.strip())
    return assets
