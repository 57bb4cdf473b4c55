"""A repository with models for backends of NVIDIA's that are not here."""

import importlib.util

import numpy as np
import pytest
import tritonclient.http

from amdinfer_client import BadStatus, HttpClient, waitUntilModelReady
from amdinfer_server.supervisor.absent_backends import absent_backends
from amdinfer_server.triton.backends import install_backends
from tests.support.framework_models import tensorflow_saved_model, torch_classifier
from tests.support.ordinary_models import infer
from tests.support.triton import RunningServer, StartError

ABSENT = {
    "engine": ('platform: "tensorrt_plan"', "model.plan", "tensorrt"),
    "forest": ('backend: "fil"', "xgboost.json", "fil"),
    "unconfigured": ("", "model.xml", "openvino"),
}
TORCH = """
platform: "pytorch_libtorch" max_batch_size: 4
input { name: "INPUT__0" data_type: TYPE_FP32 dims: [3, 8, 8] }
output { name: "OUTPUT__0" data_type: TYPE_FP32 dims: [10] }
"""
SAVED = """
platform: "tensorflow_savedmodel" instance_group { count: 1 kind: KIND_CPU }
input [{ name: "x" data_type: TYPE_FP32 dims: [-1, 2] }, { name: "word" data_type: TYPE_STRING dims: [-1] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [-1, 2] }, { name: "id" data_type: TYPE_INT64 dims: [-1] }]
"""


def add(root, name, config, file):
    (root / name / "1").mkdir(parents=True)
    if config:
        (root / name / "config.pbtxt").write_text(config)
    return root / name / "1" / file


def add_absent(root):
    for name, (config, file, _) in ABSENT.items():
        add(root, name, config, file).touch()


def test_the_start_names_each_model_its_backend_and_the_remedies(tmp_path):
    add_absent(tmp_path)
    with pytest.raises(StartError) as refusal:
        RunningServer(tmp_path).stop()
    *lines, last = str(refusal.value).partition("tritonserver: error: ")[2].splitlines()
    assert [line.partition(", which")[0] for line in lines] == [
        f"'{name}' needs the backend '{backend}'" for name, (_, _, backend) in ABSENT.items()
    ]
    assert all("convert it to ONNX" in line for line in lines) and "--exit-on-error=false" in last


def test_what_is_absent(tmp_path, monkeypatch):
    backends, root = tmp_path / "backends", tmp_path / "models"
    (backends / "tensorflow").mkdir(parents=True)  # NVIDIA's
    install_backends(backends)
    assert not list((backends / "tensorflow").iterdir())
    add(root, "torch", "", "model.pt").touch()
    add(root, "graph", "", "model.graphdef").touch()
    add(root, "own", 'backend: "mine"', "libtriton_mine.so").touch()
    add(root, "ensemble", 'platform: "ensemble"', "model.plan").touch()
    assert absent_backends(root.iterdir(), backends) is None
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert absent_backends(root.iterdir(), backends) == (
        "'torch' needs the backend 'pytorch', which is not installed: "
        "pip install 'amdinfer-triton[torch]', or convert it to ONNX"
    )


def test_pytorch_and_tensorflow_go_to_our_workers_and_the_rest_say_why_not(tmp_path):
    add_absent(tmp_path)
    script = torch_classifier(add(tmp_path, "script", TORCH, "model.pt"))
    tensorflow_saved_model(add(tmp_path, "saved", SAVED, "model.savedmodel"))
    images = np.random.default_rng(0).random((2, 3, 8, 8), np.float32)
    flags = "--exit-on-error=false", "--disable-auto-complete-config", "--backend-config=tensorflow,version=2"
    with (
        RunningServer(tmp_path, *flags) as server,
        tritonclient.http.InferenceServerClient(server.http) as client,
    ):
        plain = tritonclient.http, client
        scores = infer(*plain, "script", INPUT__0=images).as_numpy("OUTPUT__0")
        np.testing.assert_allclose(scores, script(images), atol=1e-5)
        result = infer(*plain, "saved", x=np.float32([[1, 2]]), word=np.array(["dog"], object))
        assert (result.as_numpy("y").tolist(), result.as_numpy("id").tolist()) == ([[3, 6]], [1])
        with HttpClient(server.http) as ours, pytest.raises(BadStatus, match="needs the backend 'fil'"):
            waitUntilModelReady(ours, "forest", timeout=30)
        assert "--backend-config=tensorflow,version=2 has no effect" in server.log()
