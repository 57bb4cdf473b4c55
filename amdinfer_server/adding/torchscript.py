"""A TorchScript file does not say what tensors it gives, so this runs it to find out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from amdinfer_server.errors import InvalidRequest, require_extra
from amdinfer_server.inputs.made_up import made_up
from amdinfer_worker import Inputs, Worker, WorkerError
from amdinfer_worker.frameworks.torch_tensors import from_torch, to_torch
from shm.tensors import dtypes
from shm.tensors.contract import Contract
from shm.tensors.model_config import config_tensors, config_type
from shm.tensors.spec import Tensor, mismatch

_TRIAL_SIZES = ((2, 64), (3, 96))
"""For a first axis that varies, and for any other. An output axis varies if the two runs differ in it."""


def tensors(file: Path, given: Sequence[tuple[tuple[int, ...], str]], batched: bool) -> dict[str, Any]:
    """The `input` and `output` lists of its config."""
    require_extra("torch", "a TorchScript model", "torch")
    from amdinfer_worker.frameworks.torchscript import load_script

    module = load_script(file, "cpu")
    inputs = _inputs(module, given)
    first, second = (_run(module, inputs, *sizes) for sizes in _TRIAL_SIZES)
    if [(name, a.ndim) for name, a in first.items()] != [(name, a.ndim) for name, a in second.items()]:
        raise InvalidRequest("the model's outputs change with its inputs' sizes; give --input fixed sizes")
    outputs = [
        Tensor(name, a.dtype, [x if x == y else -1 for x, y in zip(a.shape, second[name].shape, strict=True)])
        for name, a in first.items()
    ]
    if batched:
        rows = (_TRIAL_SIZES[0][0],)
        for tensor in (*inputs, *outputs):
            if tensor.dims[:1] != (-1,) or (tensor in outputs and first[tensor.name].shape[:1] != rows):
                raise InvalidRequest(
                    f"--batch-size needs a first axis of rows, like N,3, but there is {tensor}"
                )
    return {
        "input": [_entry(tensor, batched) for tensor in inputs],
        "output": [_entry(tensor, batched) for tensor in outputs],
    }


def lists(config: Mapping[str, Any], given: Sequence[tuple[tuple[int, ...], str]]) -> bool:
    """Whether a config has the inputs that --input gives."""
    listed = [(tensor.dims, tensor.dtype) for tensor in config_tensors(config, "input", reshaped=True)]
    return listed == [(shape, _dtype(name)) for shape, name in given]


def check_runs(worker: Worker, contract: Contract) -> None:
    """That a new file gives the tensors which the config has from an older one."""
    arrays = _made_up(contract.inputs, min(2, contract.max_batch_size or 2), _TRIAL_SIZES[0][1])
    outputs = worker.run(Inputs(zip((tensor.name for tensor in contract.inputs), arrays, strict=True)), {})
    for name, array in outputs.items():
        if problem := mismatch(contract.outputs, name, array.dtype, array.shape):
            raise InvalidRequest(f"the output {problem}, as the config says; add it under another --name")


def _dtype(name: str) -> np.dtype:
    try:
        return dtypes.supported(
            {"bf16": "bfloat16"}.get(name) or dtypes.BY_TRITON_NAME.get(name.upper(), name)
        )
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"--input: {error}") from None


def _made_up(inputs: Sequence[Tensor], rows: int, other: int) -> list[np.ndarray]:
    return [
        made_up(
            tensor, [size if size > 0 else other if place else rows for place, size in enumerate(tensor.dims)]
        )
        for tensor in inputs
    ]


def _inputs(module: Any, given: Sequence[tuple[tuple[int, ...], str]]) -> list[Tensor]:
    _self, *arguments = module.forward.schema.arguments
    needed = [argument.name for argument in arguments if not argument.has_default_value()]
    if not max(len(needed), 1) <= len(given) <= len(arguments):
        raise InvalidRequest(
            f"a TorchScript file does not record its shapes; give one --input for each argument of "
            f"forward({', '.join(needed)}), such as --input N,3,224,224 or --input N,tokens:int64"
        )
    try:
        return [
            Tensor(argument.name, _dtype(dtype), shape)
            for argument, (shape, dtype) in zip(arguments, given, strict=False)
        ]
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"--input: {error}") from None


def _run(module: Any, inputs: Sequence[Tensor], rows: int, other: int) -> dict[str, np.ndarray]:
    import torch

    arrays = _made_up(inputs, rows, other)
    try:
        with torch.inference_mode():
            result = module(*(to_torch(array, "cpu", copy=False) for array in arrays))
    except (RuntimeError, torch.jit.Error) as error:
        tried = ", ".join(f"{array.dtype} {list(array.shape)}" for array in arrays)
        cause = str(error).strip().rpartition("\n")[2]
        raise InvalidRequest(f"the model cannot run on {tried} ({cause}); correct --input") from None
    if isinstance(result, list | tuple):
        names = getattr(result, "_fields", None) or [f"output{index}" for index in range(len(result))]
        result = dict(zip(names, result, strict=True))
    named = result if isinstance(result, dict) else {"output": result}
    try:
        outputs = {str(name): from_torch(value, "cpu") for name, value in named.items()}
        for array in outputs.values():
            dtypes.supported(array.dtype)
    except (WorkerError, TypeError):
        raise InvalidRequest(
            "the model must return a tensor, or a tuple, list or dict of tensors, in types that NumPy has"
        ) from None
    return outputs


def _entry(tensor: Tensor, batched: bool) -> dict[str, Any]:
    dims = list(tensor.dims[batched:])
    entry = {"name": tensor.name, "data_type": config_type(tensor.dtype), "dims": dims or [1]}
    return {**entry, "reshape": {"shape": []}} if batched and not dims else entry
