"""The soak's worker. It counts each request's runs in a file, so that a second run shows."""

import mmap
import time
from typing import Any

import numpy as np

from amdinfer_worker import BadInput, Inputs, Settings, Tensor, Worker, triton_model

VERSION = 1
SLOW_EVERY = 50


class Counted(Worker):
    """`y = 3x + VERSION`. A row starts with the request's number, and a negative after that is refused."""

    inputs = (Tensor("x", "int64", ["rows", "n"]),)
    outputs = (Tensor("y", "int64", ["rows", "n"]),)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        with open(settings.text("runs"), "r+b") as file:
            self._runs = mmap.mmap(file.fileno(), 0)

    def run(self, inputs: Inputs, out: Any) -> Any:
        x = inputs["x"]
        if (x[:, 1] < 0).any():
            raise BadInput("this request is bad on purpose")
        for number in x[:, 0].tolist():
            self._runs[number] += 1
            if number % SLOW_EVERY == 0:  # Long enough for it and the next to be given up.
                time.sleep(0.01)
        np.multiply(x, 3, out=out["y"])
        out["y"] += VERSION
        return out


TritonPythonModel = triton_model(Counted)
