"""Turns BGR pixels into a JPEG file in base64, as the last step of a chain."""

from __future__ import annotations

import numpy as np

from amdinfer_worker import Arrays, BadInput, Inputs, Tensor, Worker, triton_model
from amdinfer_worker.media import images


class Base64Encode(Worker):
    inputs = (Tensor("image", np.uint8, ["height", "width", 3]),)
    outputs = (Tensor("output_text", np.uint8, [-1]),)

    def run(self, inputs: Inputs, out: Arrays) -> Arrays:
        if not inputs["image"].size:
            raise BadInput("'image' has no pixels, and a JPEG needs at least one")
        return {"output_text": np.frombuffer(bytearray(images.jpeg_base64(inputs["image"])), np.uint8)}


TritonPythonModel = triton_model(Base64Encode)
