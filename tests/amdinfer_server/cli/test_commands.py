"""The commands that talk to a server, against one real Triton."""

import fcntl
import json
import os
import struct
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from amdinfer_server.cli import main
from amdinfer_server.demo import sample_photos
from tests.support.onnx_models import DOUBLE, write_onnx
from tests.support.probe_models import add_foreign, add_worker
from tests.support.triton import RunningServer, free_port

KEY = "open-sesame"
TRANSPORTS = ["wire", "triton-shm", "reference", "lane"]
LABELS = ['a "quoted" \\ name', "猫 $(x)", "#3", "four"]
MASKED = "(int64[n, t] ids, int64[n, t] mask) => (int64[n, t] kept) { kept = Mul(ids, mask) }"
FOREIGN = "".join(
    f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: [-1] }}\n'
    for side, name in [("input", "x"), ("output", "y")]
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    sources, repository = tmp_path_factory.mktemp("sources"), tmp_path_factory.mktemp("repository")
    (sources / "labels.txt").write_text("\n".join(LABELS), encoding="utf-8")
    for words in [
        [write_onnx(sources, DOUBLE, "double.onnx"), "--labels", sources / "labels.txt"],
        [write_onnx(sources, MASKED, "masked.onnx")],
        ["microsoft/resnet-50", "--batch-size", 2],
    ]:
        assert main(["add", *map(str, words), "-r", str(repository)]) == 0
    add_foreign(repository, "foreign", FOREIGN)
    add_worker(repository, "count", "Count")
    add_worker(repository, "probe", "Probe")
    (repository / "broken").mkdir()
    (repository / "broken/config.pbtxt").write_text("backend: {")
    with RunningServer(repository, "--exit-on-error=false", env={"AMDINFER_API_KEY": KEY}) as running:
        running.repository = repository
        yield running


@pytest.fixture(autouse=True)
def aimed_at(server, monkeypatch):
    monkeypatch.setenv("AMDINFER_SERVER", server.http)
    monkeypatch.setenv("AMDINFER_API_KEY", KEY)


def in_another_process(*words, env=None, **options):
    command = [sys.executable, "-m", "amdinfer_server.cli", *words]
    return subprocess.run(command, capture_output=True, env={**os.environ, **(env or {})}, **options)


def test_models_lists_the_same_on_both_protocols(amdinfer, server):
    listed = amdinfer("models", "--json").json
    assert listed == amdinfer("models", "--json", "--server", f"grpc://{server.grpc}").json
    models = {model["name"]: model for model in listed["models"]}
    assert list(models) == ["count", "double", "foreign", "masked", "probe", "resnet-50"]
    assert [failure["name"] for failure in listed["failed"]] == ["broken"]
    assert models["count"]["streaming"] and all(model["ready"] for model in models.values())
    assert amdinfer("models", "resnet-50").out.splitlines() == [
        "resnet-50: ready, amdinfer_onnxruntime, version 1, batches of up to 2",
        "  input   pixel_values float32 [-1, 3, 224, 224]",
        "  output  logits float32 [-1, 1000]",
    ]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["models", "broken"], 1, "config.pbtxt"),
        (["models", "absent"], 2, "the server has count, double"),
        (["load", "absent"], 2, "there is no model 'absent'"),
        (["load", "echo"], 2, "add --worker"),
        (["load", "double", "-p", "oops"], 2, "KEY=VALUE"),
        (["unload", "double", "absent"], 2, "'absent' is not loaded"),
        (["infer", "double", "absent.npy"], 2, "there is no file absent.npy"),
        (["infer", "double", "[1,2,3,4]", "--model-version", "9"], 2, "no version 9"),
        (["infer", "double", "[1,2,3,4]", "-o", "out.csv"], 2, ".npz"),
        (["infer", "double", "[1,2,3,4]", "-o", "absent/out.npz"], 2, "cannot write absent/out.npz"),
        (["infer", "masked", "ids=[1]"], 2, "lacks 'mask'"),
        (["infer", "probe", "[-1]", "-o", "out.npz"], 2, "-1 is not welcome"),
        (["infer", "probe", "[1]", "-p", "fault=raise"], 1, "a bug"),
        (["infer", "probe", "[1]", "--timeout", "0"], 2, "seconds above 0"),
        (["infer", "foreign", "[1]", "-t", "lane"], 1, "no 'lane' transport"),
        (["bench", "foreign", "-t", "lane"], 1, "no 'lane' transport"),
        (["bench", "probe", "-i", "[-1]"], 2, "-1 is not welcome"),
        (["bench", "double", "--shape", "1,5"], 2, "takes 'x' float32 [-1, 4]"),
        (["bench", "probe", "--shape", str(1 << 50)], 2, "there is memory for"),
        (["bench", "double", "--plot", "plot.bmp"], 2, ".png"),
        (["serve", "absent"], 2, "amdinfer add"),
    ],
)
def test_a_failure_has_its_status_and_one_message(amdinfer, words, status, message):
    failed = amdinfer(*words, "--json")
    assert (failed.status, failed.out) == (status, "") and message in failed.err
    assert os.listdir() == []


