import os
import subprocess
import sys
from pathlib import Path

import pytest

from amdinfer_server.adding.existing import Existing
from amdinfer_server.inputs.hints import CLASS_NAMES, PIXELS, hint
from tests.support.framework_models import save_script
from tests.support.onnx_models import DOUBLE, write_onnx
from tests.support.triton import CHECKOUT

NET = Path("model_repository/net")
CONFIG = NET / "config.pbtxt"
NEGATE = "(float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }"
NARROW = "(float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }"
WORKER = (CHECKOUT / "examples/custom_worker/repository/standardize/1/model.py").read_text()


def contents():
    return {str(path): path.is_file() and path.read_bytes() for path in Path("model_repository").rglob("*")}


def onnx(graph=DOUBLE):
    return write_onnx(Path(), graph, "net.onnx")


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def test_the_next_version_leaves_the_old_ones_and_the_config_alone(amdinfer):
    assert amdinfer("add", onnx(), "-p", "threads=1", "--json").json["version"] == 1
    CONFIG.write_text(f"# mine\n{CONFIG.read_text()}")
    (NET / "1").rename(NET / "9")
    before = contents()
    added = amdinfer("add", onnx(NEGATE), "-p", "threads=1")
    assert added.out.startswith(f"added net version 10 in {NET}\n")
    new = {str(NET / "10"): False, str(NET / "10/model.onnx"): Path("net.onnx").read_bytes()}
    assert contents() == before | new


def test_each_version_has_its_own_labels_and_pixels(amdinfer):
    def notes():
        config = Existing(NET).config
        return [
            (hint(config, CLASS_NAMES, v).split(), hint(config, PIXELS, v)) for v in Existing(NET).versions
        ]

    amdinfer("add", onnx(), "--labels", write("a.txt", "a\nb\nc\nd"), "--pixels", "unit")
    amdinfer("add", onnx(), "--labels", write("b.txt", 'é\n"\n\\\n#'))
    amdinfer("add", onnx(), "--pixels", "raw")
    assert "do not fit this one" in amdinfer("add", onnx(NARROW)).err
    second = [*'é"\\#']
    assert notes() == [([*"abcd"], "unit"), (second, "unit"), (second, "raw"), ([], "raw")]
    (NET / "4").rename("withdrawn")
    amdinfer("add", onnx())
    assert notes()[3] == (second, "raw")


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        ("", ["-p", "threads=2"], "-p threads differs from"),
        ("max_batch_size: 4", ["--batch-size=8"], "--batch-size differs from"),
        ('backend: "python"', [], "this is an ONNX model, but"),
        ('input { name: "x" data_type: TYPE_FP32 dims: [-1, 2] }', [], "the config lists the input 'x'"),
        ('parameters { key: "model" value { string_value: "/a.onnx" } }', [], "for every version"),
        ('platform: "onnx_onnxv1"', [], "amdinfer's dialect"),
        ("max_batch_size: [", [], "config.pbtxt"),
    ],
)
def test_what_the_shared_config_rules_out_is_refused(amdinfer, config, words, message):
    write_onnx(NET / "1", NARROW)
    CONFIG.write_text(config)
    before = contents()
    refused = amdinfer("add", onnx(), *words)
    assert refused.status == 2 and message in refused.err
    assert contents() == before


def test_a_model_that_was_laid_out_by_hand_gets_a_version_too(amdinfer):
    write_onnx(NET / "1", DOUBLE)
    assert amdinfer("add", onnx()).status == 0 and sorted(os.listdir(NET)) == ["1", "2"]
    pinned = 'default_model_filename: "graph.onnx" version_policy { specific { versions: 1 } } # no newline'
    CONFIG.write_text(f'platform: "onnxruntime_onnx" {pinned}', encoding="utf-16")
    assert "amdinfer load net --version 3" in amdinfer("add", onnx(), "--pixels=unit").out
    assert os.listdir(NET / "3") == ["graph.onnx"]
    assert pinned in CONFIG.read_text() and hint(Existing(NET).config, PIXELS, 3) == "unit"


def test_adds_at_the_same_time_get_different_numbers(amdinfer):
    command = [sys.executable, "-m", "amdinfer_server.cli", "add", onnx()]
    assert [adder.wait() for adder in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    assert sorted(os.listdir(NET)) == ["1", "2", "config.pbtxt"]


def test_a_torchscript_version_is_held_to_the_configs_tensors(amdinfer):
    import torch

    def add(module, *words):
        return amdinfer("add", save_script(module, Path("net.pt")), *words)

    assert add(torch.nn.Linear(3, 2), "--input=N,3").status == 0
    assert add(torch.nn.Linear(3, 2)).status == 0
    assert add(torch.nn.Linear(3, 2), "--input=N,3").status == 0
    assert "--input differs" in add(torch.nn.Linear(4, 2), "--input=N,4").err
    assert "cannot be multiplied" in add(torch.nn.Linear(4, 2)).err
    assert "expected float32 [-1, 2]" in add(torch.nn.Linear(3, 5)).err
    assert Existing(NET).versions == (1, 2, 3)


def test_a_workers_file_and_then_its_folder(amdinfer):
    added = amdinfer("add", write("net.py", f"print('loading')\n{WORKER}"), "-p", "decimals=2", "--json").json
    assert (added["backend"], added["max_batch_size"], added["inputs"][0]["name"]) == (
        "python",
        1024,
        "values",
    )
    write("work/net/main.py", f"import parts.words\n{WORKER}")
    for name in ("parts/words.py", "data/table.bin", ".env", "__pycache__/a.pyc", "env/pyvenv.cfg"):
        write(f"work/net/{name}", "")
    Path("work/net/data/loop").symlink_to("..")
    assert amdinfer("add", "work/net/", "--json").json["version"] == 2
    copied = sorted(str(file.relative_to(NET / "2")) for file in (NET / "2").rglob("*") if file.is_file())
    assert copied == ["data/table.bin", "main.py", "model.py", "parts/words.py"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (WORKER.replace("TritonPythonModel =", "_ ="), "triton_model(Standardize)"),
        (WORKER.replace("super().__init__(settings)", "{}['vocab']"), 'File "model.py", line 17'),
        (f"import beside\n{WORKER}", "add the folder that holds both"),
        ("import os; os._exit(7)", "status 7"),
        ("import triton_python_backend_utils", "needs a config.pbtxt"),
    ],
    ids=range(5),
)
def test_a_worker_that_would_not_load_is_refused(amdinfer, source, message):
    write("beside.py", "")
    refused = amdinfer("add", write("net.py", source))
    assert refused.status == 2 and message in refused.err
    assert contents() == {}
