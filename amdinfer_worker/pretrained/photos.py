"""Turns an image file into a network's input, by the steps of the model's image processor."""

from __future__ import annotations

import base64
import binascii
import io

import numpy as np

from amdinfer_worker import BadInput
from amdinfer_worker.media.images import FORMATS, Undecodable, read_image
from amdinfer_worker.pretrained.recipe import ImageSteps


def pixel_values(file: bytes, steps: ImageSteps, max_pixels: int) -> np.ndarray:
    """`[3, height, width]`. The file may be in base64 or a data URL, as JSON can carry nothing else."""
    try:
        if file.isascii():
            encoded = file.partition(b",")[2] if file.startswith(b"data:") else file
            file = base64.b64decode(b"".join(encoded.split()), validate=True)
        image = read_image(io.BytesIO(file), max_pixels, formats=FORMATS).convert("RGB")
    except binascii.Error:
        raise BadInput("an 'image' must be a file's bytes, or those in base64, and not its name") from None
    except Undecodable as error:
        raise BadInput(f"an 'image' cannot be used: {error}") from None
    if len(steps.resize) == 1:
        height, width = (
            int(steps.resize[0] * side / min(image.size)) for side in (image.height, image.width)
        )
    else:
        height, width = steps.resize
    if height * width > max(max_pixels, 64 * steps.crop[0] * steps.crop[1]):
        raise BadInput(f"an 'image' of {image.width} x {image.height} is too narrow to scale; crop it first")
    top, left = (
        round(margin / 2) if steps.rounds_margin else margin // 2
        for margin in (height - steps.crop[0], width - steps.crop[1])
    )
    image = image.resize((width, height), steps.resample)
    pixels = np.asarray(image.crop((left, top, left + steps.crop[1], top + steps.crop[0])), np.float32)
    mean, std = np.array(steps.mean, np.float32), np.array(steps.std, np.float32)
    return ((pixels * np.float32(steps.scale) - mean) / std).transpose(2, 0, 1)
