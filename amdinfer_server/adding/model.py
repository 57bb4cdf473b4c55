"""The steps of `amdinfer add`: find the file, copy it, write the config, try it, and publish the folder."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from amdinfer_client.admin import CONTROL_MODEL
from amdinfer_server.adding import hub, torchscript
from amdinfer_server.adding.config import config_text
from amdinfer_server.adding.draft import check_vacant, draft_folder
from amdinfer_server.adding.files import copy_files, is_torchscript, onnx_files
from amdinfer_server.bundled import blaming, bundled_worker
from amdinfer_server.errors import InvalidRequest, NotFound
from amdinfer_server.inputs import hints
from amdinfer_server.inputs.labels import class_count, read_labels
from amdinfer_server.progress import waiting
from amdinfer_server.repository.folders import CONFIG
from amdinfer_server.repository.names import check_name, is_valid_name, parameter_texts
from amdinfer_worker.config import contract_from, settings_from
from shm.tensors.contract import Contract

_WORKERS = {"amdinfer_onnxruntime": "OnnxWorker", "amdinfer_ptzendnn": "PyTorchWorker"}
_SERVING_ONLY = ("provider", "device", "zentorch")
"""Parameters that need what only the serving machine may have."""


@dataclass(frozen=True)
class Wishes:
    name: str | None = None
    replace: bool = False
    labels: Path | None = None
    pixels: str | None = None
    batch_size: int | None = None
    parameters: Mapping[str, str] = field(default_factory=dict)
    trial: bool = True
    inputs: Sequence[tuple[tuple[int, ...], str]] = ()
    """For TorchScript: the shape and the type of each."""
    hub_file: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class Added:
    folder: Path
    backend: str
    contract: Contract


def add_model(source: str, repository: Path, wishes: Wishes) -> Added:
    file = Path(os.path.expanduser(source))
    from_hub = not os.path.lexists(file) and hub.is_name(source)
    if not from_hub:
        _check_local(file, wishes)
    folder = repository / _name(wishes.name, source.partition("/")[2] if from_hub else _stem(file))
    check_vacant(folder, wishes.replace)
    parameters = parameter_texts(wishes.parameters)
    known_labels: Sequence[str] = ()
    if from_hub:
        download = hub.fetch(source, wishes.hub_file, wishes.revision)
        file, known_labels = download.file, download.labels
        wishes = replace(wishes, pixels=wishes.pixels or download.pixels)
    if wishes.pixels:
        parameters[hints.PIXELS] = wishes.pixels

    with blaming(source):
        config, files = _plan(file, wishes)
        config["parameters"] = {key: {"string_value": value} for key, value in parameters.items()}
        with draft_folder(folder, wishes.replace) as draft:
            copy_files(files, draft / "1")
            with waiting("trying the model"):
                contract = _try({"name": folder.name, **config}, draft / "1", wishes.trial)
            labels = _labels(contract, wishes.labels, known_labels)
            (draft / CONFIG).write_text(config_text(config, labels), encoding="utf-8")
    return Added(folder, config["backend"], contract)


def _check_local(file: Path, wishes: Wishes) -> None:
    if file.is_dir():
        inside = sorted(entry.name for entry in file.iterdir() if entry.suffix.lower() in hub.MODEL_SUFFIXES)
        raise InvalidRequest(f"{file} is a folder; name the model file in it ({', '.join(inside) or 'none'})")
    if not file.is_file():
        raise NotFound(f"there is no file {file}; name a model file, or OWNER/NAME on Hugging Face")
    if wishes.hub_file or wishes.revision:
        raise InvalidRequest(f"--file and --revision are for Hugging Face, and {file} is a file here")


def _stem(file: Path) -> str:
    """Exporters call every file model.onnx, so there the folder has the telling name."""
    folders = [part for part in file.absolute().parent.parts[1:] if not re.fullmatch(r"\d+|onnx|\.\.", part)]
    return folders[-1] if file.stem.lower() == "model" and folders else file.stem


def _name(chosen: str | None, natural: str) -> str:
    name = "-".join(natural.split()) if chosen is None else chosen
    if chosen is None and not is_valid_name(name):
        raise InvalidRequest(f"{natural!r} cannot be a model's name; give one in ASCII with --name")
    if check_name(name, "a model").lower() == CONTROL_MODEL:
        raise InvalidRequest(f"the name '{CONTROL_MODEL}' is the server's own")
    return name


def _plan(file: Path, wishes: Wishes) -> tuple[dict[str, Any], dict[str, Path]]:
    """The config, and the files by their names in the version folder."""
    batching = {"max_batch_size": wishes.batch_size} if wishes.batch_size else {}
    if is_torchscript(file):
        with waiting("finding the model's outputs"):
            tensors = torchscript.tensors(file, wishes.inputs, batched=bool(batching))
        return {"backend": "amdinfer_ptzendnn", **batching, **tensors}, {"model.pt": file}
    if wishes.inputs:
        raise InvalidRequest("an ONNX file lists its own inputs; leave --input out")
    # Named, the backend is ours also on a Triton that has NVIDIA's, which would copy every tensor.
    return {"backend": "amdinfer_onnxruntime", **batching}, onnx_files(file)


def _try(config: dict[str, Any], version: Path, opening: bool) -> Contract:
    worker = bundled_worker(config["backend"], _WORKERS[config["backend"]])
    settings = settings_from(config, version)
    portable = {key: value for key, value in settings.parameters.items() if key not in _SERVING_ONLY}
    settings = replace(settings, parameters={**portable, "zentorch": "false"})
    contract = contract_from(worker.declare(settings), settings)
    if opening:
        worker(settings).close()
    return contract


def _labels(contract: Contract, file: Path | None, known: Sequence[str]) -> Sequence[str]:
    counts = [count for tensor in contract.outputs if (count := class_count(tensor.dtype, tensor.dims))]
    if file:
        return read_labels(file, counts)
    return known if len(known) in counts else ()
