"""`amdinfer bench --tune`, on real servers, and its edits to a config."""

import json
import random
import re
from pathlib import Path

import pytest

from amdinfer_server.cli.bench import tuning
from amdinfer_server.cli.bench.model_folder import Change, ModelFolder
from amdinfer_server.repository.configs import parse_triton
from amdinfer_server.repository.folders import fingerprint_of
from shm.limits import ANY_ROWS
from tests.support.onnx_models import DOUBLE, write_onnx

MODEL = Path("model_repository/net")
SLEEPER = """
import time
from amdinfer_worker import Declaration, Tensor, Worker, triton_model

class Sleeper(Worker):
    @classmethod
    def declare(cls, settings):
        return Declaration([Tensor("x", "float32", [1])], [Tensor("y", "float32", [1])])

    def run(self, inputs, out):
        time.sleep(0.2)
        return {"y": -inputs["x"]}

TritonPythonModel = triton_model(Sleeper)
"""
SPELLINGS = [
    ["", "max_batch_size: 8", "max_batch_size : 0x8;"],
    ["", "instance_group [ { kind: KIND_CPU } ]", "instance_group: < count: 3, name: 'count' >"],
    ["", "dynamic_batching {}", "dynamic_batching { preferred_batch_size: [ 2 , 4 ] priority_levels: 2 }"],
    [
        "",
        'parameters { key: "threads" }',
        """parameters [ { key: 'a' } , { value: { string_value: "1" "2" } key: "threads" } ]""",
    ],
    ["", """parameters { key: "names" value { string_value: "a\\"#}{\\\\" 'max_batch_size:1' } }"""],
    ["", 'input [ { name: "x" dims: [ -1 , 4 ] } ] output [ ] newer_field { count: 1.5e-3 }'],
]


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(tuning, "usable_cores", lambda: 2)


def settings(trial):
    return trial["instances"], trial["threads"], trial["batch_size"]


def test_a_model_with_no_config_gets_the_best_one(amdinfer):
    (MODEL / "1").mkdir(parents=True)
    (MODEL / "1/model.py").write_text(SLEEPER)
    outcome = amdinfer("bench", "--tune", "net", "--p99", "5000ms", "-c", 4, "--seconds", 1.5, "--write")
    assert outcome.status == 0 and "trying instances 2 (1 of 1)" in outcome.err
    assert "trying the present config again" in outcome.err
    assert re.search(r"^ +1 +- +- +4 .* present\n +2 +- +- +4 .* best$", outcome.out, re.MULTILINE)
    assert (MODEL / "config.pbtxt").read_text() == "instance_group { count: 2 }\n"
    assert {file.name for file in MODEL.rglob("*")} == {"1", "model.py", "config.pbtxt"}


def test_each_setting_reaches_the_model_and_a_missed_p99_changes_nothing(amdinfer):
    write_onnx(Path("store"), DOUBLE)
    (MODEL / "2").mkdir(parents=True)  # Only the version that is asked for can load.
    (MODEL / "1").symlink_to("../../store")
    (MODEL / "config.pbtxt").write_text('backend: "amdinfer_onnxruntime" # No newline follows.')
    before = fingerprint_of(MODEL)
    flags = "--p99 1e-6 -c 2 --seconds 0.02 --model-version 1 --write --json"
    outcome = amdinfer("bench", "--tune", MODEL, *flags.split())
    assert outcome.status == 1 and "no config kept the p99 within 1e-06 ms" in outcome.err
    report = json.loads(outcome.out)
    tried = list(map(settings, report["trials"]))
    assert [each[:2] for each in tried[:3]] == [(1, None), (2, 1), (1, 1)]
    assert [each[2] for each in tried[3:]] == [1, 4]
    assert (report["best"], report["written"], fingerprint_of(MODEL)) == (None, None, before)


def test_it_stops_when_the_time_is_up(amdinfer, monkeypatch):
    write_onnx(MODEL / "1", DOUBLE)
    run = tuning.Trials.run

    def run_out(trials, *arguments):
        trial = run(trials, *arguments)
        object.__setattr__(trials._goal, "deadline", 0)
        return trial

    monkeypatch.setattr(tuning.Trials, "run", run_out)
    report = amdinfer("bench", "--tune", "net", "--p99", 5000, "--seconds", 0.02, "--write", "--json").json
    assert report["trials"] == [report["best"]] and "the time ran out" in report["notes"][0]
    assert not (MODEL / "config.pbtxt").exists()


