"""A config against its worker's declaration. tests/faults/test_loading.py has the same on a real server."""

from pathlib import Path

import pytest

from amdinfer_worker import Tensor, WorkerError
from amdinfer_worker.config import complete
from tests.support.probe_sources.probes import Probe, Rows, Touch


def completed(worker, **fields):
    config = {"name": "model", **fields}
    complete(config, worker, Path())
    return config


def listed(name, dims, data_type="TYPE_FP32"):
    return [{"name": name, "data_type": data_type, "dims": dims}]


@pytest.mark.parametrize(
    ("worker", "fields", "message"),
    [
        (Probe, {"input": listed("z", [-1])}, r"lists 'z' float32 \[-1\], but the model has 'x'"),
        (Probe, {"input": listed("x", [-1], "TYPE_FP64")}, "lists 'x' float64"),
        (Probe, {"input": listed("x", [-1, -1])}, r"lists 'x' float32 \[-1, -1\]"),
        (Rows, {"input": listed("x", [-1, 3]), "max_batch_size": 4}, r"lists 'x' float32 \[-1, -1, 3\]"),
        (
            Touch,
            {"output": listed("y", [2])},
            r"lists 'y' float32 \[2\], but the model has 'y' float32 \[1\]",
        ),
        (Touch, {"max_batch_size": 4}, "'y' .* has no batch axis"),
        (Probe, {"model_transaction_policy": {"decoupled": True}}, "remove `decoupled`"),
    ],
)
def test_a_config_that_disagrees_with_its_worker_is_refused(worker, fields, message):
    with pytest.raises(WorkerError, match=message):
        completed(worker, **fields)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a", "b", "a"], "declares 'a' twice"),
        (["__amdinfer_descriptor"], "'__amdinfer_descriptor' is reserved"),
        (list(map(str, range(129))), "declares 129 inputs or outputs; the limit is 128$"),
    ],
)
def test_a_declaration_with_repeated_reserved_or_too_many_names_is_refused(names, message):
    worker = type("Odd", (Probe,), {"inputs": [Tensor(name, "int8", [1]) for name in names]})
    with pytest.raises(WorkerError, match=message):
        completed(worker)


def test_a_config_may_be_stricter_and_completing_it_twice_changes_nothing():
    config = completed(Probe, input=listed("x", [3]))
    assert config["input"][0]["dims"] == [3]
    assert completed(Probe, **config) == config


@pytest.mark.parametrize("worker", [Probe, Rows])
def test_no_queue_policy_is_added_as_any_makes_triton_stall(worker):
    assert "default_queue_policy" not in completed(worker).get("dynamic_batching", {})
