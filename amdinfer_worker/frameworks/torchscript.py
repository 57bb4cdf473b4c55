"""Loads, inspects and compiles TorchScript models."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from amdinfer_worker import Settings, WorkerError
from amdinfer_worker.loading.extras import require

_log = logging.getLogger(__name__)
_FILE_OPERATOR = re.compile(r"aten::(from_file|save)\b")


def choose_device(settings: Settings) -> str:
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


def load_script(path: Path, device: str) -> Any:
    torch = require("torch")
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            # torch deprecates the format, which is not the operator's choice.
            warnings.simplefilter("ignore")
            module = torch.jit.load(file, map_location=device).eval()
        graph = str(module.inlined_graph)
    except (RuntimeError, ValueError, AttributeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise WorkerError(
            f"{path.name} is not a TorchScript model ({cause}); "
            "save it with torch.jit.trace(model, example).save(path)"
        ) from None
    if operator := _FILE_OPERATOR.search(graph):
        raise WorkerError(f"{path.name} opens files, with {operator[0]}; export it without that call")
    return module


def written_inputs(module: Any, names: Sequence[str]) -> frozenset[str]:
    """The inputs that `forward` may change in place, as `x -= mean` does."""
    graph = module.inlined_graph
    aliases = graph.alias_db()
    _self, *arguments = graph.inputs()
    return frozenset(
        name for name, value in zip(names, arguments, strict=False) if aliases.has_writers(value)
    )


def compile_with_zentorch(module: Any, arguments: Sequence[Any]) -> Any:
    """Return `module` compiled for these shapes, or as it is if zentorch cannot do that."""
    torch = require("torch")
    try:
        import zentorch  # noqa: F401  (registers the backend)
        from torch.fx.experimental.proxy_tensor import make_fx

        # zentorch is a torch.compile backend, which cannot look into TorchScript; so trace its operators.
        with torch.inference_mode(), torch.jit.optimized_execution(False):
            traced = make_fx(lambda *tensors: module(*tensors))(*arguments)
            compiled = torch.compile(traced, backend="zentorch", dynamic=False)
            compiled(*arguments)
    except Exception as error:
        _log.warning("zentorch cannot compile this model, so plain PyTorch runs it: %s", error)
        return module
    return compiled
