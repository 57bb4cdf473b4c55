"""What `amdinfer infer` makes of versions, label files, strings and bfloat16, against one real Triton."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

from amdinfer_server.cli import main
from tests.support.onnx_models import write_onnx
from tests.support.triton import RunningServer

MEAN = "(float[n, 3, 8, 8] x) => (float[n, 3] y) { y = ReduceMean<axes = [2, 3], keepdims = 0>(x) }"
MIXED = """
from amdinfer_worker import Tensor, Worker, triton_model

class Mixed(Worker):
    inputs = [Tensor("s", object, [-1]), Tensor("b", "bfloat16", [-1])]
    outputs = [Tensor("t", object, [-1]), Tensor("c", "bfloat16", [-1])]

    def run(self, inputs, out):
        return {"t": inputs["s"], "c": inputs["b"]}

TritonPythonModel = triton_model(Mixed)
"""
TWO = "(float[n, 3] x) => (float[n, 3] y, float[n, 3] z) { y = Identity(x) z = Neg(x) }"
ONE_CPU = 'platform: "onnxruntime_onnx" instance_group { kind: KIND_CPU }'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    sources, repository = tmp_path_factory.mktemp("sources"), tmp_path_factory.mktemp("repository")
    for labels, pixels in (("red green blue", "unit"), ("rouge vert bleu", "raw")):
        (sources / "labels").write_text(labels.replace(" ", "\n"))
        words = [write_onnx(sources, MEAN, "mean.onnx"), "--labels", sources / "labels", "--pixels", pixels]
        assert main(["add", *map(str, words), "-r", str(repository)]) == 0
    (sources / "mixed.py").write_text(MIXED)
    assert main(["add", str(sources / "mixed.py"), "-r", str(repository)]) == 0
    write_onnx(repository / "named/1", TWO)
    outputs = 'output [{ name: "y" %s label_filename: "names.txt" }, { name: "z" %s }]'
    dims = "data_type: TYPE_FP32 dims: 3"
    (repository / "named/config.pbtxt").write_text(f"{ONE_CPU} max_batch_size: 4 {outputs % (dims, dims)}")
    (repository / "named/names.txt").write_text("café\r\ntea: green\r\n", encoding="utf-8-sig")
    with RunningServer(repository) as running:
        yield running


@pytest.fixture(autouse=True)
def aimed_at(server, monkeypatch):
    monkeypatch.setenv("AMDINFER_SERVER", server.http)


def test_a_rollback_brings_back_its_own_labels_and_pixels(amdinfer):
    def best():
        answer = amdinfer("infer", "mean", "sky.png", "--json").json
        first = answer["outputs"]["y"]["top"][0][0]
        return answer["version"], first["label"], first["score"]

    Image.new("RGB", (8, 8), "blue").save("sky.png")
    assert best() == ("2", "bleu", 255)
    assert amdinfer("load", "mean", "--version", "1").status == 0
    assert best() == ("1", "blue", 1)
    assert "; version 1; " in amdinfer("infer", "mean", "sky.png").out


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_configs_label_file_names_the_classes_of_its_output(amdinfer, server, protocol):
    address = f"{protocol}://{getattr(server, protocol)}"
    outputs = amdinfer("infer", "named", "[[3, 2, 1], [1, 3, 2]]", "-s", address, "--json").json["outputs"]
    named = [[each["label"] for each in row] for row in outputs["y"]["top"]]
    assert named == [["café", "tea: green", ""], ["tea: green", "", "café"]]
    assert "top" not in outputs["z"]


@pytest.mark.parametrize("transport", ["wire", "reference", "lane"])
def test_strings_and_bfloat16_go_through_json_unchanged(amdinfer, transport):
    given = {"s": ["", "é=1", "a\0", "\udcff"], "b": [1.5, -2, 2.0**100, 0]}
    outputs = amdinfer("infer", "mixed", json.dumps(given), "-t", transport, "--json").json["outputs"]
    assert [(each["dtype"], each["data"]) for each in outputs.values()] == [
        ("bytes", given["s"]),
        ("bfloat16", given["b"]),
    ]


def test_strings_and_bfloat16_in_files_and_on_the_screen(amdinfer):
    np.savez("in.npz", s=np.array(["é", "b"]), b=np.array([1.5, 3], ml_dtypes.bfloat16))
    shown = amdinfer("infer", "mixed", "in.npz", "-o", "out.npz").out
    assert "['é', 'b']" in shown and "[1.5, 3. ]" in shown
    with np.load("out.npz") as saved:
        assert (saved["t"].tolist(), saved["c"].tolist()) == (["é".encode(), b"b"], [1.5, 3])
    Path("blob").write_bytes(b"\x89PNG\0")
    raw = ["infer", "mixed", "s=@blob", "b=1", "--raw"]
    assert r"[b'\x89PNG\x00']" in amdinfer(*raw).out
    refused = amdinfer(*raw, "-o", "lossy.npz")
    assert refused.status == 2 and "zero byte" in refused.err and not Path("lossy.npz").exists()
    assert amdinfer("bench", "mixed", "--seconds=0.01", "-t", "lane", "--json").json["transports"]["lane"]
