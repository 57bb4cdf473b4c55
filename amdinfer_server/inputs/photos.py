"""Decodes a photo file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from amdinfer_server.errors import InvalidRequest, NotFound

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 1 << 26
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
"""Of red, green and blue, each from 0 to 1."""


def read_photo(path: Path, *, full_size: bool = False) -> Image:
    """The photo as a viewer shows it: upright, RGB, and on white where it is transparent."""
    from PIL import Image, ImageOps

    too_large = InvalidRequest(f"{path} has more than {MAX_PIXELS} pixels; scale it down")
    try:
        with Image.open(path) as file:
            if not full_size:
                file.draft("RGB", (2048, 2048))  # Lets a large JPEG decode at a fraction of its size.
            if file.width * file.height > MAX_PIXELS:
                raise too_large
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError:
        raise too_large from None
    except FileNotFoundError:
        raise NotFound(f"there is no file {path}") from None
    except IsADirectoryError:
        raise InvalidRequest(f"{path} is a folder; name the photos in it, as in {path}/*.jpg") from None
    except Image.UnidentifiedImageError:
        raise InvalidRequest(f"{path} is not a photo that can be read; save it as JPEG or PNG") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InvalidRequest(f"cannot read {path}: {error}") from None
    if image.mode.startswith("I"):  # Pillow clips 16-bit grey to white instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
