"""What every library's loader gives the exporter."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from amdinfer_server.adding.pretrained.source import needs_own_code
from amdinfer_server.errors import InvalidRequest
from amdinfer_worker.pretrained.recipe import ImageSteps, TextSteps

LOADING = {"use_safetensors": True, "dtype": torch.float32, "attn_implementation": "eager"}


@dataclass(frozen=True)
class Network:
    module: Any
    forward: Callable[[dict[str, Any]], tuple[Any, Any]]
    """From the tensors by name to the network's own output and the answer."""
    reference: Callable[..., Any]
    """The library's own answers, from a list for each of the worker's inputs."""
    labels: list[str] = field(default_factory=list)
    tokenizer: Any = None
    text: TextSteps | None = None
    image: ImageSteps | None = None


def transformers_model(name: str, folder: Path, auto_class: str) -> Any:
    """With all its weights: the library would make up those that the file lacks."""
    import transformers

    model, report = getattr(transformers, auto_class).from_pretrained(
        folder, trust_remote_code=False, output_loading_info=True, **LOADING
    )
    # A bare encoder's pooler is often left out, and no answer depends on it.
    missing = [key for key in report["missing_keys"] if auto_class != "AutoModel" or "pooler" not in key]
    if missing:
        raise InvalidRequest(f"{name} lacks {len(missing)} of its network's weights, such as {min(missing)}")
    return model.eval()


def check_needs_no_code(name: str, config: Mapping[str, Any]) -> None:
    """The library might fall back on a class of its own, which only looks alike."""
    import transformers

    is_native = all(hasattr(transformers, each) for each in config.get("architectures") or ["?"])
    if config.get("auto_map") and not is_native:
        raise needs_own_code(name, "config.json has an auto_map")


def class_scores(config: Any, logits: Any) -> Any:
    """As the library's pipeline has them."""
    if config.problem_type == "regression":
        return logits.clone()
    is_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return logits.sigmoid() if is_independent else logits.softmax(-1)


def class_labels(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in range(config.num_labels)]
