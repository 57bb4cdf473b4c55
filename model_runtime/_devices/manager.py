"""`DeviceManager`: lease devices by count or by id, or make a stand-in."""

from __future__ import annotations

from typing import Any

from model_runtime._devices.device import NOT_AN_IPU, Device, first_free, unleased
from model_runtime._devices.inventory import CPU_COUNT_VARIABLE, Unit, all_units, units_for
from model_runtime._devices.options import DeviceConstraints, DeviceWaitConfig, OptionFlags
from model_runtime._errors import DeviceUnavailableError, warn_ipu_only
from model_runtime.popef import Model


def _device_count(num_ipus: int | Model | None, model: Model | None) -> int:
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
        count, units = _device_count(num_ipus, model), units_for(constrains or DeviceConstraints())
        if count > len(units):
            advice = f"; set {CPU_COUNT_VARIABLE} for more" if units[0].kind == "cpu" else ""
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
        units = all_units()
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
        return unleased("cpu", 0, _device_count(num_ipus, model), 2 if ipu_version is None else ipu_version)

    def createSmallIpuModelDevice(
        self, num_ipus: int | Model | None = None, ipu_version: int = 2, *, model: Model | None = None
    ) -> Device:
        """A stand-in that runs on the CPU and needs no lease."""
        return self.createIpuModelDevice(_device_count(num_ipus, model), ipu_version)

    def createSimulatorDevice(
        self,
        num_ipus: int | Model | None = None,
        tiles_per_ipu: int = 0,
        ipu_ver: int = 2,
        *,
        model: Model | None = None,
    ) -> Device:
        """A stand-in that runs on the CPU and needs no lease."""
        return self.createIpuModelDevice(_device_count(num_ipus, model), ipu_ver, tiles_per_ipu)

    def ipuHardwareVersion(self) -> int:
        """-1: there is no IPU."""
        return NOT_AN_IPU

    def _lease(
        self, groups: list[list[Unit]], options: OptionFlags | None, wait_config: DeviceWaitConfig | None
    ) -> Device:
        if groups[0][0].kind == "cpu":
            for option, _ in options or ():
                warn_ipu_only(f"device option '{option}'")
            options = None
        candidates = [Device(group, options=options, wait_config=wait_config) for group in groups]
        return first_free(candidates, wait_config)
