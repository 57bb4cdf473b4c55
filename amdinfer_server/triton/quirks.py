"""What only some releases of Triton need from us, each under the release that decides it."""

from __future__ import annotations

from amdinfer_server.triton.installation import Installation

_NEW_PYBIND11 = (2, 52)
_CLIENT_MEMORY_OFF = (2, 68)


def flags(triton: Installation) -> list[str]:
    """Defaults that make this release behave as the others do."""
    flag = "--allow-client-shm"
    is_needed = triton.release >= _CLIENT_MEMORY_OFF if triton.release else flag in triton.usage().split()
    return [f"{flag}=true"] if is_needed else []


def mend_stub(triton: Installation, stub: bytes) -> bytes:
    """Our private copy of the program that runs a Python model."""
    if triton.release and triton.release >= _NEW_PYBIND11:
        return stub
    # pybind11 2.10 starts Python deaf to PYTHONPATH and user packages, and with ASCII file names.
    # Later ones call the other function, which has the same signature.
    isolated, usual = b"PyConfig_InitIsolatedConfig\0", b"PyConfig_InitPythonConfig\0"
    return stub.replace(isolated, usual.ljust(len(isolated), b"\0"))
