"""Fetches a model from Hugging Face: its safetensors, to be exported, or else its ONNX file."""

from __future__ import annotations

import logging
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from amdinfer_server.adding.pretrained import fetching, source
from amdinfer_server.bundled import blaming
from amdinfer_server.demo import weights
from amdinfer_server.downloads import asking_hub, hub_file
from amdinfer_server.errors import InvalidRequest, NotFound, ServerError, require_extra
from amdinfer_server.inputs.labels import labels_in_json
from amdinfer_worker.onnx_serving.model_reader import data_files

MODEL_SUFFIXES = (".onnx", ".pt", ".pth", ".ts", ".torchscript", ".pt2", ".py")
_USUAL_FILES = ("model.onnx", "onnx/model.onnx")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    file: Path
    labels: Sequence[str] = ()
    pixels: str | None = None


def is_name(text: str) -> bool:
    """A mistyped path that ends as a model file does is no name, and so is never sent anywhere."""
    has_the_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII) is not None
    return has_the_form and not text.lower().endswith(MODEL_SUFFIXES)


def fetch(
    name: str, filename: str | None, revision: str | None, task: str | None, prefers_onnx: bool
) -> Download:
    require_extra("hub", f"there is no file {name} here, and asking Hugging Face", "huggingface_hub")
    if name.lower() == weights.HUB_NAME and not (filename or revision or task):
        # It has no ONNX file, but the demo builds one from its weights.
        return Download(weights.resnet50_onnx(), weights.resnet50_labels(), "imagenet")
    if task and filename:
        raise InvalidRequest("--file picks an ONNX file and --task exports the safetensors; give only one")
    try:
        with asking_hub(name, name) as hub:
            listed = hub.list_repo_files(name, revision=revision)
    except ServerError as error:
        if isinstance(error, NotFound) or filename or not (folder := _downloaded(name, revision)):
            raise
        log.warning("Hugging Face cannot be reached, so this is the copy of %s from earlier", name)
        return Download(fetching.from_folder(name, folder, task))
    models = [path for path in listed if path.lower().endswith(".onnx")]
    if task or not (models or filename):
        return Download(fetching.from_hub(name, listed, revision, task))
    if not (filename or prefers_onnx) and {*source.WEIGHTS} & {*listed}:
        try:
            return Download(fetching.from_hub(name, listed, revision, None))
        except ServerError as error:
            log.warning("adding its ONNX file, which takes only raw tensors, since %s", error)
    chosen = _choose(name, models, filename)
    file = hub_file(name, chosen, revision)
    with blaming(name):
        data_names = data_files(file)
    for data in data_names:
        hub_file(name, posixpath.join(posixpath.dirname(chosen), data), revision)
    return Download(file, _labels(hub_file(name, "config.json", revision)) if "config.json" in listed else ())


def _downloaded(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(name, file, revision=revision) for file in source.WEIGHTS)
    return next((Path(file).parent for file in found if isinstance(file, str)), None)


def _choose(name: str, models: Sequence[str], filename: str | None) -> str:
    if not models:
        raise InvalidRequest(f"{name} has no ONNX file; leave --file out to export its safetensors")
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
