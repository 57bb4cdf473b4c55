"""CPU and CUDA devices, and taking turns on them."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from model_runtime._cuda import gpu_uuids
from model_runtime._device_options import (
    DeviceConstraints,
    DeviceWaitConfig,
    DeviceWaitStrategy,
    OptionFlags,
    seconds,
)
from model_runtime._errors import DeviceUnavailableError, warn_ipu_only
from model_runtime._leases import Lease, try_lease
from model_runtime._providers import PROVIDERS, OnnxOptions, available_providers, require_provider
from model_runtime.popef import Model

_CPU_COUNT_VARIABLE = "MODEL_RUNTIME_CPU_DEVICES"
_NOT_AN_IPU = -1
_T = TypeVar("_T")


@dataclass(frozen=True)
class _Unit:
    """One GPU, or one share of the CPU. A unit with no `lease_key` is never held."""

    id: int
    kind: str
    ordinal: int
    lease_key: str | None


def _inventory() -> list[_Unit]:
    setting = os.environ.get(_CPU_COUNT_VARIABLE, "").strip() or str(os.cpu_count() or 1)
    if not setting.isdecimal() or not 1 <= int(setting) <= 4096:
        raise ValueError(f"{_CPU_COUNT_VARIABLE} is {setting!r}; give a number from 1 to 4096")
    uuids = gpu_uuids() if "cuda" in available_providers() else ()
    gpus = [_Unit(index, "cuda", index, f"cuda-{uuid}") for index, uuid in enumerate(uuids)]
    return gpus + [_Unit(len(gpus) + index, "cpu", index, f"cpu-{index}") for index in range(int(setting))]


def _units_for(constraints: DeviceConstraints) -> list[_Unit]:
    if constraints.kind not in (None, "cpu", "cuda"):
        raise ValueError(f"the device kind is {constraints.kind!r}; choose 'cpu' or 'cuda'")
    if constraints.requiresRemoteBuffersSupport and constraints.kind == "cuda":
        raise DeviceUnavailableError("only CPU devices have remote buffers; drop one of the constraints")
    units = _inventory()
    kind = constraints.kind or ("cpu" if constraints.requiresRemoteBuffersSupport else units[0].kind)
    require_provider(kind)
    if kind == "cuda" and units[0].kind != "cuda":
        raise DeviceUnavailableError("no NVIDIA GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return [unit for unit in units if unit.kind == kind]


def _wait_for(attempt: Callable[[], _T | None], config: DeviceWaitConfig, what: str) -> _T:
    patience = {
        DeviceWaitStrategy.NO_WAIT: 0.0,
        DeviceWaitStrategy.WAIT_WITH_TIMEOUT: seconds("timeout", config.timeout),
        DeviceWaitStrategy.WAIT_FOREVER: math.inf,
    }[config.strategy]
    pause = max(seconds("sleepTime", config.sleepTime), 0.001)
    deadline = time.monotonic() + patience
    while (result := attempt()) is None:
        left = deadline - time.monotonic()
        if left <= 0:
            raise DeviceUnavailableError(
                f"{what} in use (waited {patience:g} s); detach a device, or wait with a DeviceWaitConfig"
            )
        time.sleep(min(pause, left))
    return result


class Device:
    """A place to run models, held from when it is made until `detach`, collection or the process's end."""

    def __init__(
        self,
        units: Sequence[_Unit],
        *,
        exclusive: bool = True,
        options: OptionFlags | None = None,
        wait_config: DeviceWaitConfig | None = None,
        ipu_version: int = _NOT_AN_IPU,
    ) -> None:
        self._units = units
        self._exclusive = exclusive
        self._options = dict(options or ())
        self._wait_config = wait_config or DeviceWaitConfig()
        self._ipu_version = ipu_version
        self._leases: list[Lease] = []
        self.kind = units[0].kind
        self.ordinal = units[0].ordinal
        """The device's number among those of its kind, as CUDA counts them."""
        self.attached = False

    def attach(self) -> None:
        """Take the device again, waiting as was asked when it was first got."""
        _wait_for(self._try_attach, self._wait_config, f"device {self.getId()} is")

    def _try_attach(self) -> Device | None:
        if not self.attached:
            for unit in self._units:
                if unit.lease_key is not None:
                    lease = try_lease(unit.lease_key, exclusive=self._exclusive)
                    if lease is None:
                        self.detach()
                        return None
                    self._leases.append(lease)
            self.attached = True
        return self

    def detach(self) -> None:
        self.attached = False
        while self._leases:
            self._leases.pop().release()

    def getId(self) -> int:
        return self._units[0].id

    def getNumIPUs(self) -> int:
        """How many devices were asked for. The model runs on the first."""
        return len(self._units)

    def ipuVersion(self) -> int:
        """-1, except that a stand-in repeats the version that it was made with."""
        return self._ipu_version

    def __enter__(self) -> Device:
        self.attach()
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        return f"Device(id={self.getId()}, {self.kind}:{self.ordinal}, attached={self.attached})"


class ReplicaIdToDevice(dict[int, Device]):
    """The device for each replica that should not pick its own."""


def _first_free(candidates: Sequence[Device], wait_config: DeviceWaitConfig | None) -> Device:
    def attempt() -> Device | None:
        return next((device for device in candidates if device._try_attach()), None)

    which = (
        f"device {candidates[0].getId()}" if len(candidates) == 1 else f"every {candidates[0].kind} device"
    )
    return _wait_for(attempt, wait_config or DeviceWaitConfig(), f"{which} is")


def _unleased(kind: str, ordinal: int, count: int = 1, ipu_version: int = _NOT_AN_IPU) -> Device:
    device = Device([_Unit(-1, kind, ordinal, None)] * count, ipu_version=ipu_version)
    device.attach()
    return device


