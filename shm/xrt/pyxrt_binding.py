"""XRT's own Python module. It has no user-pointer buffers, so tensors are copied once each way."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from shm.xrt.bo import as_array
from shm.xrt.errors import XrtError
from shm.xrt.installation import Installation
from shm.xrt.xclbin import Argument


@contextmanager
def _doing(action: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, IndexError, MemoryError) as error:  # pybind11's forms of C++ errors
        raise XrtError(f"XRT could not {action}: {error}") from error


def _import_pyxrt(installation: Installation) -> Any:
    folder = str(installation.root / "python")
    sys.path.append(folder)
    try:
        return importlib.import_module("pyxrt")
    except ImportError as error:
        raise XrtError(
            f"pyxrt cannot be imported ({error}); it must be built for this Python and lie in {folder} "
            "or on PYTHONPATH. The 'c' binding does not need it"
        ) from error
    finally:
        sys.path.remove(folder)


class PyxrtBinding:
    widest_scalar = 4

    def __init__(self, installation: Installation, device: int | str) -> None:
        self._pyxrt = _import_pyxrt(installation)
        with _doing(f"open device {device} (`xrt-smi examine` lists the cards)"):
            self._device = self._pyxrt.device(device)

    def open_kernel(self, xclbin: Path, name: str) -> Any:
        pyxrt, device = self._pyxrt, self._device
        with _doing(f"load {xclbin}"):
            # Contexts gained access modes as pyxrt came to deprecate the calls that take a device.
            if hasattr(getattr(pyxrt, "hw_context", None), "access_mode"):
                place = [pyxrt.hw_context(device, device.register_xclbin(pyxrt.xclbin(str(xclbin))))]
            else:
                place = [device, device.load_xclbin(str(xclbin))]
        with _doing(f"open kernel '{name}'"):
            return pyxrt.kernel(*place, name)

    def bank(self, kernel: Any, index: int) -> int:
        with _doing(f"find the bank of argument {index}"):
            bank = kernel.group_id(index)
            if bank < 0:
                raise ValueError("it is wired to none")
            return bank

    def open_run(self, kernel: Any) -> Any:
        with _doing("prepare a run"):
            return self._pyxrt.run(kernel)

    def set_buffer(self, run: Any, argument: Argument, buffer: Any) -> None:
        with _doing("set a buffer argument"):
            run.set_arg(argument.index, buffer)

    def set_scalar(self, run: Any, argument: Argument, value: np.generic) -> None:
        # pyxrt takes only a C int, but copies its bytes unchanged: any 32-bit value can pass as one.
        with _doing("set a scalar argument"):
            run.set_arg(argument.index, int.from_bytes(value.tobytes(), "little", signed=True))

    def start(self, run: Any) -> None:
        with _doing("start the kernel"):
            run.start()

    def wait(self, run: Any, milliseconds: int) -> int:
        with _doing("wait for the kernel"):
            return int(run.wait(milliseconds))

    def allocate(self, nbytes: int, bank: int, host_only: bool) -> Any:
        bo = self._pyxrt.bo
        with _doing(f"allocate {nbytes} bytes in bank {bank}"):
            return bo(self._device, nbytes, bo.host_only if host_only else bo.normal, bank)

    def wrap(self, address: int, nbytes: int, bank: int) -> None:
        return None

    def slice(self, buffer: Any, offset: int, nbytes: int) -> Any:
        with _doing("make a sub-buffer"):
            return self._pyxrt.bo(buffer, nbytes, offset)

    def host_address(self, buffer: Any) -> int:
        with _doing("map a buffer"):
            return as_array(buffer).ctypes.data

    def sync(self, buffer: Any, to_device: bool, offset: int, nbytes: int) -> None:
        ways = self._pyxrt.xclBOSyncDirection
        direction = ways.XCL_BO_SYNC_BO_TO_DEVICE if to_device else ways.XCL_BO_SYNC_BO_FROM_DEVICE
        with _doing("sync a buffer"):
            buffer.sync(direction, nbytes, offset)

    def _forget(self, handle: Any) -> None:
        """pyxrt frees an object when the caller drops its last reference."""

    close_run = close_buffer = close_kernel = _forget

    def close(self) -> None:
        self._device = None
