import collections
import os
import pickle
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from amdinfer_server.repository.folders import list_models
from amdinfer_worker.onnx_serving.model_reader import data_files
from model_runtime import ModelRunner
from tests.support.framework_models import save_script
from tests.support.onnx_models import DOUBLE, write_onnx

REPOSITORY = Path("model_repository")
WEIGHTED = "(float[n, 2] x) => (float[n, 2] y) <float[2] w = {10, 20}> { y = Add(x, w) }"
IN_A_NODE = "(float[n, 2] x) => (float[n, 2] y) { w = Constant<value = float[2] {10, 20}>() y = Add(x, w) }"
EXTERNAL = {"save_as_external_data": True, "size_threshold": 0}


def contents(folder=REPOSITORY):
    return {str(path): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def answer(name):
    runner = ModelRunner(REPOSITORY / name / "1/model.onnx")
    return runner.executeInto({"x": np.float32([[1, 2]])}, {})["y"].tolist()


def test_an_onnx_file_is_copied_from_any_path_and_described(amdinfer, tmp_path):
    source = write_onnx(tmp_path / "mes modèles 模型", DOUBLE, "My Net.ONNX", format="protobuf")
    added = amdinfer("add", source, "-r", "dépôt à moi", "--json").json
    assert (added["name"], added["backend"]) == ("My-Net", "amdinfer_onnxruntime")
    assert added["inputs"] == [{"name": "x", "dtype": "float32", "shape": [-1, 4], "optional": False}]
    assert os.listdir("dépôt à moi") == ["My-Net"]
    assert Path("dépôt à moi/My-Net/1/model.onnx").read_bytes() == source.read_bytes()


def test_a_file_called_model_takes_its_folders_name(amdinfer, tmp_path):
    assert amdinfer("add", write_onnx(tmp_path / "ranker/onnx", DOUBLE), "--json").json["name"] == "ranker"


@pytest.mark.parametrize("location", ["net.onnx.data", "poids é/w 1.bin"])
def test_external_data_comes_along(amdinfer, tmp_path, location):
    (tmp_path / "export/poids é").mkdir(parents=True)
    source = write_onnx(tmp_path / "export", WEIGHTED, "net.onnx", location=location, **EXTERNAL)
    assert amdinfer("add", source).status == 0
    (source.parent / location).unlink()
    assert answer("net") == [[11, 22]]
    missing = amdinfer("add", source, "-n", "other")
    assert missing.status == 2 and f"{location}', which is missing" in missing.err


def test_external_data_is_found_beside_a_link_as_in_hugging_faces_cache(amdinfer, tmp_path):
    source = write_onnx(tmp_path / "blobs", WEIGHTED, "net.onnx", location="w.bin", **EXTERNAL)
    Path("net.onnx").symlink_to(source)
    Path("w.bin").symlink_to((source.parent / "w.bin").rename(source.parent / "4bf92f35"))
    assert amdinfer("add", "net.onnx").status == 0 and answer("net") == [[11, 22]]


def test_external_data_of_a_node_comes_along(amdinfer):
    model = onnx.load(write_onnx(Path(), IN_A_NODE, "net.onnx"))
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32([10, 20]), "w"))
    onnx.save(model, "net.onnx", location="w.bin", convert_attribute=True, **EXTERNAL)
    assert amdinfer("add", "net.onnx").status == 0
    assert (REPOSITORY / "net/1/w.bin").read_bytes() == np.float32([10, 20]).tobytes()


