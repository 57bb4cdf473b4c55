"""Loads an image classifier, and reads the steps of its image processor."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from amdinfer_server.adding.pretrained import networks
from amdinfer_server.adding.pretrained.networks import Network
from amdinfer_server.errors import InvalidRequest
from amdinfer_worker.pretrained.recipe import ImageSteps

_CONVNEXT_CROPS_BELOW = 384


def from_transformers(name: str, folder: Path) -> Network:
    from transformers import AutoImageProcessor

    model = networks.transformers_model(name, folder, "AutoModelForImageClassification")
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)

    def forward(tensors: dict[str, Any]) -> tuple[Any, Any]:
        logits = model(**tensors).logits
        return logits, networks.class_scores(model.config, logits)

    def reference(images: list[Any]) -> Any:
        return forward({"pixel_values": processor(images, return_tensors="pt")["pixel_values"]})[1]

    return Network(
        model, forward, reference, networks.class_labels(model.config), image=_steps(name, processor)
    )


def from_timm(name: str, folder: Path) -> Network:
    import timm.data

    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    if not model.num_classes:
        raise InvalidRequest(f"{name} has no classifier; add a model that was trained on classes")
    config = timm.data.resolve_model_data_config(model)
    transform = timm.data.create_transform(**config)
    crop = list(config["input_size"][1:])
    scaled = [int(side / config["crop_pct"]) for side in crop]
    steps = ImageSteps(
        scaled if config["crop_mode"] == "squash" else scaled[:1],
        int(Image.Resampling[config["interpolation"].upper()]),
        crop,
        True,
        1 / 255,
        list(config["mean"]),
        list(config["std"]),
    )

    def forward(tensors: dict[str, Any]) -> tuple[Any, Any]:
        logits = model(tensors["pixel_values"])
        return logits, logits.softmax(-1)

    def reference(images: list[Any]) -> Any:
        return forward({"pixel_values": torch.stack([transform(image) for image in images])})[1]

    labels = model.pretrained_cfg.get("label_names")
    if isinstance(labels, dict):
        by_index = {int(index): label for index, label in labels.items()}
        labels = [by_index.get(index, f"LABEL_{index}") for index in range(model.num_classes)]
    if not labels and (subset := timm.data.infer_imagenet_subset(model)):
        labels = map(timm.data.ImageNetInfo(subset).index_to_description, range(model.num_classes))
    names = labels or (f"LABEL_{index}" for index in range(model.num_classes))
    return Network(model, forward, reference, list(map(str, names)), image=steps)


def _steps(name: str, processor: Any) -> ImageSteps:
    """The exporter's check refuses a processor that does more than these."""
    size = processor.size
    if not processor.do_resize or not (size.get("shortest_edge") or size.get("height")):
        raise InvalidRequest(f"the image processor of {name} has no fixed size; export the model yourself")
    resize = [size["shortest_edge"]] if size.get("shortest_edge") else [size["height"], size["width"]]
    crop = [resize[0], resize[-1]]
    if share := getattr(processor, "crop_pct", None):
        resize = [int(crop[0] / share)] if crop[0] < _CONVNEXT_CROPS_BELOW else crop
    elif getattr(processor, "do_center_crop", False):
        crop = [processor.crop_size["height"], processor.crop_size["width"]]
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return ImageSteps(
        resize,
        int(processor.resample),
        crop,
        False,
        processor.rescale_factor if processor.do_rescale else 1,
        np.broadcast_to(mean, 3).tolist(),
        np.broadcast_to(std, 3).tolist(),
    )
