"""Reading image files. OpenCV decodes them, so that the pixels are those that amdinfer gave."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from amdinfer_client import _errors

ImagePath = str | os.PathLike[str]


class ImageNotFoundError(_errors.FileNotFoundError, _errors.InvalidArgumentError):
    """Also a ValueError, which is what amdinfer's preprocessing raises."""


class ImageReadError(_errors.FileReadError, _errors.InvalidArgumentError):
    """Also a ValueError, which is what amdinfer's preprocessing raises."""


def opencv() -> Any:
    try:
        import cv2
    except ImportError as error:
        raise _errors.ExternalError(
            f"reading images needs OpenCV ({error}); run: pip install opencv-python-headless"
        ) from error
    return cv2


def read_file(path: ImagePath) -> bytes:
    try:
        return Path(path).read_bytes()
    except FileNotFoundError as error:
        raise ImageNotFoundError(f"the image {os.fspath(path)!r} does not exist") from error
    except OSError as error:
        raise ImageReadError(f"cannot read the image {os.fspath(path)!r}: {error.strerror}") from error


def read_bgr(path: ImagePath) -> np.ndarray:
    """The pixels as uint8 `[height, width, 3]`, blue first, turned upright by the file's EXIF tag."""
    cv2, content = opencv(), read_file(path)
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
    except cv2.error:  # an empty file, or more pixels than OpenCV allows
        image = None
    if image is None:
        raise ImageReadError(f"{os.fspath(path)!r} is not an image that OpenCV can decode")
    return image
