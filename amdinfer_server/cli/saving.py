"""Writes the files that a command was asked for, whole or not at all."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from amdinfer_server.errors import InvalidRequest


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    """`path` changes only if the block ends well. Opened before the work, it shows a bad path early."""
    draft = path.with_name(f".amdinfer-{os.getpid()}.partial")
    if path.is_dir():
        raise InvalidRequest(f"{path} is a folder; name a file")
    try:
        stream = draft.open("wb")
    except OSError as error:
        raise InvalidRequest(f"cannot write {path}: {error.strerror}") from None
    try:
        with stream:
            yield stream
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def array_file(path: Path | None) -> Iterator[Callable[[Mapping[str, np.ndarray]], None]]:
    """Yields a function that adds arrays to a .npz file, or writes the one array of a .npy file."""
    if path is None:
        yield lambda arrays: None
        return
    with whole_file(path) as stream, contextlib.ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(stream, "w")) if path.suffix.lower() == ".npz" else None

        def save(arrays: Mapping[str, np.ndarray]) -> None:
            for name, array in arrays.items():
                member = archive.open(f"{name}.npy", "w", force_zip64=True) if archive else None
                with member or contextlib.nullcontext(stream) as file:
                    np.save(file, _storable(name, array), allow_pickle=False)

        yield save


def in_numpy_type(array: np.ndarray) -> np.ndarray:
    """NumPy's files and formatting know no bfloat16, and float32 holds it exactly."""
    return array.astype(np.float32) if array.dtype.kind == "V" else array


def _storable(name: str, array: np.ndarray) -> np.ndarray:
    if not array.dtype.hasobject:
        return in_numpy_type(array)
    if any(item.endswith(b"\0") for item in array.flat):
        raise InvalidRequest(
            f"a value of '{name}' ends in a zero byte, which a NumPy file would lose; use --json, without -o"
        )
    return array.astype(bytes)
