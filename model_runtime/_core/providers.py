"""Open an ONNX Runtime session on the execution provider that was asked for, and on no other."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from model_runtime._core.cuda import following_stream, gpu_uuids
from model_runtime._errors import DeviceFaultError, DeviceUnavailableError, ModelFileError
from model_runtime.popef import Model


@dataclass(frozen=True)
class Provider:
    ort_name: str
    device_kind: str
    remedy: str
    takes_device_id: bool = True


INSTALL_GPU_BUILD = (
    "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]<1.33'"
)
"""The two builds own the same files, so removing either one breaks the other."""
_NVIDIA = f"install the NVIDIA driver, and replace onnxruntime with its GPU build: {INSTALL_GPU_BUILD}"
PROVIDERS = {
    "cpu": Provider("CPUExecutionProvider", "cpu", "reinstall onnxruntime", takes_device_id=False),
    "cuda": Provider("CUDAExecutionProvider", "cuda", _NVIDIA),
    "tensorrt": Provider(
        "TensorrtExecutionProvider",
        "cuda",
        f"{_NVIDIA}. Add TensorRT 10: pip install 'tensorrt-cu13-libs<11'",
    ),
    "migraphx": Provider(
        "MIGraphXExecutionProvider",
        "rocm",
        "install ROCm with MIGraphX, and replace onnxruntime with AMD's onnxruntime-migraphx",
    ),
    "vitisai": Provider(
        "VitisAIExecutionProvider",
        "vitisai",
        "replace onnxruntime with the onnxruntime-vitisai build from AMD's Vitis AI or Ryzen AI software",
        takes_device_id=False,
    ),
}
_OPTIMIZATIONS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}


@dataclass(frozen=True)
class OnnxOptions:
    """How ONNX Runtime runs the model. Graphcore's API has no counterpart."""

    provider: str = "auto"
    """cpu, cuda, tensorrt, migraphx or vitisai; auto follows the device, or prefers CUDA to the CPU."""
    device_id: int | None = None
    """Run on this device of the provider and take no lease, as when a scheduler places the work."""
    threads: int = 0
    """Threads within one operator; 0 leaves the choice to ONNX Runtime."""
    provider_options: Mapping[str, Any] = field(default_factory=dict)
    session_config: Mapping[str, str] = field(default_factory=dict)
    optimization: str = "all"
    session_options: Mapping[str, Any] = field(default_factory=dict)
    """Further attributes of ONNX Runtime's `SessionOptions`, such as `enable_mem_pattern`."""
    run_config: Mapping[str, str] = field(default_factory=dict)
    cuda_options: Mapping[str, Any] = field(default_factory=dict)
    """With tensorrt: for the CUDA provider, which runs the nodes that TensorRT declines."""
    operator_libraries: Sequence[str] = ()
    follow_default_stream: bool = False
    """With tensorrt: order each run after CUDA's default stream, and wait for no other work on the GPU."""

    def __post_init__(self) -> None:
        provider = self.provider.strip().lower().removesuffix("executionprovider")
        provider = "".join(filter(str.isalnum, provider))
        if provider != "auto" and provider not in PROVIDERS:
            raise ValueError(f"provider is {self.provider!r}; choose from auto, {', '.join(PROVIDERS)}")
        object.__setattr__(self, "provider", provider)
        if self.optimization not in _OPTIMIZATIONS:
            raise ValueError(
                f"optimization is {self.optimization!r}; choose from {', '.join(_OPTIMIZATIONS)}"
            )
        if self.threads < 0 or (self.device_id or 0) < 0:
            raise ValueError("threads and device_id cannot be negative")


def import_onnxruntime() -> Any:
    # Its telemetry is on by default, and the thread that uploads it makes a forked child hang at exit.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def available_providers() -> list[str]:
    """The providers that the installed ONNX Runtime was built with."""
    built = import_onnxruntime().get_available_providers()
    return [name for name, provider in PROVIDERS.items() if provider.ort_name in built]


def require_provider(name: str) -> None:
    available = available_providers()
    if name not in available:
        raise DeviceUnavailableError(
            f"this onnxruntime has no {PROVIDERS[name].ort_name} (it has {', '.join(available)}): "
            f"{PROVIDERS[name].remedy}"
        )


@functools.cache
def tensorrt_version() -> int:
    """0 if absent. This loads it, as ONNX Runtime would not find one that came from pip."""
    package = importlib.util.find_spec("tensorrt_libs")
    folder = next(iter(package.submodule_search_locations or ()), "") if package else ""
    try:
        core, _ = (
            ctypes.CDLL(os.path.join(folder, f"lib{name}.so.10")) for name in ("nvinfer", "nvonnxparser")
        )
    except OSError:
        return 0
    return int(core.getInferLibVersion())


def behind_default_stream(device_id: int, options: OnnxOptions) -> tuple[int, OnnxOptions]:
    """A stream for TensorRT, and the options that give it. CUDA's provider runs what TensorRT declines."""
    key = "user_compute_stream"
    if key in options.provider_options or key in options.cuda_options:
        raise ValueError(f"follow_default_stream chooses the stream; leave {key} out")
    require_provider("tensorrt")
    try:
        if device_id >= len(gpu_uuids()):
            raise DeviceFaultError(f"GPU {device_id} is not visible")
        stream = following_stream(device_id)
    except DeviceFaultError as error:
        name, remedy = PROVIDERS["tensorrt"].ort_name, PROVIDERS["tensorrt"].remedy
        raise DeviceUnavailableError(f"{name} did not start ({error}): {remedy}") from error
    own, for_cuda = ({**each, key: str(stream)} for each in (options.provider_options, options.cuda_options))
    return stream, replace(options, provider_options=own, cuda_options=for_cuda)


def open_session(model: Model, name: str, device_id: int, options: OnnxOptions) -> Any:
    onnxruntime = import_onnxruntime()
    require_provider(name)
    provider = PROVIDERS[name]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    level = _OPTIMIZATIONS[options.optimization]
    settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    for key, value in options.session_config.items():
        settings.add_session_config_entry(key, str(value))
    for key, value in options.session_options.items():
        setattr(settings, key, value)
    for library in options.operator_libraries:
        try:
            settings.register_custom_ops_library(library)
        except Exception as error:
            raise ModelFileError(f"ONNX Runtime cannot load the operators in {library}: {error}") from error
    for axis, size in model.axis_sizes.items():
        settings.add_free_dimension_override_by_name(axis, size)

    placement = {"device_id": device_id} if provider.takes_device_id else {}
    providers = [(provider.ort_name, {**options.provider_options, **placement})]
    if name == "tensorrt":
        providers.append((PROVIDERS["cuda"].ort_name, {**options.cuda_options, **placement}))
    if provider.device_kind == "cuda" and hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()  # finds CUDA and cuDNN when they came from pip
    if name == "tensorrt":
        tensorrt_version()

    source = model.source if isinstance(model.source, bytes) else os.fspath(model.source)
    try:
        session = onnxruntime.InferenceSession(source, settings, providers, enable_fallback=False)
    except Exception as error:
        if name != "cpu" and isinstance(error, RuntimeError | ValueError):
            raise DeviceUnavailableError(f"{provider.ort_name} did not start: {error}") from error
        raise ModelFileError(f"ONNX Runtime cannot load {model!r}: {error}") from error
    # When a provider's libraries do not load, ONNX Runtime only logs it, and carries on with the CPU.
    if provider.ort_name not in session.get_providers():
        raise DeviceUnavailableError(f"{provider.ort_name} did not start (see the log): {provider.remedy}")
    return session
