"""Imports point down the table in docs/architecture.md."""

import ast
import re
import subprocess
import sys

import pytest

from tests.support.triton import CHECKOUT

MAY_IMPORT = {
    "amdinfer": {"amdinfer_client"},
    "amdinfer_server": {"amdinfer_client", "amdinfer_worker", "model_runtime", "shm"},
    "amdinfer_client": {"shm"},
    "backends": {"amdinfer_worker", "model_runtime", "shm"},
    "amdinfer_worker": {"model_runtime", "shm"},
    "model_runtime": {"shm"},
    "shm": set(),
}
OURS = {*MAY_IMPORT, "tests", "benchmarks", "examples"}


def imports(folder):
    """Each file and top-level name that it imports, inside functions too."""
    for path in (CHECKOUT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                )
                yield from ((path.relative_to(CHECKOUT), name.partition(".")[0]) for name in names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_down(folder):
    found = list(imports(folder))
    assert found
    assert [(path, name) for path, name in found if name in OURS - {folder} - MAY_IMPORT[folder]] == []


def test_only_the_adapter_and_the_control_model_touch_tritons_python_api():
    found = (pair for folder in MAY_IMPORT for pair in imports(folder))
    users = {str(path.parent) for path, name in found if name == "triton_python_backend_utils"}
    assert "amdinfer_worker/adapter" in users
    assert users <= {"amdinfer_worker/adapter", "amdinfer_server/supervisor"}


def test_heavy_libraries_load_only_when_used():
    program = (
        "import sys, amdinfer, amdinfer_worker, shm; amdinfer.HttpClient('localhost:1'); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=CHECKOUT, text=True).split()
    assert not {"cupy", "torch", "tensorflow", "cv2", "pyxrt", "grpc", "onnxruntime"}.intersection(loaded)


def test_the_server_reaches_the_clients_private_parts_only_through_admin():
    private = re.compile(r"amdinfer_client(\._| import _)|client\._[a-z]")
    files = list((CHECKOUT / "amdinfer_server").rglob("*.py"))
    assert files
    assert [path for path in files if private.search(path.read_text())] == []
