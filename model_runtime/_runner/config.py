"""The options of a `ModelRunner`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from typing import Any

from model_runtime._core.durations import Duration
from model_runtime._core.memory import InputMemoryView, ReplicaIdToOutputMemoryView
from model_runtime._core.providers import OnnxOptions
from model_runtime._devices.device import Device, ReplicaIdToDevice
from model_runtime._devices.options import DeviceWaitConfig

NO_BATCHING = 0xFFFFFFFF
_UNLIMITED = 2**63 - 1
IPU_ONLY = (
    "run_save_programs",
    "check_package_hash",
    "max_look_ahead",
    "data_parallel_timeout_ns",
    "request_tracepoints_buffer_size",
)


@dataclass(slots=True)
class ModelRunnerConfig:
    """Pass options here or assign them afterwards; a runner reads them once, when it is made."""

    replication_factor: int = 1
    run_save_programs: bool = False
    thread_safe: bool = False
    frozen_inputs: Mapping[str, Any] = field(default_factory=InputMemoryView)
    replica_to_save_programs_outputs: Mapping[int, Any] = field(default_factory=ReplicaIdToOutputMemoryView)
    replica_to_device: Mapping[int, Device] = field(default_factory=ReplicaIdToDevice)
    device_wait_config: DeviceWaitConfig = field(default_factory=DeviceWaitConfig)
    check_package_hash: bool = True
    timeout_ns: Duration = timedelta(seconds=5)
    validate_io_params: bool = True
    batching_dim: int = NO_BATCHING
    auto_reset: bool = False
    max_look_ahead: int | str = 0
    ring_buffer_size_multiplier: int = 2
    flush_on_waiting_outputs: bool = False
    batch_size_timeout_ns: Duration = _UNLIMITED
    data_parallel_timeout_ns: Duration = _UNLIMITED
    is_batch_size_timeout_enabled: bool = False
    request_tracepoints_buffer_size: int = 1000
    _: KW_ONLY
    max_batch_size: int = 64
    """The most rows to merge when the model's batch axis may have any size."""
    onnx: OnnxOptions = field(default_factory=OnnxOptions)


def check_config(config: ModelRunnerConfig) -> None:
    for name in ("replication_factor", "ring_buffer_size_multiplier", "max_batch_size"):
        if getattr(config, name) < 1:
            raise ValueError(f"{name} is {getattr(config, name)}; it must be at least 1")
    if config.batching_dim < 0:
        raise ValueError(f"batching_dim is {config.batching_dim}; give an axis, or 0xFFFFFFFF for none")
    for replica_id in config.replica_to_device:
        if replica_id not in range(config.replication_factor):
            raise ValueError(
                f"replica_to_device names replica {replica_id}, "
                f"but replication_factor is {config.replication_factor}"
            )
    if any(config.replica_to_save_programs_outputs.values()):
        raise ValueError(
            "replica_to_save_programs_outputs would never be written, as an ONNX model has no state to "
            "save; make those tensors outputs of the model"
        )
