"""What `executeAsync` returns: a future for each output, in a container that can wait for them all."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from model_runtime._core.arrays import Array, ArrayHolder
from model_runtime._core.memory import TensorMemory, TensorMemoryView


class Outcome:
    """The outputs or the error of one request. `on_wait` is told when somebody starts to wait."""

    def __init__(self, on_wait: Callable[[Outcome], None] | None = None) -> None:
        self._on_wait = on_wait
        self._finished = threading.Event()
        self._results: dict[str, Array] = {}
        self._error: BaseException | None = None

    def succeed(self, results: dict[str, Array]) -> None:
        self._results, self._on_wait = results, None
        self._finished.set()

    def fail(self, error: BaseException) -> None:
        self._error, self._on_wait = error, None
        self._finished.set()

    def done(self) -> bool:
        return self._finished.is_set()

    def result(self, timeout: float | None = None) -> dict[str, Array]:
        if on_wait := self._on_wait:
            on_wait(self)
        if not self._finished.wait(timeout):
            raise TimeoutError(f"the request is still pending after {timeout} s; keep its memory alive")
        if self._error is not None:
            raise self._error
        return self._results


class _Future(ArrayHolder):
    """One output. Any use of its data, `np.frombuffer` included, first waits for the request."""

    def __init__(self, outcome: Outcome, name: str) -> None:
        self._outcome, self._name = outcome, name

    def _held(self) -> Array:
        return self._outcome.result()[self._name]

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the request, and raise its error if it failed. `timeout` is in seconds."""
        self._outcome.result(timeout)

    def done(self) -> bool:
        return self._outcome.done()

    def numpy(self) -> np.ndarray:
        return self._on_host()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r}, done={self.done()})"


class FutureTensorMemory(_Future):
    def get(self) -> TensorMemory:
        return TensorMemory._owning(self._held())


class FutureTensorMemoryView(_Future):
    def get(self) -> TensorMemoryView:
        return TensorMemoryView(self._held())


class FuturePyArrayMemory(_Future):
    def get(self) -> None:
        """Wait; `numpy` gives the array."""
        self.wait()


class FuturePyArrayMemoryView(_Future):
    def get(self) -> None:
        """Wait; the output is then in the array that was passed."""
        self.wait()


_F = TypeVar("_F", bound=_Future)


class _Futures(dict[str, _F], Generic[_F]):
    def wait(self, timeout: float | None = None) -> None:
        """Wait for the request, and raise its error if it failed. `timeout` is in seconds."""
        for future in self.values():
            future.wait(timeout)

    def done(self) -> bool:
        return all(future.done() for future in self.values())


class OutputFutureMemory(_Futures[FutureTensorMemory]):
    """For views in, and outputs allocated by the runner."""


class OutputFutureMemoryView(_Futures[FutureTensorMemoryView]):
    """For views in, and outputs in the caller's memory."""


class OutputFuturePyArrayMemory(_Futures[FuturePyArrayMemory]):
    """For a dict of arrays in, and outputs allocated by the runner."""


class OutputFuturePyArrayMemoryView(_Futures[FuturePyArrayMemoryView]):
    """For a dict of arrays in, and outputs in the caller's arrays."""


def futures_for(outcome: Outcome, names: list[str], *, views: bool, preallocated: bool) -> _Futures:
    container, future = {
        (True, False): (OutputFutureMemory, FutureTensorMemory),
        (True, True): (OutputFutureMemoryView, FutureTensorMemoryView),
        (False, False): (OutputFuturePyArrayMemory, FuturePyArrayMemory),
        (False, True): (OutputFuturePyArrayMemoryView, FuturePyArrayMemoryView),
    }[views, preallocated]
    return container({name: future(outcome, name) for name in names})  # type: ignore[no-any-return,unused-ignore]
