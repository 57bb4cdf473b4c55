"""The ONNX models, the requests that are sent to them, and the answers that are due."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.peers.answers import STAMPS, Expected
from benchmarks.peers.servers.model import Arrays, Tensor
from tests.support.models import minilm_onnx, resnet50_onnx

SINGLE, BATCHED, SPREAD = "single", "batched", "spread"
TUNINGS = (SINGLE, BATCHED, SPREAD)
"""One worker on all cores; the same with dynamic batching; a worker with one thread on each core."""
_PATTERN = 65_521  # A prime, so that a block in the wrong place shows.
_IMAGE = 3 * 224 * 224


@dataclass(frozen=True)
class Model:
    name: str
    inputs: tuple[Tensor, ...]
    output: Tensor
    write: Callable[[Model, Path], Path]
    """Gives the ONNX file, which it may write into the folder."""
    formula: Callable[[np.ndarray], np.ndarray] | None = None
    """The exact answer by NumPy. Without it, in-process onnxruntime is the reference."""
    tunings: tuple[str, ...] = (SINGLE,)
    """Tried with several callers; each rival keeps its best. One caller always gets SINGLE."""

    @property
    def batchable(self) -> bool:
        return len(self.output.shape) > 1


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    model: Model
    rows: int
    """The length of the inputs' first axis."""
    seconds: float
    """For each rival and number of callers, over all rounds."""
    rounds: int = 3

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(self.rows if size < 0 else size for size in tensor.shape)

    @property
    def nbytes(self) -> int:
        """Of one request and its answer."""
        tensors = (*self.model.inputs, self.model.output)
        return sum(math.prod(self.shape(each)) * np.dtype(each.dtype).itemsize for each in tensors)

    def new_inputs(self, allocate: Callable[..., np.ndarray] = np.empty) -> dict[str, np.ndarray]:
        inputs = {each.name: allocate(self.shape(each), each.dtype) for each in self.model.inputs}
        _fill(inputs)
        return inputs

    def answers(self, run: Callable[[Arrays], np.ndarray]) -> list[Expected]:
        """One for each stamp. `run` serves a model that has no formula."""
        inputs, formula, found = self.new_inputs(), self.model.formula, []
        first = next(iter(inputs.values()))
        for stamp in STAMPS:
            first.flat[0] = stamp
            found.append(Expected.of(formula(first) if formula else run(inputs), exact=bool(formula)))
        assert len({each.samples for each in found}) == len(STAMPS), "a stale answer would pass"
        return found


def _fill(inputs: Mapping[str, np.ndarray]) -> None:
    random = np.random.default_rng(0)
    for name, array in inputs.items():
        flat = array.reshape(-1)
        size = min(flat.size, _PATTERN)
        if name in ("attention_mask", "token_type_ids"):
            pattern = np.full(size, name == "attention_mask")
        elif array.dtype.kind == "f":
            pattern = random.random(size, np.float32)
        else:
            pattern = random.integers(0, min(np.iinfo(array.dtype).max, 30_000), size, array.dtype)
        whole = flat.size - flat.size % size
        flat[:whole].reshape(-1, size)[:] = pattern
        flat[whole:] = pattern[: flat.size - whole]


def _one_node(operator: str, operands: tuple[str | np.ndarray, ...], model: Model, folder: Path) -> Path:
    def declared(tensor: Tensor) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
        return helper.make_tensor_value_info(tensor.name, kind, ["n" if n < 0 else n for n in tensor.shape])

    constants = [numpy_helper.from_array(each, "constant") for each in operands if not isinstance(each, str)]
    node = helper.make_node(
        operator, [each if isinstance(each, str) else "constant" for each in operands], ["y"]
    )
    graph = helper.make_graph(
        [node], model.name, [declared(model.inputs[0])], [declared(model.output)], constants
    )
    path = folder / f"{model.name}.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)
    return path


def _small_model(
    name: str,
    dtype: str,
    shapes: tuple[tuple[int, ...], tuple[int, ...]],
    node: tuple[str, tuple[str | np.ndarray, ...]],
    formula: Callable[[np.ndarray], np.ndarray],
    tunings: tuple[str, ...] = (SINGLE,),
) -> Model:
    x, y = Tensor("x", dtype, shapes[0]), Tensor("y", dtype, shapes[1])
    return Model(name, (x,), y, partial(_one_node, *node), formula, tunings)


def _minilm(name: str, tokens: int) -> Model:
    names = ("input_ids", "attention_mask", "token_type_ids")
    inputs = tuple(Tensor(each, "int64", (-1, tokens)) for each in names)
    output = Tensor("last_hidden_state", "float32", (-1, tokens, 384))
    return Model(name, inputs, output, lambda *_: minilm_onnx(), tunings=(SPREAD,))


_FLAT, _ROW, _FRAME = (-1,), (-1, 1), (-1, 1080, 1920, 3)
_ECHO = _small_model("echo", "uint32", (_ROW, _ROW), ("Identity", ("x",)), np.copy, (SINGLE, BATCHED))
_TOUCH = _small_model(
    "touch", "float32", (_FLAT, (2,)), ("Gather", ("x", np.array([0, -1]))), lambda x: x[[0, -1]]
)
_READ = _small_model(
    "read", "float32", (_FLAT, (1,)), ("ReduceMax", ("x",)), lambda x: x.max(keepdims=True), (SPREAD,)
)
_ADD = _small_model(
    "inout", "float32", (_FLAT, _FLAT), ("Add", ("x", np.ones((), "float32"))), lambda x: x + 1
)
_INVERT = _small_model("frames", "uint8", (_FRAME, _FRAME), ("Sub", (np.array(255, "uint8"), "x")), np.invert)
_RESNET = Model(
    "resnet50",
    (Tensor("pixel_values", "float32", (-1, 3, 224, 224)),),
    Tensor("logits", "float32", (-1, 1000)),
    lambda *_: resnet50_onnx(),
    tunings=(SPREAD,),
)

WORKLOADS = {
    each.name: each
    for each in (
        Workload("echo", "4-byte echo", _ECHO, 1, 1.0, 5),
        *(
            Workload(f"{model.name}-{size}mb", f"{size} MB, {use}", model, images * _IMAGE, 0.24)
            for model, use in ((_TOUCH, "barely touched"), (_READ, "read whole"), (_ADD, "in and out"))
            for size, images in (("0.6", 1), ("19", 32), ("154", 256))
        ),
        Workload("frames", "1080p frame, inverted", _INVERT, 1, 0.24),
        Workload("minilm-16", "MiniLM, 16 tokens", _minilm("minilm-16", 16), 1, 0.48, 6),
        Workload("minilm", "MiniLM, 128 tokens", _minilm("minilm", 128), 1, 0.48, 6),
        Workload("resnet50", "ResNet-50", _RESNET, 1, 0.72, 6),
    )
}
