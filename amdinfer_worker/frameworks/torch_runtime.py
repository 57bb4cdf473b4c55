"""Sets PyTorch up for a model: where it runs, and the parameters of NVIDIA's PyTorch backend."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from amdinfer_worker import Settings, WorkerError
from amdinfer_worker.loading.cores import usable_cores
from amdinfer_worker.loading.extras import require
from amdinfer_worker.loading.files import operator_libraries
from amdinfer_worker.loading.parameters import thread_count

_log = logging.getLogger(__name__)


class TorchRuntime:
    """An instance has a process to itself, so it may change PyTorch's global settings."""

    def __init__(self, settings: Settings) -> None:
        self._torch = torch = require("torch")
        self.place = _choose_device(settings)
        threads = thread_count(settings, "threads", "INTRA_OP_THREAD_COUNT", "NUM_THREADS")
        torch.set_num_threads(threads or min(torch.get_num_threads(), usable_cores()))
        if between := thread_count(settings, "INTER_OP_THREAD_COUNT", "NUM_INTEROP_THREADS"):
            torch.set_num_interop_threads(between)
        if settings.flag("DISABLE_CUDNN"):
            torch.backends.cudnn.enabled = False
        self._mode = torch.inference_mode if settings.flag("INFERENCE_MODE", True) else torch.no_grad
        self._optimizes = not settings.flag("DISABLE_OPTIMIZED_EXECUTION")
        self._cleans_cache = settings.flag("ENABLE_CACHE_CLEANING")
        for library in operator_libraries(settings):
            try:
                torch.ops.load_library(library)
            except OSError as error:
                raise WorkerError(f"PyTorch cannot load the operators in {library}: {error}") from None

    @contextmanager
    def running(self) -> Iterator[None]:
        """These settings belong to a thread, and runs come on more than one."""
        with self._mode(), self._torch.jit.optimized_execution(self._optimizes):
            yield
        if self._cleans_cache:
            self._torch.cuda.empty_cache()


def _choose_device(settings: Settings) -> str:
    """The parameter `device`, else the GPU that Triton chose if torch can use it."""
    wanted = settings.text("device", "").strip().lower()
    if wanted not in ("", "cpu", "cuda"):
        raise WorkerError(f"the parameter 'device' must be cpu or cuda, not {wanted!r}")
    if wanted == "cpu" or (not wanted and settings.device == "cpu"):
        return "cpu"
    if require("torch").cuda.is_available():
        return "cuda:0" if settings.device == "cpu" else settings.device
    if wanted:
        raise WorkerError("torch sees no GPU; check the NVIDIA driver, and install a CUDA build of torch")
    # Triton gives every model a GPU when the machine has one, asked for or not.
    _log.warning("'%s' runs on the CPU: install a CUDA build of torch to use the GPU", settings.name)
    return "cpu"
