"""amdinfer's image preprocessing and ResNet-50 postprocessing."""

from __future__ import annotations

import enum
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from amdinfer_client._compat.images import ImagePath, opencv, read_bgr
from amdinfer_client._compat.tensors import InferenceRequestInput
from amdinfer_client._errors import InvalidArgumentError

__all__ = [
    "ImageOrder",
    "ImagePreprocessOptionsFloat",
    "ImagePreprocessOptionsFp16",
    "ImagePreprocessOptionsFp32",
    "ImagePreprocessOptionsInt8",
    "imagePreprocessFloat",
    "imagePreprocessFp16",
    "imagePreprocessFp32",
    "imagePreprocessInt8",
    "resnet50PostprocessFloat",
    "resnet50PostprocessFp16",
    "resnet50PostprocessFp32",
    "resnet50PostprocessInt8",
]

_CHANNELS = 3
# Scripts hold OpenCV's type codes as numbers or as constants, and OpenCV 5 moved the channel count from
# bit 3 to bit 5. The low three bits are the element type in both.
_DEPTHS = (np.uint8, np.int8, np.uint16, np.int16, np.int32, np.float32, np.float64, np.float16)
_DEPTH_MASK = 7


class ImageOrder(enum.IntEnum):
    NHWC = 0
    NCHW = 1


@dataclass(slots=True)
class _Options:
    """The steps, in order: convert the colours, resize, convert the type, then normalize or assign."""

    height: int = 224
    width: int = 224
    channels: int = _CHANNELS
    resize: bool = True
    convert_color: bool = False
    color_code: int = 0
    """One of OpenCV's, such as `cv2.COLOR_BGR2RGB`."""
    convert_type: bool = False
    type: int = 0
    """One of OpenCV's, such as `cv2.CV_32FC3`."""
    convert_scale: float = 0.0
    normalize: bool = False
    """Give `(x - mean) * std`, laid out in `order`."""
    order: ImageOrder = ImageOrder.NHWC
    mean: Sequence[float] = field(default_factory=lambda: [0] * _CHANNELS)
    std: Sequence[float] = field(default_factory=lambda: [0] * _CHANNELS)
    assign: bool = False
    """Give the pixels as they are, channels last."""


class ImagePreprocessOptionsFloat(_Options):
    __slots__ = ()


class ImagePreprocessOptionsFp16(_Options):
    __slots__ = ()


class ImagePreprocessOptionsInt8(_Options):
    __slots__ = ()


def imagePreprocessFloat(paths: Iterable[ImagePath], options: ImagePreprocessOptionsFloat) -> np.ndarray:
    """A float32 array with one flat row for each image."""
    return _preprocess(paths, options, np.float32)


def imagePreprocessFp16(paths: Iterable[ImagePath], options: ImagePreprocessOptionsFp16) -> np.ndarray:
    """A float16 array with one flat row for each image."""
    return _preprocess(paths, options, np.float32).astype(np.float16)


def imagePreprocessInt8(paths: Iterable[ImagePath], options: ImagePreprocessOptionsInt8) -> np.ndarray:
    """An int8 array with one flat row for each image. The arithmetic wraps around."""
    return _preprocess(paths, options, np.int8)


def resnet50PostprocessFloat(output: InferenceRequestInput, k: int) -> list[int]:
    """The indices of the `k` highest scores, best first."""
    return _top(output.getFp32Data(), k)


def resnet50PostprocessFp16(output: InferenceRequestInput, k: int) -> list[int]:
    return _top(output.getFp16Data(), k)


def resnet50PostprocessInt8(output: InferenceRequestInput, k: int) -> list[int]:
    return _top(output.getInt8Data(), k)


ImagePreprocessOptionsFp32 = ImagePreprocessOptionsFloat
imagePreprocessFp32 = imagePreprocessFloat
resnet50PostprocessFp32 = resnet50PostprocessFloat


def _preprocess(paths: Iterable[ImagePath], options: _Options, dtype: type) -> np.ndarray:
    if isinstance(paths, str | os.PathLike):
        raise TypeError("paths must be a list, even of one image")
    if not options.channels == len(options.mean) == len(options.std) == _CHANNELS:
        raise InvalidArgumentError("channels must be 3, and mean and std must have 3 values each")
    if min(options.height, options.width) < 1:
        raise InvalidArgumentError(f"height and width must be positive, not {options.height}x{options.width}")
    rows = [_row(_pixels(path, options), options, dtype) for path in paths]
    if len({row.size for row in rows}) > 1:
        raise InvalidArgumentError(
            "the images differ in size; set options.resize, or pass them one at a time"
        )
    return np.stack(rows) if rows else np.empty((0, options.height * options.width * _CHANNELS), dtype)


def _pixels(path: ImagePath, options: _Options) -> np.ndarray:
    cv2, image = opencv(), read_bgr(path)
    if options.convert_color:
        try:
            image = cv2.cvtColor(image, options.color_code)
        except cv2.error as error:
            raise InvalidArgumentError(f"color_code {options.color_code} does not apply to BGR") from error
        if image.shape[2:] != (_CHANNELS,):
            raise InvalidArgumentError(f"color_code {options.color_code} does not give 3 channels")
    if options.resize:
        image = cv2.resize(image, (options.width, options.height), interpolation=cv2.INTER_LINEAR)
    if options.convert_type:
        depth: np.dtype = np.dtype(_DEPTHS[options.type & _DEPTH_MASK])
        image = image * np.float32(options.convert_scale)
        if np.issubdtype(depth, np.integer):
            image = np.rint(image, dtype=np.float64).clip(np.iinfo(depth).min, np.iinfo(depth).max)
        image = image.astype(depth)
    return image


def _row(image: np.ndarray, options: _Options, dtype: type) -> np.ndarray:
    pixels: np.ndarray = image.astype(dtype)
    if options.assign:
        return pixels.reshape(-1)
    if not options.normalize:
        return np.zeros(pixels.size, dtype)
    pixels = (pixels - np.asarray(options.mean).astype(dtype)) * np.asarray(options.std).astype(dtype)
    return (pixels.transpose(2, 0, 1) if options.order == ImageOrder.NCHW else pixels).reshape(-1)


def _top(scores: np.ndarray, k: int) -> list[int]:
    if not 0 <= k <= scores.size:
        raise InvalidArgumentError(f"k must be from 0 to the {scores.size} scores in the output, not {k}")
    # Softmax keeps the order, so it is left out. Of equal scores, amdinfer puts the higher index first.
    return [int(index) for index in np.argsort(scores, kind="stable")[::-1][:k]]
