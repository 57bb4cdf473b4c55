"""Resizes and normalises images on the GPU, in one CuPy kernel: uint8 NHWC in, floats NCHW out."""

from __future__ import annotations

import math

import numpy as np

from amdinfer_worker import (
    Arrays,
    BadInput,
    Declaration,
    Inputs,
    Settings,
    Tensor,
    Worker,
    WorkerError,
    triton_model,
)
from amdinfer_worker.loading.batching import batch_delay, requested_batch_size
from amdinfer_worker.loading.extras import require
from amdinfer_worker.media import imagenet

_MAX_SIDE = 8192
_DEFAULT_BATCH = 32
# Bilinear, with pixel centres at halves and no antialiasing, like OpenCV's INTER_LINEAR.
_KERNEL = """
const long long x = i % width, y = i / width % height, channel = i / (width * height) % 3;
const long long first = i / (width * height * 3) * rows * columns * 3 + (swap ? 2 - channel : channel);
const double across = max((x + 0.5) * columns / width - 0.5, 0.0);
const double down = max((y + 0.5) * rows / height - 0.5, 0.0);
const long long left = across, top = down;
const long long right = min(left + 1, columns - 1), bottom = min(top + 1, rows - 1);
const float dx = across - left, dy = down - top;
const float upper = image[first + (top * columns + left) * 3] * (1 - dx)
    + image[first + (top * columns + right) * 3] * dx;
const float lower = image[first + (bottom * columns + left) * 3] * (1 - dx)
    + image[first + (bottom * columns + right) * 3] * dx;
pixel = ((upper * (1 - dy) + lower * dy) / 255 - mean[channel]) / deviation[channel];
"""


class Preprocess(Worker):
    @classmethod
    def declare(cls, settings: Settings) -> Declaration:
        size = [settings.integer(key, 224) for key in ("height", "width")]
        if not all(0 < side <= _MAX_SIDE for side in size):
            raise WorkerError(f"height and width must be from 1 to {_MAX_SIDE}, not {size}")
        dtype = settings.text("dtype", "float32").strip().lower()
        if dtype not in ("float32", "float16"):
            raise WorkerError(f"the parameter 'dtype' must be float32 or float16, not {dtype!r}")
        return Declaration(
            [Tensor("image", "uint8", [-1, -1, -1, 3])],
            [Tensor("pixel_values", dtype, [-1, 3, *size])],
            requested_batch_size(settings) or _DEFAULT_BATCH,
            batch_delay(settings),
        )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        mean = _three_numbers(settings, "mean", imagenet.MEAN)
        deviation = _three_numbers(settings, "std", imagenet.DEVIATION)
        if 0 in deviation:
            raise WorkerError("the parameter 'std' divides the pixels, so it cannot hold 0")
        self._swap = settings.flag("bgr")
        if settings.device == "cpu":
            raise WorkerError(
                "preprocess needs an NVIDIA GPU, and Triton gave it none; set kind: KIND_GPU in its config"
            )
        self.device = settings.device
        cupy = require("cupy")
        with cupy.cuda.Device(int(self.device.partition(":")[2])):
            self._mean, self._deviation = cupy.array([mean, deviation], "float32")
        self._kernel = cupy.ElementwiseKernel(
            "raw uint8 image, int64 rows, int64 columns, int64 height, int64 width, bool swap, "
            "raw float32 mean, raw float32 deviation",
            "T pixel",
            _KERNEL,
            "resize_and_normalise",
        )

    def run(self, inputs: Inputs, out: Arrays) -> Arrays:
        image, pixels = inputs["image"], out["pixel_values"]
        if 0 in image.shape[1:]:
            raise BadInput(f"the images have the shape {list(image.shape)}; send at least one pixel")
        self._kernel(
            image, *image.shape[1:3], *pixels.shape[2:], self._swap, self._mean, self._deviation, pixels
        )
        return out


def _three_numbers(settings: Settings, key: str, usual: np.ndarray) -> list[float]:
    default = ", ".join(map(str, usual))
    text = settings.text(key, default)
    try:
        numbers = [float(word) for word in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise WorkerError(
            f"the parameter '{key}' must be one number or three, like {default!r}, not {text!r}"
        )
    return numbers * (3 // len(numbers))


TritonPythonModel = triton_model(Preprocess)
