"""A config in any dialect, and the supervisor's control messages."""

import contextlib
import json
import tempfile
from pathlib import Path

from amdinfer_server.errors import InvalidRequest
from amdinfer_server.repository.recipes import folder_recipe
from amdinfer_server.supervisor.service import Desk

scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name, "mnist")
(folder / "1").mkdir(parents=True)
AMDINFER = """name: "mnist" platform: "tensorflow_graphdef" # a comment
inputs [{name: "in" datatype: "FP32" shape: [28, 28, 1]}] outputs [{name: "out" shape: [10]}]
parameters [{key: "share" value: {bool_param: true}}, {key: "rate" value: {double_param: 0.5}}]"""
TRITON = """backend: "python" max_batch_size: 4 default_model_filename: "a/b.py" later_field { x: 1 }
input [{name: "x" data_type: TYPE_FP32 dims: [-1]}] instance_group [{name: "g" count: 2 kind: KIND_CPU}]"""
TOML = """[[models]]
name = "a"
platform = "tensorflow_graphdef"
id = "a.pb"
outputs = [{name = "y", shape = [10], id = "t"}]
[[models]]
name = "b"
platform = "amdinfer_cpp"
id = "echo.so"
inputs = [{name = "x", datatype = "FP32", id = "t"}]"""
SEEDS = [
    TOML.encode(),
    *(AMDINFER.encode(), AMDINFER.replace("\n", "\r\n").encode("utf-16"), TRITON.encode("utf-8-sig")),
    b'{"operation": "load", "arguments": {"name": "m", "parameters": {"a": 1}}, "ticket": "t"}',
]


def load(name: str, parameters: dict) -> str:
    return name


desk = Desk({"load": load}, patience=60)


def check(data):
    if data.startswith(b"{"):
        assert json.loads(desk.answer(data)).keys() in ({"result"}, {"error"})
        return
    for file in (folder / "config.pbtxt", folder / "config.toml"):
        file.write_bytes(data)
        with contextlib.suppress(InvalidRequest):
            folder_recipe(folder, {}).config_text("other", 2)
        file.unlink()
