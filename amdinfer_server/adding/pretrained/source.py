"""Decides, from a model's JSON files alone, whether it can be exported and for which task."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from amdinfer_server.errors import InvalidRequest, require_extra
from amdinfer_server.inputs.json_text import parse_json, read_limited
from amdinfer_worker.pretrained.recipe import EMBEDDING, IMAGE_CLASSES, RERANKING, TASKS, TEXT_CLASSES

DESCRIPTIONS = ("config.json", "modules.json", "config_sentence_transformers.json")
WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_VOCABULARIES = (".model", "vocab.txt", "merges.txt", "bpe.codes")


@dataclass(frozen=True)
class Kind:
    task: str
    is_timm: bool = False

    def require_libraries(self, name: str) -> None:
        modules = ["torch", "onnxscript", "transformers"]
        if self.is_timm:
            require_extra("timm", f"exporting {name}", *modules, "timm", "PIL")
            return
        modules += {IMAGE_CLASSES: ["PIL"], TEXT_CLASSES: []}.get(self.task, ["sentence_transformers"])
        require_extra("huggingface", f"exporting {name}", *modules)


def is_model_folder(path: Path) -> bool:
    """A worker may keep such files too. But a model's own code may be named model.py, and must not run."""
    has_weights = any(os.path.lexists(path / name) for name in WEIGHTS + _PICKLES)
    if not (has_weights and os.path.isfile(path / "config.json")):
        return False
    return not any(code.is_file() and b"TritonPythonModel" in code.read_bytes() for code in path.glob("*.py"))


def listed_in(folder: Path) -> Iterator[str]:
    return (
        str(file.relative_to(folder)) for file in (*folder.glob("*"), *folder.glob("*/*")) if file.is_file()
    )


def needed(listed: Iterable[str]) -> list[str]:
    """The only files that the libraries get to see: so no code and no pickle, whatever a config names."""

    def is_needed(path: PurePosixPath) -> bool:
        # sentence-transformers numbers its modules' folders. The others hold exports and checkpoints.
        if len(path.parts) > 1 and not (len(path.parts) == 2 and path.parts[0][:1].isdecimal()):
            return False
        if path.name.startswith(("adapter_", ".")):
            return False
        is_weights = path.name.startswith("model") and path.suffix == ".safetensors"
        return is_weights or path.name.endswith((".json", *_VOCABULARIES))

    return sorted(name for name in listed if is_needed(PurePosixPath(name)))


def check_has_weights(name: str, listed: Iterable[str]) -> None:
    if not {*WEIGHTS} & {*listed}:
        raise InvalidRequest(
            f"{name} has no model.safetensors. Weights in a pickle, such as pytorch_model.bin, are never "
            "loaded: if you trust them, load the model yourself and add what save_pretrained writes"
        )


def kind_of(name: str, folder: Path, task: str | None) -> Kind:
    config, modules, library = (_json(folder / file) for file in DESCRIPTIONS)
    if not isinstance(config, dict) or not isinstance(modules, list | None):
        raise InvalidRequest(f"{name} has no config.json of transformers or timm, or a damaged modules.json")
    for module in modules or ():
        kind = module.get("type") if isinstance(module, dict) else module
        if not str(kind).startswith("sentence_transformers."):
            raise needs_own_code(name, f"modules.json names {kind!r}")
        if not isinstance(module, dict) or "/" in (path := str(module.get("path", ""))) or path == "..":
            raise InvalidRequest(f"{name}: each entry of modules.json must name a folder beside that file")
    if "pretrained_cfg" in config:
        if task not in (None, IMAGE_CLASSES):
            raise InvalidRequest(f"{name} is a timm model, which can only be served for {IMAGE_CLASSES}")
        return Kind(IMAGE_CLASSES, is_timm=True)
    architecture = str(config.get("architectures") or "a model that names no architecture").strip("[']")
    found = []
    if "ForImageClassification" in architecture:
        found = [IMAGE_CLASSES]
    elif architecture.endswith("ForSequenceClassification"):
        labels = config.get("id2label")
        has_one_score = (len(labels) if isinstance(labels, dict) else config.get("num_labels")) == 1
        found = [RERANKING, TEXT_CLASSES] if has_one_score else [TEXT_CLASSES]
    if modules and (library if isinstance(library, dict) else {}).get("model_type") in (
        None,
        "SentenceTransformer",
    ):
        found.insert(0, EMBEDDING)
    if task is None and not found:
        raise InvalidRequest(
            f"{name} is {architecture}, and only these tasks are exported: {', '.join(TASKS)}. For the "
            "mean of a text encoder's tokens, use `amdinfer add --task embedding`; else export it yourself"
        )
    if task not in (None, EMBEDDING, *found):
        raise InvalidRequest(f"{name} is {architecture}, which has no weights for {task}; leave --task out")
    return Kind(task or found[0])


def needs_own_code(name: str, evidence: str) -> InvalidRequest:
    return InvalidRequest(
        f"{name} needs code of its own ({evidence}), which is never run; "
        "if you trust it, export the model to ONNX yourself and add that file"
    )


def _json(file: Path) -> Any:
    return parse_json(read_limited(file), str(file)) if file.is_file() else None
