"""Fits an image file to the tensor that a model declares."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from amdinfer_server.errors import InvalidRequest, NotFound, require_extra
from amdinfer_worker import BadInput
from amdinfer_worker.media import imagenet
from amdinfer_worker.media.images import read_image
from shm.tensors.spec import Tensor

SCALES: dict[str, tuple[Any, ...]] = {
    "imagenet": (imagenet.MEAN * 255, imagenet.DEVIATION * 255),
    "unit": (0, 255),
    "signed": (127.5, 127.5),
    "raw": (0, 1),
}
"""What to subtract from a pixel, and what to divide it by."""

log = logging.getLogger(__name__)


class _Layout(NamedTuple):
    """-1 is a side of any length."""

    height: int
    width: int
    channels: int
    channels_first: bool


@dataclass
class ImageReader:
    pixels: str | None = None
    fit: str | None = None
    bgr: bool = False
    _guessed: set[str] = field(default_factory=set)

    def read(self, path: Path, tensor: Tensor) -> np.ndarray:
        require_extra("image", "reading an image", "PIL")
        layout = _layout(tensor, path)
        scale = self._scale(tensor, layout)
        image = read_photo(path, full_size=layout.height < 0 or layout.width < 0)
        image = image.convert("L") if layout.channels == 1 else image
        image = _resized(image, layout, crop=self.fit == "crop" if self.fit else scale == "imagenet")
        array = np.atleast_3d(np.asarray(image))
        if scale != "raw":
            centre, spread = SCALES[scale]
            array = (array.astype(np.float32) - centre) / spread
        array = array[..., ::-1] if self.bgr else array
        array = array.transpose(2, 0, 1) if layout.channels_first else array
        if _has_no_channel_axis(tensor.dims):
            array = array[..., 0]
        return np.ascontiguousarray(array)

    def _scale(self, tensor: Tensor, layout: _Layout) -> str:
        is_float = tensor.dtype.kind in "fV"
        scale = self.pixels or ("raw" if not is_float else "imagenet" if layout.channels == 3 else "unit")
        if scale not in SCALES:
            raise InvalidRequest(f"the model's config has the pixel scale {scale!r}; use {', '.join(SCALES)}")
        if (scale != "raw" and not is_float) or (scale == "imagenet" and layout.channels != 3):
            raise InvalidRequest(f"--pixels {scale} cannot make {tensor}; choose another")
        if is_float and not self.pixels and tensor.name not in self._guessed:
            self._guessed.add(tensor.name)
            log.warning(
                "assuming --pixels %s for '%s'; use what the model was trained on", scale, tensor.name
            )
        return scale


def read_photo(path: Path, *, full_size: bool = False) -> Any:
    """The photo as a viewer shows it: upright, RGB, and on white where it is transparent."""
    from PIL import Image

    if path.is_dir():
        raise InvalidRequest(f"{path} is a folder; name the photos in it, as in {path}/*.jpg")
    if not path.exists():
        raise NotFound(f"there is no file {path}")
    try:
        image = read_image(path, enough=0 if full_size else 2048)
    except BadInput as error:
        raise InvalidRequest(f"cannot read {path}: {error}") from None
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _has_no_channel_axis(dims: tuple[int, ...]) -> bool:
    """As in [28, 28] or [batch, 28, 28]."""
    return (len(dims) == 2 or (len(dims) == 3 and dims[0] == -1)) and min(dims[-2:]) > 4


def _layout(tensor: Tensor, path: Path) -> _Layout:
    dims = tensor.dims
    if _has_no_channel_axis(dims):
        return _Layout(dims[-2], dims[-1], 1, False)
    if len(dims) in (3, 4) and tensor.dtype.kind in "fViu":
        first, middle, last = dims[-3:]
        if first in (1, 3):
            return _Layout(middle, last, first, True)
        if last in (1, 3):
            return _Layout(first, middle, last, False)
        if last == -1 and tensor.dtype == np.uint8:
            return _Layout(first, middle, 3, False)
    raise InvalidRequest(
        f"{path} is an image, but {tensor} has no height, width and 1 or 3 channels to put it in; "
        "prepare the tensor yourself, and give it as a .npy file"
    )


def _resized(image: Any, layout: _Layout, crop: bool) -> Any:
    from PIL import Image

    height, width = layout.height, layout.width
    if height < 0 and width < 0:
        return image
    if height < 0 or width < 0:  # The free side keeps the proportions, up to 64 times the fixed one.
        zoom = width / image.width if height < 0 else height / image.height
        longest = 64 * max(height, width)
        width, height = (min(max(round(side * zoom), 1), longest) for side in image.size)
        return image.resize((width, height), Image.Resampling.BICUBIC)
    if image.size == (width, height):
        return image
    if crop:
        return imagenet.centre_crop(image, width, height)
    return image.resize((width, height), Image.Resampling.BICUBIC)
