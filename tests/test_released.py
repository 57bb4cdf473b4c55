"""Code written against a release still runs: its names, its docs' programs, its client and its workers."""

import ast
import importlib
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest

from amdinfer_client import HttpClient
from tests.support.bare_triton import bare_triton
from tests.support.triton import CHECKOUT

RELEASE = "84f1319"
OLD_CLIENT = """
import sys, numpy as np, shm, amdinfer_client as amd
assert amd.__file__.startswith(sys.argv[3])
large = shm.empty((2, 50_000), np.float32)
large[:] = 3
for client in (amd.HttpClient(sys.argv[1]), amd.GrpcClient(sys.argv[2])):
    for x in (np.ones((1, 2), np.float32), large):
        assert np.array_equal(client.infer("rows", {"x": x})["y"], 2 * x)
        assert np.array_equal(client.infer("probe", {"x": x[0]})["y"], x[0] + 1)
    stage = amd.InferenceStage(client, "probe")
    assert [result["y"][0] for result in stage.map({"x": [n]} for n in range(20))] == list(range(1, 21))
    assert len(list(client.stream("count", {"n": [3]}))) == 3
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = ["git", "-C", CHECKOUT, "archive", RELEASE]
    if subprocess.run(archive, capture_output=True, check=False).returncode:
        subprocess.run(["git", "-C", CHECKOUT, "fetch", "--unshallow"], check=True)
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(archive))) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    return folder


def test_every_public_name_is_still_there(release):
    missing, seen = [], 0
    for path in release.glob("[ams]*/**/*.py"):
        parts = path.relative_to(release).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        if "._" in module or module == "shm.cuda.driver":  # The last needs CuPy.
            continue
        for node in ast.parse(path.read_text()).body:
            is_list = isinstance(node, ast.Assign) and isinstance(node.value, ast.List)
            if is_list and ast.unparse(node.targets[0]) == "__all__":
                names = ast.literal_eval(node.value)
                seen += len(names)
                missing += [(module, n) for n in names if not hasattr(importlib.import_module(module), n)]
    assert (missing, seen > 150) == ([], True)


def test_its_client_gets_right_answers_on_auto(release, probes):
    command = [sys.executable, "-c", OLD_CLIENT, probes.http, probes.grpc, release]
    environment = os.environ | {"PYTHONPATH": str(release)}
    done = subprocess.run(command, cwd=release, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_its_installed_workers_run_its_readme(release, tmp_path):
    def install_the_old_copies(backends):
        for name in ("amdinfer_echo", "amdinfer_echomulti", "amdinfer_invertimage"):
            shutil.copytree(release / "backends" / name, backends / name, dirs_exist_ok=True)
            shutil.copytree(release / "backends/worker_kit", backends / name / "worker_kit")

    program = re.search(r"```python\n(.*?)```", (release / "README.md").read_text(), re.DOTALL)[1]
    with bare_triton(release / "model_repository", tmp_path, prepare=install_the_old_copies) as server:
        command = [sys.executable, "-c", program.replace("localhost:8000", server.http)]
        assert subprocess.check_output(command, cwd=CHECKOUT, text=True) == "[200 200 200] reference\n"
        with HttpClient(server.http) as client:
            assert client.infer("echo", {"input": np.array([1], np.uint32)}, "lane")["output"] == 2


def test_the_rest_of_its_installed_workers_find_what_they_import(release):
    imports = set()
    for path in (release / "backends").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and re.match(
                "amdinfer_worker|model_runtime|shm", node.module
            ):
                imports |= {(node.module, alias.name) for alias in node.names}
    assert ("shm.dtypes", "TRITON_NAMES") in imports
    assert [pair for pair in imports if not hasattr(importlib.import_module(pair[0]), pair[1])] == []
