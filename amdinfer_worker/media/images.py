"""Images as amdinfer sends them: BGR pixels, or a file in base64."""

from __future__ import annotations

import base64
import binascii
import io
import warnings
from pathlib import Path
from typing import IO, Any

import numpy as np

from amdinfer_worker import BadInput, Inputs, Settings, Tensor
from amdinfer_worker.loading.extras import require
from amdinfer_worker.loading.parameters import bounded

MAX_PIXELS = 1 << 26
JPEG_MAX_SIDE = 65500
IMAGE_INPUTS = (
    Tensor("image", np.uint8, ["height", "width", "channels"], optional=True),
    Tensor("image_text", np.uint8, [-1], optional=True),
)
# Some of Pillow's other readers start outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")


class Undecodable(BadInput):
    """A file holds no image, or a damaged one."""


def pixel_limit(settings: Settings) -> int:
    return bounded(settings, "max_pixels", MAX_PIXELS, 1, MAX_PIXELS)


def check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise BadInput(f"the image is {width} x {height}; the limit is {max_pixels} pixels, so scale it down")


def sent_as_text(inputs: Inputs) -> bool:
    """Say which of the two image inputs a request uses."""
    if ("image" in inputs) == ("image_text" in inputs):
        raise BadInput("send either 'image' (uint8 pixels) or 'image_text' (a file in base64)")
    return "image_text" in inputs


def read_image(
    source: Path | IO[bytes], max_pixels: int = MAX_PIXELS, *, enough: int = 0, formats: Any = None
) -> Any:
    """The upright Pillow image, with 8 bits a channel. The file's header decides if it is too big.

    A JPEG may come at a fraction of its size, if its sides are then still `enough`.
    """
    pillow, operations = require("PIL.Image"), require("PIL.ImageOps")
    try:
        # Pillow warns of sizes that check_size refuses.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with pillow.open(source, formats=formats) as file:
                if enough:
                    file.draft("RGB", (enough, enough))
                check_size(file.width, file.height, max_pixels)
                operations.exif_transpose(file, in_place=True)
        if file.mode.startswith("I"):  # Pillow clips 16-bit grey to white instead of scaling it.
            return pillow.fromarray((np.asarray(file) >> 8).astype(np.uint8))
        return file
    except BadInput:
        raise
    except pillow.DecompressionBombError:
        raise BadInput(f"the image is huge; the limit is {max_pixels} pixels, so scale it down") from None
    except pillow.UnidentifiedImageError:
        raise Undecodable("it is not a photo that can be read; save it as JPEG or PNG") from None
    except Exception as error:  # Each of Pillow's readers reports damage with errors of its own.
        raise Undecodable(f"it is damaged or unreadable ({error})") from None


def decode(text: np.ndarray, max_pixels: int) -> np.ndarray:
    """Return the upright BGR pixels of a base64 file or data URL."""
    encoded = text.tobytes()
    if encoded.startswith(b"data:"):
        encoded = encoded.partition(b",")[2]
    try:
        image = read_image(io.BytesIO(base64.b64decode(encoded)), max_pixels, formats=FORMATS)
    except binascii.Error as error:
        raise BadInput(f"Decoded image is empty: the text is not base64 ({error})") from None
    except Undecodable as error:
        raise BadInput(f"Decoded image is empty: {error}") from None
    return np.asarray(image.convert("RGB"))[..., ::-1]


def jpeg_base64(bgr: np.ndarray) -> bytes:
    if max(bgr.shape) > JPEG_MAX_SIDE:
        raise BadInput(f"a JPEG's side cannot be longer than {JPEG_MAX_SIDE} pixels; send the pixels instead")
    _, jpeg = require("cv2").imencode(".jpg", bgr)
    return base64.b64encode(jpeg)
