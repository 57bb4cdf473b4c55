"""Recognises a model file by its content, and finds and copies the files that belong to it."""

from __future__ import annotations

import mmap
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from amdinfer_server.errors import InvalidRequest, NotFound, ServerError
from amdinfer_server.progress import progress

_ONNX_NAME = "model.onnx"
_CHUNK = 8 << 20
_EXPORT = (
    "export the model with torch.onnx.export, or save it with torch.jit.trace(model, example).save(path)"
)


def is_torchscript(file: Path) -> bool:
    """Refuses a pickle, which would run its own code as it was read."""
    with file.open("rb") as stream:
        head = stream.read(4)
    if head[:1] == b"\x80":
        raise InvalidRequest(f"{file} is a Python pickle, which is never loaded; {_EXPORT}")
    if head != b"PK\3\4":
        return False
    try:
        with zipfile.ZipFile(file) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        raise InvalidRequest(f"{file} is cut short or damaged; copy it again") from None
    if "constants.pkl" not in names:
        what = "a checkpoint from torch.save" if "data.pkl" in names else "an archive"
        raise InvalidRequest(f"{file} is {what}, not TorchScript or ONNX; {_EXPORT}")
    return True


def onnx_files(file: Path) -> dict[str, Path]:
    """The model and its external data, by the names that they need in a version folder."""
    from model_runtime import ModelFileError
    from model_runtime.popef import Model

    files = {_ONNX_NAME: file}
    # A link's data may lie beside the link, as in Hugging Face's cache, or beside its target.
    folders = [file.parent, file.resolve().parent]
    for name in data_names(file):
        if (found := next((f / name for f in folders if (f / name).is_file()), None)) is None:
            raise NotFound(
                f"{file} keeps weights in {file.parent / name}, which is missing; copy it there too"
            )
        files[name] = found
    if len(files) == 1:
        try:
            Model(file)  # Says at once what is wrong with a file of another kind, and by its own name.
        except ModelFileError as error:
            raise InvalidRequest(str(error)) from None
    return files


def data_names(file: Path) -> list[str]:
    """The external data files that an ONNX file names, relative to its folder."""
    if not _mentions(file, b"location"):  # Spares most models a parse that holds their weights twice.
        return []
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
    except DecodeError:
        return []
    names = {
        os.path.normpath(entry.value)
        for tensor in _tensors(model)
        if tensor.data_location == onnx.TensorProto.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    }
    for name in names:
        if name in (_ONNX_NAME, ".") or os.path.isabs(name) or ".." in PurePosixPath(name).parts:
            raise InvalidRequest(
                f"{file} keeps weights in {name!r}; save it again with its data in its own folder, "
                f"under a name other than {_ONNX_NAME}"
            )
    return sorted(names)


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    total = sum(file.stat().st_size for file in files.values())
    if total > (free := shutil.disk_usage(folder.parent).free):
        raise ServerError(f"the model needs {total:,} bytes and the repository's disk has {free:,} free")
    with progress("copying", total=total, unit="B", unit_scale=True) as bar:
        for name, file in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with file.open("rb") as source, (folder / name).open("wb") as copy:
                while chunk := source.read(_CHUNK):
                    bar.update(copy.write(chunk))


def _mentions(file: Path, word: bytes) -> bool:
    if not file.stat().st_size:
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(word) >= 0


def _tensors(message: Any) -> Iterator[Any]:
    """All of them: also those in attributes, subgraphs and functions."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for descriptor, value in message.ListFields():
        if descriptor.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(child)
