"""Two XRT installations for tests, both kept in the user's cache: Debian's real one and a double."""

import ctypes
import gc
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

from shm import xrt
from tests.support.programs import installed_once

DOUBLE = Path(__file__).with_name("xrt_double")
EXAMPLE = Path(__file__).resolve().parents[2] / "examples/xrt"

NOOP = ["noop-c"] + (["noop-pyxrt"] if importlib.util.find_spec("pyxrt") else [])
"""Real XRT, and real pyxrt too where it is installed."""
COMPUTING = ["double-c", "double-c-nodma", "double-pyxrt"]
PLATFORMS = NOOP + COMPUTING


class Unavailable(Exception):
    pass


def noop_environment():
    return {"XILINX_XRT": str(_installation("debian", _unpack_debian)), "XCL_EMULATION_MODE": "noop"}


def double_environment():
    sources = b"".join(path.read_bytes() for path in (*sorted(DOUBLE.glob("*.*")), EXAMPLE / "scale_add.cpp"))
    root = _installation(f"double-{hashlib.sha256(sources).hexdigest()[:12]}", _build_double)
    return {"XILINX_XRT": str(root), "XCL_EMULATION_MODE": "noop"}


class Card:
    """The switches and counters of the double in this process; see card.cpp."""

    def __getattr__(self, name):
        return self._variable(name).value

    def __setattr__(self, name, value):
        self._variable(name).value = value

    def _variable(self, name):
        library = ctypes.CDLL(double_environment()["XILINX_XRT"] + "/lib/libxrt_coreutil.so.2")
        return ctypes.c_long.in_dll(library, f"card_{name}")


@contextmanager
def using(platform):
    """Select one of PLATFORMS and give its binding's name. The double must end with no fault and no leak."""
    driver, binding, *options = platform.split("-")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (noop_environment() if driver == "noop" else double_environment()).items():
            patch.setenv(name, value)
        if driver == "noop":
            yield binding
            return
        patch.setitem(sys.modules, "pyxrt", _double_pyxrt())
        card = Card()
        card.refuses_user_pointers = "nodma" in options
        card.capacity = card.end_state = card.faults = card.wraps = 0
        card.host_bank = -1
        handles = card.open_handles
        yield binding
        if card.open_handles != handles:
            gc.collect()  # pyxrt's objects may be held by a traceback
        assert (card.faults, card.open_handles) == (0, handles)


@contextmanager
def open_device(platform):
    with using(platform) as binding, xrt.Device(binding=binding) as device:
        yield device


@cache
def _double_pyxrt():
    path = double_environment()["XILINX_XRT"] + "/python/pyxrt.py"
    spec = importlib.util.spec_from_file_location("pyxrt", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _installation(name, make):
    root = _make_once(name, make)
    if isinstance(root, Unavailable):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no XRT ({name}): {root}")
    return root


@cache
def _make_once(name, make):
    """The installation's root, or why there is none: that is remembered too, so that it is tried once."""

    def install(root):
        (root / "lib").mkdir(parents=True)
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            make(root, Path(scratch))

    try:
        return installed_once(f"xrt-{name}", install)
    except Unavailable as reason:
        return reason


def _run(*command, cwd=None):
    if not shutil.which(command[0]):
        raise Unavailable(f"{command[0]} is not installed")
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=240)
    if done.returncode:
        raise Unavailable(f"`{' '.join(map(str, command))}` failed: {done.stderr.strip()[-500:]}")
    return done.stdout


def _unpack_debian(root, scratch):
    try:
        apt = ["apt-get"]
        _run(*apt, "download", "libxrt1", cwd=scratch)
    except Unavailable:  # The system's package lists are missing or old, and updating them needs root.
        (scratch / "lists/partial").mkdir(parents=True)
        apt = ["apt-get", "-o", f"Dir::State::lists={scratch}/lists", "-o", f"Dir::Cache={scratch}"]
        _run(*apt, "update")
        _run(*apt, "download", "libxrt1", cwd=scratch)
    dependencies = _run("dpkg-deb", "--field", next(scratch.glob("libxrt1*.deb")), "Depends")
    if boost := re.findall(r"libboost[\w.-]+", dependencies):
        _run(*apt, "download", *boost, cwd=scratch)
    for package in scratch.glob("*.deb"):
        _run("dpkg-deb", "--extract", package, scratch / "files")
    # XRT's libraries look for what they need in their own folder.
    for library in scratch.glob("files/usr/lib/*/*.so*"):
        library.rename(root / "lib" / library.name)
    if not (root / "lib/libxrt_noop.so.2").exists():
        raise Unavailable("this distribution's libxrt1 has no no-op driver; Debian 12's has")


def _build_double(root, scratch):
    library = root / "lib/libxrt_coreutil.so.2"
    _run("g++", "-shared", "-fPIC", "-std=c++17", "-I", EXAMPLE, DOUBLE / "card.cpp", "-o", library)
    (root / "lib/libxrt_noop.so.2").symlink_to(library.name)
    (root / "python").mkdir()
    shutil.copy(DOUBLE / "pyxrt.py", root / "python")
