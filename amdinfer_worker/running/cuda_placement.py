"""Brings a GPU worker its inputs and takes its outputs, all in the order of CUDA's default stream."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from amdinfer_worker.errors import BadInput, WorkerError
from amdinfer_worker.regions import region_of
from amdinfer_worker.running.jobs import Job
from amdinfer_worker.running.placement import Placement
from shm.cuda.attach import DeviceEvent, attach
from shm.cuda.driver import CudaError, cupy, require_gpu
from shm.link.attach import Attachment, MappedRegion
from shm.memory.host import address_of
from shm.protocol.handshake import Notice

MAX_PINNED_REGION_BYTES = 8 << 30
_DEFAULT_STREAM, _BY_ADDRESS, _PORTABLE = 0, 4, 1
_runtime = cupy.cuda.runtime


class CudaPlacement(Placement):
    on_device = True
    arrays = cupy

    def __init__(self, device: str) -> None:
        kind, _, index = device.partition(":")
        if kind != "cuda" or not (index or "0").isdecimal():
            raise WorkerError(f"a worker's device is 'cpu' or 'cuda:N', not {device!r}")
        self._index = int(index or 0)
        self.device = f"cuda:{self._index}"
        try:
            require_gpu(self._index)
        except CudaError as error:
            raise WorkerError(f"the worker cannot use {self.device}: {error}") from None
        self._thread = threading.local()
        self._use_gpu()
        self._uploads = cupy.cuda.Stream(non_blocking=True)
        self._pinned: weakref.WeakSet[MappedRegion] = weakref.WeakSet()
        self._in_use: list[Any] = []

    def attach_device(self, notice: Notice) -> Attachment:
        return attach(notice)

    def adopt(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray) and hasattr(value, "__cuda_array_interface__"):
            return cupy.from_dlpack(value) if hasattr(value, "__dlpack__") else cupy.asarray(value)
        return np.asarray(value)

    def to_host(self, array: Any, copy: bool) -> np.ndarray:
        return np.array(array, order="C") if isinstance(array, np.ndarray) else array.get()

    def store(self, target: Any, array: Any) -> None:
        if not array.flags.c_contiguous:
            array = array.copy(order="C")
        self._in_use.append(array)
        self._copy(target, array, _DEFAULT_STREAM)

    def prefetch(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if job.uploaded is None and job.fence is None:
                with contextlib.suppress(MemoryError):  # If it matters, it shows again in the job's own turn.
                    try:
                        self._upload(job, self._uploads.ptr)
                    finally:
                        job.uploaded = self._uploads.record(cupy.cuda.Event(disable_timing=True))

    def bring(self, jobs: Sequence[Job]) -> None:
        self._use_gpu()
        for job in jobs:
            if job.fence is not None:
                if not isinstance(job.fence, DeviceEvent):
                    raise BadInput("the request's fence is not a CUDA event")
                job.fence.hold_back(_DEFAULT_STREAM)
            if job.uploaded is not None:
                _runtime.streamWaitEvent(_DEFAULT_STREAM, job.uploaded.ptr)
            self._upload(job, _DEFAULT_STREAM)

    def settle(self) -> None:
        _runtime.streamSynchronize(_DEFAULT_STREAM)
        self._in_use.clear()

    def _use_gpu(self) -> None:
        if not hasattr(self._thread, "ready"):
            _runtime.setDevice(self._index)
            self._thread.ready = True

    def _upload(self, job: Job, stream: int) -> None:
        inputs = job.inputs
        for name, array in inputs.items():
            if type(array) is np.ndarray or array.data.device_id != self._index:
                target = cupy.empty(array.shape, array.dtype)
                self._copy(target, array, stream)
                job.sources += (array,)
                inputs[name] = target

    def _copy(self, target: Any, source: Any, stream: int) -> None:
        if source.size:
            _runtime.memcpyAsync(
                self._address(target), self._address(source), source.nbytes, _BY_ADDRESS, stream
            )

    def _address(self, array: Any) -> int:
        if type(array) is not np.ndarray:
            return array.data.ptr
        region = region_of(array)
        if region and region not in self._pinned:
            self._pin(region)
        return address_of(array)

    def _pin(self, region: MappedRegion) -> None:
        """Once for each region. Pages that cannot be pinned still work, more slowly."""
        self._pinned.add(region)
        if region.nbytes <= MAX_PINNED_REGION_BYTES:
            with contextlib.suppress(_runtime.CUDARuntimeError):
                _runtime.hostRegister(region.address, region.nbytes, _PORTABLE)
                region.on_close(partial(self._unpin, region.address))

    def _unpin(self, address: int) -> None:
        self._use_gpu()
        self._uploads.synchronize()
        _runtime.hostUnregister(address)
