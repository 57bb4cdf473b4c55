"""Triton's own shared memory, for models that are not ours."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import weakref
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._protocols.base import Protocol, SharedTensor
from amdinfer_client._routing import wire
from amdinfer_client._routing.inputs import device_of
from amdinfer_client._routing.packing import MemoryUnreachable
from amdinfer_client._routing.signature import Signature
from shm import forks
from shm.memory import host, named
from shm.memory.pool import Block, Pool
from shm.protocol.handshake import explain_os_error
from shm.protocol.reserved import TRITON_SHM_PARAMETER
from shm.tensors.contract import Plan

_ARENA_BYTES = 4 << 20
_SPARE_BYTES = 512 << 20
_CONTROL_SECONDS = 10.0
_UNKNOWN_REGION = re.compile(r"Unable to find (\w+ )?shared memory region: 'amdinfer-")
_TOO_SMALL = "shared memory size specified with the request for output"


class Outgrown(errors.BadStatus):
    """The model has run, and an output was larger than its config said when this client read it."""


class _Registry:
    """The regions that one client has registered with one server."""

    def __init__(self, protocol: Protocol) -> None:
        self.protocol = protocol
        self.names: dict[str, bool] = {}
        """Whether each is on a GPU."""
        self.closed: deque[str] = deque()
        self._pid = os.getpid()

    def add(self, name: str, cuda: bool) -> None:
        if cuda not in self.names.values():
            # Ours was accepted, so the server sees our /dev/shm, and its files tell whose owners are dead.
            for other in filter(named.is_abandoned, self.protocol.registered_regions(cuda, _CONTROL_SECONDS)):
                with contextlib.suppress(errors.BadStatus):
                    self.protocol.unregister_region(other, cuda, _CONTROL_SECONDS)
        self.names[name] = cuda

    def unregister_closed(self) -> None:
        if not self.closed or self._pid != os.getpid():
            return
        with contextlib.suppress(IndexError, errors.RuntimeError):  # None is left, or the server has gone.
            for _ in range(len(self.closed)):
                self._unregister(self.closed.popleft())

    def _unregister(self, name: str) -> None:
        if (cuda := self.names.pop(name, None)) is None:
            return
        try:
            self.protocol.unregister_region(name, cuda, _CONTROL_SECONDS)
        except errors.BadStatus as error:
            # Triton refuses while a request that timed out still uses it. Try again after a later one.
            self.names[name] = cuda
            self.closed.append(name)
            if isinstance(error, errors.ConnectionError | errors.TimeoutError):
                raise

    def close(self) -> None:
        self.closed.extend(list(self.names))
        self.unregister_closed()


class _Region:
    """A registered arena. One on a GPU has a file too, whose lock shows that its owner lives."""

    def __init__(self, registry: _Registry, device: int | None, nbytes: int) -> None:
        self._registry = registry
        try:
            self._file = named.NamedRegion(nbytes if device is None else 0)
        except OSError as error:
            raise MemoryUnreachable(
                f"this process cannot make a file in {named.DIRECTORY}: {explain_os_error(error)}"
            ) from error
        self.name, self.nbytes = self._file.name, nbytes
        try:
            if device is None:
                self.address = host.address_of(np.frombuffer(self._file.memory, np.uint8))
                self.view: Any = host.host_view
                registry.protocol.register_host_region(self.name, self._file.key, nbytes, _CONTROL_SECONDS)
            else:
                from shm.cuda.memory import DeviceMemory

                memory = DeviceMemory(device, nbytes)
                self.address, self.view = memory.address, memory.view
                registry.protocol.register_cuda_region(
                    self.name, memory.handle, device, nbytes, _CONTROL_SECONDS
                )
            registry.add(self.name, device is not None)
        except errors.ConnectionError as error:
            error.may_have_run = False
            raise
        except errors.BadStatus as error:
            raise MemoryUnreachable(
                f"Triton cannot use this process's shared memory ({error}). It must run on this host, "
                "as this user or root, with the same /dev/shm; from 2.68 it needs --allow-client-shm=true"
            ) from None

    def reserve(self, end: int) -> None:
        """All of it was reserved when it was made."""

    def close(self) -> None:
        self._file.close()
        self._registry.closed.append(self.name)


class TritonShm:
    def __init__(self, protocol: Protocol) -> None:
        self._protocol = protocol
        self.reset_in_child()
        forks.watch(self)

    def reset_in_child(self) -> None:
        self._pools: dict[int | None, Pool] = {}
        self._registry = _Registry(self._protocol)
        weakref.finalize(self, self._registry.close)

    def infer(
        self, signature: Signature, arrays: Mapping[str, Any], plan: Plan, options: wire.Options
    ) -> dict[str, Any]:
        for _ in range(2):
            try:
                return self._attempt(signature, arrays, plan, options)
            except errors.RequestRejectedError as error:
                if not _UNKNOWN_REGION.search(str(error)):
                    raise
                self.close()  # The server has restarted, or another replica answered.
            finally:
                self._registry.unregister_closed()
        raise MemoryUnreachable("the server that answered is not the one that registered the shared memory")

    def close(self) -> None:
        self._pools = {}
        self._registry.close()

    def _attempt(
        self, signature: Signature, arrays: Mapping[str, Any], plan: Plan, options: wire.Options
    ) -> dict[str, Any]:
        device = device_of(arrays)
        blocks: list[Block] = []
        inputs: dict[str, Any] = {}
        for name, array in wire.in_wire_shapes(signature, arrays).items():
            if array.dtype.hasobject or not array.size:
                inputs[name] = wire.on_host(array)
                continue
            block = self._allocate(array.nbytes, None if type(array) is np.ndarray else device)
            block.view(array.shape, array.dtype)[...] = array
            blocks.append(block)
            inputs[name] = SharedTensor(
                block.region.name, block.offset, array.nbytes, array.dtype, array.shape
            )
        # An output of unknown size takes the wire: Triton would fail the finished work if it did not fit.
        known = [output for output in plan.known if output.nbytes and not output.dtype.hasobject]
        offered = {output.name: self._allocate(output.nbytes, device) for output in known}
        call = options.call(signature, inputs)
        if offered:
            call.shared_outputs = dict.fromkeys(plan.outputs) | {
                name: SharedTensor(block.region.name, block.offset, block.nbytes)
                for name, block in offered.items()
            }
        if signature.ours:
            call.parameters = {**(call.parameters or {}), TRITON_SHM_PARAMETER: True}
        if device is not None:
            from shm.cuda.memory import finish_queued_work

            finish_queued_work(device)
        try:
            outputs: dict[str, Any] = self._protocol.infer(call, options.timeout)
        except BaseException as error:
            if _TOO_SMALL in str(error):
                raise Outgrown(
                    f"model '{signature.name}' has changed, or returned more than it declares ({error}); "
                    "the next call reads its config again"
                ) from None
            if not isinstance(error, errors.RequestRejectedError):
                for block in (*blocks, *offered.values()):
                    block.retire()
            raise
        for name, block in offered.items():
            if place := outputs.get(name):
                if math.prod(place.shape) * place.dtype.itemsize > block.nbytes:
                    raise Outgrown(f"model '{signature.name}' returned more of '{name}' than it declares")
                outputs[name] = block.view(place.shape, place.dtype)
        return wire.in_model_shapes(signature, outputs)

    def _allocate(self, nbytes: int, device: int | None) -> Block:
        if (pool := self._pools.get(device)) is None:
            # Triton's Python backend needs room in /dev/shm too, and Docker gives it only 64 MB.
            spare = (
                min(_SPARE_BYTES, shutil.disk_usage(named.DIRECTORY).total // 8)
                if device is None
                else _SPARE_BYTES
            )
            pool = self._pools.setdefault(
                device, Pool(partial(_Region, self._registry, device), _ARENA_BYTES, spare)
            )
        return pool.allocate(nbytes)
