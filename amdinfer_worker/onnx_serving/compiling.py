"""TensorRT and MIGraphX compile a model for the shapes that they meet, which can take many minutes.

So that no request waits for it, a model is run once as it loads, and what was compiled is kept on disk.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime

from amdinfer_worker import Settings
from amdinfer_worker.loading.cache import cache_folder
from amdinfer_worker.onnx_serving.model_reader import data_files
from model_runtime import OnnxOptions
from model_runtime._core.providers import tensorrt_version
from model_runtime.popef import Model
from shm.tensors.model_config import usual_rows

_FP16_OPTIONS = {"tensorrt": "trt_fp16_enable", "migraphx": "migraphx_fp16_enable"}
COMPILING_PROVIDERS = tuple(_FP16_OPTIONS)
# Releases of the provider that lack its option for this would refuse that, but they ignore a variable.
_MIGRAPHX_CACHE = "ORT_MIGRAPHX_MODEL_CACHE_PATH"
_log = logging.getLogger(__name__)

Shapes = dict[str, list[int]]


def shapes_at(model: Model, settings: Settings, rows: int) -> Shapes | None:
    """The inputs' shapes for a batch of `rows`, or None if another axis is free."""
    listed = {tensor.name: tensor.dims for tensor in settings.inputs}
    shapes = {}
    for spec in model.inputs:
        own = listed.get(spec.name, (-1,)) if spec.shape is None else spec.shape
        narrowed = listed.get(spec.name, (-1,) * len(own))
        shape = [size if isinstance(size, int) and size >= 0 else narrowed[at] for at, size in enumerate(own)]
        if rows and shape[:1] == [-1]:
            shape[0] = rows
        shapes[spec.name] = shape
    return None if any(-1 in shape for shape in shapes.values()) else shapes


def most_rows(settings: Settings) -> int:
    return usual_rows(settings.config) or settings.max_batch_size


def warm_up_inputs(model: Model, shapes: Shapes) -> dict[str, np.ndarray]:
    """Ones, which are valid as a mask, a divisor and most indices."""
    return {
        spec.name: np.full(shapes[spec.name], b"1" if spec.dtype.hasobject else 1, spec.dtype)
        for spec in model.inputs
    }


@contextlib.contextmanager
def compiling(model: Model, settings: Settings, options: OnnxOptions) -> Iterator[OnnxOptions]:
    """The options to load with. Within the block, other instances wait, and then find the engine built."""
    if options.provider not in COMPILING_PROVIDERS:
        yield options
        return
    chosen = {_FP16_OPTIONS[options.provider]: "True"} if settings.flag("fp16") else {}
    chosen |= options.provider_options
    if options.provider == "tensorrt" and not any(key.startswith("trt_profile_") for key in chosen):
        chosen |= _batch_profile(model, settings)
    with contextlib.ExitStack() as stack:
        if settings.flag("engine_cache", True) and not _has_own_cache(options.provider, chosen):
            folder = cache_folder() / "engines" / f"{options.provider}-{_digest(model, options, chosen)}"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context((folder / ".lock").open("w")), fcntl.LOCK_EX)
            except OSError as error:
                _log.warning("'%s' compiles at every load; set AMDINFER_CACHE_DIR (%s)", settings.name, error)
            else:
                if options.provider == "tensorrt":
                    chosen |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(folder)}
                else:
                    os.environ[_MIGRAPHX_CACHE] = str(folder)
                    stack.callback(os.environ.pop, _MIGRAPHX_CACHE)
        yield replace(options, provider_options=chosen)


def _batch_profile(model: Model, settings: Settings) -> dict[str, str]:
    """One engine for every batch size. TensorRT would otherwise build again for each wider range."""
    fewest, most = shapes_at(model, settings, 1), shapes_at(model, settings, most_rows(settings))
    varying = [spec.name for spec in model.inputs if spec.shape != tuple((most or {}).get(spec.name, ()))]
    if not (fewest and most and varying) or any("," in name for name in varying):
        return {}

    def written(shapes: Shapes) -> str:
        return ",".join(f"{name}:{'x'.join(map(str, shapes[name]))}" for name in varying)

    bounds = {"min": fewest, "opt": most, "max": most}
    return {f"trt_profile_{bound}_shapes": written(shapes) for bound, shapes in bounds.items()}


def _has_own_cache(provider: str, chosen: Mapping[str, str]) -> bool:
    if provider == "migraphx":
        return _MIGRAPHX_CACHE in os.environ or "migraphx_model_cache_dir" in chosen
    # A calibration table is looked for in the cache's folder.
    own = ("trt_engine_cache_path", "trt_int8_calibration_table_name")
    return chosen.get("trt_engine_cache_enable") == "False" or any(key in chosen for key in own)


def _digest(model: Model, options: OnnxOptions, chosen: Mapping[str, str]) -> str:
    """The providers know a cached engine by its graph, and would take it for a model with other weights."""
    release = tensorrt_version() if options.provider == "tensorrt" else ""
    digest = hashlib.sha256(
        repr((onnxruntime.__version__, release, options.optimization, sorted(chosen.items()))).encode()
    )
    if isinstance(source := model.source, Path):
        for path in (source, *(source.parent / name for name in data_files(source))):
            with path.open("rb") as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
    else:
        digest.update(source)
    return digest.hexdigest()[:32]
