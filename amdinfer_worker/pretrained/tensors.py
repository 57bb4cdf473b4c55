"""The tensors of each task. A request has either text or files, or else the network's raw inputs."""

from __future__ import annotations

import numpy as np

from amdinfer_worker import Tensor
from amdinfer_worker.pretrained.recipe import (
    EMBEDDING,
    GRAPH_OUTPUTS,
    IMAGE_CLASSES,
    RERANKING,
    TEXT_CLASSES,
    Recipe,
)

NEEDED = {
    EMBEDDING: ("text",),
    TEXT_CLASSES: ("text",),
    RERANKING: ("query", "document"),
    IMAGE_CLASSES: ("image",),
}


def encoded_inputs(recipe: Recipe) -> list[Tensor]:
    names = NEEDED[recipe.task] + ("text_pair",) * (recipe.task == TEXT_CLASSES)
    return [Tensor(name, object, ["batch"], optional=True) for name in names]


def raw_inputs(recipe: Recipe) -> list[Tensor]:
    """Only the first is needed."""
    if recipe.text:
        return [Tensor(name, np.int64, ["batch", "tokens"], optional=True) for name in recipe.text.tensors]
    assert recipe.image
    return [Tensor("pixel_values", np.float32, ["batch", 3, *recipe.image.crop], optional=True)]


def outputs(recipe: Recipe) -> list[Tensor]:
    """The raw output comes first, as it does from the ONNX file that a model's authors publish."""
    raw, answer = GRAPH_OUTPUTS[recipe.task]
    tokens = ["tokens"] * (recipe.task == EMBEDDING)
    tensors = [
        Tensor(raw, np.float32, ["batch", *tokens, recipe.raw_width], optional=True),
        Tensor(answer, np.float32, ["batch"] if recipe.task == RERANKING else ["batch", recipe.width]),
    ]
    if recipe.labels:
        tensors.append(Tensor("label", object, ["batch"]))
    if recipe.text:
        tensors.append(Tensor("token_count", np.int32, ["batch"]))
    return tensors
