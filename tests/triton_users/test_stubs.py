"""The mending of the embedded Triton's stubs for NumPy 2."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tritonclient.http

from amdinfer_client import HttpClient
from amdinfer_server.triton import embedded, quirks
from amdinfer_server.triton.installation import find_triton
from amdinfer_server.triton.runtime import STUB
from tests.support.environments import make_environment
from tests.support.ordinary_models import EVERY_TYPE, add_ordinary, check_mirror
from tests.support.triton import CHECKOUT, RunningServer, StartError, free_port, wait_until

VERSIONS = ["3.10", "3.11", "3.12", "3.13"]
THIS = "{}.{}".format(*sys.version_info)
# The supervisor's own preparation, in an environment that has NumPy and nothing else.
LAUNCH = """
import os, pathlib, sys
from amdinfer_server.triton import runtime
from amdinfer_server.triton.installation import find_triton
triton, folder = find_triton("embedded"), pathlib.Path.cwd()
backends = runtime.build_backend_folder(triton, folder, numpy_major=2)
environment = os.environ | runtime.python_environment(runtime.build_site_folder(folder))
os.execve(triton.binary, [triton.binary, f"--backend-directory={backends}", *sys.argv[1:]], environment)
"""


@pytest.mark.parametrize("version", VERSIONS)
def test_five_bytes_change_in_a_known_stub_and_none_in_another(version):
    triton = find_triton("embedded")
    stub = (triton.root / "python_backend_stubs" / version / STUB).read_bytes()
    old, new = (np.frombuffer(quirks.mend_stub(triton, stub, major), np.uint8) for major in (1, 2))
    assert (old[old != new].tolist(), new[old != new].tolist()) == ([0x20] * 5, [0x28] * 5)
    assert quirks.mend_stub(triton, stub + b"\0", 2) == old.tobytes() + b"\0"


def test_one_call_changes_in_the_known_backend_and_nothing_in_another():
    library = (find_triton("embedded").root / "backends/python/libtriton_python.so").read_bytes()
    old, new = (np.frombuffer(each, np.uint8) for each in (library, quirks.mend_backend(library)))
    assert old[old != new].tobytes() == bytes.fromhex("e8 f6 d8 03 00")
    assert quirks.mend_backend(library + b"\0") == library + b"\0"


@pytest.mark.parametrize("version", [version for version in VERSIONS if version != THIS])
def test_every_type_is_exact_on_the_other_pythons(version, tmp_path):
    python, port = make_environment(tmp_path / "venv", version, "numpy>=2"), free_port()
    add_ordinary(tmp_path / "models", "mirror", "Mirror", EVERY_TYPE)
    flags = [f"--model-repository={tmp_path}/models", "--disable-auto-complete-config", "--allow-grpc=false"]
    flags += ["--allow-metrics=false", "--http-address=127.0.0.1", f"--http-port={port}"]
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT)}
    with subprocess.Popen([python, "-c", LAUNCH, *flags], cwd=tmp_path, env=environment) as triton:
        try:
            with HttpClient(f"127.0.0.1:{port}") as client:
                wait_until(lambda: triton.poll() is not None or client.serverLive(), 120)
            with tritonclient.http.InferenceServerClient(f"127.0.0.1:{port}") as plain:
                check_mirror(tritonclient.http, plain)
        finally:
            triton.kill()  # Its stub then ends, and removes its pool.


def test_an_unknown_stub_that_garbles_arrays_is_refused_with_the_remedy(tmp_path):
    shutil.copytree(embedded.fetch(), tmp_path / "wheel", copy_function=_link_or_copy)
    stub = tmp_path / "wheel" / embedded.ROOT / "python_backend_stubs" / THIS / STUB
    unknown = stub.read_bytes() + b"\0"
    stub.unlink()
    stub.write_bytes(unknown)
    (tmp_path / "models").mkdir()
    arguments = tmp_path / "models", f"--triton={tmp_path}/wheel"
    if np.__version__.startswith("1"):
        RunningServer(*arguments).stop(drain=False)
        return
    with pytest.raises(StartError) as refusal:
        RunningServer(*arguments).stop(drain=False)
    message = str(refusal.value).partition("tritonserver: error:")[2]
    assert f"garbles arrays under NumPy {np.__version__}. Install 'numpy<2'" in message
    assert "--exit-on-error" not in message


def _link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
