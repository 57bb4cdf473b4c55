"""What the PyTorch and TensorFlow workers share. Their files do not say what tensors they take."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from amdinfer_worker import Arrays, BadInput, Declaration, Inputs, Settings, Tensor, Worker, WorkerError
from amdinfer_worker.loading.batching import batch_delay, requested_batch_size
from amdinfer_worker.loading.parameters import bounded


def stands_in_for_triton(settings: Settings) -> bool:
    """Whether the config was written for NVIDIA's backend, so that amdinfer's defaults do not apply."""
    return settings.config.get("backend") in ("pytorch", "tensorflow")


def declare_tensors(settings: Settings, *, channels_first: bool) -> Declaration:
    """The tensors that the config lists, else the image classifier that amdinfer's parameters describe."""
    if bool(settings.inputs) != bool(settings.outputs):
        raise WorkerError(f"the config of '{settings.name}' must list both inputs and outputs, or neither")
    if settings.inputs:
        return Declaration(settings.inputs, settings.outputs, settings.max_batch_size, batch_delay(settings))
    if stands_in_for_triton(settings):
        raise WorkerError(
            f"the file of '{settings.name}' does not say what tensors it takes; list them in its config.pbtxt"
        )
    side = bounded(settings, "input_size", 224, 1, 8192)
    channels = bounded(settings, "image_channels", 3, 1, 64)
    classes = bounded(settings, "output_classes", 1000, 1, 1 << 24)
    image = (channels, side, side) if channels_first else (side, side, channels)
    return Declaration(
        [Tensor("input", np.float32, ["batch", *image])],
        [Tensor("output", np.float32, ["batch", classes])],
        requested_batch_size(settings) or 1,
        batch_delay(settings),
    )


def numbered_places(names: Sequence[str]) -> Sequence[int]:
    """The numbers of names like OUTPUT__1, if all are such, and else their order."""
    numbers = [re.fullmatch(r".*?__([0-9]{1,4})", name) for name in names]
    return [int(number[1]) for number in numbers if number] if all(numbers) else range(len(names))


def blank_inputs(declaration: Declaration, rows: int = 1) -> Arrays | None:
    """Zeros for a trial run, or None where only a caller knows what sizes and values are valid."""
    blanks = {}
    for tensor in declaration.inputs:
        shape = (rows, *tensor.dims[1:]) if declaration.max_batch_size else tensor.dims
        if -1 in shape or tensor.dtype.kind != "f":
            return None
        blanks[tensor.name] = np.zeros(shape, tensor.dtype)
    return blanks


def run_on_blanks(worker: Worker, declaration: Declaration) -> bool:
    """Run once, so that a wrong parameter fails the load. Returns False if it made no run."""
    # A run would change a model that keeps state, and NVIDIA's backends make none unasked.
    if stands_in_for_triton(worker.settings) or "sequence_batching" in worker.settings.config:
        return False
    if (blanks := blank_inputs(declaration)) is None:
        return False
    try:
        worker.run(Inputs(blanks), {})
    except BadInput as error:
        raise WorkerError(
            f"the model cannot run on {', '.join(map(str, declaration.inputs))}; correct the parameters "
            f"'input_size' and 'image_channels', or the inputs in the config ({error})"
        ) from None
    return True


def as_declared(declaration: Declaration, results: Sequence[Any], inputs: Arrays) -> Arrays:
    """Name a model's results in order. Axes of size 1 are forgiven, as in `[batch, 1, 1, classes]`."""
    outputs = {}
    for tensor, array in zip(declaration.outputs, results, strict=True):
        shape = tensor.dims
        if declaration.max_batch_size:
            shape = (len(next(iter(inputs.values()))), *shape[1:])
        if array.shape != shape and -1 not in shape:
            if _squeezed(array.shape) != _squeezed(shape):
                raise WorkerError(
                    f"the model gave '{tensor.name}' the shape {list(array.shape)}, not {list(shape)}; "
                    "correct the parameter 'output_classes', or the outputs in the config"
                )
            array = array.reshape(shape)
        outputs[tensor.name] = array
    return outputs


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
