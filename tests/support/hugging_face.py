"""Hugging Face's libraries, in a cached environment on top of this one, and their answers on real models.

They are kept apart because transformers needs an older `tokenizers`, and to prove that serving needs neither.
"""

import hashlib
import inspect
import os
import subprocess
import sys
import sysconfig
from functools import cache
from importlib.metadata import version
from pathlib import Path

from tests.support.programs import installed_once, output_of
from tests.support.triton import CHECKOUT

LIBRARIES = ("transformers==5.27.1", "sentence-transformers==6.3.0", "onnxscript==0.7.2")
_FOR_TIMM = ("timm==1.0.32", "torchvision==0.28.0")
_SCRIPT = Path(__file__).with_name("hugging_face_answers.py")


@cache
def python_with(*requirements):
    """An interpreter that has this environment's packages, and these in front of them."""
    here = sysconfig.get_path("purelib")
    wanted = (*requirements, f"torch=={version('torch')}")

    def install(folder):
        output_of(sys.executable, "-m", "venv", "--without-pip", folder)
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "outer.pth").write_text(f"import site; site.addsitedir({here!a})\n")
        output_of(folder / "bin/python", "-m", "pip", "install", "--no-compile", *wanted)
        if "+cpu" in version("torch") and (packages / "torchvision").exists():
            # PyPI's torchvision links its detection operators to CUDA, and beside a CPU build of torch its
            # import fails as it describes them. timm's classifiers use none.
            (packages / "torchvision/_meta_registrations.py").write_text("")

    return installed_once(f"hugging-face-{_digest(wanted, here, sys.version)}", install) / "bin/python"


def exporting_python():
    return python_with(*LIBRARIES, *_FOR_TIMM)


def run_amdinfer(*words, **options):
    """The command, where the libraries are installed."""
    command = [exporting_python(), "-m", "amdinfer_server.cli", *map(str, words)]
    environment = {**os.environ, "PYTHONPATH": str(CHECKOUT)}
    return subprocess.run(command, capture_output=True, text=True, env=environment, **options)


@cache
def references():
    """The folder that hugging_face_answers.py has filled."""

    def fill(folder):
        folder.mkdir()
        output_of(exporting_python(), "-I", _SCRIPT, folder)  # Or torch would take our triton.py for its own.

    return installed_once(f"hugging-face-answers-{_digest(LIBRARIES, _FOR_TIMM, _SCRIPT.read_bytes())}", fill)


def once_for_this_code(name, work):
    """For an export that is not kept. It runs until it passes, and again after any change to that code."""
    rooms = ("amdinfer_server/adding", "amdinfer_server/cli", "amdinfer_worker/pretrained")
    files = [
        *sorted(file for room in rooms for file in (CHECKOUT / room).rglob("*.py")),
        inspect.getfile(work),
    ]
    installed_once(
        f"hugging-face-{name}-{_digest(references(), [Path(f).read_bytes() for f in files])}", work
    )


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
