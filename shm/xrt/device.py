"""A card with its buffers and kernels, over either binding.

XRT checks little and crashes at exit if a run or kernel is still open, so bounds, banks, types and the
order of closing are all kept here. A device and what it made are for one thread at a time.
"""

from __future__ import annotations

import atexit
import ctypes
import math
import mmap
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from shm.xrt.binding import Binding, Handle
from shm.xrt.c_binding import CBinding
from shm.xrt.errors import XrtError, XrtTimeout
from shm.xrt.installation import Installation, load_installation
from shm.xrt.pyxrt_binding import PyxrtBinding
from shm.xrt.xclbin import Argument, read_host_banks, read_kernels

_BINDINGS: dict[str, Callable[[Installation, int | str], Binding]] = {"c": CBinding, "pyxrt": PyxrtBinding}
_PCI_ADDRESS = re.compile(r"([0-9a-f]{4}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_BANK_BITS = 0xFFFF  # above them, a kernel's bank number has its xclbin's slot
_SIZE_STEP = 64  # platforms without DMA refuse other sizes

_COMPLETED = 4
_UNFINISHED = frozenset({1, 2, 3, 7, 8})  # new, queued, running, submitted, timed out
_FAILURES = {5: "error", 6: "aborted", 9: "no response", 10: "soft kernel error", 11: "soft kernel crash"}
MAX_TIMEOUT = 86_400.0

_open_devices: set[Device] = set()
# A forked child shares the card's open file with its parent, and must not close the parent's kernels.
os.register_at_fork(after_in_child=_open_devices.clear)


@atexit.register
def _close_open_devices() -> None:
    for device in list(_open_devices):
        device.close()


class Device:
    """A card, by index or PCI address. `binding` is "c" or "pyxrt". Closing it closes all that it made."""

    def __init__(self, device: int | str = 0, *, binding: str = "c") -> None:
        if binding not in _BINDINGS:
            raise XrtError(f"{binding!r} is not an XRT binding; use 'c' or 'pyxrt'")
        name = str(device).strip().lower()
        is_index = re.fullmatch(r"[0-9]{1,4}", name)
        if not is_index and not _PCI_ADDRESS.fullmatch(name):
            raise XrtError(f"{device!r} is not a device; give an index or a PCI address such as 0000:3b:00.1")
        self.name = name
        self._binding: Binding | None = _BINDINGS[binding](
            load_installation(), int(name) if is_index else name
        )
        self._buffers: set[Buffer] = set()
        self._kernels: set[Kernel] = set()
        self._host_banks: frozenset[int] = frozenset()
        _open_devices.add(self)

    @property
    def _xrt(self) -> Binding:
        if self._binding is None:
            raise XrtError("the device is closed")
        return self._binding

    def open_kernel(self, xclbin: str | os.PathLike[str], name: str = "") -> Kernel:
        """Program the card and open a kernel: "name", "name:{unit}", or "" for the file's only one."""
        path = Path(xclbin)
        kernels = read_kernels(path)
        if not name and len(kernels) == 1:
            (name,) = kernels
        arguments = kernels.get(name.partition(":")[0])
        if arguments is None:
            problem = f"has no kernel '{name}'" if name else "needs a kernel's name"
            raise XrtError(f"{path.name} {problem}; it holds: {', '.join(kernels) or 'none'}")
        self._host_banks = read_host_banks(path)
        return Kernel(self, self._xrt.open_kernel(path, name), name, arguments)

    def allocate(self, nbytes: int, bank: int) -> Buffer:
        """A buffer whose host side belongs to XRT."""
        if nbytes <= 0 or bank < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes in bank {bank}")
        padded = -(-nbytes // _SIZE_STEP) * _SIZE_STEP
        return Buffer(self, self._xrt.allocate(padded, bank, self._is_on_host(bank)), nbytes, bank)

    def wrap(self, address: int, nbytes: int, bank: int) -> Buffer | None:
        """A buffer whose host side is the caller's pages, which must stay mapped until it is closed.

        Returns None off a page boundary, and where the bank, binding or platform has no user pointers.
        """
        if nbytes <= 0 or bank < 0:
            raise ValueError(f"cannot wrap {nbytes} bytes in bank {bank}")
        handle = (
            None
            if address % mmap.PAGESIZE or self._is_on_host(bank)
            else self._xrt.wrap(address, nbytes, bank)
        )
        return None if handle is None else Buffer(self, handle, nbytes, bank)

    def _is_on_host(self, bank: int) -> bool:
        return bank & _BANK_BITS in self._host_banks

    def close(self) -> None:
        if self._binding is None:
            return
        for kernel in self._kernels:
            kernel._close_run()
        for buffer in list(self._buffers):
            buffer.close()
        for kernel in list(self._kernels):
            kernel.close()
        self._binding.close()
        self._binding = None
        _open_devices.discard(self)

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Buffer:
    """Memory with a host side and a device side. Only the two `sync` calls move data between them."""

    def __init__(self, device: Device, handle: Handle, nbytes: int, bank: int) -> None:
        self.device, self.nbytes, self.bank = device, nbytes, bank
        self._handle = handle
        self.keep_alive: object = None
        """Put the owner of wrapped pages here, and they stay mapped until the buffer is closed."""
        self._slices: set[Buffer] = set()
        self._whole: Buffer | None = None
        device._buffers.add(self)

    @property
    def handle(self) -> Handle:
        """XRT's own object: an `xrtBufferHandle` as an integer, or a `pyxrt.bo`."""
        if self._handle is None:
            raise XrtError("the buffer is closed")
        return self._handle

    @property
    def address(self) -> int:
        """Where XRT maps the host side."""
        return self.device._xrt.host_address(self.handle)

    def write(self, array: np.ndarray, offset: int = 0) -> None:
        """Copy an array, in C order, to the host side."""
        np.copyto(self._host_view(offset, array), array)

    def read(self, out: np.ndarray, offset: int = 0) -> None:
        """Fill `out` from the host side."""
        np.copyto(out, self._host_view(offset, out))

    def sync_to_device(self, nbytes: int | None = None, offset: int = 0) -> None:
        self._sync(True, offset, nbytes)

    def sync_from_device(self, nbytes: int | None = None, offset: int = 0) -> None:
        self._sync(False, offset, nbytes)

    def slice(self, offset: int, nbytes: int) -> Buffer:
        """A sub-buffer, which is closed with this one."""
        self._check_range(offset, nbytes)
        part = Buffer(self.device, self.device._xrt.slice(self.handle, offset, nbytes), nbytes, self.bank)
        part._whole = self
        self._slices.add(part)
        return part

    def close(self) -> None:
        if self._handle is None:
            return
        for part in list(self._slices):
            part.close()
        self.device._xrt.close_buffer(self._handle)
        if self._whole is not None:
            self._whole._slices.remove(self)
        self._handle = self._whole = self.keep_alive = None
        self.device._buffers.remove(self)

    def _sync(self, to_device: bool, offset: int, nbytes: int | None) -> None:
        size = self.nbytes - offset if nbytes is None else nbytes
        self._check_range(offset, size)
        if size:
            self.device._xrt.sync(self.handle, to_device, offset, size)

    def _host_view(self, offset: int, like: np.ndarray) -> np.ndarray:
        # Never handed out: it would dangle once the buffer is closed.
        self._check_range(offset, like.nbytes)
        memory = (ctypes.c_char * like.nbytes).from_address(self.address + offset)
        return np.frombuffer(memoryview(memory), like.dtype).reshape(like.shape)

    def _check_range(self, offset: int, nbytes: int) -> None:
        if offset < 0 or nbytes < 0 or offset + nbytes > self.nbytes:
            raise ValueError(f"{nbytes} bytes at offset {offset} do not fit in a buffer of {self.nbytes}")


class Kernel:
    """A kernel with one run, which every call reuses. `arguments` leaves out the streams."""

    def __init__(self, device: Device, handle: Handle, name: str, arguments: tuple[Argument, ...]) -> None:
        self.device, self.name, self.arguments = device, name, arguments
        self._handle, self._run = handle, None
        self._started = False
        device._kernels.add(self)
        try:
            self.banks = tuple(device._xrt.bank(handle, a.index) if a.is_buffer else -1 for a in arguments)
            """The memory bank of each argument; -1 for a scalar."""
            self._run = device._xrt.open_run(handle)
        except XrtError:
            self.close()
            raise

    def check_arguments(self, types: Sequence[np.dtype | None]) -> None:
        """Raise XrtError unless the kernel takes these: a dtype for each scalar and None for each buffer."""
        if len(types) != len(self.arguments):
            raise XrtError(f"{self} takes {len(self.arguments)} arguments, not {len(types)}")
        for argument, dtype in zip(self.arguments, types, strict=True):
            if not (argument.is_buffer if dtype is None else argument.accepts(dtype)):
                given = "a tensor" if dtype is None else f"a {dtype} scalar"
                raise XrtError(f"{self} cannot take {given} for '{argument.name}'")
            if dtype is not None and dtype.itemsize > self.device._xrt.widest_scalar:
                raise XrtError(f"pyxrt cannot pass the 64-bit scalar '{argument.name}'; use the 'c' binding")

    def run(self, values: Sequence[Buffer | np.generic], timeout: float) -> None:
        """Start the kernel and wait until it completes. Syncing the buffers is up to the caller."""
        if not 0 < timeout <= MAX_TIMEOUT:
            raise ValueError(f"the timeout must be above 0 and at most {MAX_TIMEOUT:.0f} seconds")
        if not all(isinstance(value, Buffer | np.generic) for value in values):
            raise TypeError("a kernel takes shm.xrt buffers and NumPy scalars, such as numpy.uint32(4)")
        self.check_arguments([None if isinstance(value, Buffer) else value.dtype for value in values])
        self.require_idle()
        xrt = self.device._xrt
        for argument, bank, value in zip(self.arguments, self.banks, values, strict=True):
            if not isinstance(value, Buffer):
                xrt.set_scalar(self._run, argument, value)
            elif value.device is self.device and value.bank == bank:
                xrt.set_buffer(self._run, argument, value.handle)
            else:
                raise XrtError(f"'{argument.name}' needs a buffer in bank {bank} of the kernel's own device")
        xrt.start(self._run)
        self._started = True
        state = self._wait(math.ceil(timeout * 1000))  # rounded up, since 0 would wait for ever
        if state in _UNFINISHED:
            raise XrtTimeout(f"kernel '{self.name}' did not finish within {timeout:g} s")
        if state != _COMPLETED:
            raise XrtError(f"kernel '{self.name}' ended in state {state} ({_FAILURES.get(state, 'unknown')})")

    @property
    def busy(self) -> bool:
        """Whether a run that timed out is still going. Neither binding can stop one."""
        return self._started and self._wait(1) in _UNFINISHED

    def require_idle(self) -> None:
        if self._run is None:
            raise XrtError("the kernel is closed")
        if self.busy:
            raise XrtError(
                f"kernel '{self.name}' is still busy with a run that timed out; "
                "if it never ends, unload the model and reset the card with `xrt-smi reset`"
            )

    def close(self) -> None:
        if self._handle is None:
            return
        self._close_run()
        self.device._xrt.close_kernel(self._handle)
        self._handle = None
        self.device._kernels.remove(self)

    def _wait(self, milliseconds: int) -> int:
        state = self.device._xrt.wait(self._run, milliseconds)
        self._started = state in _UNFINISHED
        return state

    def _close_run(self) -> None:
        if self._run is not None:
            self.device._xrt.close_run(self._run)
            self._run, self._started = None, False

    def __str__(self) -> str:
        return f"kernel {self.name}({', '.join(map(str, self.arguments))})"
