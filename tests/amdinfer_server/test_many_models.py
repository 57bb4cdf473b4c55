"""Small ONNX models that start together have their configs completed by one process."""

import re

import numpy as np
import onnx
import psutil
import pytest

from amdinfer_client import BadStatus, HttpClient, waitUntilModelReady
from tests.support.onnx_models import DOUBLE, write_onnx
from tests.support.triton import RunningServer

MIXING = "(float[n, 4] x) => (float[n, 4] y) { y = Softmax<axis = 0>(x) }"


def test_each_gets_the_config_or_the_error_that_it_would_get_alone(tmp_path):
    for name, graph in {"rows": DOUBLE, "mixing": MIXING, "large": DOUBLE, "broken": DOUBLE}.items():
        write_onnx(tmp_path / name / "1", graph)
        (tmp_path / name / "config.pbtxt").write_text('backend: "amdinfer_onnxruntime"')
    large = onnx.load(tmp_path / "large/1/model.onnx")
    large.doc_string = " " * (17 << 20)  # This one is left to its own stub.
    onnx.save(large, tmp_path / "large/1/model.onnx")
    (tmp_path / "broken/1/model.onnx").write_text("not a model")
    with (
        RunningServer(tmp_path, "--exit-on-error=false", env={"PYTHONPROFILEIMPORTTIME": 1}) as server,
        HttpClient(server.http) as client,
    ):
        with pytest.raises(BadStatus, match=r"'broken' failed to load.*model\.onnx"):
            waitUntilModelReady(client, "broken", timeout=30)
        # The completer, three instances, the stub of "large", and that of "broken" in two tries.
        assert len(re.findall(r"\| +onnxruntime$", server.log(), re.MULTILINE)) == 7
        rows, mixing, large = (
            client._protocol.model_config(name, "", None) for name in ("rows", "mixing", "large")
        )
        assert rows["max_batch_size"] > 0 and not mixing.get("max_batch_size")
        assert str(rows).replace("rows", "large") == str(large)
        assert client.infer("rows", {"x": np.ones((2, 4), np.float32)})["y"].sum() == 16
        assert not [
            child for child in psutil.Process(server.pid).children() if "completer" in str(child.cmdline())
        ]


def test_an_instance_may_have_its_models_name(tmp_path):
    for number in range(3):
        write_onnx(tmp_path / f"net_{number}/1", DOUBLE)
        (tmp_path / f"net_{number}/config.pbtxt").write_text('instance_group { name: "net" count: 1 }')
    with RunningServer(tmp_path) as server, HttpClient(server.http) as client:
        assert client.infer("net_0", {"x": np.ones((1, 4), np.float32)})["y"].sum() == 8
