"""A model whose every answer says which files gave it."""

import textwrap

import numpy as np

SOURCE = """
import os
from pathlib import Path

import numpy as np

from amdinfer_worker import BadInput, Tensor, Worker, triton_model


class Adder(Worker):
    inputs = (Tensor("x", np.int64, [-1]),)
    outputs = (Tensor("y", np.int64, [-1]),)

    def __init__(self, settings):
        super().__init__(settings)
        self.amount = {amount} + settings.integer("extra", 0)
{setup}

    def run(self, inputs, out):
        if inputs["x"][0] == self.settings.integer("refuses", -1):
            raise BadInput("not that one")
        return {{"y": inputs["x"] + self.amount}}


TritonPythonModel = triton_model(Adder)
"""
CONFIG = """backend: "python"
input { name: "x" data_type: TYPE_INT64 dims: -1 }
output { name: "y" data_type: TYPE_INT64 dims: -1 }
"""
BROKEN = "raise KeyError(__file__)"
ZERO = {"x": np.zeros(1, np.int64)}


def write_adder(repository, name, version, amount=None, setup="", config=None):
    """It adds `amount`, or else its version. An existing config is kept unless `config` adds to it."""
    folder = repository / name / str(version)
    folder.mkdir(parents=True, exist_ok=True)
    source = SOURCE.format(
        amount=version if amount is None else amount, setup=textwrap.indent(setup, " " * 8)
    )
    (folder / "model.py").write_text(source)
    if config is not None or not (folder.parent / "config.pbtxt").exists():
        (folder.parent / "config.pbtxt").write_text(CONFIG + (config or ""))
    return folder


def write_ensemble(repository, name, step, version=-1, config=""):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(
        CONFIG.replace('backend: "python"', 'platform: "ensemble"')
        + f"""{config} ensemble_scheduling {{ step {{ model_name: "{step}" model_version: {version}
            input_map {{ key: "x" value: "x" }} output_map {{ key: "y" value: "y" }} }} }}"""
    )


def amount_of(client, model, transport=None, version=""):
    return client.infer(model, ZERO, transport, version=version)["y"].item()
