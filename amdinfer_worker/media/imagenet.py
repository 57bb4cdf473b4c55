"""The preprocessing that ImageNet's classifiers were evaluated with."""

from __future__ import annotations

from typing import Any

import numpy as np

from amdinfer_worker.loading.extras import require

SIDE = 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
"""Of red, green and blue, each from 0 to 1."""
_MARGIN = 256
_MAX_ASPECT_RATIO = 16


def centre_crop(image: Any, width: int, height: int) -> Any:
    """Scale a Pillow image to cover this size with a margin of 256 to 224, and cut out its middle."""
    # Scaled whole, a thin strip would take gigabytes.
    image = _centre(image, *(min(side, _MAX_ASPECT_RATIO * min(image.size)) for side in image.size))
    wanted, had = max((width, image.width), (height, image.height), key=lambda pair: pair[0] / pair[1])
    size = [side * wanted * _MARGIN // (had * SIDE) for side in image.size]
    return _centre(image.resize(size, require("PIL.Image").Resampling.BICUBIC), width, height)


def network_input(image: Any, out: np.ndarray | None = None) -> np.ndarray:
    """A Pillow image, or RGB pixels, as float32 `[3, 224, 224]`: scaled, cropped and normalised."""
    image = require("PIL.Image").fromarray(image) if isinstance(image, np.ndarray) else image
    pixels = np.asarray(centre_crop(image, SIDE, SIDE), np.float32).transpose(2, 0, 1) / 255
    return np.divide(pixels - MEAN[:, None, None], DEVIATION[:, None, None], out=out, order="C")


def _centre(image: Any, width: int, height: int) -> Any:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
