"""The calls that we need from XRT. A binding checks nothing and owns no handle but its device."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Protocol

import numpy as np

from shm.xrt.xclbin import Argument

Handle = Any


class Binding(Protocol):
    """One open device. Every failure is an XrtError."""

    widest_scalar: int
    """In bytes."""

    def open_kernel(self, xclbin: Path, name: str) -> Handle: ...

    def bank(self, kernel: Handle, index: int) -> int: ...

    def open_run(self, kernel: Handle) -> Handle: ...

    def set_buffer(self, run: Handle, argument: Argument, buffer: Handle) -> None: ...

    def set_scalar(self, run: Handle, argument: Argument, value: np.generic) -> None: ...

    def start(self, run: Handle) -> None: ...

    def wait(self, run: Handle, milliseconds: int) -> int:
        """Return XRT's code for the run's state."""

    def allocate(self, nbytes: int, bank: int, host_only: bool) -> Handle: ...

    def wrap(self, address: int, nbytes: int, bank: int) -> Handle | None:
        """Make a user-pointer buffer, or return None if that is refused."""

    def slice(self, buffer: Handle, offset: int, nbytes: int) -> Handle: ...

    def host_address(self, buffer: Handle) -> int: ...

    def sync(self, buffer: Handle, to_device: bool, offset: int, nbytes: int) -> None: ...

    def close_run(self, run: Handle) -> None: ...

    def close_buffer(self, buffer: Handle) -> None: ...

    def close_kernel(self, kernel: Handle) -> None: ...

    def close(self) -> None: ...
