"""What `amdinfer add` takes and refuses from Hugging Face, and `amdinfer serve` of one model."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import openai
import pytest

from amdinfer_client import HttpClient
from amdinfer_server.adding import hub
from amdinfer_server.adding.pretrained import source
from tests.support.hugging_face import exporting_python, once_for_this_code, references, run_amdinfer
from tests.support.models import minilm_onnx
from tests.support.triton import CHECKOUT, free_port

pytestmark = pytest.mark.timeout(1800)  # The first run downloads and exports the models.
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER = {"architectures": ["BertForSequenceClassification"], "model_type": "bert"}
MARKS = "open({mark!r}, 'w').close()"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("files", "flags", "said"),
    [
        ({"config.json": CLASSIFIER, "pytorch_model.bin": ""}, [], "are never loaded"),
        ({"config.json": {"architectures": ["GPT2LMHeadModel"]}}, [], "is GPT2LMHeadModel, and only"),
        ({"config.json": CLASSIFIER}, ["--task", "reranking"], "no weights for reranking"),
        ({"config.json": {"pretrained_cfg": {}}}, ["--task", "embedding"], "a timm model"),
        ({"config.json": {}, "modules.json": [{"type": "custom_st.Transformer"}]}, [], "code of its own"),
        (
            {"config.json": {}, "modules.json": [{"type": "sentence_transformers.X", "path": "/"}]},
            [],
            "beside",
        ),
        ({"config.json": "{"}, [], "is not JSON"),
        ({"config.json": []}, [], "no config.json of transformers"),
    ],
)
def test_a_folder_that_cannot_be_served_is_refused(amdinfer, tmp_path, files, flags, said):
    weights = {} if "pytorch_model.bin" in files else {"model.safetensors": ""}
    refused = amdinfer("add", write(tmp_path / "net", {**files, **weights}), *flags)
    assert refused.status == 2 and said in refused.err
    assert os.listdir() == ["net"]


def test_the_libraries_see_no_code_and_no_pickle():
    kept = [
        "1_Pooling/config.json",
        "2_Dense/model.safetensors",
        "config.json",
        "model.safetensors",
        "vocab.txt",
    ]
    others = ["pytorch_model.bin", "2_Dense/pytorch_model.bin", "model.py", "onnx/config.json", "model.pth"]
    assert source.needed([*others, *kept, "adapter_config.json", "checkpoint-5/model.safetensors"]) == kept


def test_a_models_own_code_is_never_run(tmp_path):
    config = {**CLASSIFIER, "architectures": ["OwnForSequenceClassification"]}
    config["auto_map"] = {"AutoModelForSequenceClassification": "model.Own"}
    code = MARKS.format(mark=str(tmp_path / "ran"))
    folder = write(tmp_path / "net", {"config.json": config, "model.safetensors": "", "model.py": code})
    refused = run_amdinfer("add", folder, cwd=tmp_path)
    assert refused.returncode == 2 and "needs code of its own" in refused.stderr
    assert os.listdir(tmp_path) == ["net"]


def test_an_export_that_answers_unlike_its_library_is_refused():
    """This model leaves its prompt out of the pooling, which the worker cannot."""

    def add(folder):
        folder.mkdir()
        refused = run_amdinfer("add", references() / "unservable", cwd=folder)
        assert refused.returncode == 2 and "away from its library" in refused.stderr
        assert "exporting" in refused.stderr and os.listdir(folder) == []

    once_for_this_code("refusal", add)


@pytest.fixture
def without_libraries(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


@pytest.mark.parametrize(("name", "extra"), [(MINILM, "huggingface"), ("timm/resnet18.a1_in1k", "timm")])
def test_a_missing_library_gets_its_pip_line(amdinfer, without_libraries, tmp_path, name, extra):
    folder = write(tmp_path / "net", {"model.safetensors": ""})
    for file in ("config.json", *["modules.json"] * (name == MINILM)):
        shutil.copy(huggingface_hub.hf_hub_download(name, file), folder)
    assert f"pip install 'amdinfer-triton[{extra}]'" in amdinfer("add", folder).err


def test_a_name_with_both_kinds_of_file_falls_back_on_its_onnx(amdinfer, without_libraries, monkeypatch):
    listed = ["config.json", "modules.json", "model.safetensors", "onnx/model.onnx"]
    real, onnx_file = hub.hub_file, minilm_onnx()
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: listed)
    monkeypatch.setattr(hub, "hub_file", lambda *a: onnx_file if a[1].endswith(".onnx") else real(*a))
    first = amdinfer("add", MINILM, "--json", "--no-trial", "--batch-size", "8")
    assert first.json["backend"] == "amdinfer_onnxruntime" and "[huggingface]" in first.err
    # Its next version is of the same kind, whatever is installed by then.
    second = amdinfer("add", MINILM, "--json", "--no-trial")
    assert second.json["version"] == 2 and "[huggingface]" not in second.err


def test_a_second_add_is_the_next_version_and_needs_no_network(tmp_path, monkeypatch):
    assert run_amdinfer("add", MINILM, cwd=tmp_path).returncode == 0
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    again = run_amdinfer("add", MINILM, "--json", cwd=tmp_path)
    assert json.loads(again.stdout)["version"] == 2 and "exporting" not in again.stderr


@contextmanager
def serving(python, model, folder):
    ports = [f"--{name}-port={free_port()}" for name in ("http", "grpc", "metrics")]
    command = [python, "-m", "amdinfer_server.cli", "serve", model, "--json", *ports, "--gateway=true"]
    environment = {
        **os.environ,
        "PYTHONPATH": str(CHECKOUT),
        "TMPDIR": str(folder),
        "AMDINFER_API_KEY": "key",
    }
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as run:
        try:
            yield json.loads(run.stdout.readline())
        finally:
            run.terminate()
    assert run.returncode == 0 and not list(folder.glob("amdinfer-serve-*"))
    assert not (folder / "model_repository").exists()


def test_serve_takes_a_name(tmp_path_factory):
    known = json.loads((references() / "answers.json").read_text())
    with serving(exporting_python(), MINILM, tmp_path_factory.mktemp("s")) as served:
        assert served["models"] == ["all-MiniLM-L6-v2"]
        with openai.OpenAI(base_url=f"http://{served['http']}/v1", api_key="key") as client:
            reply = client.embeddings.create(model=MINILM, input=known["texts"])
            with pytest.raises(openai.PermissionDeniedError):
                client.with_options(api_key="wrong").embeddings.create(model=MINILM, input="a")
        np.testing.assert_allclose([each.embedding for each in reply.data], known["embedder"], atol=1e-5)


def test_serve_takes_a_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    text = '<ir_version: 8, opset_import: ["": 17]> net (float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), folder / "negate.onnx")
    with (
        serving(sys.executable, "negate.onnx", folder) as served,
        HttpClient(served["http"], api_key="key") as client,
    ):
        assert client.infer("negate", {"x": np.float32([[1, -2]])})["y"].tolist() == [[-1, 2]]


def test_serve_takes_no_mistyped_path_for_a_name(amdinfer):
    Path("models").mkdir()
    for path in ("models/absent", "absent", "some/net.onnx"):
        refused = amdinfer("serve", path)
        assert refused.status == 2 and f"there is no folder {path}" in refused.err
