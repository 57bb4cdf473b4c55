"""A stand-in for a classifier: it scores a crop for red, green and blue."""

import numpy as np

from amdinfer_worker import Tensor, Worker, triton_model


class Classifier(Worker):
    inputs = (Tensor("crop", np.uint8, [-1, -1, 3]),)
    outputs = (Tensor("scores", np.float32, [3]),)

    def run(self, inputs, out):
        out["scores"][:] = inputs["crop"].mean(axis=(0, 1)) / 255
        return out


TritonPythonModel = triton_model(Classifier)
