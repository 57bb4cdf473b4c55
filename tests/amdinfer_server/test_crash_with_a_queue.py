"""A worker dies with callers waiting. Its successor serves them, and no other model notices."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from amdinfer_client import ConnectionError, HttpClient, TimeoutError
from amdinfer_client._limits import Deadline
from tests.support.callers import outcome_of
from tests.support.faulty import add_faulty, call, is_gone, kill
from tests.support.observe import dead_pools, metric
from tests.support.plain_models import tensors
from tests.support.triton import RunningServer, wait_until

CALLERS = 40
# These write nothing to their folders, which Triton would take for an edit.
OURS = """
import os, time
import numpy as np
from amdinfer_worker import Tensor, Worker, triton_model

class Gated(Worker):
    inputs, outputs = [Tensor("seconds", np.float64, [1])], [Tensor("pid", np.int64, [1])]

    def __init__(self, settings):
        super().__init__(settings)
        if os.path.exists(f"{os.environ['SIGNS']}/slow"):
            time.sleep(2.5)

    def run(self, inputs, out):
        if seconds := inputs["seconds"].item():
            open(f"{os.environ['SIGNS']}/busy-{os.getpid()}", "x").close()
            time.sleep(seconds)
        return {"pid": np.array([os.getpid()])}

    def close(self):
        open(f"{os.environ['SIGNS']}/closed-{os.getpid()}", "x").close()

TritonPythonModel = triton_model(Gated)
"""
PLAIN = """
import os, time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        if seconds := requests[0].inputs()[0].as_numpy().item():
            open(f"{os.environ['SIGNS']}/busy-{os.getpid()}", "x").close()
            time.sleep(seconds)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("pid", np.array([os.getpid()]))])]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root, signs = tmp_path_factory.mktemp("queues"), tmp_path_factory.mktemp("signs")
    (add_faulty(root, "ours") / "model.py").write_text(OURS)
    config = tensors("input", ("seconds", "FP64", [1])) + tensors("output", ("pid", "INT64", [1]))
    (add_faulty(root, "plain", config) / "model.py").write_text(PLAIN)
    add_faulty(root, "other")
    add_faulty(root, "sequences", "sequence_batching { max_sequence_idle_microseconds: 600000000 }")
    (add_faulty(root, "polled", config) / "model.py").write_text(PLAIN)
    with RunningServer(root, env={"SIGNS": signs, "PYTHONDONTWRITEBYTECODE": ""}) as running:
        running.signs = signs
        yield running


def crash_with_a_queue(server, client, model):
    """Returns the process that served the queue."""
    victim = call(client, model)
    restarts = metric(server, "amdinfer_worker_restarts_total", model=model)
    with ThreadPoolExecutor(CALLERS + 1) as threads:
        running = threads.submit(outcome_of, call, client, model, 600)
        wait_until((server.signs / f"busy-{victim}").exists)
        queued = [threads.submit(outcome_of, call, client, model) for _ in range(CALLERS)]
        wait_until(lambda: metric(server, "nv_inference_pending_request_count", model=model) == CALLERS)
        kill(victim)
        while wait(queued, timeout=0.05).not_done:
            assert call(client, "other")
    assert isinstance(running.result(), ConnectionError)
    outcomes = [request.result() for request in queued]
    (heir,) = {outcome for outcome in outcomes if not isinstance(outcome, ConnectionError)}
    # Until its successor is up, a dead plain model takes a request each second.
    assert heir != victim and outcomes.count(heir) >= (CALLERS - 1 if model == "ours" else CALLERS / 2)
    wait_until(lambda: metric(server, "amdinfer_worker_restarts_total", model=model) == restarts + 1)
    return heir


@pytest.mark.parametrize("model", ["ours", "plain"])
def test_the_queue_is_served_and_triton_keeps_running(server, model):
    triton = server.triton_pid
    with HttpClient(server.http, transport="wire", timeout=60) as client:
        other = call(client, "other")
        heir = crash_with_a_queue(server, client, model)
        assert server.worker_pids(model) == [heir]
        assert (server.triton_pid, call(client, "other")) == (triton, other)
    assert dead_pools(triton) == []


def test_a_plain_model_comes_back_although_its_readiness_is_polled(server):
    """From 2.64 that query makes Triton reap the dead process."""
    with HttpClient(server.http, transport="wire", timeout=60) as client:
        victim = call(client, "polled")
        kill(victim)
        wait_until(lambda: client.modelReady("polled") and set(server.worker_pids("polled")) - {victim}, 60)
        assert call(client, "polled") != victim


def test_a_sequence_can_start_again_under_its_old_id(server):
    with HttpClient(server.http, transport="wire", timeout=60) as client:
        victim = call(client, "sequences", sequence_id=7, sequence_start=True)
        kill(victim)
        wait_until(lambda: metric(server, "amdinfer_worker_restarts_total", model="sequences") == 1, 60)
        assert call(client, "sequences", sequence_id=7, sequence_start=True, sequence_end=True) != victim


def test_a_region_that_triton_still_uses_is_not_taken_for_unregistered(server):
    with HttpClient(server.http, transport="triton-shm") as client:
        pid, registry = call(client, "other"), client._router._triton_shm._registry
        with pytest.raises(TimeoutError):
            call(client, "other", 2, timeout=0.5)
        (name,) = registry.names
        registry.close(Deadline(10))
        assert list(registry.names) == [name]
        assert call(client, "other", transport="wire") == pid
        wait_until(lambda: registry.close(Deadline(10)) or not registry.names)


def test_a_slow_successor_loses_no_more_and_is_closed_at_an_unload(server):
    with HttpClient(server.http, transport="wire", timeout=60) as client:
        (server.signs / "slow").touch()
        heir = crash_with_a_queue(server, client, "ours")
        (server.signs / "slow").unlink()
        client.modelUnload("ours")
        wait_until(lambda: is_gone(heir))
        assert (server.signs / f"closed-{heir}").exists()
        client.modelLoad("ours")
        assert call(client, "ours") != heir
