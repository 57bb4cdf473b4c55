"""An output that a worker forgets to write carries nothing from an earlier request."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amdinfer_worker import Inputs, Settings, Tensor, Worker, WorkerError
from amdinfer_worker.running.engine import Engine
from amdinfer_worker.running.jobs import Tally, job_for
from amdinfer_worker.running.pulse import Pulse
from amdinfer_worker.running.turns import Turns
from amdinfer_worker.running.unwritten import CHECK_VARIABLE, Stamps, run_checked
from shm.tensors.contract import Contract

TYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]


class Forgetful(Worker):
    """Copies the rows that begin with a positive number."""

    inputs = outputs = (Tensor("x", "float32", [-1, "width"]),)
    max_batch_size = 4

    def run(self, inputs, out):
        x = inputs["x"]
        if (x == -1).any() or (len(x) > 1 and (x == -2).any()):
            raise KeyError("a bug")
        out["x"][x[:, 0] > 0] = x[x[:, 0] > 0]
        return out


class Served:
    def __init__(self, **parameters):
        self.logged, self.warned, self.tally = [], [], Tally()
        contract = Contract(Forgetful.inputs, Forgetful.outputs, Forgetful.max_batch_size)
        turns, settings = Turns(Pulse("local")), Settings(parameters=parameters)
        self.engine = Engine(Forgetful(), contract, turns, self.logged.append, self.warned.append, settings)

    def run(self, *values):
        jobs = [
            job_for(Inputs(x=np.full((1, 20), value, np.float32)), self.engine.contract, self.tally)
            for value in values
        ]
        for job, value in zip(jobs, values, strict=True):
            job.request_id = f"id{value}"
        self.engine.run(jobs)
        return jobs


@pytest.mark.parametrize("requests", [1, 3])
def test_the_workers_own_memory_shows_nothing_of_another_caller(requests):
    served = Served()
    served.run(*[7] * requests)
    assert not any(job.outputs["x"].any() for job in served.run(*[0] * requests))


@pytest.mark.parametrize("switch", ["parameter", "variable"])
def test_checking_fails_only_the_request_with_the_gap(switch, monkeypatch):
    if switch == "variable":
        monkeypatch.setenv(CHECK_VARIABLE, "1")
    served = Served(**({"check_outputs": "true"} if switch == "parameter" else {}))
    jobs = served.run(3, 0, 5)
    assert [job.failure or job.outputs["x"].mean() for job in jobs[::2]] == [3, 5]
    assert jobs[1].failure == (
        "failed",
        "the worker did not write 20 of the 20 elements of out['x'], the first at [0, 0]",
    )
    assert [record.split(":")[0] for record in served.logged] == ["request 'id0' failed"]


@given(st.sampled_from(TYPES), st.binary(min_size=64, max_size=64), st.none() | st.integers(0, 7))
def test_checking_finds_any_one_element_and_blames_no_true_value(dtype, data, skipped):
    fillers = b"\xa5\xff\xff\xff\xff\xff\xff\xff\xda\xff\xff\xff"
    values = np.frombuffer((fillers + data)[:64], dtype)[:8]

    def call(plan, inputs, room):
        written = np.arange(8) != skipped
        room["y"][written] = values[written]
        return dict(room)

    room = {"y": np.empty(8, dtype)}
    if skipped is None:
        assert run_checked(call, None, Inputs(), room)["y"].tobytes() == values.tobytes()
    else:
        with pytest.raises(
            WorkerError, match=rf"1 of the 8 elements of out\['y'\], the first at \[{skipped}\]"
        ):
            run_checked(call, None, Inputs(), room)


def run_in_used_memory(stamps, call, dtype, size):
    plan = Contract([], [Tensor("y", dtype, [size])]).plan([])
    return stamps.run(call, plan, Inputs(), {"y": np.full(size + 1, 7, dtype)[:size]})


@given(st.sampled_from(TYPES[1:]), st.integers(16_385, 100_000), st.floats(0, 0.9))
def test_a_gap_in_the_callers_memory_is_noticed_and_cleared_from_then_on(dtype, size, start):
    warned, gap = [], slice(int(start * size), int(start * size) + size // 20)
    stamps, expected = Stamps(warned.append), np.ones(size, dtype)
    expected[gap] = 0

    def call(plan, inputs, room):
        room["y"][expected == 1] = 1
        return {"y": room["y"][:]}

    for _ in range(2):
        assert np.array_equal(run_in_used_memory(stamps, call, dtype, size)["y"], expected)
    assert len(warned) == 1 and "out['y'] unwritten" in warned[0]


@pytest.mark.parametrize("dtype", TYPES[-3:])
def test_adding_to_an_output_adds_to_nothing_of_an_earlier_request(dtype):
    def call(plan, inputs, room):
        room["y"] += 1
        return dict(room)

    assert run_in_used_memory(Stamps([].append), call, dtype, 20_000)["y"].max() == 1


@pytest.mark.parametrize("fills", [True, False])
def test_a_worker_that_fills_its_output_or_returns_another_runs_once(fills):
    calls, warned = [], []

    def call(plan, inputs, room):
        calls.append(output := room["y"] if fills else np.empty(20_000, np.float32))
        output[:] = np.nan
        return {"y": output}

    run_in_used_memory(Stamps(warned.append), call, "float32", 20_000)
    assert (len(calls), warned) == (1, [])


def test_a_fault_in_a_merged_batch_is_logged_once_for_its_own_request():
    served = Served()
    assert [bool(job.failure) for job in served.run(1, -1, 2)] == [False, True, False]
    (record,) = served.logged
    assert record.startswith("request 'id-1' failed: the worker raised KeyError: 'a bug'")
    assert (record.count("Traceback"), served.warned) == (1, [])
    assert (served.tally.requests, served.tally.failures, sum(served.tally.latencies)) == (3, 1, 3)


def test_a_fault_that_only_a_merged_batch_has_is_logged_with_all_its_ids():
    served = Served()
    assert not any(job.failure for job in served.run(1, -2))
    (record,) = served.logged
    assert record.startswith("a merged batch of 2 requests ('id1', 'id-2') failed, though none does alone")
    assert 'raise KeyError("a bug")' in record


@pytest.mark.parametrize("values", [(-1,), (1, -1), (1, -2)])
def test_a_failure_keeps_no_job_and_so_no_callers_memory(values):
    gc.disable()
    try:
        assert not any(job() for job in list(map(weakref.ref, Served().run(*values))))
    finally:
        gc.enable()
