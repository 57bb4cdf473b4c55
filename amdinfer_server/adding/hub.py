"""Fetches a model's ONNX file from Hugging Face. Nothing else of the repository is run."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from amdinfer_server.bundled import blaming
from amdinfer_server.demo import weights
from amdinfer_server.downloads import asking_hub, hub_file
from amdinfer_server.errors import InvalidRequest, require_extra
from amdinfer_server.inputs.labels import labels_in_json
from amdinfer_worker.onnx_serving.model_reader import data_files

MODEL_SUFFIXES = (".onnx", ".pt", ".pth", ".ts", ".torchscript", ".pt2", ".py")
_USUAL_FILES = ("model.onnx", "onnx/model.onnx")


@dataclass(frozen=True)
class Download:
    file: Path
    labels: Sequence[str] = ()
    pixels: str | None = None


def is_name(source: str) -> bool:
    """A mistyped path that ends as a model file does is no name, and so is never sent anywhere."""
    has_the_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) is not None
    return has_the_form and not source.lower().endswith(MODEL_SUFFIXES)


def fetch(name: str, filename: str | None, revision: str | None) -> Download:
    require_extra("hub", f"there is no file {name} here, and asking Hugging Face", "huggingface_hub")
    if name.lower() == weights.HUB_NAME and not (filename or revision):
        # It has no ONNX file, but the demo builds one from its weights.
        return Download(weights.resnet50_onnx(), weights.resnet50_labels(), "imagenet")
    with asking_hub(name, name) as hub:
        listed = hub.list_repo_files(name, revision=revision)
    chosen = _choose(name, listed, filename)
    file = hub_file(name, chosen, revision)
    with blaming(name):
        data_names = data_files(file)
    for data in data_names:
        hub_file(name, posixpath.join(posixpath.dirname(chosen), data), revision)
    return Download(file, _labels(hub_file(name, "config.json", revision)) if "config.json" in listed else ())


def _choose(name: str, listed: Sequence[str], filename: str | None) -> str:
    models = [path for path in listed if path.lower().endswith(".onnx")]
    if not models:
        raise InvalidRequest(
            f"{name} has no ONNX file. Add a copy that has one, or export it "
            f"(optimum-cli export onnx --model {name} FOLDER) and add that file"
        )
    if filename is None:
        filename = next((path for path in _USUAL_FILES if path in models), None)
    if filename is None and len(models) == 1:
        return models[0]
    if filename is None or filename not in models:
        raise InvalidRequest(f"choose one of the ONNX files of {name} with --file: {', '.join(models)}")
    return filename


def _labels(config: Path) -> list[str]:
    try:
        return labels_in_json(config)
    except InvalidRequest:
        return []
