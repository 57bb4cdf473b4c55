"""Triton's own shared memory, for models that are not ours."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import shutil
import threading
import weakref
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from amdinfer_client import _errors as errors
from amdinfer_client._limits import Deadline
from amdinfer_client._protocols import wording
from amdinfer_client._protocols.base import Call, Protocol, SharedTensor
from amdinfer_client._routing import wire
from amdinfer_client._routing.inputs import device_of
from amdinfer_client._routing.request import Request
from amdinfer_client._routing.result import TRITON_SHM, Result
from amdinfer_client._routing.signature import Signature
from amdinfer_client._routing.unsent import MemoryUnreachable, NoRoom, Stale, asking
from shm import forks
from shm.memory import host, named
from shm.memory.pool import Block, Pool
from shm.protocol.handshake import explain_os_error
from shm.protocol.reserved import TRITON_SHM_PARAMETER

_ARENA_BYTES = 4 << 20
_SPARE_BYTES = 512 << 20
_CLOSE_SECONDS = 10.0


class Outgrown(errors.BadStatus):
    """The model has run, and an output was larger than its config said when this client read it."""


_never_freed: dict[str, object] = {}
"""Device memory that Triton still mapped when its client was closed."""


class _Registry:
    """The regions that one client has registered with one server.

    A region that is closed is unregistered by a later request, since a finaliser must not use the network.
    Those of a client that was never closed are left to the next one, like those of a process that died.
    """

    def __init__(self, protocol: Protocol) -> None:
        self.protocol = protocol
        self.names: dict[str, bool] = {}
        """Whether each is on a GPU."""
        self.device_memory: dict[str, object] = {}
        """It must not be freed while Triton maps it."""
        self.closed: deque[str] = deque()
        self.caller = threading.local()
        """Its `deadline` is that of the request for which this thread makes a region."""
        self._pid = os.getpid()

    def add(self, name: str, cuda: bool, deadline: Deadline) -> None:
        is_first = cuda not in self.names.values()
        self.names[name] = cuda
        if is_first:
            # Ours was accepted, so the server sees our /dev/shm, and its files tell whose owners are dead.
            for other in filter(named.is_abandoned, self.protocol.registered_regions(cuda, deadline.left())):
                with contextlib.suppress(errors.BadStatus):
                    self.protocol.unregister_region(other, cuda, deadline.left())

    def unregister_closed(self, deadline: Deadline) -> None:
        if not self.closed or self._pid != os.getpid():
            return
        with contextlib.suppress(IndexError, errors.RuntimeError):  # None is left, or the server has gone.
            for _ in range(len(self.closed)):
                self._unregister(self.closed.popleft(), deadline)

    def _unregister(self, name: str, deadline: Deadline) -> None:
        if (cuda := self.names.pop(name, None)) is None:
            return
        try:
            self.protocol.unregister_region(name, cuda, deadline.left())
            is_mapped = name in self.protocol.registered_regions(cuda, deadline.left())
        except (errors.ConnectionError, errors.TimeoutError):
            self._put_back(name, cuda)
            raise
        except errors.BadStatus:
            is_mapped = True
        # While a request that timed out uses it, Triton refuses or, in later releases, agrees and waits.
        if is_mapped:
            self._put_back(name, cuda)
        else:
            self.device_memory.pop(name, None)

    def _put_back(self, name: str, cuda: bool) -> None:
        self.names[name] = cuda
        self.closed.append(name)

    def close(self, deadline: Deadline) -> None:
        self.closed.extend(list(self.names))
        self.unregister_closed(deadline)
        _never_freed.update(self.device_memory)


class _Region:
    """A registered arena. One on a GPU has a file too, whose lock shows that its owner lives."""

    def __init__(self, registry: _Registry, device: int | None, nbytes: int) -> None:
        self._registry, deadline = registry, registry.caller.deadline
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
                registry.protocol.register_host_region(self.name, self._file.key, nbytes, deadline.left())
            else:
                from shm.cuda.memory import DeviceMemory

                memory = DeviceMemory(device, nbytes)
                self.address, self.view = memory.address, memory.view
                registry.protocol.register_cuda_region(
                    self.name, memory.handle, device, nbytes, deadline.left()
                )
                registry.device_memory[self.name] = memory
            registry.add(self.name, device is not None, deadline)
        except (errors.ConnectionError, errors.TimeoutError):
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
        _live.add(self)

    def reset_in_child(self) -> None:
        self._pools: dict[int | None, Pool] = {}
        self._registry = _Registry(self._protocol)

    def close(self, deadline: Deadline | None = None) -> None:
        self._pools = {}
        self._registry.close(deadline or Deadline(_CLOSE_SECONDS))

    def send_blanks(self, call: Call, request: Request) -> dict[str, Any]:
        """Send a call whose inputs are placeholders. Nothing reads those, so they all lie in one block."""
        block = self._allocate(max(tensor.nbytes for tensor in call.inputs.values()), None, request)
        inputs = {name: t if t.dtype == object else _place(block, t) for name, t in call.inputs.items()}
        return self._send(replace(call, inputs=inputs), request)

    def infer(self, signature: Signature, request: Request) -> Result:
        arrays, plan = request.check(signature)
        device = device_of(arrays)
        blocks: list[Block] = []
        inputs: dict[str, Any] = {}
        for name, array in wire.in_wire_shapes(signature, arrays).items():
            if array.dtype.hasobject or not array.size:
                inputs[name] = wire.on_host(array)
                continue
            block = self._allocate(array.nbytes, None if type(array) is np.ndarray else device, request)
            block.view(array.shape, array.dtype)[...] = array
            blocks.append(block)
            inputs[name] = _place(block, array)
        # An output of unknown size takes the wire: Triton would fail the finished work if it did not fit.
        known = [output for output in plan.known if output.nbytes and not output.dtype.hasobject]
        offered = {output.name: self._allocate(output.nbytes, device, request) for output in known}
        call = request.call(inputs)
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
            outputs = self._send(call, request)
        except BaseException as error:
            if wording.says(error, wording.REGION_TOO_SMALL):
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
        return wire.as_result(signature, outputs, call, TRITON_SHM)

    def _send(self, call: Call, request: Request) -> dict[str, Any]:
        try:
            return wire.send(self._protocol, call, request)
        except errors.RequestRejectedError as error:
            if not wording.says(error, wording.UNKNOWN_REGION):
                raise
            request.blocking(self.close, request)  # The server has restarted, or another replica answered.
            cause = "the server that answered is not the one that registered the shared memory"
            raise (MemoryUnreachable if request.misses else Stale)(cause) from None
        finally:
            if self._registry.closed:
                with contextlib.suppress(errors.TimeoutError):
                    request.blocking(self._registry.unregister_closed, request)

    def _allocate(self, nbytes: int, device: int | None, request: Request) -> Block:
        return request.blocking(self._take_block, nbytes, device, request)  # It may register a region.

    def _take_block(self, nbytes: int, device: int | None, deadline: Deadline) -> Block:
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
        self._registry.caller.deadline = deadline
        try:
            with asking():
                return pool.allocate(nbytes)
        except MemoryError as error:
            raise NoRoom(str(error)) from None
        finally:
            del self._registry.caller.deadline


def _place(block: Block, tensor: Any) -> SharedTensor:
    return SharedTensor(block.region.name, block.offset, tensor.nbytes, tensor.dtype, tensor.shape)


_live: weakref.WeakSet[TritonShm] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for each in list(_live):
        each.close()
