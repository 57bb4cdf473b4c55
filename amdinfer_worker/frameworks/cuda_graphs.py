"""Replays a TorchScript model as a CUDA graph, which launches all of its kernels for the price of one."""

from __future__ import annotations

import logging
from typing import Any

from amdinfer_worker.loading.extras import require

MAX_GRAPHS = 32
_WARM_UP_RUNS = 3  # TorchScript profiles the first runs of a shape, and then rewrites the model for it.
_log = logging.getLogger(__name__)


class CudaGraphs:
    """Called like the model. A result is valid until the next call."""

    def __init__(self, module: Any) -> None:
        self._torch = require("torch")
        self._module = module
        self._graphs: dict[tuple[Any, ...], tuple[Any, list[Any], Any]] = {}
        self._seen: set[tuple[Any, ...]] = set()
        self._memory = self._torch.cuda.graph_pool_handle()
        # A graph would freeze what a model keeps in its attributes.
        self._can_capture = "prim::SetAttr" not in str(module.inlined_graph)

    def __call__(self, *arguments: Any) -> Any:
        shapes = tuple([tensor.shape for tensor in arguments])
        if shapes not in self._graphs:
            # Running it plainly first lets bad input fail as itself, and spares shapes that come only once.
            if shapes not in self._seen or not self._can_capture or len(self._graphs) >= MAX_GRAPHS:
                result = self._module(*arguments)
                if len(self._seen) < 16 * MAX_GRAPHS:
                    self._seen.add(shapes)
                return result
            self._capture(shapes, arguments)
            return self(*arguments)
        graph, inputs, result = self._graphs[shapes]
        for fixed, tensor in zip(inputs, arguments, strict=True):
            fixed.copy_(tensor)
        graph.replay()
        return result

    def _capture(self, shapes: tuple[Any, ...], arguments: tuple[Any, ...]) -> None:
        cuda = self._torch.cuda
        graph, inputs = cuda.CUDAGraph(), [tensor.clone() for tensor in arguments]
        stream = cuda.Stream()
        stream.wait_stream(cuda.current_stream())
        with cuda.stream(stream):
            for _ in range(_WARM_UP_RUNS):
                self._module(*[tensor.clone() for tensor in inputs])
            stream.synchronize()
            try:
                # Another thread may be opening a caller's memory meanwhile.
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
                try:
                    result = self._module(*inputs)
                finally:
                    graph.capture_end()
            except (RuntimeError, self._torch.jit.Error) as error:
                self._can_capture = False
                _log.warning("this model cannot be a CUDA graph, so it runs as it is: %.300s", error)
                return
        self._graphs[shapes] = graph, inputs, result
