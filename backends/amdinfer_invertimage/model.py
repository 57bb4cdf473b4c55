"""Answers with the negative of an image, in the form in which the image came."""

from __future__ import annotations

import numpy as np

from amdinfer_worker import Arrays, Inputs, Settings, Tensor, Worker, triton_model
from amdinfer_worker.media import images


class InvertImage(Worker):
    inputs = images.IMAGE_INPUTS
    outputs = (
        Tensor("inverted", np.uint8, ["height", "width", "channels"], optional=True),
        Tensor("inverted_text", np.uint8, [-1], optional=True),
    )

    def __init__(self, settings: Settings | None = None) -> None:
        super().__init__(settings)
        self._max_pixels = images.pixel_limit(self.settings)

    def run(self, inputs: Inputs, out: Arrays) -> Arrays:
        if images.sent_as_text(inputs):
            negative = ~images.decode(inputs["image_text"], self._max_pixels)
            return {"inverted_text": np.frombuffer(bytearray(images.jpeg_base64(negative)), np.uint8)}
        image = inputs["image"]
        negative = np.invert(image, out=out.get("inverted"))
        if image.shape[2] == 4:
            negative[..., 3] = image[..., 3]
        return {"inverted": negative}


TritonPythonModel = triton_model(InvertImage)
