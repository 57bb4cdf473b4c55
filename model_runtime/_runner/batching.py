"""Cut requests into the model's batches, and put the results back together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from model_runtime._core.arrays import Array, overlap
from model_runtime._core.contract import Feeds, Targets, memory_of, uses_gpu_memory
from model_runtime._core.tensor_spec import TensorSpec, is_fixed
from model_runtime._devices.engine import deliver
from model_runtime._errors import ExecutionError, InvalidTensorError
from model_runtime._runner.futures import Outcome

Run = Callable[[Feeds, Targets], dict[str, Array]]
_ROWS = "rows of the request"


@dataclass(eq=False)
class Request:
    feeds: Feeds
    targets: Targets
    outcome: Outcome
    rows: int = 1
    """What it counts as in the queue: its real rows only if it has a `merge_key`."""
    merge_key: object = None
    """Requests with equal keys can share a batch. With None, the request runs whole and alone."""
    arrived: float = 0.0
    rows_taken: int = 0
    results: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Piece:
    """Some rows of a request. A request's pieces run in order."""

    request: Request
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


class Batching:
    """How one model's batch axis is filled.

    A fixed axis takes exactly `size` rows, so requests are split and padded. An axis that may vary takes
    whole requests up to `size` rows, and a larger request as it is.
    """

    def __init__(
        self, axis: int, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], max_rows: int
    ) -> None:
        if not inputs:
            raise ValueError("batching_dim is set, but the model has no input that is not frozen")
        first = _batch_axis(inputs[0], axis)
        self.axis = axis
        self.fixed = is_fixed(first)
        self.size = int(first) if self.fixed else max_rows
        for spec in (*inputs, *outputs):
            if spec.shape is None and spec in outputs:
                continue  # Its rows are counted after each run.
            size = _batch_axis(spec, axis)
            if self.size == 0 or (is_fixed(size) and size != first):
                raise ValueError(
                    f"batching_dim is {axis}, but {inputs[0]} and {spec} differ on that axis. Every input "
                    "and output needs the batch axis; put an input that lacks it in frozen_inputs"
                )
        self._row_names = {_batch_axis(spec, axis) for spec in inputs} if not self.fixed else set()

    def relax(self, spec: TensorSpec) -> TensorSpec:
        """The tensor as callers see it: with any number of rows."""
        if spec.shape is None:
            return spec
        axes = (_ROWS if isinstance(axis, str) and axis in self._row_names else axis for axis in spec.shape)
        return replace(spec, shape=tuple(_ROWS if i == self.axis else axis for i, axis in enumerate(axes)))

    def measure(self, request: Request) -> None:
        """Count a request's rows, and decide what it may be merged with."""
        rows = {name: array.shape[self.axis] for name, array in request.feeds.items()}
        count = next(iter(rows.values()))
        if any(other != count for other in rows.values()):
            raise InvalidTensorError(f"the inputs differ in their rows along batching_dim: {rows}")
        on_gpu = uses_gpu_memory(request.feeds, request.targets)
        if on_gpu and self.fixed and count != self.size:
            raise InvalidTensorError(
                f"GPU arrays are not split or padded: give {self.size} rows, not {count}"
            )
        if on_gpu or (count >= self.size and not self.fixed):
            request.rows = self.size
        elif count == 0 and not self.fixed:
            request.rows = 1
        else:
            request.rows = count
            request.merge_key = sorted(
                (name, self._with_rows(array.shape, 0)) for name, array in request.feeds.items()
            )

    def is_whole_batch(self, piece: Piece) -> bool:
        """Whether this piece, alone, is its entire request and needs no padding."""
        rows = piece.request.rows
        return piece.rows == rows and (rows == self.size or not self.fixed)

    def run(self, pieces: Sequence[Piece], run: Run) -> None:
        """Run one batch. If it fails, its pieces run again one by one, so that only the culprit fails."""
        try:
            outputs = self._run_together(pieces, run)
        except Exception as error:
            if len(pieces) == 1:
                pieces[0].request.outcome.fail(error)
            else:
                for piece in pieces:
                    self.run([piece], run)
            return
        first = 0
        for piece in pieces:
            last = first + piece.rows
            try:
                self._store(piece, {name: self._rows(array, first, last) for name, array in outputs.items()})
            except Exception as error:
                piece.request.outcome.fail(error)
            first = last

    def _run_together(self, pieces: Sequence[Piece], run: Run) -> dict[str, Array]:
        for piece in pieces:
            if piece.start == 0 and piece.stop < piece.request.rows:
                _copy_overlapped_inputs(piece.request)
        count = sum(piece.rows for piece in pieces)
        total = self.size if self.fixed else count
        feeds: Feeds = {}
        for name, sample in pieces[0].request.feeds.items():
            parts = [self._rows(piece.request.feeds[name], piece.start, piece.stop) for piece in pieces]
            if total > count:
                shape = self._with_rows(sample.shape, total - count)
                parts.append(np.full(shape, "" if sample.dtype.hasobject else 0, sample.dtype))
            feeds[name] = np.concatenate(parts, self.axis) if len(parts) > 1 else parts[0]
            feeds[name] = np.ascontiguousarray(feeds[name])

        outputs = run(feeds, self._targets_in_place(pieces[0]) if len(pieces) == 1 and count == total else {})
        for name, array in outputs.items():
            if array.shape[self.axis : self.axis + 1] != (total,):
                raise ExecutionError(
                    f"output '{name}' is {list(array.shape)} for a batch of {total} rows, so batching_dim "
                    f"{self.axis} does not suit this model"
                )
        return outputs

    def _targets_in_place(self, piece: Piece) -> Targets:
        request = piece.request
        arrays = {**request.results, **request.targets}
        rows = {
            name: self._rows(array, piece.start, piece.stop)
            for name, array in arrays.items()
            if isinstance(array, np.ndarray) and array.shape[self.axis : self.axis + 1] == (request.rows,)
        }
        return {name: array for name, array in rows.items() if array.flags.c_contiguous}

    def _store(self, piece: Piece, outputs: dict[str, np.ndarray]) -> None:
        request = piece.request
        for name, part in outputs.items():
            if name not in request.results:
                shape, target = self._with_rows(part.shape, request.rows), request.targets.get(name)
                in_place = isinstance(target, np.ndarray) and target.shape == shape
                request.results[name] = target if in_place else np.empty(shape, part.dtype)  # type: ignore[assignment]
            # NumPy skips the copy when the run wrote these rows in place.
            deliver(name, part, self._rows(request.results[name], piece.start, piece.stop))
        if piece.stop == request.rows:
            results: dict[str, Array] = dict(request.results)
            for name, target in request.targets.items():
                if target is not results[name]:
                    results[name] = deliver(name, results[name], target)
            request.outcome.succeed(results)

    def _rows(self, array: Array, start: int, stop: int) -> np.ndarray:
        assert isinstance(array, np.ndarray)
        return array[(slice(None),) * self.axis + (slice(start, stop),)]

    def _with_rows(self, shape: tuple[int, ...], rows: int) -> tuple[int, ...]:
        return (*shape[: self.axis], rows, *shape[self.axis + 1 :])


def _copy_overlapped_inputs(request: Request) -> None:
    """A split request's first outputs must not overwrite the input rows that have yet to run."""
    for name, array in request.feeds.items():
        if any(overlap(array, memory_of(target)) for target in request.targets.values()):
            request.feeds[name] = np.array(array)


def _batch_axis(spec: TensorSpec, axis: int) -> int | str:
    if spec.shape is None or axis >= len(spec.shape):
        raise ValueError(
            f"batching_dim is {axis}, but {spec} has no such axis. Every input and output needs the batch "
            "axis; put an input that lacks it in frozen_inputs"
        )
    return spec.shape[axis]
