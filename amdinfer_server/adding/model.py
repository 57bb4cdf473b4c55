"""The steps of `amdinfer add`: find the file, copy it, write the config, try it, and publish the folder."""

from __future__ import annotations

import logging
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from amdinfer_client.admin import CONTROL_MODEL
from amdinfer_server.adding import hub, python_worker, torchscript
from amdinfer_server.adding.config import config_text, with_notes
from amdinfer_server.adding.draft import draft_folder, model_at
from amdinfer_server.adding.existing import HUGGING_FACE, ONNX, PYTHON, TORCH, Existing
from amdinfer_server.adding.files import copy_files, is_torch, onnx_class_names, onnx_files
from amdinfer_server.adding.pretrained import fetching
from amdinfer_server.adding.pretrained.exports import worker_files
from amdinfer_server.adding.pretrained.source import is_model_folder
from amdinfer_server.bundled import blaming, bundled_worker
from amdinfer_server.errors import InvalidRequest, NotFound, require_extra
from amdinfer_server.inputs import hints
from amdinfer_server.inputs.labels import class_count, read_labels
from amdinfer_server.progress import waiting
from amdinfer_server.repository.folders import CONFIG
from amdinfer_server.repository.names import check_name, is_valid_name, parameter_texts
from amdinfer_worker.config import contract_from, settings_from
from amdinfer_worker.frameworks.torch_export import is_exported
from amdinfer_worker.pretrained.recipe import Recipe
from shm.tensors.contract import Contract

log = logging.getLogger(__name__)

_WORKERS = {ONNX: "OnnxWorker", TORCH: "PyTorchWorker", HUGGING_FACE: "HuggingFaceWorker"}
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
    task: str | None = None


@dataclass(frozen=True)
class Added:
    folder: Path
    backend: str
    contract: Contract
    version: int = 1
    is_served: bool = True
    """Whether the config's `version_policy` picks this version."""


def add_model(source: str, repository: Path, wishes: Wishes) -> Added:
    file = Path(os.path.expanduser(source))
    from_hub = not os.path.lexists(file) and hub.is_name(source)
    if not from_hub:
        _check_local(file, wishes)
    folder = repository / _name(wishes.name, source.partition("/")[2] if from_hub else _stem(file))
    model = model_at(folder)  # Refuses before a download.
    wishes = replace(wishes, parameters=parameter_texts(wishes.parameters))
    known_labels: Sequence[str] = ()
    if from_hub:
        has_onnx_versions = model and not wishes.replace and Existing(model).backend() != HUGGING_FACE
        prefers_onnx = bool(has_onnx_versions or wishes.pixels)
        download = hub.fetch(source, wishes.hub_file, wishes.revision, wishes.task, prefers_onnx)
        file, known_labels = download.file, download.labels
        wishes = replace(wishes, pixels=wishes.pixels or download.pixels)
    elif is_model_folder(file):
        file = fetching.from_folder(source, file, wishes.task)
    with blaming(source):
        backend, files = _kind_and_files(file, repository, wishes)
        if backend == HUGGING_FACE:
            known_labels = Recipe.read(file).labels
        known_labels = known_labels or (onnx_class_names(file) if backend == ONNX else ())
        # The version's number is settled under the repository's lock.
        with draft_folder(folder, wishes.replace) as draft:
            if not wishes.replace and (model := model_at(folder)):
                return _add_version(draft, Existing(model), backend, files, wishes, known_labels)
            config = _new_config(backend, file, wishes)
            copy_files(files, draft / "1")
            contract = _try(backend, {"name": folder.name, **config}, draft / "1", wishes.trial)
            notes = _notes(contract, wishes, known_labels)
            (draft / CONFIG).write_text(with_notes(config_text(config), notes), encoding="utf-8")
    return Added(folder, backend, contract)


def _add_version(
    draft: Path,
    model: Existing,
    backend: str,
    files: Mapping[str, Path],
    wishes: Wishes,
    known_labels: Sequence[str],
) -> Added:
    model.check_takes(backend, wishes.batch_size, wishes.parameters)
    version, config = model.next_version, {**model.config, "name": model.folder.name}
    folder = draft / str(version)
    if wishes.inputs and not torchscript.lists(config, wishes.inputs):
        raise model.conflict("--input")
    copy_files(model.placed(files), folder)
    contract = _try(backend, config, folder, wishes.trial)
    # Written out even if it is inherited, when a deleted version of this number has left a note behind.
    notes = {key: hints.hint(config, key, version - 1) for key in (hints.PIXELS, hints.CLASS_NAMES)}
    notes |= _notes(contract, wishes, known_labels)
    if (count := len(notes[hints.CLASS_NAMES].splitlines())) and count not in _class_counts(contract):
        log.warning("the %d labels of the version before do not fit this one; give it --labels", count)
        notes[hints.CLASS_NAMES] = ""
    changed = {
        f"{key}.{version}": note
        for key, note in notes.items()
        if note.strip() != hints.hint(config, key, version)
    }
    if changed:
        (draft / model.file.name).write_text(with_notes(model.text, changed), encoding="utf-8")
        if model.file.exists():
            shutil.copymode(model.file, draft / model.file.name)
    return Added(model.folder, config.get("backend", backend), contract, version, model.serves_next)


