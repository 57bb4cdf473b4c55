"""Environments of other Python versions, made with uv."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from amdinfer_worker.loading.cache import cache_folder
from tests.support.programs import output_of


def make_environment(folder, version, *requirements):
    """Install `requirements` into a new environment of Python `version`, and return its interpreter."""
    python = folder / "bin/python"
    uv("venv", "--python", _interpreter(version), folder)
    uv("pip", "install", "--python", python, *requirements)
    return python


def is_python(python, version):
    try:
        return subprocess.run([python, "-V"], capture_output=True, text=True).stdout.startswith(
            f"Python {version}."
        )
    except OSError:
        return False


def uv(*arguments):
    # From the root, so that uv takes no settings from the checkout.
    output_of(sys.executable, "-m", "uv", *arguments, cwd="/")


def _interpreter(version):
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    conda = cache_folder() / "tests" / f"python-{version}"
    candidates = [
        sys.executable,
        shutil.which(f"python{version}"),
        *pyenv.glob(f"versions/{version}.*/bin/python"),
        conda / "bin/python",
    ]
    for candidate in filter(None, candidates):
        if is_python(candidate, version):
            return candidate
    if shutil.which("micromamba"):
        output_of("micromamba", "create", "-y", "-p", conda, "-c", "conda-forge", f"python={version}")
        return conda / "bin/python"
    return version  # uv downloads it.
