"""Turns photos into ResNet-50's input."""

from __future__ import annotations

import importlib.util
from pathlib import Path

import numpy as np

from amdinfer_server.errors import require_extra
from amdinfer_server.inputs.images import read_photo
from amdinfer_worker.media.imagenet import network_input

_SAMPLES = ("chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "astronaut.png", "camera.png")


def sample_photos() -> list[Path]:
    """Photos that come with scikit-image."""
    require_extra("demo", "the demo", "skimage")
    package = importlib.util.find_spec("skimage")
    assert package and package.origin
    return [Path(package.origin).parent / "data" / name for name in _SAMPLES]


def preprocess(photo: str | Path | np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return a photo file, or RGB pixels, as float32 `[3, 224, 224]`: scaled, cropped and normalised."""
    require_extra("demo", "the demo", "PIL")
    return network_input(photo if isinstance(photo, np.ndarray) else read_photo(Path(photo)), out)
