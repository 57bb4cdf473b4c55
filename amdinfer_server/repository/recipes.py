"""How an endpoint is made: from a worker's name, or from a model folder in either config dialect."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from amdinfer_server.errors import InvalidRequest, NotFound
from amdinfer_server.repository import dialect
from amdinfer_server.repository.configs import amdinfer_config, check_triton_config, parse_triton, read_config
from amdinfer_server.repository.folders import config_file, fingerprint_of, versions
from amdinfer_server.repository.names import check_name, parameter_texts
from amdinfer_server.triton.backends import PREFIX, worker_names

_AKS_WORKERS = ("aks", "aksdetect", "aksdetectstream")


@dataclass(frozen=True)
class Recipe:
    """Equal recipes share an endpoint. With no folder and no worker, Triton finds the model remotely."""

    family: str
    """The name that its first endpoint gets."""
    folder: Path | None = None
    worker: str | None = None
    """Set when we write the whole config: for a worker's load, and for amdinfer's dialect."""
    parameters: Mapping[str, str] = field(default_factory=dict)
    text: str = field(default="", compare=False)
    """The folder's own config, in Triton's dialect."""
    is_tidy: bool = field(default=True, compare=False)
    """Whether Triton can read that config as it is saved."""
    fingerprint: int = field(default=0, compare=False)

    def config_text(self, name: str, instances: int) -> str | None:
        """The config of the endpoint `name`, or None if the folder serves as it is."""
        if not (self.worker or self.parameters or instances > 1 or name != self.family):
            return None if self.is_tidy else self.text
        config = parse_triton(self.text)
        config.name = name
        for key, value in self.parameters.items():
            config.parameters[key].string_value = value
        if self.worker:
            config.backend = PREFIX + self.worker
            config.instance_group.add(count=instances, **_placement(self.parameters))
        elif instances > 1:
            group = config.instance_group[0] if config.instance_group else config.instance_group.add()
            group.count = (group.count or self._default_count(config)) + instances - 1
        return str(text_format.MessageToString(config))

    def steps(self) -> list[str]:
        """The models that an ensemble is made of."""
        if "ensemble_scheduling" not in self.text:
            return []
        return [step.model_name for step in parse_triton(self.text).ensemble_scheduling.step]

    def serves(self, other: Recipe) -> bool:
        """Whether an endpoint of this recipe is what `other` asks for."""
        if self == other:
            return True
        # A repository's `echo` with nothing but the backend's name is the plain echo worker.
        if other.folder or other.parameters or self.parameters or self.family != other.worker:
            return False
        config = parse_triton(self.text)
        if config.backend != PREFIX + self.family or config.parameters or self.folder is None:
            return False
        return not any(any(version.glob("[!.]*")) for version in versions(self.folder))

    def _default_count(self, config: Any) -> int:
        """Triton gives a model two instances if it runs on ONNX Runtime, and otherwise one."""
        files = (version / "model.onnx" for version in versions(self.folder)) if self.folder else ()
        is_onnx = config.backend == "onnxruntime" if config.backend else any(map(Path.exists, files))
        return 2 if is_onnx else 1


def worker_recipe(worker: object, parameters: Mapping[str, object]) -> Recipe:
    name = _known_worker(worker)
    return Recipe(name, worker=name, parameters=parameter_texts(parameters))


def folder_recipe(folder: Path, parameters: Mapping[str, object]) -> Recipe:
    """`parameters` are the caller's, which beat the config's."""
    name = check_name(folder.name, "a model")
    texts = parameter_texts(parameters)
    file, fingerprint = config_file(folder), hash(fingerprint_of(folder))
    try:
        text, is_tidy = read_config(file) if file else ("", True)
        if (theirs := amdinfer_config(text, folder)) is not None:
            texts = parameter_texts(dialect.load_parameters(theirs)) | texts
            texts.pop("share", None)
            return Recipe(
                name.lower(), folder, _known_worker(texts.pop("worker")), texts, fingerprint=fingerprint
            )
        check_triton_config(parse_triton(text), folder, texts)
    except InvalidRequest as error:
        raise type(error)(f"{file or folder}: {error}") from None
    return Recipe(name, folder, None, texts, text, is_tidy, fingerprint)


def _placement(parameters: Mapping[str, str]) -> dict[str, Any]:
    """A worker runs on the CPU unless its load says `device=cuda` or `device=cuda:N`."""
    device = parameters.get("device", "").strip().lower()
    if not device.startswith(("cuda", "gpu")):  # Other values are the worker's own, such as an FPGA's number.
        return {"kind": "KIND_CPU"}
    if not (gpu := re.fullmatch(r"(?:cuda|gpu)(?::([0-9]{1,3}))?", device)):
        raise InvalidRequest(f"the parameter 'device' names a GPU as cuda or cuda:N, not {device!r}")
    return {"kind": "KIND_GPU", "gpus": [int(gpu[1] or 0)]}


def _known_worker(worker: object) -> str:
    name = check_name(worker, "a worker").lower()
    if name in _AKS_WORKERS:
        raise NotFound(
            f"the worker '{name}' runs AKS graphs, which cannot run here; "
            "export the model to ONNX and load it with xmodel or onnxruntime"
        )
    if name not in (known := worker_names()):
        raise NotFound(f"there is no worker '{name}'; the workers are {', '.join(known)}")
    return name
