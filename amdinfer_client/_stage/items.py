"""From a stage's items to requests, and from their results back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

import shm
from amdinfer_client import _errors as errors
from amdinfer_client._routing import Result, Signature
from amdinfer_client._routing.inputs import as_arrays
from amdinfer_client._routing.result import result_of
from amdinfer_client._stage.slots import Slot
from shm.limits import INLINE_BYTES
from shm.memory import host
from shm.tensors.dtypes import TRITON_NAMES
from shm.tensors.model_config import usual_rows

Piece = dict[str, Any]


class Item:
    """One item, while its pieces are in flight."""

    __slots__ = ("error", "index", "pieces", "results", "slot", "unanswered")

    def __init__(self, index: int, given: object) -> None:
        self.index = index
        self.slot = given if type(given) is Slot else None
        self.pieces: list[Piece] = []
        self.unanswered = 0
        self.results: list[Result] = []
        self.error: Exception | None = None

    def release(self) -> None:
        self.pieces = []
        if self.slot is not None:
            self.slot.release()
            self.slot = None


def split(given: Any, signature: Signature, names: Mapping[str, str], batch_size: int | None) -> list[Piece]:
    if names and isinstance(given, Mapping):
        renamed = {names.get(name, name): value for name, value in given.items()}
        if len(renamed) < len(given):
            raise errors.RequestRejectedError(f"input_names gives two of {list(given)} the same name")
        given = renamed
    arrays = as_arrays(given, signature)
    limit = batch_size or usual_rows(signature.config)
    longest = 0
    for name, array in arrays.items():
        # The producer may fill this array again while the request is still on its way.
        if type(array) is np.ndarray and (array.base is None or not host.locate(array)):
            arrays[name] = array.copy() if array.nbytes <= INLINE_BYTES else _shared_copy(array)
        if limit and array.ndim and len(array) > longest:
            longest = len(array)
    if longest <= limit:
        return [arrays]
    if any(array.shape[:1] != (longest,) for array in arrays.values()):
        rows = {name: array.shape[:1] for name, array in arrays.items()}
        raise errors.RequestRejectedError(f"a batch can be split only if its inputs have equal rows: {rows}")
    starts = range(0, longest, limit)
    return [{name: array[start : start + limit] for name, array in arrays.items()} for start in starts]


def join(results: list[Result], names: Mapping[str, str]) -> Result:
    first = results[0]
    if len(results) == 1 and not names:
        return first
    outputs = {}
    for name, array in first.items():
        try:
            # NumPy hands CuPy's arrays to CuPy.
            joined = array if len(results) == 1 else np.concatenate([result[name] for result in results])
        except (KeyError, ValueError) as error:
            raise errors.BadStatus(f"the parts of output '{name}' cannot be joined: {error}") from None
        outputs[names.get(name, name)] = joined
    if len(outputs) < len(first):
        raise errors.InvalidArgumentError(f"output_names gives two of {list(first)} the same name")
    return result_of(outputs, first.transport, first.reason)


def _shared_copy(array: np.ndarray) -> np.ndarray:
    if array.dtype not in TRITON_NAMES:
        return array.copy()
    copy = shm.empty(array.shape, array.dtype)
    np.copyto(copy, array)
    return copy
