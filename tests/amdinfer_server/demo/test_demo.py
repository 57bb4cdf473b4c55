import os
import re
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from amdinfer_server.cli import main
from amdinfer_server.demo import resnet50_onnx, sample_photos
from tests.support import resnet50_reference as reference


def demo(*arguments, **environment):
    command = [sys.executable, "-m", "amdinfer_server.cli", "demo", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=280)


def test_the_onnx_file_gives_the_reference_logits():
    session = onnxruntime.InferenceSession(resnet50_onnx(), providers=["CPUExecutionProvider"])
    ((logits,),) = session.run(None, {"pixel_values": reference.SYNTHETIC_INPUT})
    np.testing.assert_allclose(logits[:8], reference.SYNTHETIC_FIRST_LOGITS, rtol=0, atol=1e-3)
    assert logits.argmax() == reference.SYNTHETIC_CLASS


def test_the_sample_photos_get_the_reference_labels_through_shared_memory():
    result = demo()
    assert result.returncode == 0, result.stderr
    headings = re.findall(
        r"^(\S+)  \(transport: (?:lane|reference), [\d.]+ ms\)$", result.stdout, re.MULTILINE
    )
    assert re.search("starting Triton\n.*loading ResNet-50\n", result.stderr, re.DOTALL)
    assert headings == list(reference.TOP_3)
    printed = re.findall(r"^ +([\d.]+)%  (.+)$", result.stdout, re.MULTILINE)
    expected = [entry for entries in reference.TOP_3.values() for entry in entries]
    assert [label for _, label in printed] == [label for _, label, _ in expected]
    np.testing.assert_allclose(
        [float(each) / 100 for each, _ in printed], [p for *_, p in expected], atol=3e-3
    )


def test_one_bad_photo_does_not_stop_the_others(tmp_path):
    (tmp_path / "notes.jpg").write_text("not a photo")
    photo = shutil.copy(sample_photos()[1], tmp_path / "mon café.png")
    result = demo(tmp_path / "notes.jpg", photo, "--top=1", "--transport=reference")
    assert result.returncode == 2
    assert "notes.jpg: it is not a photo" in result.stderr
    assert re.fullmatch(
        r".*mon café\.png  \(transport: reference, .*\)\n  100\.0%  espresso\n", result.stdout
    )


def test_download_only_prints_the_file(capsys):
    assert main(["demo", "--download-only"]) == 0
    assert capsys.readouterr().out == f"{resnet50_onnx()}\n"


def test_a_missing_photo_is_refused_before_anything_starts(tmp_path, capsys):
    assert main(["demo", str(tmp_path / "absent.jpg")]) == 2
    assert "there is no file" in capsys.readouterr().err


@pytest.mark.parametrize("module", ["PIL", "skimage", "huggingface_hub", "safetensors"])
def test_a_missing_extra_is_named(module, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AMDINFER_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["demo"]) == 1
    assert "pip install 'amdinfer-triton[demo]'" in capsys.readouterr().err


def test_a_failed_download_names_its_cause_and_leaves_no_model(tmp_path):
    folders = {"AMDINFER_CACHE_DIR": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    result = demo("--download-only", HF_HUB_OFFLINE="1", **folders)
    assert result.returncode == 1
    assert "cannot download config.json of microsoft/resnet-50" in result.stderr
    assert not list(tmp_path.rglob("*.onnx"))
