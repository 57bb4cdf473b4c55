"""Turns an image file in base64 into BGR pixels, as the first step of a chain."""

from __future__ import annotations

import numpy as np

from amdinfer_worker import Arrays, Inputs, Settings, Tensor, Worker, triton_model
from amdinfer_worker.media import images


class Base64Decode(Worker):
    inputs = (Tensor("image_text", np.uint8, [-1]),)
    outputs = (Tensor("output", np.uint8, ["height", "width", 3]),)

    def __init__(self, settings: Settings | None = None) -> None:
        super().__init__(settings)
        self._max_pixels = images.pixel_limit(self.settings)

    def run(self, inputs: Inputs, out: Arrays) -> Arrays:
        return {"output": images.decode(inputs["image_text"], self._max_pixels)}


TritonPythonModel = triton_model(Base64Decode)
