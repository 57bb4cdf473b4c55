"""Puts the models of probe_sources/ordinary.py into a repository, and checks the one for every type."""

from pathlib import Path

import numpy as np
from tritonclient.utils import np_to_triton_dtype

from tests.support.plain_models import tensors

SOURCE = Path(__file__).with_name("probe_sources").joinpath("ordinary.py").read_text()
NUMBERS = [
    "bool",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
]
WORDS = [b"", b"ab\0\0", b"\xff\xfe", "h\u00e9".encode(), b"\0", b"x" * 70_000]
_TYPES = [(name, np_to_triton_dtype(np.dtype(name)), [-1, -1]) for name in NUMBERS]
_TYPES.append(("words", "STRING", [-1, -1]))
EVERY_TYPE = tensors("input", *_TYPES) + tensors("output", *_TYPES, suffix="_out")


def add_ordinary(repository, name, kind, config=""):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "1/model.py").write_text(f"{SOURCE}\n\nTritonPythonModel = {kind}\n")
    if config:
        (repository / name / "config.pbtxt").write_text(f'backend: "python"\n{config}')


def infer(module, client, model, /, **arrays):
    """Through unchanged tritonclient."""
    inputs = [module.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)) for name, a in arrays.items()]
    for tensor, array in zip(inputs, arrays.values(), strict=True):
        tensor.set_data_from_numpy(array)
    return client.infer(model, inputs)


def check_mirror(module, client):
    random = np.random.default_rng(0)
    for shape in [(2, 3), (1, 1), (0, 3), (64, 257)]:
        size = shape[0] * shape[1]
        # Any bits, so NaNs and the extremes too.
        arrays = {name: np.frombuffer(random.bytes(size * np.dtype(name).itemsize), name) for name in NUMBERS}
        arrays["bool"] = arrays["uint8"] > 127
        arrays["words"] = np.resize(np.array(WORDS[: 5 if size > 6 else 6], object), size)
        arrays = {name: array.reshape(shape) for name, array in arrays.items()}
        result = infer(module, client, "mirror", **arrays)
        for name, array in arrays.items():
            got, wanted = result.as_numpy(f"{name}_out"), array[:, ::-1]
            assert got.shape == shape, name
            if name == "words":
                assert got.tolist() == wanted.tolist()
            else:
                assert got.tobytes() == wanted.tobytes(), name
