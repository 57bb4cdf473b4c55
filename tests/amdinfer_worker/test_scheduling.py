"""Ragged batches, state and unread parameters with no Triton. test_on_triton.py has them on a real one."""

import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amdinfer_worker import BadInput, Declaration, Inputs, SequenceStep, Tensor, Worker, WorkerError
from amdinfer_worker.config import complete, settings_from
from amdinfer_worker.loading.unread import unread_parameters
from amdinfer_worker.running.engine import Engine
from amdinfer_worker.running.jobs import Tally, job_for
from amdinfer_worker.running.pulse import Pulse
from amdinfer_worker.running.turns import Turns
from amdinfer_worker.scheduling import states
from amdinfer_worker.scheduling.arrangement import arrange
from tests.support.probe_sources.probes import Count, Rows


class Local:
    """An instance of a worker that takes its tensors from the config, and runs `function`."""

    def __init__(self, function, **config):
        worker = type("Listed", (Worker,), {"run": lambda self, inputs, out: function(inputs)})
        settings = settings_from({"name": "model", **config}, Path("model/1"))
        arranged, self.logged = arrange(worker, settings), []
        turns, merger = Turns(Pulse("local")), arranged.merger
        self.engine = Engine(worker(), arranged.contract, turns, self.logged.append, [].append, merger=merger)
        listed = [tensor.name for tensor in settings.outputs]
        self.sequences = states.Sequences(arranged.sequencing, arranged.contract, listed, Path())

    def run(self, arrays, steps=()):
        jobs = []
        for index, x in enumerate(arrays):
            inputs = Inputs(x=x)
            if steps:
                self.sequences.begin(SequenceStep(*steps[index])).add_to(inputs)
            jobs.append(job_for(inputs, self.engine.contract, Tally()))
        for group in self.engine.groups(jobs):
            self.engine.run(group)
        for job in jobs if steps else ():
            self.sequences.finish(job)
        return [job.failure or job.outputs["y"].tolist() for job in jobs]


def entry(name, *dims, **fields):
    return {"name": name, "data_type": "TYPE_FP32", "dims": list(dims), **fields}


def batch_input(kind, data_type="TYPE_INT32"):
    return {"kind": f"BATCH_{kind}", "target_name": [kind], "data_type": data_type, "source_input": ["x"]}


RAGGED = {
    "max_batch_size": 16,
    "input": [entry("x", -1, -1, allow_ragged_batch=True)],
    "output": [entry("y", -1, -1)],
    "batch_output": [{"target_name": ["y"], "source_input": ["x"]}],
}


@pytest.mark.parametrize("data_type", ["TYPE_INT32", "TYPE_FP32"])
def test_each_kind_of_batch_input_holds_what_tritons_backends_give(data_type):
    expected = {
        "ELEMENT_COUNT": [6, 8, 0],
        "ACCUMULATED_ELEMENT_COUNT": [6, 14, 14],
        "ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": [0, 6, 14, 14],
        "MAX_ELEMENT_COUNT_AS_SHAPE": [0] * 8,
        "ITEM_SHAPE": [[2, 3], [4, 1], [4, 1], [0, 5]],
        "ITEM_SHAPE_FLATTEN": [2, 3, 4, 1, 4, 1, 0, 5],
    }
    seen = {}
    local = Local(
        lambda inputs: seen.update(inputs) or {"y": inputs["x"]},
        **RAGGED,
        batch_input=[batch_input(kind, data_type) for kind in expected],
    )
    local.run([np.ones(shape, np.float32) for shape in [(1, 2, 3), (2, 4, 1), (1, 0, 5)]])
    assert seen.pop("x").shape == (14,)
    assert {name: array.tolist() for name, array in seen.items()} == expected
    assert {array.dtype.name for array in seen.values()} == {"int32" if "INT" in data_type else "float32"}


@given(st.lists(st.tuples(*[st.integers(0, 5)] * 3), min_size=1, max_size=8))
def test_each_request_gets_back_its_own_part_of_a_batch_output(shapes):
    arrays = [
        np.arange(math.prod(shape), dtype="f4").reshape(shape) + 1000 * n for n, shape in enumerate(shapes)
    ]
    assert Local(lambda inputs: {"y": -inputs["x"]}, **RAGGED).run(arrays) == [(-x).tolist() for x in arrays]


def test_a_batch_output_of_the_wrong_size_is_the_workers_fault():
    local = Local(lambda inputs: {"y": inputs["x"][1:]}, **RAGGED)
    message = "the worker's output 'y' has 5 elements; the batch needs 6"
    assert local.run([np.ones((1, 2, 3), np.float32)]) == [("failed", message)]
    assert len(local.logged) == 1


def test_a_count_that_its_type_cannot_hold_is_refused():
    local = Local(dict, **RAGGED, batch_input=[batch_input("ITEM_SHAPE", "TYPE_FP32")])
    ((status, message),) = local.run([np.ones((1, 2**24 + 1, 0), np.float32)])
    assert status == "rejected" and "cannot hold 16,777,217" in message


def state(**fields):
    return [{"input_name": "total", "output_name": "next", "data_type": "TYPE_FP32", "dims": [1], **fields}]


SUMMING = {"max_batch_size": 2, "input": [entry("x", 1)], "output": [entry("y", 1)]}


def add_up(inputs):
    if (inputs["x"] < 0).any():
        raise KeyError("a bug")
    return dict.fromkeys(("y", "next"), inputs["x"] + inputs["total"])


def rows(*values):
    return [np.float32([[value]]) for value in values]


