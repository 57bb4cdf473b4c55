"""Runs each example as a user would, against a real server that the example starts."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest

from amdinfer_server.demo import preprocess, sample_photos
from tests.support.media import photo_video
from tests.support.models import minilm_onnx, resnet50_onnx
from tests.support.triton import free_port

EXAMPLES = Path(__file__).parents[2] / "examples"


def attempt(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280)


def example(script, *arguments):
    result = attempt(script, *arguments)
    assert result.returncode == 0, result.stderr
    return result


def in_process(model):
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def test_hello_world():
    assert example("hello_world.py", 41, f"--port={free_port()}").stdout == "41 + 1 = 42\n"


def test_resnet50_quickstart():
    lines = example("resnet50_quickstart.py", f"--port={free_port()}").stdout.splitlines()
    best = dict(line.partition(" | ")[0].split(": ") for line in lines)
    assert list(best) == [photo.name for photo in sample_photos()]
    assert (best["coffee.png"], best["camera.png"]) == ("espresso", "tripod")
    assert "cat" in best["chelsea.png"]


def test_video_streaming(tmp_path):
    output = example("video_streaming.py", "--count=5", "--save", tmp_path / "out", f"--port={free_port()}")
    assert output.stdout == "sample.mp4: 12 frames a second\nreceived 5 frames\n"
    original = runpy.run_path(EXAMPLES / "sample_video.py")["write_sample_video"](tmp_path)
    first = cv2.VideoCapture(str(original)).read()[1]
    negative = cv2.imread(str(tmp_path / "out" / "000001.jpg"))
    assert np.abs(255 - first.astype(int) - negative).mean() < 3


def test_the_xrt_client_names_an_absent_server_without_a_traceback():
    address = f"127.0.0.1:{free_port()}"
    result = attempt("xrt/client.py", "--address", address)
    assert result.returncode == 1
    assert result.stderr.startswith("error: ") and address in result.stderr


def test_custom_worker():
    transport, *rows, refusal = example("custom_worker/client.py").stdout.splitlines()
    assert transport == "transport: lane"
    numbers = [float(number) for number in re.findall(r"-?[\d.]+", " ".join(rows))]
    assert numbers == [-1.22, 0, 1.22, -0.71, -0.71, 1.41]
    assert "each row needs at least two different values" in refusal


def test_classify_video_matches_onnxruntime(tmp_path):
    path = photo_video(tmp_path / "my vidéo.mp4", sample_photos(), repeats=2)
    result = example("classify_video.py", path, "--output", tmp_path / "logits.npy")
    assert "frame 3: espresso" in result.stdout
    assert re.search(r"12 frames, [\d.]+ a second \(transport: lane\)", result.stdout)
    assert "12/12" in result.stderr

    video = cv2.VideoCapture(str(path))
    frames = np.stack([preprocess(video.read()[1][..., ::-1]) for _ in range(12)])
    (expected,) = in_process(resnet50_onnx()).run(None, {"pixel_values": frames})
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), expected, rtol=0, atol=1e-4)


def test_embed_text_matches_onnxruntime(tmp_path):
    lines = [f"Line {n} says that " + "the naïve café is open, " * (n * 7 % 11) for n in range(38)]
    lines += ["word " * 1000, "Cats purr when they are content."]
    (tmp_path / "lines.txt").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig", newline="")
    result = example(
        "embed_text.py", tmp_path / "lines.txt", "--query=a kitten", "--output", tmp_path / "out.npy"
    )
    summary, _, closest, *_ = result.stdout.splitlines()
    assert re.fullmatch(r"41 lines with the query, \d+ a second \(transport: lane\)", summary)
    assert closest.endswith(lines[-1])
    assert "41/41" in result.stderr

    tokenizer = runpy.run_path(EXAMPLES / "embed_text.py")["load_tokenizer"]()
    session = in_process(minilm_onnx())
    for line, embedding in zip(lines, np.load(tmp_path / "out.npy"), strict=True):
        ids = np.array([tokenizer.encode(line).ids])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, feed)[0][0].mean(axis=0)
        np.testing.assert_allclose(embedding, mean / np.linalg.norm(mean), rtol=0, atol=1e-5)


@pytest.mark.parametrize("script", ["classify_video.py", "embed_text.py", "resnet50_quickstart.py"])
def test_a_missing_file_is_named_without_a_traceback(script, tmp_path):
    result = attempt(script, tmp_path / "absent")
    assert result.returncode == 1
    assert re.search(r"^error: .*absent", result.stderr, re.MULTILINE)
    assert "Traceback" not in result.stderr
