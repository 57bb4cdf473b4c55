"""A model behind a pool of wrappers: what Morpheus's inference worker does around them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shm.tensors.any_array import import_cupy
from shm.wrappers.devices import BufferFactory, buffer_factory
from shm.wrappers.inout import array_for, config_for, room_for, row_limit
from shm.wrappers.pool import DEFAULT_SIZE, ResourcePool
from shm.wrappers.triton_client import TritonClient
from shm.wrappers.wrapper import DEFAULT_TIMEOUT, InputWrapper, ShmInputWrapper


class PooledModel:
    """Maps names, splits and rejoins batches, and returns each wrapper whatever happens.

    Threads may share it over gRPC; tritonclient's HTTP client is for one thread. The sizing arguments
    are those of `TritonInOut.from_model`. With `require_shared_memory` it uses `ShmInputWrapper`.
    `inputs` and `outputs` hold a `TritonInOut` for each of the model's names.
    """

    def __init__(
        self,
        client: Any,
        model_name: str,
        *,
        max_batch_size: int | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        input_mapping: Mapping[str, str] | None = None,
        output_mapping: Mapping[str, str] | None = None,
        force_convert_inputs: bool = False,
        require_shared_memory: bool = False,
        device: str | BufferFactory = "auto",
        pool_size: int = DEFAULT_SIZE,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        info = TritonClient(client).describe(model_name)
        self.model_name = model_name
        self.max_batch_size = row_limit(info, model_name, max_batch_size)
        shapes, rows = shapes or {}, self.max_batch_size
        config = config_for(info, rows, shapes, input_mapping or {}, output_mapping or {})
        self.inputs = {t.name: config[t.name] for t in info.inputs}
        # For a name that both sides have, `config` and `shapes` speak of the input.
        shapes = {name: shape for name, shape in shapes.items() if name not in self.inputs}
        self.outputs = {t.name: room_for(t, rows, shapes, output_mapping or {}) for t in info.outputs}
        if len({tensor.mapped_name for tensor in self.outputs.values()}) < len(self.outputs):
            raise ValueError(f"output_mapping gives two outputs of '{model_name}' the same name")
        self._force, self._timeout = force_convert_inputs, timeout
        wrapper, factory = ShmInputWrapper if require_shared_memory else InputWrapper, buffer_factory(device)
        self.pool = ResourcePool(lambda: wrapper(client, model_name, config, device=factory), pool_size)

    def infer(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Take and return tensors by the pipeline's names. Those that the model does not take are ignored."""
        inputs = {
            t.name: array_for(t, tensors[t.mapped_name])
            for t in self.inputs.values()
            if t.mapped_name in tensors
        }
        if not inputs:
            wanted = ", ".join(tensor.mapped_name for tensor in self.inputs.values())
            raise KeyError(f"'{self.model_name}' takes {wanted}, but got {', '.join(tensors) or 'nothing'}")
        parts = self._split(inputs)
        with self.pool.borrow(self._timeout) as wrapper:
            results = [
                wrapper.infer(p, force_convert_inputs=self._force, timeout=self._timeout) for p in parts
            ]
        return {
            self.outputs[name].mapped_name: _join([result[name] for result in results]) for name in results[0]
        }

    def close(self) -> None:
        """Free the wrappers. The client stays open."""
        self.pool.close()

    def __enter__(self) -> PooledModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _split(self, inputs: dict[str, Any]) -> list[dict[str, Any]]:
        limit = self.max_batch_size
        rows = {name: len(array) if array.ndim else 0 for name, array in inputs.items()}
        total = max(rows.values())
        if not limit or total <= limit:
            return [inputs]
        if min(rows.values()) != total:
            raise ValueError(
                f"a batch above {limit} rows is split, so its inputs need equal rows, not {rows}"
            )
        return [
            {name: a[start : start + limit] for name, a in inputs.items()} for start in range(0, total, limit)
        ]


def _join(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    with parts[0].device:
        return import_cupy().concatenate(parts)
