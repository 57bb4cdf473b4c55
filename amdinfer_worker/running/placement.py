"""Where a worker keeps its arrays. This one is for the host; the other is in `cuda_placement`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shm.link.attach import Attachment, NoDevice
from shm.protocol.handshake import Notice
from shm.tensors.contract import Plan


class Placement:
    on_device = False
    device = "cpu"
    arrays: Any = np
    """The module that makes this worker's arrays."""

    def attach_device(self, notice: Notice) -> Attachment:
        raise NoDevice("this worker runs on the CPU and cannot read device memory; send host arrays")

    def blank_outputs(self, plan: Plan) -> dict[str, Any]:
        """Zeros, since used memory may hold another caller's data. An array of objects starts as None."""
        room = {}
        for name, dtype, shape, _ in plan.known:  # Before Python 3.12, a comprehension costs a call.
            room[name] = np.empty(shape, dtype) if dtype.hasobject else self.arrays.zeros(shape, dtype)
        return room

    def adopt(self, value: Any) -> Any:
        """An array for whatever else a worker returned."""
        return np.asarray(value)

    def to_host(self, array: Any, copy: bool) -> np.ndarray:
        return np.array(array, order="C") if copy else array

    def store(self, target: Any, array: Any) -> None:
        np.copyto(target, array)

    def prefetch(self, jobs: Sequence[Any]) -> None:
        """Start to bring the inputs of jobs that will run soon."""

    def bring(self, jobs: Sequence[Any]) -> None:
        """Put the inputs where the worker wants them."""

    def settle(self) -> None:
        """Wait until the device has finished with the callers' memory."""
