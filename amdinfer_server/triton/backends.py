"""Copies our workers into a Triton backend folder."""

from __future__ import annotations

import shutil
from pathlib import Path

from amdinfer_server.errors import ServerError

PREFIX = "amdinfer_"
_MARK = ".amdinfer-backend"
_MARK_OF_0_1 = "worker_kit"
_PACKAGE = Path(__file__).resolve().parent.parent


def source_folder() -> Path:
    shipped = _PACKAGE / "_backends"
    return shipped if shipped.is_dir() else _PACKAGE.parent / "backends"


def worker_names() -> list[str]:
    """The names that `workerLoad` takes."""
    return sorted(
        file.parent.name.removeprefix(PREFIX) for file in source_folder().glob(f"{PREFIX}*/model.py")
    )


def is_ours(backend_folder: Path) -> bool:
    return any((backend_folder / mark).exists() for mark in (_MARK, _MARK_OF_0_1))


def install_backends(directory: Path) -> list[str]:
    """Put each worker in `directory`, replacing our earlier copies and nothing else. Returns their names."""
    sources = {PREFIX + name: source_folder() / (PREFIX + name) for name in worker_names()}
    # Triton sends a bare model.onnx to this name.
    alias = directory / "onnxruntime"
    if PREFIX + alias.name in sources and (not alias.exists() or is_ours(alias)):
        sources[alias.name] = sources[PREFIX + alias.name]
    for name in sources:
        if (directory / name).exists() and not is_ours(directory / name):
            raise ServerError(f"{directory / name} exists and is not one of our backends; move it away")
    for name, source in sources.items():
        shutil.rmtree(directory / name, ignore_errors=True)
        (directory / name).mkdir(parents=True)
        (directory / name / _MARK).touch()
        shutil.copyfile(source / "model.py", directory / name / "model.py")
    return sorted(sources)
