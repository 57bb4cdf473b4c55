"""The package as users get it, outside the checkout, on the oldest and newest Python and NumPy."""

import os
import shutil

import numpy as np
import pytest

from amdinfer_client import GrpcClient, HttpClient
from tests.support.environments import make_environment, uv
from tests.support.probe_models import add_worker
from tests.support.programs import output_of
from tests.support.triton import CHECKOUT, RunningServer

pytestmark = pytest.mark.timeout(600)


def run_outside(folder, *command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return output_of(*command, cwd=folder, env=environment)


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    """Python 3.10 and NumPy 1.26, from a wheel."""
    folder = tmp_path_factory.mktemp("from a wheel")
    uv("build", "--wheel", "--out-dir", folder, CHECKOUT)
    (wheel,) = folder.glob("*.whl")
    return make_environment(
        folder / "venv", "3.10", f"amdinfer-triton[demo] @ {wheel.as_uri()}", "numpy==1.26.*"
    )


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    """Python 3.13 and NumPy 2, from a git URL: so it is the last commit that is tested."""
    source = f"amdinfer-triton[demo] @ git+{CHECKOUT.as_uri()}"
    return make_environment(tmp_path_factory.mktemp("git") / "venv", "3.13", source, "numpy>=2")


@pytest.mark.parametrize("installation", ["oldest", "newest"])
def test_the_demo_runs(request, installation, tmp_path):
    printed = run_outside(tmp_path, request.getfixturevalue(installation).with_name("amdinfer"), "demo")
    assert "espresso" in printed
    assert "transport: lane" in printed


@pytest.fixture(scope="module")
def numpy_1_server(oldest, tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    add_worker(repository, "identity", "Identity")
    add_worker(repository, "words", "ReverseWords")
    with RunningServer(repository, python=oldest) as server:
        yield server


def test_tensors_come_back_exact_under_numpy_1(oldest, numpy_1_server, tmp_path):
    program, logged = shutil.copy(CHECKOUT / "tests/support/exactness.py", tmp_path), numpy_1_server.log()
    assert run_outside(tmp_path, oldest, program, numpy_1_server.http, numpy_1_server.grpc).startswith("1.26")
    assert numpy_1_server.log() == logged


def test_bytes_tensors_work_under_numpy_1(numpy_1_server):
    words = [b"", b"ab\0\0", b"\xff\xfe", "h\u00e9"]
    for client in (HttpClient(numpy_1_server.http), GrpcClient(numpy_1_server.grpc)):
        with client:
            result = client.infer("words", {"words": np.array(words, object)})
        assert result["reversed"].tolist() == [b"h\xc3\xa9", b"\xff\xfe", b"ab\0\0", b""]
