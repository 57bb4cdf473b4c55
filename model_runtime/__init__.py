"""Graphcore's model_runtime API, running ONNX models on CPUs and GPUs in the caller's own memory."""

from model_runtime import popef, predicate_factory, ring_size_multiplier_factory
from model_runtime._core.memory import (
    ConstTensorMemoryView,
    InputMemoryView,
    OutputMemory,
    OutputMemoryView,
    PopefPaths,
    ReplicaIdToOutputMemoryView,
    TensorMemory,
    TensorMemoryView,
)
from model_runtime._core.providers import OnnxOptions, available_providers
from model_runtime._devices.device import Device, ReplicaIdToDevice
from model_runtime._devices.manager import DeviceManager
from model_runtime._devices.options import (
    DeviceConstraints,
    DeviceWaitConfig,
    DeviceWaitStrategy,
    OptionFlags,
)
from model_runtime._errors import (
    DeviceFaultError,
    DeviceUnavailableError,
    ExecutionError,
    InvalidTensorError,
    IpuOptionWarning,
    ModelFileError,
    ModelRuntimeError,
    StateError,
)
from model_runtime._runner.config import ModelRunnerConfig
from model_runtime._runner.data_desc import DataDesc
from model_runtime._runner.futures import (
    FuturePyArrayMemory,
    FuturePyArrayMemoryView,
    FutureTensorMemory,
    FutureTensorMemoryView,
    OutputFutureMemory,
    OutputFutureMemoryView,
    OutputFuturePyArrayMemory,
    OutputFuturePyArrayMemoryView,
)
from model_runtime._runner.runner import ModelRunner
from model_runtime._session.config import HandlerType, LaunchPolicy, SessionConfig
from model_runtime._session.policies import AnchorCallbackPolicy, PopefDataUsagePolicy
from model_runtime._session.queues import InputQueue, OutputQueue, QueueManager
from model_runtime._session.ring_buffer import (
    InputData,
    InputRingBuffer,
    OutputData,
    OutputRingBuffer,
    SpscRingBuffer,
)
from model_runtime._session.session import Session

null_anchor_callback_predicate = None
null_popef_data_usage_predicate = None

__all__ = [
    "AnchorCallbackPolicy",
    "ConstTensorMemoryView",
    "DataDesc",
    "Device",
    "DeviceConstraints",
    "DeviceFaultError",
    "DeviceManager",
    "DeviceUnavailableError",
    "DeviceWaitConfig",
    "DeviceWaitStrategy",
    "ExecutionError",
    "FuturePyArrayMemory",
    "FuturePyArrayMemoryView",
    "FutureTensorMemory",
    "FutureTensorMemoryView",
    "HandlerType",
    "InputData",
    "InputMemoryView",
    "InputQueue",
    "InputRingBuffer",
    "InvalidTensorError",
    "IpuOptionWarning",
    "LaunchPolicy",
    "ModelFileError",
    "ModelRunner",
    "ModelRunnerConfig",
    "ModelRuntimeError",
    "OnnxOptions",
    "OptionFlags",
    "OutputData",
    "OutputFutureMemory",
    "OutputFutureMemoryView",
    "OutputFuturePyArrayMemory",
    "OutputFuturePyArrayMemoryView",
    "OutputMemory",
    "OutputMemoryView",
    "OutputQueue",
    "OutputRingBuffer",
    "PopefDataUsagePolicy",
    "PopefPaths",
    "QueueManager",
    "ReplicaIdToDevice",
    "ReplicaIdToOutputMemoryView",
    "Session",
    "SessionConfig",
    "SpscRingBuffer",
    "StateError",
    "TensorMemory",
    "TensorMemoryView",
    "available_providers",
    "null_anchor_callback_predicate",
    "null_popef_data_usage_predicate",
    "popef",
    "predicate_factory",
    "ring_size_multiplier_factory",
]
