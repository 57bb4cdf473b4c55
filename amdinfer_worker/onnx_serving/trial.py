"""Runs a model on made-up inputs, to learn what its file cannot be trusted to say.

Exporters name axes carelessly, and nothing in a file says whether one row of a batch affects another.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime

from amdinfer_worker import Tensor
from amdinfer_worker.loading.cores import usable_cores
from amdinfer_worker.onnx_serving.model_reader import data_files

if TYPE_CHECKING:
    from amdinfer_worker.onnx_serving.operators import Operators

MAX_MODEL_BYTES = 1 << 30
_MAX_INPUT_ELEMENTS = 1 << 23
# The size of the first free axis, and what each further one adds. Odd sizes expose axes that are rounded;
# image models may accept only larger, round ones.
_SIZE_STEPS = ((5, 2), (67, 34), (64, 32))

_Feed = dict[str, np.ndarray]


@dataclass(frozen=True)
class Observation:
    """One run: the size given to each named input axis, and the shape of each output."""

    sizes: Mapping[str, int]
    shapes: Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Findings:
    observations: Sequence[Observation] = ()
    """Empty if the model could not be tried."""
    independent_rows: bool = False
    steady_shapes: bool = False
    """Whether the outputs' shapes follow from the inputs' shapes, whatever the values."""


def try_model(
    source: Path | bytes, inputs: Sequence[Tensor], outputs: Sequence[str], batch_axis: str | None
) -> Findings:
    """Every input axis that varies must have a name."""
    if size_with_weights(source) > MAX_MODEL_BYTES:
        return Findings()
    # Importing `onnx` takes a fifth of a small instance's start, and most instances need no trial.
    from amdinfer_worker.onnx_serving.operators import read_operators

    operators = read_operators(source)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = usable_cores()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # ONNX Runtime's errors share no base class. A model that is really broken says so when it is loaded.
    try:
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    except Exception:
        return Findings()
    for first, step in _SIZE_STEPS:
        try:
            return _Trial(session, inputs, outputs, batch_axis).findings(operators, first, step)
        except Exception:
            continue
    return Findings()


def size_with_weights(source: Path | bytes) -> int:
    if isinstance(source, bytes):
        return len(source)
    files = [source, *(source.parent / name for name in data_files(source))]
    return sum(file.stat().st_size for file in files if file.is_file())


class _Trial:
    def __init__(
        self,
        session: onnxruntime.InferenceSession,
        inputs: Sequence[Tensor],
        outputs: Sequence[str],
        batch_axis: str | None,
    ) -> None:
        self._session = session
        self._inputs, self._outputs = inputs, list(outputs)
        self._batch_axis = batch_axis
        self._random = np.random.default_rng(0)
        self._observations: list[Observation] = []

    def findings(self, operators: Operators, first: int, step: int) -> Findings:
        sizes = self._sizes(first, step, rows=3)
        feed = self._feed(sizes)
        results = self._run(feed, sizes)
        independent = not operators.may_mix_rows and self._rows_are_independent(feed, results, sizes)
        other_sizes = self._sizes(first + step, step, rows=1)
        self._run(self._feed(other_sizes), other_sizes)
        would_show_rounding = first % 2 == 1
        steady = would_show_rounding and not operators.may_change_sizes
        return Findings(self._observations, independent, steady)

    def _rows_are_independent(self, feed: _Feed, results: list[np.ndarray], sizes: dict[str, int]) -> bool:
        if self._batch_axis is None or any(result.shape[:1] != (3,) for result in results):
            return False
        # With equal shapes the same kernels run, so a new middle row must not change one bit of the others.
        neighbours = self._feed(sizes, scale=8)
        for name, array in neighbours.items():
            array[::2] = feed[name][::2]
        changed = self._run(neighbours, sizes)
        if not all(np.array_equal(old[::2], new[::2]) for old, new in zip(results, changed, strict=True)):
            return False
        if all(np.array_equal(old, new) for old, new in zip(results, changed, strict=True)):
            return False  # The outputs ignore these inputs, so the runs show nothing.
        # Nor may a row's place or the size of its batch matter, beyond rounding.
        alone = self._run({name: array[2:] for name, array in feed.items()}, sizes | {self._batch_axis: 1})
        return all(_close(batch[2:], row) for batch, row in zip(results, alone, strict=True))

    def _sizes(self, first: int, step: int, rows: int) -> dict[str, int]:
        names = dict.fromkeys(
            axis for tensor in self._inputs for axis in tensor.shape if isinstance(axis, str)
        )
        sizes = {name: first + step * place for place, name in enumerate(names)}
        return sizes if self._batch_axis is None else sizes | {self._batch_axis: rows}

    def _feed(self, sizes: Mapping[str, int], scale: float = 1) -> _Feed:
        feed = {}
        for tensor in self._inputs:
            shape = [sizes[axis] if isinstance(axis, str) else axis for axis in tensor.shape]
            if math.prod(shape) > _MAX_INPUT_ELEMENTS:
                raise MemoryError("the input is too large for a trial")
            noise = self._random.random(shape)
            # Positive floats suit logarithms and roots; 0 and 1 suit masks and index any table.
            values = (noise + 0.01) * scale if tensor.dtype.kind == "f" else noise * scale**0.5 < 0.7
            if tensor.dtype.hasobject:
                values = np.char.mod("%d", np.asarray(noise * 100 * scale, int))
            feed[tensor.name] = np.asarray(values, tensor.dtype)
        return feed

    def _run(self, feed: _Feed, sizes: Mapping[str, int]) -> list[np.ndarray]:
        results = self._session.run(self._outputs, feed)
        shapes = {name: result.shape for name, result in zip(self._outputs, results, strict=True)}
        self._observations.append(Observation(sizes, shapes))
        return [np.array(result) for result in results]


def _close(expected: np.ndarray, actual: np.ndarray) -> bool:
    if expected.shape != actual.shape or expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    tolerance = max(1e-4, 4 * float(np.finfo(expected.dtype).eps))
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(expected, actual, rtol=0, atol=tolerance * largest)
