"""Keeps an output that the worker did not write from carrying an earlier request's values.

The worker's own arrays start as zeros. Those in the caller's memory can hold nothing but that caller's data,
and clearing them costs as much as a copy. So they are only stamped here and there, until a stamp survives.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from amdinfer_worker.errors import WorkerError
from amdinfer_worker.worker import Arrays, Inputs
from shm.caches import keep
from shm.tensors.contract import Plan

CHECK_VARIABLE = "AMDINFER_CHECK_OUTPUTS"
CHECK_PARAMETER = "check_outputs"
_STAMPS = 32
_ndarray = np.ndarray
_WORD = np.dtype(np.uint64)
_QUIET_NAN = 0xFFF8_FFC0_FFC0_FFC0
"""The bits that make a NaN of each float in a word. A NaN also survives `out["y"] += x`."""

Call = Callable[[Plan, Inputs, Arrays], dict[str, Any]]


class Stamps:
    """For arrays of more than 16 KiB, which is all that a caller's host memory is given."""

    def __init__(self, warn: Callable[[str], object]) -> None:
        self._warn = warn
        self._is_clearing = False
        self._spots: dict[tuple[int, np.dtype], tuple[int, int, Any, bytes]] = {}

    def run(self, call: Call, plan: Plan, inputs: Inputs, room: Arrays) -> dict[str, Any]:
        stamped = []
        for name, dtype, _, nbytes in plan.known:
            array = room[name]
            if array.base is None or self._is_clearing or type(array) is not _ndarray:
                if not dtype.hasobject:
                    array.fill(0)
                continue
            start, step, word, mark = self._spots.get((nbytes, dtype)) or self._new_spots(nbytes, dtype)
            stamps = _ndarray(_STAMPS, _WORD, array, start, step)
            stamps[...] = word
            stamped.append((name, stamps, mark))
        given = inputs.copy()  # The worker may take them out.
        outputs = call(plan, inputs, room)
        for name, stamps, mark in stamped:
            if mark in stamps.tobytes() and _is_returned(room[name], outputs):
                self._is_clearing = True
                self._warn(
                    f"the worker left part of out['{name}'] unwritten, so from now on its outputs are "
                    f"cleared before each call, which takes time; {CHECK_VARIABLE}=1 makes that an error"
                )
                return self.run(call, plan, inputs.with_arrays(given), room)
        return outputs

    def _new_spots(self, nbytes: int, dtype: np.dtype) -> tuple[int, int, Any, bytes]:
        """They end with the array, since a loop that stops early is the usual mistake."""
        step = (nbytes // 8 - 1) // (_STAMPS - 1) * 8
        word = np.array(int.from_bytes(os.urandom(8), "little") | _QUIET_NAN * (dtype.kind in "fV"), _WORD)
        return keep(
            self._spots, (nbytes, dtype), (nbytes - 8 - step * (_STAMPS - 1), step, word, word.tobytes())
        )


def _is_returned(array: np.ndarray, outputs: Arrays) -> bool:
    return any(
        type(output) is np.ndarray and np.may_share_memory(array, output) for output in outputs.values()
    )


def run_checked(call: Call, plan: Plan, inputs: Inputs, room: Arrays) -> dict[str, Any]:
    """Raises WorkerError for any element that the worker did not write.

    A true value may equal the filler, so a suspect is confirmed by a second call with another.
    """
    outputs, first = _run_filled(call, plan, inputs, room, 0x5B)
    if any(mask.any() for mask in first.values()):
        outputs, second = _run_filled(call, plan, inputs, room, 0x26)
        for name, mask in second.items():
            if name in first and first[name].shape == mask.shape and (both := first[name] & mask).any():
                index = [int(axis) for axis in np.unravel_index(int(both.argmax()), both.shape)]
                raise WorkerError(
                    f"the worker did not write {int(both.sum()):,} of the {both.size:,} elements of "
                    f"out['{name}'], the first at {index}"
                )
    return outputs


def _run_filled(
    call: Call, plan: Plan, inputs: Inputs, room: Arrays, value: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The outputs, and where each still holds the filler: the bits of `-value`, which as a float are NaN."""
    for bits in _bits(room).values():
        bits.fill(-value)
    outputs = call(plan, inputs.with_arrays(inputs), room)
    return outputs, {name: bits == -value for name, bits in _bits(outputs).items()}


def _bits(arrays: Arrays) -> dict[str, Any]:
    return {
        name: array.view(f"i{array.itemsize}") for name, array in arrays.items() if not array.dtype.hasobject
    }
