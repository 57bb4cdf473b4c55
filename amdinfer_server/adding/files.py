"""Recognises a model file by its content, and finds and copies the files that belong to it."""

from __future__ import annotations

import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path

from amdinfer_server.errors import InvalidRequest, NotFound, ServerError
from amdinfer_server.progress import progress
from amdinfer_worker.frameworks.torch_export import is_exported

_ONNX_NAME = "model.onnx"
_CHUNK = 8 << 20
_EXPORT = "save the model with torch.export.save, or export it with torch.onnx.export"


def is_torch(file: Path) -> bool:
    """TorchScript or a torch.export archive. Refuses a pickle, which would run code as it was read."""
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
    if "constants.pkl" not in names and not is_exported(file):
        what = "a checkpoint from torch.save" if "data.pkl" in names else "an archive"
        raise InvalidRequest(f"{file} is {what}, not a model; {_EXPORT}")
    return True


def onnx_files(file: Path) -> dict[str, Path]:
    """The model and its external data, by the names that they need in a version folder."""
    from amdinfer_worker.onnx_serving.model_reader import data_files

    # A link's data may lie beside the link, as in Hugging Face's cache, or beside its target.
    if file.is_symlink() and not all((file.parent / name).is_file() for name in data_files(file)):
        file = file.resolve()
    names = data_files(file)
    if missing := [file.parent / name for name in names if not (file.parent / name).is_file()]:
        raise NotFound(f"{file} keeps weights in '{missing[0]}', which is missing; copy it there too")
    if _ONNX_NAME in names:
        raise InvalidRequest(f"{file} keeps weights in {_ONNX_NAME!r}; save its data under another name")
    return {_ONNX_NAME: file, **{name: file.parent / name for name in names}}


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


def onnx_class_names(file: Path) -> list[str]:
    """Those that a classifier from scikit-learn or a boosted-tree library carries."""
    from amdinfer_worker.onnx_serving.model_reader import mentions

    if not mentions(file, b"classlabels_"):
        return []
    from amdinfer_worker.onnx_serving.exported_pipelines import class_labels

    return class_labels(file)
