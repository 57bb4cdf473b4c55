"""Turns photos into ResNet-50's input."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from amdinfer_server.errors import require_extra
from amdinfer_server.inputs.photos import IMAGENET_DEVIATION, IMAGENET_MEAN, read_photo

if TYPE_CHECKING:
    from PIL.Image import Image

SIDE = 224
_SHORTER_SIDE = 256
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
    from PIL import Image

    image = Image.fromarray(photo) if isinstance(photo, np.ndarray) else read_photo(Path(photo))
    # Scaled whole, a thin strip would take gigabytes.
    image = _centre(image, *(min(side, 16 * min(image.size)) for side in image.size))
    width, height = (_SHORTER_SIDE * side // min(image.size) for side in image.size)
    image = _centre(image.resize((width, height), Image.Resampling.BICUBIC), SIDE, SIDE)
    pixels = np.asarray(image, np.float32).transpose(2, 0, 1) / 255
    mean, deviation = IMAGENET_MEAN[:, None, None], IMAGENET_DEVIATION[:, None, None]
    return np.divide(pixels - mean, deviation, out=out, order="C")


def _centre(image: Image, width: int, height: int) -> Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
