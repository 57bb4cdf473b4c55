"""Copies of the files that a worker's load names by their path, outside any model folder."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from amdinfer_server.repository.copies import room_in
from amdinfer_worker import BadInput, WorkerError, allowed_path

_FILE_PARAMETERS = ("model", "labels")
_Stamps = dict[Path, tuple[int, int]]


class NamedFiles:
    """Make it after the worker has loaded them, so that only a sound model is parsed in this process."""

    def __init__(self, root: Path, parameters: Mapping[str, str], allowed: list[Path], limit: int) -> None:
        self.uncopied: list[Path] = []
        self.parameters: dict[str, str] = {}
        """Those that must name a copy, because the original has changed."""
        self._copies: dict[str, tuple[Path, _Stamps]] = {}
        for key in _FILE_PARAMETERS:
            path = Path(os.path.expandvars(parameters.get(key, "")))
            if not (path.is_absolute() and path.name not in ("", "..")):
                continue
            try:
                self._copy(key, path, _stamps(list(_files_meant(path, allowed))), root / key, limit)
            except OSError:
                self.uncopied.append(path)

    def leave_if_edited(self) -> bool:
        edited = [key for key, (_, stamps) in self._copies.items() if _stamps(list(stamps)) != stamps]
        for key in edited:
            self.parameters[key] = str(self._copies.pop(key)[0])
        return bool(edited)

    def _copy(self, key: str, path: Path, stamps: _Stamps, target: Path, limit: int) -> None:
        target.mkdir(parents=True)
        if sum(size for size, _ in stamps.values()) > room_in(target, limit):
            self.uncopied.append(path)
            return
        for file in stamps:
            copy = target / file.relative_to(path.parent)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        self._copies[key] = target / path.name, stamps


def _files_meant(path: Path, allowed: list[Path]) -> Iterator[Path]:
    """A worker may add a suffix, take the ONNX file beside a compiled one, or read a whole folder."""
    meant = [path, path.with_suffix(".onnx")] if path.suffix in (".mxr", ".xmodel") else [path]
    if not path.suffix:
        meant += path.parent.glob(f"{glob.escape(path.name)}.*")
    if path.name == "saved_model.pb":
        meant += [path.with_name("variables"), path.with_name("assets")]
    # Requests may name the copies, so these must be files that they could name already.
    for item in filter(lambda item: _is_allowed(item, allowed), meant):
        for file in item.rglob("*") if item.is_dir() else (item, *_external_data(item)):
            if file.is_file() and _is_allowed(file, allowed):
                yield file


def _external_data(file: Path) -> list[Path]:
    if file.suffix.lower() != ".onnx":
        return []
    from amdinfer_worker.onnx_serving.model_reader import data_files

    try:
        return [file.parent / name for name in data_files(file)]
    except WorkerError:
        return []


def _is_allowed(path: Path, allowed: list[Path]) -> bool:
    try:
        return os.path.exists(allowed_path(path, allowed))
    except BadInput:
        return False


def _stamps(files: list[Path]) -> _Stamps:
    stamps = {}
    for file in files:
        with contextlib.suppress(OSError):
            status = file.stat()
            stamps[file] = status.st_size, status.st_ctime_ns
    return stamps
