"""Answers with the five likeliest ImageNet classes of an image."""

from __future__ import annotations

import numpy as np

from amdinfer_worker import Arrays, BadInput, Inputs, Settings, Tensor, Worker, triton_model
from amdinfer_worker.media import images
from amdinfer_worker.onnx_serving.classifier import TOP, Classifier


class ResNet50(Worker):
    inputs = images.IMAGE_INPUTS
    outputs = (Tensor("classes", np.uint32, [TOP]),)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._max_pixels = images.pixel_limit(settings)
        self._classifier = Classifier(settings)

    def run(self, inputs: Inputs, out: Arrays) -> Arrays:
        return {"classes": self._classifier.best_classes(self._bgr(inputs))}

    def close(self) -> None:
        self._classifier.close()

    def _bgr(self, inputs: Inputs) -> np.ndarray:
        if images.sent_as_text(inputs):
            return images.decode(inputs["image_text"], self._max_pixels)
        image = inputs["image"]
        height, width, channels = image.shape
        if not image.size or channels not in (1, 3, 4):
            raise BadInput(
                f"'image' is {list(image.shape)}; send [height, width, 3] BGR, grey or BGRA pixels"
            )
        images.check_size(width, height, self._max_pixels)
        return np.broadcast_to(image[..., :3], (height, width, 3))


TritonPythonModel = triton_model(ResNet50)