@pytest.mark.parametrize(
    ("words", "config", "said"),
    [
        ("--tune net", "", "such as --p99 50"),
        ("--tune net --p99 0", "", "milliseconds above 0"),
        ("net --write", "", "--write needs --tune"),
        ("--tune net --p99 9 -s localhost:1", "", "--server does not go with --tune"),
        ("--tune net --p99 9 -t wire -t lane", "", "at most one --transport"),
        ("--tune model_repository/net/1/model.onnx --p99 9", "", "is a file; name its model's folder"),
        ("--tune absent --p99 9", "", "there is no model 'absent'"),
        ("--tune net --p99 9", "backend: {", "cannot tune"),
        ("--tune net --p99 9", 'platform: "onnx_onnxv1"', "amdinfer's dialect"),
        ("--tune net --p99 9", "ensemble_scheduling {}", "tune each of its steps"),
        ("--tune net --p99 9", "sequence_batching {}", "keeps state"),
        ("--tune net --p99 9", "response_cache { enable: true }", "would answer every trial"),
    ],
)
def test_a_refusal_names_its_cause(amdinfer, words, config, said):
    write_onnx(MODEL / "1", DOUBLE)
    (MODEL / "config.pbtxt").write_text(config)
    outcome = amdinfer("bench", *words.split())
    assert outcome.status == 2 and said in outcome.err


@pytest.mark.parametrize(
    ("cores", "shares"),
    [(1, [(1, 1)]), (6, [(1, 6), (2, 3), (4, 1), (6, 1), (1, 1)])],
)
def test_the_cores_are_shared_out(cores, shares):
    assert tuning.shares_of(cores, True) == shares


def test_an_edit_changes_its_values_and_nothing_else():
    draw = random.Random(0)
    for _ in range(200):
        parts = [draw.choice(each) for each in draw.sample(SPELLINGS, len(SPELLINGS))]
        text = "".join(
            word + draw.choice([" ", "\n", " # count: 1 } it's\n"]) for word in " ".join(parts).split()
        )
        any_rows = draw.random() < 0.5
        change = Change(5, 6, 7, "threads", any_rows, 9)
        edited, expected = change.applied_to(text), parse_triton(text)
        (expected.instance_group[0] if expected.instance_group else expected.instance_group.add()).count = 5
        expected.parameters["threads"].string_value = "6"
        expected.max_batch_size = ANY_ROWS if any_rows else 7
        if any_rows:
            expected.dynamic_batching.preferred_batch_size[:] = [7]
            expected.dynamic_batching.max_queue_delay_microseconds = 9
        assert parse_triton(edited) == expected, edited
        assert edited.count("it's") == text.count("it's") and ("newer_field" in edited) == ("newer" in text)
        assert change.applied_to(edited) == edited


@pytest.mark.parametrize(
    ("start", "encoding", "newline"),
    [
        ("", "utf-8", "\n"),
        ("\ufeff", "utf-8", "\r\n"),
        ("\ufeff", "utf-16-le", "\r\n"),
        ("", "latin-1", "\r"),
    ],
)
def test_a_written_config_keeps_its_encoding_its_mode_and_its_link(tmp_path, start, encoding, newline):
    def saved(*lines):
        return (start + newline.join(lines)).encode(encoding)

    write_onnx(tmp_path / "net/1", DOUBLE)
    real = tmp_path / "kept elsewhere"
    real.write_bytes(saved("# Café", "max_batch_size: 8  # Why."))
    real.chmod(0o640)
    (tmp_path / "net/config.pbtxt").symlink_to(real)
    ModelFolder("net", tmp_path).write(Change(instances=2, batch_size=4))
    assert real.read_bytes() == saved(
        "# Café", "max_batch_size: 4  # Why.", "instance_group { count: 2 }", ""
    )
    assert real.stat().st_mode & 0o777 == 0o640 and (tmp_path / "net/config.pbtxt").is_symlink()