def shared_device(options: OnnxOptions, wait_config: DeviceWaitConfig, replica_id: int = 0) -> Device:
    """Find a device for a runner or session that has none. Only a `DeviceManager` lease keeps it out."""
    kind = None
    if options.provider != "auto":
        require_provider(options.provider)
        kind = PROVIDERS[options.provider].device_kind
    if options.device_id is not None or kind not in (None, "cpu", "cuda"):
        return _unleased(kind or _inventory()[0].kind, options.device_id or 0)
    units = _units_for(DeviceConstraints(kind=kind))
    # Replicas spread over the GPUs. CPU shares are all alike, so crowd the last and leave the rest free.
    first = replica_id % len(units)
    order = units[first:] + units[:first] if units[0].kind == "cuda" else units[::-1]
    return _first_free(
        [Device([unit], exclusive=False, wait_config=wait_config) for unit in order], wait_config
    )


def _count(num_ipus: int | Model | None, model: Model | None) -> int:
    given = model if num_ipus is None else num_ipus
    if given is None:
        raise TypeError("give a model or a number of devices")
    count = given.metadata.numIpus() if isinstance(given, Model) else given
    if count < 1:
        raise ValueError(f"num_ipus is {count}; ask for at least 1")
    return count


class DeviceManager:
    """Leases devices for the sole use of the caller.

    The GPUs that ONNX Runtime can use come first in the numbering, then one CPU device for each core.
    """

    def getDevice(
        self,
        num_ipus: int | Model | None = None,
        device_options: OptionFlags | DeviceWaitConfig | None = None,
        wait_config: DeviceWaitConfig | None = None,
        constrains: DeviceConstraints | None = None,
        *,
        model: Model | None = None,
    ) -> Device:
        """Lease `num_ipus` neighbouring devices, or one for a model: `getDevice(model, wait_config)`."""
        if isinstance(device_options, DeviceWaitConfig):
            device_options, wait_config = None, device_options
        count, units = _count(num_ipus, model), _units_for(constrains or DeviceConstraints())
        if count > len(units):
            advice = f"; set {_CPU_COUNT_VARIABLE} for more" if units[0].kind == "cpu" else ""
            raise DeviceUnavailableError(
                f"{count} {units[0].kind} devices were asked for, and there are {len(units)}{advice}"
            )
        groups = [units[first : first + count] for first in range(len(units) - count + 1)]
        return self._lease(groups, device_options, wait_config)

    def getSpecificDevice(
        self,
        device_id: int | None = None,
        device_options: OptionFlags | Model | None = None,
        wait_config: DeviceWaitConfig | None = None,
        *,
        model: Model | None = None,
        dev_id: int | None = None,
    ) -> Device:
        """Lease the device with this id. A model may be given, and fits any device."""
        wanted = dev_id if device_id is None else device_id
        if wanted is None:
            raise TypeError("give the id of a device")
        units = _inventory()
        if not 0 <= wanted < len(units):
            raise DeviceUnavailableError(f"there is no device {wanted}; the ids are 0 to {len(units) - 1}")
        options = None if isinstance(device_options, Model) else device_options
        return self._lease([[units[wanted]]], options, wait_config)

    def tryGetDevice(self, *arguments: Any, **keywords: Any) -> Device | None:
        """As `getDevice`, but None if no device can be had."""
        try:
            return self.getDevice(*arguments, **keywords)
        except DeviceUnavailableError:
            return None

    def tryGetSpecificDevice(self, *arguments: Any, **keywords: Any) -> Device | None:
        """As `getSpecificDevice`, but None if the device cannot be had."""
        try:
            return self.getSpecificDevice(*arguments, **keywords)
        except DeviceUnavailableError:
            return None

    def createIpuModelDevice(
        self,
        num_ipus: int | Model | None = None,
        ipu_version: int | None = None,
        tiles_per_ipu: int = 0,
        *,
        model: Model | None = None,
    ) -> Device:
        """A stand-in that runs on the CPU and needs no lease."""
        if isinstance(num_ipus, Model) and ipu_version is not None:
            tiles_per_ipu, ipu_version = ipu_version, None  # (model, tiles_per_ipu)
        if tiles_per_ipu:
            warn_ipu_only("tiles_per_ipu")
        return _unleased("cpu", 0, _count(num_ipus, model), 2 if ipu_version is None else ipu_version)

    def createSmallIpuModelDevice(
        self, num_ipus: int | Model | None = None, ipu_version: int = 2, *, model: Model | None = None
    ) -> Device:
        """A stand-in that runs on the CPU and needs no lease."""
        return self.createIpuModelDevice(_count(num_ipus, model), ipu_version)

    def createSimulatorDevice(
        self,
        num_ipus: int | Model | None = None,
        tiles_per_ipu: int = 0,
        ipu_ver: int = 2,
        *,
        model: Model | None = None,
    ) -> Device:
        """A stand-in that runs on the CPU and needs no lease."""
        return self.createIpuModelDevice(_count(num_ipus, model), ipu_ver, tiles_per_ipu)

    def ipuHardwareVersion(self) -> int:
        """-1: there is no IPU."""
        return _NOT_AN_IPU

    def _lease(
        self, groups: list[list[_Unit]], options: OptionFlags | None, wait_config: DeviceWaitConfig | None
    ) -> Device:
        if groups[0][0].kind == "cpu":
            for option, _ in options or ():
                warn_ipu_only(f"device option '{option}'")
            options = None
        candidates = [Device(group, options=options, wait_config=wait_config) for group in groups]
        return _first_free(candidates, wait_config)
