"""Copies our workers into a Triton backend folder."""

from __future__ import annotations

import shutil
from pathlib import Path

from amdinfer_server.errors import ServerError
from amdinfer_server.triton.stub_site import BACKEND_MARK

PREFIX = "amdinfer_"
# Triton sends a model to these names by its platform or its file. Where NVIDIA's backend is there, it stays.
_STAND_INS = {"onnxruntime": "onnxruntime", "pytorch": "ptzendnn", "tensorflow": "tfzendnn"}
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
    return any((backend_folder / mark).exists() for mark in (BACKEND_MARK, _MARK_OF_0_1))


def install_backends(directory: Path) -> list[str]:
    """Put each worker in `directory`, replacing our earlier copies and nothing else. Returns their names."""
    sources = {PREFIX + name: source_folder() / (PREFIX + name) for name in worker_names()}
    for theirs, worker in _STAND_INS.items():
        if not (directory / theirs).exists() or is_ours(directory / theirs):
            sources[theirs] = sources[PREFIX + worker]
    for name in sources:
        if (directory / name).exists() and not is_ours(directory / name):
            raise ServerError(f"{directory / name} exists and is not one of our backends; move it away")
    for name, source in sources.items():
        shutil.rmtree(directory / name, ignore_errors=True)
        (directory / name).mkdir(parents=True)
        (directory / name / BACKEND_MARK).touch()
        shutil.copyfile(source / "model.py", directory / name / "model.py")
    return sorted(sources)
