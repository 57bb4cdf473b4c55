"""Models that know nothing of this project, for the wrappers' tests. Each returns its inputs."""

MODEL = """
import time
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        inputs = {tensor.name(): tensor for tensor in request.inputs()}
        if "fail" in inputs:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("asked to fail"))
        if "stall" in inputs:
            time.sleep(0.5)
        return pb_utils.InferenceResponse([
            tensor if name == "same" else pb_utils.Tensor.from_dlpack(name + "_out", tensor)
            for name, tensor in inputs.items()
        ])
"""


def tensors(side, *declared, suffix=""):
    optional = "optional: true" if side == "input" else ""
    return "".join(
        f'{side} {{ name: "{name}{suffix}" data_type: TYPE_{datatype} dims: {dims} {optional} }}\n'
        for name, datatype, dims in declared
    )


ROWS = [("x", "FP32", [3]), ("ids", "INT32", [-1])]
MIXED = [("small", "INT8", [3]), ("wide", "FP64", [-1])]
SAME = ("same", "INT32", [2])
WORDS = ("words", "STRING", [-1])
CONFIGS = {
    "batched": "max_batch_size: 4\n"
    + tensors("input", *ROWS, ("fail", "BOOL", [1]), ("stall", "BOOL", [1]))
    + tensors("output", *ROWS, suffix="_out"),
    "unbatched": tensors("input", *MIXED, SAME, WORDS)
    + tensors("output", *MIXED, suffix="_out")
    + tensors("output", SAME),
}


def write_plain_models(repository, names=CONFIGS):
    for name in names:
        (repository / name / "1").mkdir(parents=True)
        (repository / name / "1/model.py").write_text(MODEL)
        instance = "instance_group { kind: KIND_CPU }\n"
        (repository / name / "config.pbtxt").write_text(f'backend: "python"\n{instance}{CONFIGS[name]}')
    return repository
