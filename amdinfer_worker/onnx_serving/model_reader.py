"""Reads an ONNX file's declared tensors, once it is clear that the file stays within its own folder."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Sequence
from pathlib import Path

from amdinfer_worker import Tensor, WorkerError
from model_runtime import ModelFileError
from model_runtime._core.onnx_file import NotATensorError, read_data_files
from model_runtime.popef import Model


def read_model(path: Path, wanted: Sequence[Tensor] = ()) -> Model:
    """`wanted` are the outputs that a config lists; any that it leaves out need not be tensors."""
    try:
        data_files(path)
        with contextlib.suppress(NotATensorError):
            model = Model(path)
            if not (
                any(spec.dtype.hasobject for spec in model.inputs) and mentions(path, b"StringNormalizer")
            ):
                return model
        from amdinfer_worker.onnx_serving.exported_pipelines import servable

        return Model(servable(path, [tensor.name for tensor in wanted]))
    except ModelFileError as error:
        if path.is_symlink():  # Its external data may lie beside the link or beside its target.
            return read_model(path.resolve(), wanted)
        advice = ", or list the other outputs in the config" if isinstance(error, NotATensorError) else ""
        raise WorkerError(f"{error}{advice}") from None


def data_files(path: Path) -> list[str]:
    """The names of the files that hold a model's external data, relative to its folder."""
    try:
        names = sorted(read_data_files(path))
    except ModelFileError as error:
        raise WorkerError(str(error)) from None
    # Older releases of ONNX Runtime read whatever file a model names.
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise WorkerError(
                f"{path.name} keeps weights outside its folder, in {name!r}; save them beside it"
            )
    return names


def mentions(path: Path, word: bytes) -> bool:
    """Spares most models a parse that holds their weights twice."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(word) >= 0