@pytest.mark.parametrize(
    "words", ["models", "load m", "unload m", "infer m 1", "bench m", "doctor --only server"]
)
def test_no_server_is_status_3(amdinfer, words):
    failed = amdinfer(*words.split(), "--server", f"127.0.0.1:{free_port()}")
    assert failed.status == 3 and "cannot connect" in failed.out + failed.err


def test_the_api_key_is_needed_and_may_come_from_a_file(amdinfer, monkeypatch):
    monkeypatch.delenv("AMDINFER_API_KEY")
    for words in (["models"], ["doctor", "--only", "server"]):
        refused = amdinfer(*words)
        assert refused.status == 1 and "AMDINFER_API_KEY" in refused.out + refused.err
    Path("key").write_text(f"\ufeff{KEY}\r\n", encoding="utf-8")
    assert amdinfer("models", "--api-key-file", "key").status == 0


def test_load_and_unload(amdinfer):
    assert amdinfer("load", "--worker", "InvertImage", "--json").json["name"] == "invertimage"
    assert amdinfer("load", "--worker", "invertimage", "-p", "share=false", "--json").json["instances"] == 2
    Image.new("RGB", (4, 2), (255, 10, 0)).save("red.png")
    outputs = amdinfer("infer", "invertimage", "red.png", "--json").json["outputs"]
    assert outputs["inverted"]["data"][0][0] == [255, 245, 0]  # Blue first, as this worker takes it.
    assert amdinfer("unload", "invertimage", "--json").json == {"unloaded": ["invertimage"]}
    assert amdinfer("models", "invertimage").status == 2


def test_a_torchscript_model_that_was_added_is_served(amdinfer, server):
    from tests.support.framework_models import torch_classifier

    in_process = torch_classifier(Path("net.pt"))
    amdinfer("add", "net.pt", "--input", "N,3,8,8", "--batch-size", 4, "-r", server.repository)
    assert amdinfer("load", "net").status == 0
    images = np.random.default_rng(0).random((3, 3, 8, 8), np.float32)
    np.save("images.npy", images)
    assert amdinfer("infer", "net", "images.npy", "-o", "scores.npy").status == 0
    assert np.allclose(np.load("scores.npy"), in_process(images), atol=1e-5)
    assert amdinfer("unload", "net").out == "unloaded net\n"


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_infer_on_each_transport(amdinfer, transport):
    answer = amdinfer("infer", "masked", "[5, 6, 7]", "[1, 0, 1]", "-t", transport, "--json").json
    assert answer["transport"] == transport
    assert answer["outputs"] == {"kept": {"dtype": "int64", "shape": [1, 3], "data": [[5, 0, 7]]}}


def test_photos_get_the_labels_that_came_with_the_model_and_a_bad_one_stops_no_other(amdinfer):
    cat, coffee = sample_photos()[:2]
    Path("empty.jpg").touch()
    outcome = amdinfer("infer", "resnet-50", cat, "empty.jpg", coffee, "--json", "-o", "all.npz")
    assert outcome.status == 2 and outcome.err.count("\n") == 1 and "empty.jpg" in outcome.err
    answers = [json.loads(line) for line in outcome.out.splitlines()]
    best = [answer["outputs"]["logits"]["top"][0][0] for answer in answers]
    assert " cat" in best[0]["label"] and best[1]["label"] == "espresso"
    assert {(answer["transport"], answer["reason"]) for answer in answers} == {("reference", "")}
    with np.load("all.npz") as saved:
        assert list(saved) == ["0/logits", "2/logits"] and saved["2/logits"].argmax() == best[1]["index"]


def test_labels_stay_text_through_the_config_and_a_file_replaces_them(amdinfer):
    def ranked(*words):
        (row,) = amdinfer("infer", "double", "[4, 3, 2, 1]", "--json", *words).json["outputs"]["y"]["top"]
        return [each["label"] for each in row]

    assert ranked() == LABELS
    Path("other.txt").write_text("a\nb\nc\nd")
    assert ranked("--labels", "other.txt", "--top", 2) == ["a", "b"]
    assert f"8.0000      0  {LABELS[0]}\n" in amdinfer("infer", "double", "[4, 3, 2, 1]").out


def test_json_stays_valid_with_values_that_it_has_no_number_for(amdinfer):
    answer = amdinfer("infer", "probe", "[1, NaN, -Infinity]", "--json").json
    assert answer["outputs"]["y"]["data"] == [2, "nan", "-inf"]


