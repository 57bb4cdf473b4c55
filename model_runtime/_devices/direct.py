"""The shortest way into ONNX Runtime, for our workers: they check inputs and take turns themselves."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from model_runtime._core.contract import Feeds

_SMALL_BYTES = 16 << 10
_REPEATS = 8

Bind = Callable[[Feeds, Feeds], Any]


class DirectRuns:
    """Runs host arrays. Small requests that keep their shapes are copied into arrays that stay bound,
    which halves the cost of a run. Their results are then overwritten by the next one."""

    def __init__(
        self,
        session: Any,
        options: Any,
        names: list[str],
        bind: Bind,
        explain: Callable[[Exception], Exception],
    ) -> None:
        self._session, self._options, self._names = session, options, names
        self._bind, self._explain = bind, explain
        self._binding: Any = None
        self._inputs: list[tuple[str, np.ndarray, tuple[int, ...]]] = []
        self._outputs: dict[str, Any] = {}
        self._last_shapes: list[Any] = []
        self._repeats = 0
        self._may_bind = True

    def run(self, feeds: Feeds, expected: Mapping[str, Any]) -> Mapping[str, Any]:
        """`expected` has an array for each output whose shape follows from those of the inputs."""
        has_failed = False
        if len(feeds) == len(self._inputs) and expected:
            for name, array, shape in self._inputs:
                given: Any = feeds.get(name)
                if given is None or given.shape != shape:
                    break
                array[...] = given
            else:
                try:
                    self._session.run_with_iobinding(self._binding, self._options)
                    return self._outputs
                except Exception:  # The plain run tells a bad input from an output of another shape.
                    has_failed, self._inputs = True, []
        try:
            results = dict(
                zip(self._names, self._session.run(self._names, feeds, self._options), strict=True)
            )
        except Exception as error:
            raise self._explain(error) from error
        self._may_bind &= not has_failed
        if self._may_bind and len(expected) == len(results):
            self._count(feeds, expected, results)
        return results

    def _count(self, feeds: Mapping[str, Any], expected: Mapping[str, Any], results: dict[str, Any]) -> None:
        shapes = [array.shape for array in feeds.values()]
        self._repeats, self._last_shapes = self._repeats + 1 if shapes == self._last_shapes else 0, shapes
        if self._repeats % _REPEATS != _REPEATS - 1 or not feeds:
            return
        are_small = all(0 < array.nbytes <= _SMALL_BYTES for array in (*feeds.values(), *results.values()))
        if are_small and all(results[name].shape == array.shape for name, array in expected.items()):
            inputs: dict[str, Any] = {name: np.array(array, order="C") for name, array in feeds.items()}
            self._outputs = {name: np.array(array, order="C") for name, array in results.items()}
            self._binding = self._bind(inputs, self._outputs)
            self._inputs = [(name, array, array.shape) for name, array in inputs.items()]