def test_external_data_outside_the_models_folder_is_refused(amdinfer, tmp_path):
    source = write_onnx(tmp_path / "export", WEIGHTED, "net.onnx", location="w.bin", **EXTERNAL)
    (source.parent / "w.bin").rename(tmp_path / "w.bin")
    model = onnx.load(source, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../w.bin"
    source.write_bytes(model.SerializeToString())
    refused = amdinfer("add", source)
    assert refused.status == 2 and "'../w.bin'" in refused.err and not REPOSITORY.exists()


def test_a_model_is_replaced_only_when_told_and_only_by_one_that_works(amdinfer):
    amdinfer("add", write_onnx(Path(), DOUBLE, "net.onnx"))
    before = contents()
    write_onnx(Path(), WEIGHTED, "net.onnx")
    write_onnx(Path(), "(float[2] x) => (float[2] y) { y = Frobnicate(x) }", "broken.onnx")
    broken = amdinfer("add", "broken.onnx", "-n", "net", "--force")
    assert broken.status == 2 and "Frobnicate" in broken.err
    assert "Frobnicate" in amdinfer("add", "broken.onnx", "-n", "net").err
    assert contents() == before
    assert amdinfer("add", "net.onnx", "--force").status == 0
    assert answer("net") == [[11, 22]] and os.listdir(REPOSITORY) == ["net"]
    assert amdinfer("add", REPOSITORY / "net/1/model.onnx", "--force").status == 0
    assert answer("net") == [[11, 22]]


def test_force_spares_a_folder_that_is_no_model(amdinfer):
    (REPOSITORY / "net").mkdir(parents=True)
    (REPOSITORY / "net/thesis.txt").write_text("years of work")
    refused = amdinfer("add", write_onnx(Path(), DOUBLE, "net.onnx"), "--force")
    assert refused.status == 2 and "is not a model" in refused.err
    assert (REPOSITORY / "net/thesis.txt").read_text() == "years of work"


def test_a_failed_write_leaves_nothing(amdinfer):
    write_onnx(Path(), DOUBLE, "net.onnx")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        failed = amdinfer("add", "net.onnx")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failed.status == 1 and "cannot write model_repository/net" in failed.err
    assert contents() == {}


KILLED = """
import os, pathlib, signal, sys
from amdinfer_server.adding.draft import draft_folder

def die_before_publishing(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[0]) == "new":
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die_before_publishing)
with draft_folder(pathlib.Path("model_repository/net"), replace=True) as draft:
    (draft / "config.pbtxt").write_text("half")
"""


def test_an_add_that_is_killed_at_the_worst_moment_loses_nothing(amdinfer):
    amdinfer("add", write_onnx(Path(), WEIGHTED, "net.onnx"))
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -signal.SIGKILL
    assert list_models([str(REPOSITORY)]) == []
    assert amdinfer("add", "net.onnx", "-n", "other").status == 0
    assert sorted(os.listdir(REPOSITORY)) == ["net", "other"] and answer("net") == [[11, 22]]


@pytest.mark.parametrize(
    ("content", "words", "message"),
    [
        (b"", [], "net.onnx' is not an ONNX model"),
        (b"<html>location", [], "is not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", [], "git lfs pull"),
        (pickle.dumps([1]), [], "pickle, which is never loaded"),
        (b"PK\3\4 cut", [], "cut short"),
        (None, ["-n", "../up"], "cannot be the name"),
        (None, ["-n", "a b; c"], "cannot be the name"),
        (None, ["-n", "_amdinfer_control"], "the server's own"),
        (None, ["-p", "EXECUTION_ENV_PATH=x"], "Triton's own"),
        (None, ["-p", "threads=many"], "whole number"),
        (None, ["--input", "1,4"], "leave --input out"),
        (None, ["--revision", "main"], "for Hugging Face"),
        (None, ["--labels", "absent.txt"], "no label file absent.txt"),
        (None, ["-r", "net.onnx"], "is not a folder"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing(amdinfer, content, words, message):
    source = write_onnx(Path(), DOUBLE, "net.onnx")
    if content is not None:
        source.write_bytes(content)
    refused = amdinfer("add", source, *words)
    assert refused.status == 2 and message in refused.err
    assert contents() == {}


def test_a_name_that_cannot_be_derived_is_asked_for(amdinfer):
    assert "--name" in amdinfer("add", write_onnx(Path(), DOUBLE, "模型.onnx")).err


def test_a_mistyped_path_is_not_taken_for_a_hub_name(amdinfer):
    refused = amdinfer("add", "exports/net.onnx")
    assert refused.status == 2 and "there is no file exports/net.onnx; name a model file" in refused.err


def test_torchscript_outputs_are_found_by_running_it(amdinfer):
    import torch

    pair = collections.namedtuple("pair", "vectors total")

    class Embed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(10, 6)

        def forward(self, ids, gain):
            vectors = self.table(ids) * gain[:, None, None]
            return pair(vectors, vectors.sum((1, 2)))

    save_script(Embed(), Path("embed.pt"), (torch.ones(1, 5, dtype=torch.long), torch.ones(1)))
    assert "forward(ids, gain)" in amdinfer("add", "embed.pt").err
    assert "cannot run on float32 [2, 64]" in amdinfer("add", "embed.pt", "--input=N,T", "--input=N").err
    fixed = amdinfer("add", "embed.pt", "--input=1,5:int64", "--input=1", "--batch-size=4")
    assert "--batch-size needs" in fixed.err and contents() == {}
    added = amdinfer("add", "embed.pt", "--input=N,T:INT64", "--input=N", "--batch-size=4", "--json").json
    assert [(each["name"], each["shape"]) for each in added["inputs"]] == [("ids", [-1, -1]), ("gain", [-1])]
    assert [each["shape"] for each in added["outputs"]] == [[-1, -1, 6], [-1]]
    assert added["max_batch_size"] == 4


def test_a_checkpoint_is_refused_unread(amdinfer):
    import torch

    class Trap:
        def __reduce__(self):
            return os.mkdir, ("unpickled",)

    torch.save(Trap(), "weights.pth")
    refused = amdinfer("add", "weights.pth", "--input", "1,3")
    assert refused.status == 2 and "checkpoint from torch.save" in refused.err
    assert not os.path.exists("unpickled")


def test_a_hugging_face_name(amdinfer):
    name = "Xenova/all-MiniLM-L6-v2"
    added = amdinfer("add", name, "--file", "onnx/model_quantized.onnx", "--json").json
    assert added["name"] == "all-MiniLM-L6-v2" and added["outputs"][0]["shape"] == [-1, -1, 384]
    model = REPOSITORY / added["name"] / "1/model.onnx"
    assert not model.is_symlink() and data_files(model) == []
    wrong = amdinfer("add", name, "-n", "other", "--file", "absent.onnx")
    assert wrong.status == 2 and "onnx/model.onnx" in wrong.err
    assert "has no ONNX file" in amdinfer("add", "google/vit-base-patch16-224", "--file", "model.onnx").err