def _check_local(file: Path, wishes: Wishes) -> None:
    if file.is_dir() and not (python_worker.is_worker(file) or is_model_folder(file)):
        inside = sorted(entry.name for entry in file.iterdir() if entry.suffix.lower() in hub.MODEL_SUFFIXES)
        raise InvalidRequest(f"{file} is a folder; name the model file in it ({', '.join(inside) or 'none'})")
    if not (file.is_file() or file.is_dir()):
        raise NotFound(f"there is no file {file}; name a model file, or OWNER/NAME on Hugging Face")
    if wishes.hub_file or wishes.revision:
        raise InvalidRequest(f"--file and --revision are for Hugging Face, and {file} is a file here")
    if wishes.task and not is_model_folder(file):
        raise InvalidRequest(f"--task is for a Hugging Face name or folder, and {file} is neither")


def _stem(file: Path) -> str:
    """Exporters call every file model.onnx, so there the folder has the telling name."""
    file = Path(os.path.abspath(file))
    folders = [part for part in file.parent.parts[1:] if not re.fullmatch(r"\d+|onnx", part)]
    stem = file.name if file.is_dir() else file.stem
    return (
        folders[-1] if (stem.lower() == "model" or (file.is_dir() and stem.isdecimal())) and folders else stem
    )


def _name(chosen: str | None, natural: str) -> str:
    name = "-".join(natural.split()) if chosen is None else chosen
    if chosen is None and not is_valid_name(name):
        raise InvalidRequest(f"{natural!r} cannot be a model's name; give one in ASCII with --name")
    if check_name(name, "a model").lower() == CONTROL_MODEL:
        raise InvalidRequest(f"the name '{CONTROL_MODEL}' is the server's own")
    return name


def _kind_and_files(file: Path, repository: Path, wishes: Wishes) -> tuple[str, dict[str, Path]]:
    """The backend, and the files by their names in the version folder."""
    is_worker = python_worker.is_worker(file)
    is_pytorch = not (is_worker or file.is_dir()) and is_torch(file)
    if is_pytorch and not is_exported(file):
        return TORCH, {"model.pt": file}
    if wishes.inputs:
        raise InvalidRequest("only TorchScript needs to be told its inputs; leave --input out")
    if file.is_dir() and not is_worker:
        if wishes.pixels:
            raise InvalidRequest("the model's own processor prepares its inputs; leave --pixels out")
        return HUGGING_FACE, worker_files(file)
    if is_pytorch:
        require_extra("torch", "a PyTorch model", "torch")
        return TORCH, {"model.pt2": file}
    # Named, the ONNX backend is ours also on a Triton that has NVIDIA's, which would copy every tensor.
    return (PYTHON, python_worker.worker_files(file, repository)) if is_worker else (ONNX, onnx_files(file))


def _new_config(backend: str, file: Path, wishes: Wishes) -> dict[str, Any]:
    config: dict[str, Any] = {"backend": backend}
    if wishes.batch_size:
        config["max_batch_size"] = wishes.batch_size
    if backend == TORCH and not is_exported(file):
        with waiting("finding the model's outputs"):
            config |= torchscript.tensors(file, wishes.inputs, batched=bool(wishes.batch_size))
    return {**config, "parameters": {key: {"string_value": text} for key, text in wishes.parameters.items()}}


def _try(backend: str, config: dict[str, Any], version: Path, opening: bool) -> Contract:
    with waiting("trying the model"):
        if backend == PYTHON:
            return python_worker.try_worker(config, version, opening)
        worker_class = bundled_worker(backend, _WORKERS[backend])
        settings = settings_from(config, version)
        portable = {key: value for key, value in settings.parameters.items() if key not in _SERVING_ONLY}
        settings = replace(settings, parameters={**portable, "zentorch": "false"})
        contract = contract_from(worker_class.declare(settings), settings)
        if opening:
            with closing(worker_class(settings)) as worker:
                if backend == TORCH and version.name != "1" and settings.inputs:
                    torchscript.check_runs(worker, contract)
        return contract


def _notes(contract: Contract, wishes: Wishes, known_labels: Sequence[str]) -> dict[str, str]:
    notes = {hints.PIXELS: wishes.pixels} if wishes.pixels else {}
    counts = _class_counts(contract)
    labels = read_labels(wishes.labels, counts) if wishes.labels else known_labels
    if len(labels) in counts:
        notes[hints.CLASS_NAMES] = "".join(" ".join(label.split()) + "\n" for label in labels)
    return notes


def _class_counts(contract: Contract) -> list[int]:
    return [count for tensor in contract.outputs if (count := class_count(tensor.dtype, tensor.dims))]
