"""A device that can be held, and the wait for one that is free."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from model_runtime._core.durations import seconds
from model_runtime._core.providers import PROVIDERS, OnnxOptions, require_provider
from model_runtime._devices.inventory import Unit, all_units, units_for
from model_runtime._devices.leases import Lease, try_lease
from model_runtime._devices.options import (
    DeviceConstraints,
    DeviceWaitConfig,
    DeviceWaitStrategy,
    OptionFlags,
)
from model_runtime._errors import DeviceUnavailableError, StateError
from shm import forks

NOT_AN_IPU = -1


class Device:
    """A place to run models, held from when it is made until `detach`, collection or the process's end."""

    def __init__(
        self,
        units: Sequence[Unit],
        *,
        exclusive: bool = True,
        options: OptionFlags | None = None,
        wait_config: DeviceWaitConfig | None = None,
        ipu_version: int = NOT_AN_IPU,
    ) -> None:
        self._units = units
        self._exclusive = exclusive
        self._options = dict(options or ())
        self._wait_config = wait_config
        self._ipu_version = ipu_version
        self._leases: list[Lease] = []
        self.kind = units[0].kind
        self.ordinal = units[0].ordinal
        """The device's number among those of its kind, as CUDA counts them."""
        self.attached = False
        self._lost_to_fork = False
        forks.watch(self)

    def attach(self) -> None:
        """Take the device again, waiting as was asked when it was first got."""
        first_free([self], self._wait_config)

    def _try_attach(self) -> bool:
        if not self.attached:
            for unit in self._units:
                if unit.lease_key is not None:
                    lease = try_lease(unit.lease_key, exclusive=self._exclusive)
                    if lease is None:
                        self.detach()
                        return False
                    self._leases.append(lease)
            self.attached = True
        return True

    def detach(self) -> None:
        self.attached = self._lost_to_fork = False
        while self._leases:
            self._leases.pop().release()

    def reset_in_child(self) -> None:
        """A forked child shares its parent's locks, and would keep them after the parent's death."""
        if self._leases:
            self.detach()
            self._lost_to_fork = True

    def _regain(self) -> None:
        """Before a run on a detached device. A child takes a lease of its own, if that is free."""
        if not (self._lost_to_fork and self._try_attach()):
            raise StateError(f"{self!r} has been detached; attach it again to run this model")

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


def first_free(candidates: Sequence[Device], wait_config: DeviceWaitConfig | None) -> Device:
    """Attach the first of these that nobody holds, trying again for as long as `wait_config` allows."""
    config = wait_config or DeviceWaitConfig()
    patience = {
        DeviceWaitStrategy.NO_WAIT: 0.0,
        DeviceWaitStrategy.WAIT_WITH_TIMEOUT: seconds("timeout", config.timeout),
        DeviceWaitStrategy.WAIT_FOREVER: math.inf,
    }[config.strategy]
    pause = max(seconds("sleepTime", config.sleepTime), 0.001)
    deadline = time.monotonic() + patience
    while True:
        for device in candidates:
            if device._try_attach():
                return device
        left = deadline - time.monotonic()
        if left <= 0:
            first = candidates[0]
            which = f"device {first.getId()}" if len(candidates) == 1 else f"every {first.kind} device"
            raise DeviceUnavailableError(
                f"{which} is in use (waited {patience:g} s); detach a device, or wait with a DeviceWaitConfig"
            )
        time.sleep(min(pause, left))


def unleased(kind: str, ordinal: int, count: int = 1, ipu_version: int = NOT_AN_IPU) -> Device:
    device = Device([Unit(-1, kind, ordinal, None)] * count, ipu_version=ipu_version)
    device.attach()
    return device


def shared_device(options: OnnxOptions, wait_config: DeviceWaitConfig, replica_id: int = 0) -> Device:
    """Find a device for a runner or session that has none. Only a `DeviceManager` lease keeps it out."""
    kind = None
    if options.provider != "auto":
        require_provider(options.provider)
        kind = PROVIDERS[options.provider].device_kind
    if options.device_id is not None or kind not in (None, "cpu", "cuda"):
        return unleased(kind or all_units()[0].kind, options.device_id or 0)
    units = units_for(DeviceConstraints(kind=kind))
    # Replicas spread over the GPUs. CPU shares are all alike, so crowd the last and leave the rest free.
    first = replica_id % len(units)
    order = units[first:] + units[:first] if units[0].kind == "cuda" else units[::-1]
    return first_free(
        [Device([unit], exclusive=False, wait_config=wait_config) for unit in order], wait_config
    )
