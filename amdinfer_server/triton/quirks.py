"""What only some releases of Triton need from us, each under the release that decides it."""

from __future__ import annotations

import hashlib

from amdinfer_server.triton.installation import Installation
from amdinfer_server.triton.stub_site import EXIT_WITH_PYTHON

POOL_PREFIX = "triton_python_backend_shm_region_"
"""Later releases keep clients from registering a worker's private pool only if its name starts so."""

_NEW_PYBIND11 = (2, 52)
_CLIENT_MEMORY_OFF = (2, 68)
_STUB_OUTLIVES_PYTHON = (2, 68)
# The embedded stubs for Python 3.10 to 3.13.
_KNOWN_STUBS = {
    "251c532e0af9c057d50784cc933fd52f304163e238d51e74c0ffc1c1790188b5",
    "a302adf6396501ac139da06f965aea1bf61929c99bf799f6b8797e071cd268f4",
    "41a7758c6f44520b846e90a5bf8b063f99aee01698c3e32113ce352fe8369921",
    "7b701b4b4bc01ca7af0350eaffa4f2aed92f02b465b3494a265059e4d3ca6cf8",
}
# The x86 instructions with which they read a dtype's item size, less the offset. They occur five times.
_ITEM_SIZE_READS = (bytes.fromhex("48 63 40"), bytes.fromhex("48 8b 06 8b 40"))
_ITEM_SIZE_OFFSETS = {1: b"\x20", 2: b"\x28"}
_KNOWN_BACKEND = "08a47eb9cb120475442abebf283a910cf06053bc1322711aeb34f4d42f038cba"
# Where it calls StubLauncher::UpdateHealth after auto-complete, and `movb $1, 0xa(%rdi); nop`: "healthy".
_HEALTH_CALL_AT, _SET_HEALTHY = 0x3CAF5, bytes.fromhex("c6 47 0a 01 90")


def flags(triton: Installation) -> list[str]:
    """Defaults that make this release behave as the others do."""
    flag = "--allow-client-shm"
    is_needed = triton.release >= _CLIENT_MEMORY_OFF if triton.release else flag in triton.usage().split()
    return [f"{flag}=true"] if is_needed else []


def stub_environment(triton: Installation) -> dict[str, str]:
    """Later stubs touch Python after they have ended it, and so abort with "Fatal Python error"."""
    is_needed = not triton.release or triton.release >= _STUB_OUTLIVES_PYTHON
    return {EXIT_WITH_PYTHON: "1"} if is_needed else {}


def mend_backend(library: bytes) -> bytes:
    """Our private copy of the Python backend.

    In each load it sleeps a second to learn whether the stub that has just completed the config is alive.
    That would be most of a small worker's restart.
    """
    if hashlib.sha256(library).hexdigest() != _KNOWN_BACKEND:
        return library
    return library[:_HEALTH_CALL_AT] + _SET_HEALTHY + library[_HEALTH_CALL_AT + len(_SET_HEALTHY) :]


def mend_stub(triton: Installation, stub: bytes, numpy_major: int) -> bytes:
    """Our private copy of the program that runs a Python model, for this generation of NumPy."""
    if triton.release and triton.release >= _NEW_PYBIND11:
        return stub
    # pybind11 2.10 looks for the item size where NumPy 1 kept it. Only in code that we have read
    # can these bytes be told from others.
    if hashlib.sha256(stub).hexdigest() in _KNOWN_STUBS:
        for read in _ITEM_SIZE_READS:
            stub = stub.replace(read + _ITEM_SIZE_OFFSETS[1], read + _ITEM_SIZE_OFFSETS[min(numpy_major, 2)])
    # It also starts Python deaf to PYTHONPATH and user packages, and with ASCII file names.
    # Later ones call the other function, which has the same signature.
    isolated, usual = b"PyConfig_InitIsolatedConfig\0", b"PyConfig_InitPythonConfig\0"
    return stub.replace(isolated, usual.ljust(len(isolated), b"\0"))
