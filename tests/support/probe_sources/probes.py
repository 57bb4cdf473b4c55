import os
import time
from pathlib import Path

import numpy as np

from amdinfer_worker import BadInput, StreamingWorker, Tensor, Worker, triton_model  # noqa: F401
from shm.tensors.dtypes import BY_TRITON_NAME

SHAPES = {"scalar": [], "flat": [-1], "cube": [-1, -1, -1]}


class Identity(Worker):
    """Returns whichever of its inputs it is given: one for each type and rank, such as `FP16_cube`."""

    inputs = outputs = tuple(
        Tensor(f"{name}_{kind}", dtype, shape, optional=True)
        for name, dtype in BY_TRITON_NAME.items()
        for kind, shape in SHAPES.items()
    )

    def run(self, inputs, out):
        return inputs


class Probe(Worker):
    """`y = x + 1` in the caller's memory, and whatever else the request's parameters ask for."""

    inputs = (Tensor("x", "float32", ["n"]),)
    outputs = (Tensor("y", "float32", ["n"]), Tensor("extra", "int64", [-1], optional=True))

    def run(self, inputs, out):
        asked, x = inputs.parameters, inputs["x"]
        if "started" in asked:
            with Path(asked["started"]).open("a") as file:
                file.write(f"{os.getpid()}\n")
        while "until" in asked and not Path(asked["until"]).exists():
            time.sleep(0.002)
        if x.size and x[0] == -1:
            raise BadInput("-1 is not welcome")
        if "refuse" in asked:
            raise BadInput(asked["refuse"])
        fault = asked.get("fault")
        if fault == "raise":
            raise KeyError("a bug")
        if fault == "exit":
            raise SystemExit(3)
        if fault == "write":
            x[0] = 0
        if fault in ("dtype", "shape", "missing"):
            return {"dtype": {"y": x.astype(int)}, "shape": {"y": x[1:]}, "missing": {}}[fault]
        np.add(x, 1, out=out["y"])
        if "extra" in asked:
            out["extra"] = np.arange(asked["extra"])
        if "pid" in asked:
            out["extra"] = np.array([os.getpid()])
        return out


class Rows(Worker):
    """Doubles each row, and says how many rows were in the call."""

    inputs = (Tensor("x", "float32", [-1, "width"]),)
    outputs = (Tensor("y", "float32", [-1, "width"]), Tensor("batch", "int64", [-1]))
    max_batch_size = 8

    def run(self, inputs, out):
        time.sleep(inputs.parameters.get("sleep", 0))
        if (inputs["x"] == -1).any():
            raise BadInput("-1 is not welcome")
        np.multiply(inputs["x"], 2, out=out["y"])
        out["batch"][:] = len(inputs["x"])
        return out


class Touch(Worker):
    """Reads the first and last element."""

    inputs = (Tensor("x", "float32", [-1]),)
    outputs = (Tensor("y", "float32", [1]),)

    def run(self, inputs, out):
        x = inputs["x"]
        out["y"][0] = x[0] + x[-1]
        return out


class ReadAll(Touch):
    def run(self, inputs, out):
        out["y"][0] = inputs["x"].max()
        return out


class AddOne(Worker):
    inputs = (Tensor("x", "float32", ["n"]),)
    outputs = (Tensor("y", "float32", ["n"]),)

    def run(self, inputs, out):
        np.add(inputs["x"], 1, out=out["y"])
        return out


class Mirror(Worker):
    """Returns the tensors that its config lists."""

    def run(self, inputs, out):
        return inputs


class Count(StreamingWorker):
    """Counts up to `n` in pairs, and notes in the file `closed` that it has ended."""

    inputs = (Tensor("n", "int64", [1]),)
    outputs = (Tensor("pair", "int64", [-1, 2]),)

    def stream(self, inputs):
        asked = inputs.parameters
        try:
            for number in range(inputs["n"][0]):
                if number == asked.get("fail_at"):
                    raise BadInput(f"{number} is unlucky")
                time.sleep(asked.get("sleep", 0))
                yield {"pair": np.array([[number, -number]])}
        finally:
            if "closed" in asked:
                Path(asked["closed"]).touch()


class GpuDouble(Worker):
    """`y = 2x` on the GPU."""

    inputs = (Tensor("x", "float32", ["n"]),)
    outputs = (Tensor("y", "float32", ["n"]),)
    device = "cuda:0"

    def run(self, inputs, out):
        import cupy

        if "hoard" in inputs.parameters:
            cupy.empty(1 << 40, "uint8")
        if "until" in inputs.parameters:
            Path(inputs.parameters["started"]).touch()
            while not Path(inputs.parameters["until"]).exists():
                time.sleep(0.002)
        cupy.multiply(inputs["x"], 2, out=out["y"])
        return out


class GpuRows(Worker):
    """Returns arrays of its own, one of them strided and one on the host."""

    inputs = (Tensor("x", "float32", [-1, -1]),)
    outputs = (Tensor("y", "float32", [-1, -1]), Tensor("batch", "int64", [-1]))
    max_batch_size = 8
    device = "cuda:0"

    def run(self, inputs, out):
        time.sleep(0.005)
        return {"y": (inputs["x"] * 2)[:, ::-1], "batch": np.full(len(inputs["x"]), len(inputs["x"]))}


class GpuIdentity(Identity):
    device = "cuda:0"


class ReverseWords(Worker):
    inputs = (Tensor("words", object, [-1]),)
    outputs = (Tensor("reversed", object, [-1]),)

    def run(self, inputs, out):
        return {"reversed": inputs["words"][::-1]}


class Texts(Worker):
    """Returns its strings, as `bytes` and, where they are valid UTF-8, as `str`; and doubles BF16."""

    inputs = (Tensor("words", bytes, [-1, "n"]), Tensor("half", "bfloat16", [-1, "m"], optional=True))
    outputs = (Tensor("same", bytes, [-1, "n"]), Tensor("twice", "bfloat16", [-1, "m"], optional=True))
    max_batch_size = 8

    def run(self, inputs, out):
        assert all(type(item) is bytes for item in inputs["words"].flat)
        for place, item in np.ndenumerate(inputs["words"]):
            out["same"][place] = item.decode() if item.isascii() else item
        return {**out, "twice": inputs["half"] + inputs["half"]} if "half" in inputs else out


class Square(Worker):
    inputs = (Tensor("x", "float32", [-1, 2, 2]),)
    outputs = (Tensor("y", "float32", [-1, 2, 2]),)

    def run(self, inputs, out):
        return {"y": inputs["x"].transpose(0, 2, 1)}


class Witness(Worker):
    """Notes each request's value as it finds it before and after a pause, and fills its output with it."""

    inputs = (Tensor("x", "float32", ["n"]),)
    outputs = (Tensor("y", "float32", ["n"]),)

    def run(self, inputs, out):
        x, asked = inputs["x"], inputs.parameters
        before = float(x.min())
        time.sleep(asked["pause"])
        out["y"][:] = x
        with Path(asked["log"]).open("a") as file:
            file.write(f"{asked['value']} {before} {x.max()}\n")
        return out
