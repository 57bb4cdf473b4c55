"""A worker dies with callers waiting. No other model notices."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from amdinfer_client import HttpClient, TimeoutError
from amdinfer_client._limits import Deadline
from tests.support.callers import outcome_of
from tests.support.faulty import add_faulty, call, kill
from tests.support.observe import metric
from tests.support.plain_models import tensors
from tests.support.triton import RunningServer, wait_until

CALLERS = 12
PLAIN = """
import os
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("pid", np.array([os.getpid()]))])]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("queues")
    config = tensors("input", ("seconds", "FP64", [1])) + tensors("output", ("pid", "INT64", [1]))
    add_faulty(root, "crowded")
    add_faulty(root, "other")
    add_faulty(root, "sequences", "sequence_batching { max_sequence_idle_microseconds: 600000000 }")
    (add_faulty(root, "polled", config) / "model.py").write_text(PLAIN)
    with RunningServer(root, "--gateway=false") as running:
        yield running


def test_a_dead_workers_queue_fails_and_triton_keeps_running(server):
    with (
        HttpClient(server.http, transport="wire", timeout=90) as client,
        ThreadPoolExecutor(CALLERS) as threads,
    ):
        triton, other, victim = server.triton_pid, call(client, "other"), call(client, "crowded")
        queued = [threads.submit(outcome_of, call, client, "crowded", 600) for _ in range(CALLERS)]
        wait_until(
            lambda: metric(server, "nv_inference_pending_request_count", model="crowded") == CALLERS - 1
        )
        kill(victim)
        while wait(queued, timeout=0.05).not_done:
            assert call(client, "other") == other
        assert all("is not healthy" in str(request.result()) for request in queued)
        wait_until(lambda: metric(server, "amdinfer_worker_restarts_total", model="crowded") == 1)
        assert call(client, "crowded") != victim
        assert server.triton_pid == triton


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
