"""A stand-in for a detector: it boxes whatever is not black, and takes 20 ms over it."""

import time

import numpy as np

from amdinfer_worker import Tensor, Worker, triton_model


class Detector(Worker):
    inputs = (Tensor("frame", np.uint8, [-1, -1, 3]),)
    outputs = (Tensor("boxes", np.int32, [-1, 4]),)

    def run(self, inputs, out):
        time.sleep(0.02)
        rows, columns, _ = np.nonzero(inputs["frame"][::8, ::8])
        boxes = [[rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]] if rows.size else []
        return {"boxes": 8 * np.array(boxes, np.int32).reshape(-1, 4)}


TritonPythonModel = triton_model(Detector)
