"""What an anchor can be connected to. A run opens each of its ports, and finishes them afterwards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from model_runtime._core.arrays import Array, to_capsule
from model_runtime._core.capi import Capsule
from model_runtime._core.tensor_spec import TensorSpec, nominal_shape


def blank_array(spec: TensorSpec) -> np.ndarray:
    if spec.dtype.hasobject:
        return np.full(nominal_shape(spec.shape), "", object)
    return np.zeros(nominal_shape(spec.shape), spec.dtype)


class Port:
    """Connected to nothing: an input is zeros, a weight is the file's, and an output is dropped."""

    def open(self) -> None:
        """Wait for whatever the run needs from this port."""

    def abandon(self) -> None:
        """Undo `open`, because another port could not be opened."""

    def start(self) -> Any:
        """Return the memory to read or write, or None."""

    def release(self) -> None:
        """The run is over, whether or not it worked. Calls none of the user's code."""

    def finish(self, output: Array | None) -> None:
        """Tell the user. `output` is None for an input, and if the run failed."""


class ArrayPort(Port):
    """The same memory for every run."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def start(self) -> Any:
        return self._data


class InputCallbackPort(Port):
    def __init__(self, spec: TensorSpec, fill: Callable[[Capsule], None]) -> None:
        self._array, self._fill = blank_array(spec), fill

    def start(self) -> Any:
        self._fill(to_capsule(self._array))
        return self._array


class OutputCallbackPort(Port):
    def __init__(self, take: Callable[[Capsule], None]) -> None:
        self._take = take

    def finish(self, output: Array | None) -> None:
        if output is not None:
            self._take(to_capsule(output))