def test_a_failed_request_leaves_its_state_and_its_neighbours_alone():
    local = Local(add_up, **SUMMING, sequence_batching={"state": state()})
    local.run(rows(1, 2), [(1, True, False), ("1", True, False)])
    going_on = [(1, False, False), ("1", False, False)]
    failed, answer = local.run(rows(-5, 10), going_on)
    assert (failed[0], answer) == ("failed", [[12]])
    assert local.run(rows(3, 3), going_on) == [[[4]], [[15]]]


def test_the_state_of_ended_and_abandoned_sequences_is_dropped(monkeypatch):
    local = Local(add_up, **SUMMING, sequence_batching={"state": state()})
    for sequence, second in [(1, 0), (2, 0), (3, 0), (4, 5)]:
        monkeypatch.setattr(states, "monotonic", lambda second=second: second)
        local.run(rows(sequence), [(sequence, True, False)])
    assert local.run(rows(1, 1), [(3, False, True), (4, False, False)]) == [[[4]], [[5]]]
    for sequence in (1, 2, 3):
        with pytest.raises(WorkerError, match=f"state of the sequence {sequence} is lost"):
            local.run(rows(1), [(sequence, False, False)])


@pytest.mark.parametrize(("error", "calls", "failures"), [(KeyError, 1, 2), (BadInput, 3, 1)])
def test_a_worker_with_state_of_its_own_runs_a_batch_again_only_after_a_refusal(error, calls, failures):
    seen = []

    def run(inputs):
        seen.append([step.id for step in inputs.sequences])
        if (inputs["x"] < 0).any():
            raise error("no")
        return {"y": inputs["x"]}

    answers = Local(run, **SUMMING, sequence_batching={}).run(
        rows(1, -1), [(7, True, False), (8, True, False)]
    )
    assert seen == [[7, 8], [7], [8]][:calls]
    assert sum(type(answer) is tuple for answer in answers) == failures


class Lengths(Rows):
    inputs = (Tensor("x", "float32", ["n"]), Tensor("ELEMENT_COUNT", "int32", [-1]))
    outputs = (Tensor("y", "float32", ["n"]),)


class CountedStream(Count):
    inputs = (*Count.inputs, Lengths.inputs[1])


COUNTED = {**RAGGED, "batch_input": [batch_input("ELEMENT_COUNT")]}


@pytest.mark.parametrize(
    ("worker", "config", "message"),
    [
        (Rows, {"sequence_batching": {"iterative_sequence": True}}, "remove iterative_sequence"),
        (
            Rows,
            {"sequence_batching": {"state": state(use_growable_memory=True)}},
            "remove use_growable_memory",
        ),
        (Rows, {"sequence_batching": {"state": state()}}, r"lists 'total' float32 \[-1, 1\], but the model"),
        (Count, {"sequence_batching": {"state": state()}}, "streaming worker cannot have .*`state`"),
        (CountedStream, {"batch_input": COUNTED["batch_input"]}, "remove the batch_input 'ELEMENT_COUNT'"),
        (Rows, {"input": [entry("x", 1, is_shape_tensor=True)]}, "'input.is_shape_tensor' is for TensorRT"),
        (Rows, {"instance_group": [{"profile": ["0"]}]}, "'instance_group.profile' is for TensorRT"),
        (Lengths, RAGGED, "takes 'ELEMENT_COUNT' .* list it in the config"),
        (Lengths, {**COUNTED, "output": [entry("y", -1, -1, -1)]}, "batch_output 'y' .* too few"),
        (Lengths, {**COUNTED, "batch_input": [batch_input("ELEMENT_COUNT", "TYPE_FP32")]}, "' float32"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(worker, config, message):
    with pytest.raises(WorkerError, match=message):
        complete({"name": "model", **config}, worker, Path())


def test_a_worker_that_takes_a_ragged_input_in_rows_keeps_getting_it_so():
    config = {"name": "model", "max_batch_size": 8, "input": [entry("x", -1, allow_ragged_batch=True)]}
    for extra in ([], COUNTED["batch_input"]):
        arranged = arrange(Rows, settings_from({**config, "batch_input": extra}, Path()))
        assert arranged.merger.contract.inputs == Rows.inputs
        assert ["'ELEMENT_COUNT'" in warning for warning in arranged.warnings] == [True] * len(extra)


class Tuned(Rows):
    """Reads parameters at each of the times that a worker can."""

    @classmethod
    def declare(cls, settings):
        rows = settings.max_batch_size or settings.integer("rows", 4)
        return Declaration(cls.inputs, cls.outputs, rows)

    def __init__(self, settings):
        self.gain = settings.parameters.get("gain")
        self.is_loud = "loud" in settings.parameters

    def run(self, inputs, out):
        return [self.settings.text("offset") for _ in inputs]


@pytest.mark.parametrize(
    ("parameters", "fields", "warnings"),
    [
        ({"gain": 1, "loud": 1, "offset": 1, "rows": 2, "class_names.2": 1, "device": "cpu"}, {}, []),
        ({"Gain": 1, "ofset": 1}, {}, ["'Gain'; did you mean 'gain'?", "'ofset'; did you mean 'offset'?"]),
        ({"rows": 2}, {"max_batch_size": 8}, ["'rows'; remove it"]),
        ({"device": "cuda"}, {}, ["'device'; remove it"]),
    ],
)
def test_only_a_parameter_that_has_no_effect_is_warned_of(parameters, fields, warnings):
    given = {key: {"string_value": str(value)} for key, value in parameters.items()}
    config = {"name": "model", "parameters": given, **fields}
    complete(config, Tuned, Path())
    arranged = arrange(Tuned, settings_from(config, Path()))
    Tuned(arranged.settings)
    found = unread_parameters(Tuned, arranged.settings, arranged.declaration)
    assert [warning.removeprefix("nothing reads the parameter ") for warning in found] == warnings
