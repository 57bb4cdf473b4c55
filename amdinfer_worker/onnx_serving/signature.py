"""Decides an ONNX model's tensors and whether its rows may be merged, from its file, config and a trial."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from amdinfer_worker import Settings, Tensor, WorkerError
from amdinfer_worker.onnx_serving.trial import Findings, try_model
from model_runtime.popef import Model, TensorSpec
from shm.tensors.dtypes import name_of

BATCH_BYTES = 128 << 20
"""A batch limit that nobody chose is the number of rows whose tensors take about this much."""
_TYPICAL_AXIS = 512
BATCH = "batch"

Axis = int | str


@dataclass(frozen=True)
class Signature:
    """Tensors in which an axis has a name only if that name tells an output's size."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    has_batch_axis: bool
    """Whether every tensor begins with the same varying axis."""
    independent_rows: bool

    def natural_batch_size(self) -> int:
        row_bytes = sum(
            tensor.dtype.itemsize * math.prod(_TYPICAL_AXIS if size < 0 else size for size in tensor.dims[1:])
            for tensor in (*self.inputs, *self.outputs)
        )
        rows = min(max(BATCH_BYTES // max(row_bytes, 1), 8), 1 << 20)
        return 1 << (rows.bit_length() - 1)


def read_signature(
    model: Model, settings: Settings, *, batched: bool, may_be_wrong: bool = False
) -> Signature:
    """With `batched`, the operator has said that the first axis is a batch, and is believed.

    For a worker whose output shapes `may_be_wrong`, the file is believed about the rows of an untried model.
    Its outputs can then be written in place.
    """
    # As on Triton, an input that has a value in the file is offered only if the config lists it.
    listed = {tensor.name: tensor for tensor in settings.inputs}
    weights = [spec for spec in model.weights if spec.name in listed]
    offered = _with_config([*model.inputs, *weights], settings.inputs, "input")
    optional = [listed[spec.name] for spec in weights if listed[spec.name].optional]
    sources = [spec for spec in offered if spec.name not in {tensor.name for tensor in optional}]
    results = _with_config(model.outputs, settings.outputs, "output")
    first_axes = [spec.shape[0] if spec.shape else 0 for spec in sources]
    # Two inputs whose first axes have different names need not have the same number of rows.
    same_rows = batched or len({axis for axis in first_axes if isinstance(axis, str)}) <= 1
    rows_vary = bool(sources) and not settings.is_ragged and same_rows and all(map(_varies, first_axes))
    names = {axis: BATCH for axis in first_axes if rows_vary and isinstance(axis, str)}
    inputs = [_name_axes(spec, names, rows_vary) for spec in sources]

    findings = Findings()
    open_questions = {axis for tensor in inputs for axis in tensor.shape if _varies(axis)}
    if batched:
        open_questions.discard(BATCH)
    if open_questions or any(spec.shape is None for spec in results):
        wanted = [spec.name for spec in results]
        findings = try_model(model.source, inputs, wanted, BATCH if rows_vary else None)
    if optional:  # The trial has not seen what other values of theirs would do.
        findings = Findings(findings.observations)
    is_batch = rows_vary and (batched or findings.independent_rows)
    believes_rows = may_be_wrong and not findings.observations
    outputs = [_checked_output(spec, names, findings, is_batch, believes_rows) for spec in results]
    has_batch_axis = rows_vary and all(tensor.shape[:1] == (BATCH,) for tensor in outputs)
    inputs = [*_only_useful_names(inputs, outputs), *optional]
    return Signature(
        _without_zeros(inputs), _without_zeros(outputs), has_batch_axis, findings.independent_rows
    )


def _without_zeros(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A Triton config has no axis of size 0. ONNX Runtime itself refuses an input with another size."""
    return [
        Tensor(tensor.name, tensor.dtype, [axis or -1 for axis in tensor.shape], optional=tensor.optional)
        for tensor in tensors
    ]


def _varies(axis: Axis) -> bool:
    return isinstance(axis, str) or axis < 0


def _with_config(specs: Sequence[TensorSpec], listed: Sequence[Tensor], kind: str) -> list[TensorSpec]:
    """A config may fix an axis, give a shape that the file leaves open, and leave outputs out."""
    by_name = {tensor.name: tensor for tensor in listed}
    if unknown := by_name.keys() - {spec.name for spec in specs}:
        raise WorkerError(
            f"the config lists the {kind} '{min(unknown)}', but the model's {kind}s are "
            f"{[spec.name for spec in specs]}; correct the config, or list no tensors"
        )
    kept = [spec for spec in specs if kind == "input" or not listed or spec.name in by_name]
    for spec in kept:
        if not name_of(spec.dtype):
            fix = "export the model without it" if kind == "input" else "list the other outputs in the config"
            raise WorkerError(
                f"the {kind} '{spec.name}' is {spec.data_type.name}, which cannot be sent; {fix}"
            )
    return [_narrowed(spec, by_name[spec.name], kind) if spec.name in by_name else spec for spec in kept]


def _narrowed(spec: TensorSpec, listed: Tensor, kind: str) -> TensorSpec:
    if spec.dtype == listed.dtype and (spec.shape, listed.dims) == ((), (1,)):
        return spec  # A config has no other way to write a scalar.
    shape = listed.dims if spec.shape is None else spec.shape
    pairs = list(zip(shape, listed.dims, strict=False))
    agrees = len(shape) == len(listed.dims) and all(_varies(own) or size in (own, -1) for own, size in pairs)
    if spec.dtype != listed.dtype or not agrees:
        raise WorkerError(
            f"the config lists the {kind} {listed}, but the model has {spec}; "
            "correct the config (max_batch_size adds a first axis), or list no tensors"
        )
    # The -1 of an output may be what an earlier trial found, against the file's word.
    kept = (own if size < 0 and (kind == "input" or _varies(own)) else size for own, size in pairs)
    return replace(spec, shape=tuple(kept))


def _name_axes(spec: TensorSpec, names: dict[str, str], rows_vary: bool) -> Tensor:
    """Give each varying axis a name of ours. `names` collects them, by the file's name for the axis."""
    if spec.shape is None:
        raise WorkerError(f"the model gives no shape for the input '{spec.name}'; list it in the config")
    shape: list[Axis] = []
    for place, axis in enumerate(spec.shape):
        ours = BATCH if rows_vary and place == 0 else f"{spec.name}[{place}]"
        if isinstance(axis, str):
            shape.append(names.setdefault(axis, ours))
        else:
            shape.append(ours if axis < 0 else axis)
    return Tensor(spec.name, spec.dtype, shape)


def _checked_output(
    spec: TensorSpec, names: Mapping[str, str], findings: Findings, is_batch: bool, believes_rows: bool
) -> Tensor:
    """Keep each size and name that every trial run bore out."""
    runs = [(run.sizes, run.shapes[spec.name]) for run in findings.observations]
    claimed = spec.shape
    if runs and (claimed is None or len(claimed) != len(runs[0][1])):
        claimed = (-1,) * len(runs[0][1])
    if claimed is None:
        raise WorkerError(f"the model gives no shape for the output '{spec.name}'; list it in the config")
    shape: list[Axis] = []
    for place, axis in enumerate(claimed):
        seen = [(sizes, actual[place] if place < len(actual) else None) for sizes, actual in runs]
        if place == 0 and (is_batch or (believes_rows and names.get(str(axis)) == BATCH)):
            shape.append(BATCH)
        elif isinstance(axis, int):
            shape.append(axis if all(size == axis for _, size in seen) else -1)
        elif findings.steady_shapes and axis in names:
            shape.append(names[axis] if all(size == sizes[names[axis]] for sizes, size in seen) else -1)
        else:
            shape.append(-1)
    return Tensor(spec.name, spec.dtype, shape)


def _only_useful_names(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    """Name an input axis once, and only for an output: ONNX lets axes of one name differ in size."""
    wanted: set[Axis] = {axis for tensor in outputs for axis in tensor.shape if isinstance(axis, str)}
    tensors = []
    for tensor in inputs:
        shape = []
        for axis, size in zip(tensor.shape, tensor.dims, strict=True):
            shape.append(axis if axis in wanted else size)
            wanted.discard(axis)
        tensors.append(Tensor(tensor.name, tensor.dtype, shape))
    return tensors
