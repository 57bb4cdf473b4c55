"""Turns a config into ONNX Runtime's options. It takes the names of NVIDIA's backend as well as ours."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnxruntime

from amdinfer_worker import Settings, WorkerError
from amdinfer_worker.loading.cores import usable_cores
from amdinfer_worker.loading.files import operator_libraries
from amdinfer_worker.loading.parameters import bounded, thread_count
from model_runtime import OnnxOptions

NVIDIA_PROVIDERS = ("cuda", "tensorrt")
ACCELERATORS = "optimization.execution_accelerators.gpu_execution_accelerator"
_LEVELS = {-1: "basic", 1: "extended", 2: "none"}
_SPIN_MICROSECONDS = 2000
_CROWDED_SPIN_MICROSECONDS = 200
"""With more threads than cores, the thread that a spinner waits for may be waiting for its core."""
_PRECISIONS = {"FP32": None, "FP16": "trt_fp16_enable", "BF16": "trt_bf16_enable", "INT8": "trt_int8_enable"}
_TENSORRT_NAMES = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}
_TENSORRT_FLAGS = (
    *("_enable", "_native_calibration_table", "_dump_subgraphs", "_engine_build", "_fp32_fallback"),
    *("_force_timing_cache", "_build_log", "_ep_context_model"),
)
_CUDA_CHOICES = {
    "cudnn_conv_algo_search": ("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
    "arena_extend_strategy": ("kNextPowerOfTwo", "kSameAsRequested"),
    "do_copy_in_default_stream": ("0", "1"),
}
_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
_DEVICE_ALLOCATOR = "session.use_device_allocator_for_initializers"


def gpu_provider(settings: Settings) -> str:
    """The provider for an instance that Triton placed on a GPU."""
    return "tensorrt" if "tensorrt" in _accelerators(settings) else "cuda"


def onnx_options(settings: Settings, provider: str, own: Mapping[str, str]) -> OnnxOptions:
    """`own` are the worker's options for the provider."""
    provider = OnnxOptions(provider).provider
    # Left to count the cores, ONNX Runtime pins its threads, and the serving thread wakes on their cores.
    cores = usable_cores()
    threads = thread_count(settings, "threads", "intra_op_thread_count") or cores
    session_config = _spinning(settings, is_crowded=settings.instances * threads > cores)
    session_config[_DEVICE_ALLOCATOR] = str(int(settings.flag(_DEVICE_ALLOCATOR)))
    shrinkage = settings.text(_SHRINKAGE, "").strip()
    accelerators = {} if provider == "cpu" else _accelerators(settings)
    if provider in NVIDIA_PROVIDERS:
        accelerators["cuda"] = _cuda_parameters(settings) | accelerators.get("cuda", {})
    return OnnxOptions(
        provider,
        int(settings.device.partition(":")[2] or 0),
        threads,
        {**own, **accelerators.get(provider, {})},
        session_config,
        _LEVELS.get(int(settings.config_field("optimization.graph.level") or 0), "all"),
        _session_options(settings, cores),
        {_SHRINKAGE: shrinkage} if shrinkage else {},
        accelerators.get("cuda", {}),
        operator_libraries(settings),
        follow_default_stream=True,  # That is where the adapter queues uploads and callers' fences.
    )


def _session_options(settings: Settings, cores: int) -> dict[str, Any]:
    modes = onnxruntime.ExecutionMode
    is_parallel = bounded(settings, "execution_mode", 0, 0, 1)
    return {
        "execution_mode": modes.ORT_PARALLEL if is_parallel else modes.ORT_SEQUENTIAL,
        "inter_op_num_threads": thread_count(settings, "inter_op_thread_count") or cores,
        "enable_cpu_mem_arena": settings.flag("enable_mem_arena", True),
        "enable_mem_pattern": settings.flag("enable_mem_pattern", True),
    }


def _spinning(settings: Settings, *, is_crowded: bool) -> dict[str, str]:
    """Idle threads spin only from one operator to the next: the caller and other instances need the cores."""
    usual = _CROWDED_SPIN_MICROSECONDS if is_crowded else _SPIN_MICROSECONDS
    limit = bounded(settings, "spin_us", usual, 0, 1_000_000)
    return {
        "session.force_spinning_stop": "1",
        "session.intra_op.allow_spinning": "1" if limit else "0",
        "session.intra_op.spin_duration_us": str(limit),  # Older releases ignore this one.
    }


def _accelerators(settings: Settings) -> dict[str, dict[str, str]]:
    """Each provider's options, by ONNX Runtime's names."""
    found = {}
    for accelerator in settings.config_field(ACCELERATORS) or ():
        name, options = accelerator.get("name", ""), dict(accelerator.get("parameters", {}))
        if name not in (known := (*NVIDIA_PROVIDERS, "migraphx", "vitisai")):
            raise WorkerError(f"the gpu_execution_accelerator {name!r} is unknown; use {', '.join(known)}")
        found[name] = _tensorrt_options(options) if name == "tensorrt" else options
    return found


def _tensorrt_options(given: dict[str, str]) -> dict[str, str]:
    precision = given.pop("precision_mode", "FP32")
    if precision not in _PRECISIONS:
        raise WorkerError(f"precision_mode must be one of {', '.join(_PRECISIONS)}, not {precision!r}")
    options = {_TENSORRT_NAMES.get(key, key): value for key, value in given.items()}
    if unknown := [key for key in options if not key.startswith("trt_")]:
        raise WorkerError(f"the tensorrt accelerator has no parameter {unknown[0]!r}")
    if flag := _PRECISIONS[precision]:
        options[flag] = "1"
    # ONNX Runtime's Python binding takes True and False for these, and not 1 and 0.
    flags = Settings(parameters=options)
    return options | {key: str(flags.flag(key)) for key in options if key.endswith(_TENSORRT_FLAGS)}


def _cuda_parameters(settings: Settings) -> dict[str, str]:
    """The older way to give the CUDA provider's options."""
    options = {}
    for key, choices in _CUDA_CHOICES.items():
        if settings.text(key, ""):
            options[key] = choices[bounded(settings, key, 0, 0, len(choices) - 1)]
    if limit := bounded(settings, "gpu_mem_limit", 0, 0, 2**64 - 1):
        options["gpu_mem_limit"] = str(limit)
    return options
