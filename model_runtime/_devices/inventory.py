"""The GPUs and CPU shares that this machine has."""

from __future__ import annotations

import os
from dataclasses import dataclass

from model_runtime._core.cuda import gpu_uuids
from model_runtime._core.providers import available_providers, require_provider
from model_runtime._devices.options import DeviceConstraints
from model_runtime._errors import DeviceUnavailableError

CPU_COUNT_VARIABLE = "MODEL_RUNTIME_CPU_DEVICES"


@dataclass(frozen=True)
class Unit:
    """One GPU, or one share of the CPU. A unit with no `lease_key` is never held."""

    id: int
    kind: str
    ordinal: int
    lease_key: str | None


def all_units() -> list[Unit]:
    setting = os.environ.get(CPU_COUNT_VARIABLE, "").strip() or str(os.cpu_count() or 1)
    if not setting.isdecimal() or not 1 <= int(setting) <= 4096:
        raise ValueError(f"{CPU_COUNT_VARIABLE} is {setting!r}; give a number from 1 to 4096")
    uuids = gpu_uuids() if "cuda" in available_providers() else ()
    gpus = [Unit(index, "cuda", index, f"cuda-{uuid}") for index, uuid in enumerate(uuids)]
    return gpus + [Unit(len(gpus) + index, "cpu", index, f"cpu-{index}") for index in range(int(setting))]


def units_for(constraints: DeviceConstraints) -> list[Unit]:
    if constraints.kind not in (None, "cpu", "cuda"):
        raise ValueError(f"the device kind is {constraints.kind!r}; choose 'cpu' or 'cuda'")
    if constraints.requiresRemoteBuffersSupport and constraints.kind == "cuda":
        raise DeviceUnavailableError("only CPU devices have remote buffers; drop one of the constraints")
    units = all_units()
    kind = constraints.kind or ("cpu" if constraints.requiresRemoteBuffersSupport else units[0].kind)
    require_provider(kind)
    if kind == "cuda" and units[0].kind != "cuda":
        raise DeviceUnavailableError("no NVIDIA GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return [unit for unit in units if unit.kind == kind]