def test_a_stream_prints_each_answer(amdinfer):
    lines = amdinfer("infer", "count", "3", "--json").out.splitlines()
    assert [json.loads(line)["outputs"]["pair"]["data"] for line in lines] == [[[0, 0]], [[1, -1]], [[2, -2]]]


def test_standard_input_and_an_ascii_terminal():
    done = in_another_process("infer", "double", "-", input=b"[1,9,2,3]", env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (0, b"") and b"18.0000      1  \\u732b" in done.stdout


def test_bench_counts_what_the_worker_really_ran_and_draws_it(amdinfer, tmp_path):
    words = ["--shape", 50_000, "--seconds", 0.1, "-c", 2, "-p", f"started={tmp_path}/calls"]
    report = amdinfer("bench", "probe", *words, "--plot", "un tracé.PNG", "--json").json
    assert list(report["transports"]) == TRANSPORTS and report["input_bytes"] == 200_000
    for each in report["transports"].values():
        assert (
            0 < each["p50_ms"] <= each["p90_ms"] <= each["p99_ms"] <= each["max_ms"] and each["same_answer"]
        )
        assert each["requests_per_second"] <= each["requests"] / 0.1
        assert each["input_bytes_per_second"] == each["requests_per_second"] * 200_000
    timed = sum(each["requests"] for each in report["transports"].values())
    assert 8 <= timed < len(Path("calls").read_text().splitlines())  # The others warmed it up.
    colours = {colour[:3] for _, colour in Image.open("un tracé.PNG").getcolors(1 << 20)}
    assert {(0xD5, 0x5E, 0), (0xE6, 0x9F, 0), (0, 0x72, 0xB2), (0, 0x9E, 0x73)} <= colours


def test_bench_takes_any_served_model(amdinfer):
    def bench(*words):
        return amdinfer("bench", *words, "--seconds", 0.01, "--json").json

    foreign = bench("foreign")
    assert (list(foreign["transports"]), list(foreign["unavailable"])) == (TRANSPORTS[:2], TRANSPORTS[2:])
    assert list(bench("count")["transports"]) == ["wire"]
    for words, shape in [(["-i", "ids=[1,2,3]"], [1, 3]), (["--shape", "2x5"], [2, 5])]:
        assert [each["shape"] for each in bench("masked", *words, "-t", "lane")["inputs"]] == [shape, shape]
    partly = amdinfer("bench", "foreign", "-t", "wire", "-t", "lane", "--seconds", 0.01)
    assert partly.status == 1 and "p99 ms" in partly.out and "lane was not timed" in partly.out


def statuses(report, model):
    return [finding["status"] for finding in report["models"][model]["transports"]]


def test_doctor_checks_the_machine_and_each_model(amdinfer):
    report = amdinfer("doctor", "--json").json
    machine = {finding["subject"]: finding for finding in report["machine"]}
    assert machine["Triton"]["status"] == "ok" and np.__version__ in machine["NumPy"]["detail"]
    assert f"CPU cores: {len(os.sched_getaffinity(0))}," in machine["devices"]["detail"]
    assert report["models"]["double"]["zero_copy"] and statuses(report, "double") == ["ok"] * 4
    assert statuses(report, "count") == ["ok", "no", "no", "no"]
    assert statuses(report, "foreign") == ["ok", "ok", "no", "no"]
    assert "amdinfer_worker.Worker" in report["models"]["foreign"]["transports"][2]["fix"]
    strict = ["--only", "server", "--require-zero-copy"]
    assert [amdinfer("doctor", name, *strict).status for name in ("double", "foreign", "broken")] == [0, 1, 1]


def test_doctor_sees_a_worker_that_cannot_reach_this_process(tmp_path):
    words = ["doctor", "double", "--only", "server", "--json"]
    report = json.loads(in_another_process(*words, env={"AMDINFER_SHM_DIR": str(tmp_path)}).stdout)
    assert not report["models"]["double"]["zero_copy"]
    assert statuses(report, "double") == ["ok", "ok", "no", "no"]
    assert "AMDINFER_SHM_DIR" in report["models"]["double"]["transports"][2]["fix"]


def test_doctor_fails_on_a_triton_that_is_not_there(amdinfer):
    failed = amdinfer("doctor", "--only", "machine", "--triton", "absent")
    assert failed.status == 1 and "fail Triton      there is no Triton at absent" in failed.out


def test_progress_shows_on_a_terminal():
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    words = ["bench", "double", "-t", "lane", "--seconds", "0.05", "--json"]
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        done = subprocess.run([sys.executable, "-m", "amdinfer_server.cli", *words], stdout=-1, stderr=stderr)
        assert b"lane: 100%" in shown.read(1 << 16) and json.loads(done.stdout)["model"] == "double"
