"""Reads an ONNX file's declared tensors, once it is clear that the file stays within its own folder."""

from __future__ import annotations

from pathlib import Path

from amdinfer_worker import WorkerError
from model_runtime import ModelFileError
from model_runtime._core.onnx_file import read_declared
from model_runtime.popef import Model


def read_model(path: Path) -> Model:
    """A link's external data may lie beside the link or beside its target."""
    try:
        data_files(path)
        return Model(path)
    except ModelFileError as error:
        if path.is_symlink():
            return read_model(path.resolve())
        raise WorkerError(str(error)) from None


def data_files(path: Path) -> list[str]:
    """The names of the files that hold a model's external data, relative to its folder."""
    try:
        names = sorted(read_declared(path).data_files)
    except ModelFileError as error:
        raise WorkerError(str(error)) from None
    # Older releases of ONNX Runtime read whatever file a model names.
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise WorkerError(
                f"{path.name} keeps weights outside its folder, in {name!r}; save them beside it"
            )
    return names
