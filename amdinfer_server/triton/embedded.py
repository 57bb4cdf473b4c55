"""The default Triton, taken once from NVIDIA's PyTriton wheel into the user's cache.

It is not a dependency because that wheel pins NumPy below 2.
"""

from __future__ import annotations

import fcntl
import hashlib
import importlib.util
import logging
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from collections.abc import Callable
from pathlib import Path

from amdinfer_server.errors import ServerError
from amdinfer_worker.loading.cache import cache_folder

REQUIREMENT = "nvidia-pytriton==0.7.0"
RELEASE = (2, 51)
SHA256 = "21f063ff93bb426d0c06b7a55e7eb9efcfe62c0dddd9a908e9877e18710128df"
ROOT = Path("pytriton/tritonserver")
LIBRARIES = "nvidia_pytriton.libs"
_GLIBC = (2, 35)

log = logging.getLogger(__name__)


def check_platform(machine: str, libc: tuple[str, str]) -> None:
    """Refuse a machine on which the loader would fail with a list of missing symbols."""
    remedy = "use a container, or set AMDINFER_TRITON to a Triton that was built for this machine"
    if machine != "x86_64":
        raise ServerError(f"the embedded Triton needs an x86-64 processor, and this is {machine}; {remedy}")
    name, version = libc
    if name != "glibc" or tuple(map(int, version.split(".")[:2])) < _GLIBC:
        found = f"{name} {version}" if name else "another C library"
        raise ServerError(f"the embedded Triton needs glibc 2.35 or later, and this has {found}; {remedy}")


def fetch() -> Path:
    """The folder that holds the unpacked wheel, which is downloaded if this is its first use."""
    check_platform(platform.machine(), platform.libc_ver())
    return _cached(SHA256, _download)


def fetched() -> Path | None:
    """The same folder, or None rather than a download."""
    folder = _folder_for(SHA256)
    return folder if _is_whole(folder) else None


def unpack(wheel: Path) -> Path:
    """The same for a wheel that the user supplies, and may have trimmed."""

    def extract(target: Path) -> None:
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(target)
        except zipfile.BadZipFile as error:
            raise ServerError(f"{wheel} is not a whole wheel ({error}); copy it again") from None

    return _cached(hashlib.sha256(wheel.read_bytes()).hexdigest(), extract)


def _folder_for(digest: str) -> Path:
    return cache_folder() / f"triton-{digest[:16]}"


def _is_whole(folder: Path) -> bool:
    return (folder / ROOT / "bin/tritonserver").is_file()


def _cached(digest: str, fill: Callable[[Path], None]) -> Path:
    folder = _folder_for(digest)
    if _is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_whole(folder):
                _fill_atomically(folder, fill)
    except OSError as error:
        raise ServerError(
            f"cannot keep Triton in {folder.parent}: {error}; set AMDINFER_CACHE_DIR to a writable folder"
        ) from error
    return folder


def _fill_atomically(folder: Path, fill: Callable[[Path], None]) -> None:
    draft = folder.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        fill(draft)
        if not _is_whole(draft):
            raise ServerError(f"that wheel holds no {ROOT}/bin/tritonserver; it should be {REQUIREMENT}")
        (draft / ROOT / "bin/tritonserver").chmod(0o755)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _download(target: Path) -> None:
    log.info("fetching Triton (%s, 55 MB) into %s; this happens once", REQUIREMENT, target.parent)
    requirements = target / "requirements.txt"
    requirements.write_text(f"{REQUIREMENT} --hash=sha256:{SHA256}\n")
    options = ["--no-deps", "--require-hashes", "--only-binary=:all:", "--target", str(target)]
    result = subprocess.run(
        [*_installer(), *options, "-r", str(requirements)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode:
        output = "\n".join(result.stdout.strip().splitlines()[-6:])
        raise ServerError(
            f"could not fetch {REQUIREMENT}, which holds Triton. The first start needs your package index; "
            f"with no network, copy that wheel here and set AMDINFER_TRITON to its path.\n{output}"
        )


def _installer() -> list[str]:
    """An install command that obeys the user's index settings, also in an environment with no pip."""
    pip_install = ["install", "--no-compile", "--no-user", "--no-input"]
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", *pip_install]
    if uv := shutil.which(
        "uv", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    ):
        return [uv, "pip", "install", "--python", sys.executable]
    for wheel in Path(sysconfig.get_path("stdlib"), "ensurepip/_bundled").glob("pip-*.whl"):
        return [sys.executable, str(wheel / "pip"), *pip_install]
    if pip := shutil.which("pip3") or shutil.which("pip"):
        return [pip, *pip_install]
    raise ServerError(
        f"fetching Triton needs pip or uv; install one, or set AMDINFER_TRITON to the {REQUIREMENT} wheel"
    )
