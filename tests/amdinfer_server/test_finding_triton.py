"""Which Triton runs: the named one, an installed one, or the embedded one that is fetched."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

from amdinfer_client import GrpcClient
from amdinfer_server.errors import ServerError
from amdinfer_server.triton import embedded, quirks
from amdinfer_server.triton.installation import Installation, find_triton
from amdinfer_server.triton.runtime import STUB, find_libpython
from tests.support.faulty import workspace_of
from tests.support.triton import CHECKOUT, RunningServer


def test_triton_is_fetched_from_an_environment_with_no_pip(tmp_path):
    venv.create(tmp_path / "env", with_pip=False)
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (site / folder.name).symlink_to(folder)
    code = "from amdinfer_server.triton.installation import find_triton as f; print(f('embedded').usage())"
    environment = os.environ | {"AMDINFER_CACHE_DIR": str(tmp_path / "é cache"), "PYTHONPATH": str(CHECKOUT)}
    assert b"--id " in subprocess.check_output([tmp_path / "env/bin/python", "-c", code], env=environment)


@pytest.mark.parametrize(
    ("machine", "libc", "cause"),
    [
        ("x86_64", ("glibc", "2.31"), "glibc 2.31"),
        ("x86_64", ("", ""), "C library"),
        ("aarch64", ("", ""), "x86"),
    ],
)
def test_a_machine_that_cannot_run_it_is_told_why(machine, libc, cause):
    embedded.check_platform("x86_64", ("glibc", "2.100"))
    with pytest.raises(ServerError, match=cause):
        embedded.check_platform(machine, libc)


def test_a_missing_libpython_is_named(tmp_path):
    with pytest.raises(ServerError, match=r"libpython3\.\d+\.so\.1\.0.*--enable-shared"):
        find_libpython([tmp_path])


def test_a_named_triton_may_be_a_wheel_or_its_folder(tmp_path, monkeypatch):
    unpacked = embedded.fetch()
    assert find_triton(str(unpacked)) == find_triton("embedded")
    monkeypatch.setenv("AMDINFER_CACHE_DIR", str(tmp_path))
    with zipfile.ZipFile(tmp_path / "trimmed.whl", "w") as wheel:
        wheel.write(find_triton(str(unpacked)).binary, "pytriton/tritonserver/bin/tritonserver")
    assert os.access(find_triton(str(tmp_path / "trimmed.whl")).binary, os.X_OK)
    (tmp_path / "cut.whl").write_bytes(b"PK")
    for wrong, cause in [("cut.whl", "not a whole wheel"), ("absent", "there is no Triton at")]:
        with pytest.raises(ServerError, match=cause):
            find_triton(str(tmp_path / wrong))


@pytest.mark.parametrize(
    ("release", "flags", "is_mended"),
    [("2.51.0", [], True), ("2.67.0", [], False), ("2.70.0dev", ["--allow-client-shm=true"], False)],
)
def test_workarounds_follow_the_release(tmp_path, release, flags, is_mended):
    (tmp_path / "TRITON_VERSION").write_text(release + "\n")
    triton = Installation(tmp_path / "bin/tritonserver")
    stub = (find_triton("embedded").root / "python_backend_stubs/3.11" / STUB).read_bytes()
    assert quirks.flags(triton) == flags
    assert (quirks.mend_stub(triton, stub, 2) != stub) == is_mended


def test_an_installed_triton_is_preferred_and_gets_only_flags_that_it_knows(tmp_path):
    # The wheel's files, laid out as in NVIDIA's image. This release rejects --allow-client-shm.
    source, root = embedded.fetch(), tmp_path / "opt/tritonserver"
    shutil.copytree(source / embedded.ROOT, root, ignore=shutil.ignore_patterns("python_backend_stubs"))
    version = "{}.{}".format(*sys.version_info)
    shutil.copy(
        source / embedded.ROOT / f"python_backend_stubs/{version}/triton_python_backend_stub",
        root / "backends/python",
    )
    (root / "backends/onnxruntime").mkdir()
    libraries = [source / embedded.LIBRARIES, os.path.join(sys.base_prefix, "lib")]
    environment = {
        "AMDINFER_TRITON": "",
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), str(root / "bin"), os.environ["PATH"]]),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
    }
    shutil.copytree(CHECKOUT / "model_repository/echo", tmp_path / "models/echo")
    with RunningServer(tmp_path / "models", env=environment) as server, GrpcClient(server.grpc) as client:
        assert os.readlink(f"/proc/{server.triton_pid}/exe") == str(root / "bin/tritonserver")
        assert client.infer("echo", {"input": np.array([1], np.uint32)})["output"] == [2]
        backends = workspace_of(server.triton_pid) / embedded.ROOT / "backends"
        assert (backends / "onnxruntime").resolve() == root / "backends/onnxruntime"
