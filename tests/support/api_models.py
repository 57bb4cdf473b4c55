"""Small models and requests for the tests of the amdinfer API and of the gateway."""

import textwrap

import numpy as np

import amdinfer
from tests.support.onnx_models import write_onnx

_PRELUDE = """
import json, os, time
import numpy as np
from amdinfer_worker import BadInput, StreamingWorker, Tensor, Worker, triton_model

def as_bytes(text):
    return np.frombuffer(text.encode(), np.uint8)

def wait_at_gate(inputs):
    while "until" in inputs.parameters and not os.path.exists(inputs.parameters["until"]):
        time.sleep(0.002)
"""

_WORKERS = {
    # Gives back its text and the request's parameters.
    "mirror": """
        class Model(Worker):
            inputs = [Tensor("text", np.uint8, [-1])]
            outputs = [Tensor("same_text", np.uint8, [-1]), Tensor("parameters_text", np.uint8, [-1])]

            def run(self, inputs, out):
                if "refuse" in inputs.parameters:
                    raise BadInput(inputs.parameters["refuse"])
                wait_at_gate(inputs)
                parameters = as_bytes(json.dumps(dict(inputs.parameters)))
                return {"same_text": inputs["text"].copy(), "parameters_text": parameters}
        """,
    # Slow enough that overlapping requests are merged, and says how many rows it saw at once.
    "subtract": """
        class Model(Worker):
            max_batch_size = 16
            inputs = [Tensor("a", np.float32, ["n", 2, 3]), Tensor("b", np.float32, ["n", 2, 3])]
            outputs = [Tensor("difference", np.float32, ["n", 2, 3]), Tensor("rows", np.int32, ["n", 1])]

            def run(self, inputs, out):
                time.sleep(0.02)
                out["rows"][:] = len(inputs["a"])
                return {"difference": inputs["a"] - inputs["b"], "rows": out["rows"]}
        """,
    "count": """
        class Model(StreamingWorker):
            inputs = [Tensor("text", np.uint8, [-1])]
            outputs = [Tensor("message_text", np.uint8, [-1])]

            def stream(self, inputs):
                wait_at_gate(inputs)
                for index in range(inputs.parameters["count"]):
                    time.sleep(inputs.parameters.get("sleep", 0))
                    yield {"message_text": np.concatenate([inputs["text"], as_bytes(str(index))])}
                if "refuse" in inputs.parameters:
                    raise BadInput(inputs.parameters["refuse"])
        """,
    "spell": """
        class Model(StreamingWorker):
            inputs = [Tensor("words", object, [-1])]
            outputs = [Tensor("word", object, [1]), Tensor("all", object, [-1])]

            def stream(self, inputs):
                for word in [*inputs["words"], b"end"]:
                    yield {"word": np.array([word], object), "all": inputs["words"]}
        """,
    "halve": """
        class Model(Worker):
            inputs = outputs = [Tensor("x", "bfloat16", [-1])]

            def run(self, inputs, out):
                return {"x": (inputs["x"] / 2).astype(inputs["x"].dtype)}
        """,
    "broken": """
        class Model(Worker):
            inputs = outputs = [Tensor("x", np.uint8, [1])]

            def __init__(self, settings):
                raise OSError("the weights are on fire")

            def run(self, inputs, out):
                return out
        """,
}

# Not one of ours.
_STRINGS_MODEL = """
import triton_python_backend_utils as utils

class TritonPythonModel:
    def execute(self, requests):
        return [utils.InferenceResponse(request.inputs()) for request in requests]
"""
_STRINGS_CONFIG = """
backend: "python"
max_batch_size: 4
input { name: "s" data_type: TYPE_STRING dims: 1 }
output { name: "s" data_type: TYPE_STRING dims: 1 }
"""

_TO_FLOAT = "(int64[batch, 2, 3] numbers) => (float[batch, 2, 3] floats) { floats = Cast<to = 1>(numbers) }"


def write_repository(folder, *names):
    for name in names:
        version = folder / name / "1"
        version.mkdir(parents=True)
        if name == "to_float":
            write_onnx(version, _TO_FLOAT)
            continue
        if name == "strings":
            code, config = _STRINGS_MODEL, _STRINGS_CONFIG
        else:
            code = f"{_PRELUDE}{textwrap.dedent(_WORKERS[name])}\nTritonPythonModel = triton_model(Model)\n"
            config = 'backend: "python"\n'
        (version / "model.py").write_text(code)
        (version.parent / "config.pbtxt").write_text(config)
    return folder


def tensor(data, dtype, shape=None, name=""):
    """An input as scripts make it: flat data, with the type and shape set beside it."""
    array = np.asarray(data, dtype)
    kind = array.dtype.name.replace("float", "fp").capitalize()
    made = amdinfer.InferenceRequestInput()
    made.name = name
    made.datatype = amdinfer.DataType(kind)
    made.shape = array.shape if shape is None else shape
    getattr(made, f"set{kind}Data")(array.reshape(-1))
    return made


def text(data, name=""):
    made = amdinfer.InferenceRequestInput()
    made.name = name
    made.datatype = amdinfer.DataType.STRING
    made.setStringData(data)
    made.shape = [len(data.encode() if isinstance(data, str) else data)]
    return made


def request(*tensors, **parameters):
    made = amdinfer.InferenceRequest()
    for one in tensors:
        made.addInputTensor(one)
    if parameters:
        made.parameters = amdinfer.RequestParameters(parameters.keys(), parameters.values())
    return made
