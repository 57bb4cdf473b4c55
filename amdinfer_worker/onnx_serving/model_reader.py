"""Reads an ONNX file's declared tensors, once it is clear that the file stays within its own folder."""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from amdinfer_worker import WorkerError
from model_runtime import ModelFileError
from model_runtime.popef import Model


def read_model(path: Path) -> Model:
    """A link's external data may lie beside the link or beside its target."""
    try:
        model = Model(path)
    except ModelFileError as error:
        if path.is_symlink():
            return read_model(path.resolve())
        raise WorkerError(str(error)) from None
    # Older releases of ONNX Runtime read whatever file a model names.
    for name in data_files(path):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise WorkerError(
                f"{path.name} keeps weights outside its folder, in {name!r}; save them beside it"
            )
    return model


def data_files(path: Path) -> set[str]:
    """The names of the files that hold a model's external data."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(b"location") < 0:
            return set()
    import onnx

    return set(_locations(onnx.load(path, format="protobuf", load_external_data=False)))


def _locations(message: Any) -> Iterator[str]:
    """Tensors lie at any depth: in constants, subgraphs and functions as well as among the weights."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(child)
