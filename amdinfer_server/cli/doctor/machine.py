"""Whether this machine can serve, and on which devices."""

from __future__ import annotations

import importlib.util
import itertools
import os
import platform
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np

import shm
from amdinfer_server.cli.doctor import FAIL, NOTE, OK, Finding
from amdinfer_server.cli.doctor.gpu import examine_gpus
from amdinfer_server.errors import ServerError
from amdinfer_server.supervisor.capabilities import Capabilities
from amdinfer_server.triton import embedded
from amdinfer_server.triton.installation import present_triton
from amdinfer_server.triton.runtime import build_backend_folder, python_environment
from shm.link import owner
from shm.memory import named
from shm.protocol.handshake import Unreachable, socket_folder

_EXTRAS = {
    "image": ("PIL", "cv2"),
    "hub": ("huggingface_hub", "safetensors"),
    "plot": ("matplotlib",),
    "torch": ("torch",),
    "tensorflow": ("tensorflow",),
    "gateway": ("aiohttp",),
}
_ROOMY_SHM = 256 << 20


def examine(triton_choice: str | None) -> list[Finding]:
    about = f"amdinfer-triton {metadata.version('amdinfer-triton')} on Python {platform.python_version()}"
    return [
        Finding("package", OK, about),
        _triton(triton_choice),
        _numpy(),
        *_memory(),
        *_devices(),
        _extras(),
    ]


def _triton(choice: str | None) -> Finding:
    try:
        if (triton := present_triton(choice)) is None:
            embedded.check_platform(platform.machine(), platform.libc_ver())
            detail = f"none yet; the first `amdinfer serve` fetches it ({embedded.REQUIREMENT}, 55 MB)"
            return Finding("Triton", NOTE, detail)
        if "--model-repository" not in (usage := triton.usage()):
            raise ServerError(f"{triton.binary} does not start: {usage.strip()[-300:]}")
        with tempfile.TemporaryDirectory(prefix="amdinfer-doctor-") as folder:
            build_backend_folder(triton, Path(folder))
    except (ServerError, OSError) as error:
        return Finding("Triton", FAIL, str(error))
    release = "{}.{}".format(*triton.release) if triton.release else "installed"
    release = (
        "the embedded one, which serves a network only through the gateway" if triton.is_embedded else release
    )
    return Finding("Triton", OK, f"{release}, at {triton.binary}")


def _numpy() -> Finding:
    if np.lib.NumpyVersion(np.__version__) < "1.26.0":
        return Finding("NumPy", FAIL, f"{np.__version__} is too old", "pip install 'numpy>=1.26'")
    return Finding("NumPy", OK, np.__version__)


def _memory() -> list[Finding]:
    try:
        shm.empty(1 << 20, np.uint8)
        owner.current()
    except (OSError, MemoryError, Unreachable) as error:
        sharing = Finding(
            "sharing", NOTE, f"this process cannot share its memory, so tensors are copied: {error}"
        )
    else:
        place = f"through {folder}" if (folder := socket_folder()) else "in its network namespace"
        sharing = Finding("sharing", OK, f"this process can offer its memory to workers {place}")
    if not os.access(named.DIRECTORY, os.W_OK):
        detail = "not writable, and Triton's Python backend needs it"
        return [sharing, Finding(str(named.DIRECTORY), FAIL, detail, "mount a tmpfs there")]
    free = shutil.disk_usage(named.DIRECTORY).free
    if free >= _ROOMY_SHM:
        return [sharing, Finding(str(named.DIRECTORY), OK, f"{free >> 20:,} MiB free")]
    detail = f"{free >> 20} MiB free, which bounds a request on the wire and triton-shm, but not by reference"
    return [sharing, Finding(str(named.DIRECTORY), NOTE, detail, "enlarge it (Docker: --shm-size)")]


def _devices() -> list[Finding]:
    """From the server's own probe, which runs in a child so that a broken driver cannot take us with it."""
    environment = {**os.environ, **python_environment(), "ORT_DISABLE_TELEMETRY": "1"}
    capabilities = Capabilities(environment)

    def count(kind: str) -> int:
        return next(n for n in itertools.count() if not capabilities.has_hardware(kind, n + 1))

    try:
        cpus, cuda, rocm, xrt = map(count, ("cpu", "cuda", "rocm", "xrt"))
    except ServerError as error:
        return [Finding("devices", FAIL, str(error), "reinstall the package that the error names")]
    detail = f"CPU cores: {cpus}, NVIDIA GPUs: {cuda}, AMD GPUs: {rocm}, XRT cards: {xrt}"
    has_nvidia_gpu = bool(cuda) or os.path.exists("/dev/nvidiactl")
    return [Finding("devices", OK, detail), *examine_gpus(environment, has_nvidia_gpu)]


def _extras() -> Finding:
    absent = [extra for extra, modules in _EXTRAS.items() if not all(map(importlib.util.find_spec, modules))]
    if not absent:
        return Finding("extras", OK, ", ".join(_EXTRAS))
    fix = f"only if you need one: pip install 'amdinfer-triton[{absent[0]}]'"
    return Finding("extras", NOTE, f"not installed: {', '.join(absent)}", fix)
