"""What an exported model needs besides its graph. Repositories store it, so fields may only be added."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from amdinfer_worker import WorkerError

RECIPE_FILE, GRAPH_FILE, TOKENIZER_FILE = "huggingface.json", "model.onnx", "tokenizer.json"
EMBEDDING, TEXT_CLASSES, RERANKING, IMAGE_CLASSES = TASKS = (
    "embedding",
    "text-classification",
    "reranking",
    "image-classification",
)
GRAPH_OUTPUTS = {
    EMBEDDING: ("last_hidden_state", "embedding"),
    TEXT_CLASSES: ("logits", "scores"),
    RERANKING: ("logits", "score"),
    IMAGE_CLASSES: ("logits", "scores"),
}
"""The network's own output, and the answer that its library makes of it."""


@dataclass(frozen=True)
class TextSteps:
    tensors: list[str]
    """The graph's inputs."""
    max_tokens: int
    pad_id: int
    padding_side: str = "right"
    truncation_side: str = "right"
    prompt: str = ""


@dataclass(frozen=True)
class ImageSteps:
    resize: list[int]
    """The shorter side, or the height and the width."""
    resample: int
    crop: list[int]
    """The height and the width that the network takes, from the middle."""
    rounds_margin: bool
    """An odd margin is halved to the nearest even number by timm, and downwards by transformers."""
    scale: float
    mean: list[float]
    std: list[float]


@dataclass(frozen=True)
class Recipe:
    task: str
    width: int
    """Of the answer."""
    raw_width: int
    """Of the network's own output."""
    labels: list[str]
    text: TextSteps | None = None
    image: ImageSteps | None = None

    def save(self, folder: Path) -> None:
        (folder / RECIPE_FILE).write_text(json.dumps(asdict(self), indent=1), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Recipe:
        try:
            fields = json.loads((folder / RECIPE_FILE).read_bytes())
            for key, kind in (("text", TextSteps), ("image", ImageSteps)):
                fields[key] = fields[key] and kind(**fields[key])
            recipe = cls(**fields)
            if recipe.task not in TASKS or not (
                recipe.image if recipe.task == IMAGE_CLASSES else recipe.text
            ):
                raise ValueError(f"no steps for the task {recipe.task!r}")
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise WorkerError(
                f"the version folder has no usable {RECIPE_FILE} ({error}); "
                "make the model with `amdinfer add OWNER/NAME`"
            ) from None
        return recipe
