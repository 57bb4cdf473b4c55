"""The room that a wrapper keeps for each tensor of a model."""

from __future__ import annotations

import math
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shm.tensors.any_array import as_array
from shm.tensors.dtypes import BY_TRITON_NAME
from shm.wrappers.triton_client import DeclaredTensor, ModelInfo, TritonClient


@dataclass
class TritonInOut:
    """One input or output. `shape` is the largest that it takes, with -1 where only `bytes` limits it.

    A tensor with no room (`bytes` is 0), and any BYTES or BF16 tensor, travels in the message.
    A wrapper works on its own copy, and fills in `offset` and `ptr` there.
    """

    name: str
    bytes: int
    datatype: str
    shape: Sequence[int]
    mapped_name: str = ""
    offset: int = 0
    ptr: Any = None

    def __post_init__(self) -> None:
        self.mapped_name = self.mapped_name or self.name

    @staticmethod
    def from_model(
        client: Any,
        model_name: str,
        *,
        max_batch_size: int | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        input_mapping: Mapping[str, str] | None = None,
        output_mapping: Mapping[str, str] | None = None,
    ) -> dict[str, TritonInOut]:
        """A wrapper's config, from the server's description of the model.

        `max_batch_size` sizes the first axis where it varies, and defaults to the model's own limit.
        `shapes` gives the largest whole shape of a tensor in which any other axis varies; without one
        it gets no room. The mappings run from the model's names to the pipeline's.
        """
        info = TritonClient(client).describe(model_name)
        rows = row_limit(info, model_name, max_batch_size)
        return config_for(info, rows, shapes or {}, input_mapping or {}, output_mapping or {})


def row_limit(info: ModelInfo, model_name: str, requested: int | None) -> int:
    """The most rows in one request, or 0 for no limit."""
    if requested is None:
        return info.usual_rows
    if requested < 1 or 0 < info.max_batch_size < requested:
        allowed = f"from 1 to {info.max_batch_size}" if info.max_batch_size else "at least 1"
        raise ValueError(f"max_batch_size must be {allowed} for '{model_name}', not {requested}")
    return requested


def config_for(
    info: ModelInfo,
    rows: int,
    shapes: Mapping[str, Sequence[int]],
    input_mapping: Mapping[str, str],
    output_mapping: Mapping[str, str],
) -> dict[str, TritonInOut]:
    names = [tensor.name for tensor in (*info.inputs, *info.outputs)]
    if unknown := [name for name in shapes if name not in names]:
        raise ValueError(f"`shapes` names '{unknown[0]}', but the model's tensors are {', '.join(names)}")
    config = {tensor.name: room_for(tensor, rows, shapes, input_mapping) for tensor in info.inputs}
    # An output with an input's name gets no room of its own.
    outputs = (tensor for tensor in info.outputs if tensor.name not in config)
    return config | {tensor.name: room_for(tensor, rows, shapes, output_mapping) for tensor in outputs}


def room_for(
    tensor: DeclaredTensor, rows: int, shapes: Mapping[str, Sequence[int]], mapping: Mapping[str, str]
) -> TritonInOut:
    shape = _largest_shape(tensor, rows, shapes.get(tensor.name))
    dtype = BY_TRITON_NAME.get(tensor.datatype)
    nbytes = 0 if dtype is None or -1 in shape else math.prod(shape) * dtype.itemsize
    return TritonInOut(tensor.name, nbytes, tensor.datatype, shape, mapping.get(tensor.name, tensor.name))


def array_for(tensor: TritonInOut, data: Any) -> Any:
    if tensor.datatype == "BYTES":
        return np.asarray(data, dtype=object)
    return as_array(data, BY_TRITON_NAME.get(tensor.datatype, np.uint8), [-1, *tensor.shape[1:]])


def _largest_shape(tensor: DeclaredTensor, rows: int, given: Sequence[int] | None) -> list[int]:
    shape = list(tensor.shape)
    if given is None:
        return [rows, *shape[1:]] if rows and shape[:1] == [-1] else shape
    if len(given) != len(shape) or any(
        size < 0 or fixed not in (-1, size) for fixed, size in zip(shape, given, strict=True)
    ):
        raise ValueError(
            f"`shapes` gives {list(given)} for '{tensor.name}', which the model declares as {shape}"
        )
    return list(map(int, given))


def lay_out(config: Mapping[str, Any]) -> tuple[dict[str, TritonInOut], int]:
    """Return a copy of a config with each tensor on a page boundary, as XRT needs, and the total size."""
    tensors, end = {}, 0
    for key, given in config.items():
        if given.datatype not in (*BY_TRITON_NAME, "BYTES", "BF16"):
            raise ValueError(f"'{key}' has the datatype {given.datatype!r}; use Triton's names, such as FP32")
        if given.bytes < 0:
            raise ValueError(f"'{key}' cannot have {given.bytes} bytes")
        nbytes = int(given.bytes) if given.datatype in BY_TRITON_NAME else 0
        shape = list(map(int, given.shape))
        tensors[key] = TritonInOut(key, nbytes, given.datatype, shape, given.mapped_name, end)
        end += -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    return tensors, max(end, mmap.PAGESIZE)
