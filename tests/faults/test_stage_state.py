"""A stage's keys as sequences, and a stage whose worker, model or server goes away."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import amdinfer_client as amd
from amdinfer_client import InferenceStage, Item
from tests.support.interrupts import interrupt_everywhere
from tests.support.probe_models import add_worker
from tests.support.triton import RunningServer, wait_until

HISTORY = """
import os
import numpy as np
from amdinfer_worker import Tensor, Worker, triton_model

class History(Worker):
    inputs = (Tensor("x", "int64", [-1, 1]),)
    outputs = (Tensor("seen", "int64", [-1, -1]), Tensor("facts", "int64", [-1, 3]))
    max_batch_size = 1
    seen = {}

    def run(self, inputs, out):
        (step,), value = inputs.sequences, inputs["x"].item()
        if value == -9:
            os._exit(1)
        self.seen[step.id] = [*([] if step.start else self.seen.get(step.id, [])), value]
        facts = [os.getpid(), step.start, step.end]
        return {"seen": np.array([self.seen[step.id]]), "facts": np.array([facts])}

TritonPythonModel = triton_model(History)
"""
PLAIN = """
import os
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    totals = {}

    def execute(self, requests):
        (request,) = requests
        value = pb_utils.get_input_tensor_by_name(request, "x").as_numpy().item()
        key = request.correlation_id()
        if value == -9:
            os._exit(1)
        starts = request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
        self.totals[key] = value + (0 if starts else self.totals.get(key, 0))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("total", np.array([[self.totals[key]]]))])]
"""
PLAIN_TENSORS = """
input {name: "x" data_type: TYPE_INT64 dims: [1]}
output {name: "total" data_type: TYPE_INT64 dims: [1]}
"""
CONFIG = """backend: "python"
max_batch_size: 1
instance_group [{kind: KIND_CPU, count: 2}]
sequence_batching { max_sequence_idle_microseconds: 600000000 oldest { max_candidate_sequences: 4 } }
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    (folder / "history/1").mkdir(parents=True)
    (folder / "history/1/model.py").write_text(HISTORY)
    (folder / "history/config.pbtxt").write_text(CONFIG)
    (folder / "plain/1").mkdir(parents=True)
    (folder / "plain/1/model.py").write_text(PLAIN)
    (folder / "plain/config.pbtxt").write_text(CONFIG.replace("count: 2", "count: 1") + PLAIN_TENSORS)
    add_worker(folder, "probe", "Probe")
    return folder


@pytest.fixture(scope="module")
def server(repository):
    with RunningServer(repository, "--model-control-mode=explicit", "--load-model=*") as running:
        yield running


def step(key, value, last=False):
    return Item({"x": [value]}, key, key=key, last=last)


def test_each_key_reaches_one_instance_in_order_with_its_flags(server):
    items = [step(key, n, last=n == 19) for _ in range(2) for n in range(20) for key in "abc"]
    results = list(InferenceStage(server.http, "history").map(iter(items)))
    for key, start in itertools.product("abc", (0, 60)):
        own = [each for each in results[start : start + 60] if each.context == key]
        assert own[-1]["seen"].tolist() == list(range(20))
        pids, starts, ends = np.transpose([each["facts"] for each in own]).tolist()
        assert (len(set(pids)), starts, ends) == (1, [1] + [0] * 19, [0] * 19 + [1])


def test_an_interrupt_never_leaves_a_key_waiting(server):
    interrupt_everywhere(server.http, "keyed")


def test_a_key_needs_a_model_that_keeps_state(server):
    items = [Item({"x": [1]}, key="a"), Item({"x": [1]}, last=True), Item({"x": [1]}, key=[])]
    first, second, third = InferenceStage(server.http, "probe", errors="yield").map(items)
    assert (
        "add sequence_batching" in str(first) and "has no key" in str(second) and "unhashable" in str(third)
    )


def test_a_lost_worker_is_lost_state_for_its_busy_and_its_idle_keys(server):
    with InferenceStage(server.http, "history", resend=True, reconnect=120) as stage:

        def send(*arguments):
            return (future := stage.submit(step(*arguments))).exception(120) or future.result()

        pids = {key: send(key, 1)["facts"][0] for key in "abc"}
        busy, idle = next(
            pair for pair in itertools.combinations(pids, 2) if len({pids[key] for key in pair}) == 1
        )
        for key, value in ((busy, -9), (idle, 2)):
            lost = send(key, value)
            assert (type(lost), lost.context) == (amd.StateLostError, key)
            assert f"lost the state of key '{key}'" in str(lost)
            fresh = wait_until(lambda key=key: isinstance(got := send(key, 3), amd.Result) and got, 60)
            assert (fresh["seen"].tolist(), send(key, 4, True)["seen"].tolist()) == ([3], [3, 4])


def test_a_model_that_is_not_ours_never_carries_on_silently_without_its_state(server):
    with InferenceStage(server.http, "plain", reconnect=120) as stage:

        def send(*arguments):
            return (future := stage.submit(step(*arguments))).exception(120) or future.result()["total"][0]

        assert [send("busy", 1), send("idle", 5), send("idle", 5)] == [1, 5, 10]
        assert isinstance(send("busy", -9), amd.StateLostError)
        wait_until(lambda: send("busy", 1) == 1, 60)
        assert isinstance(send("idle", 5), amd.StateLostError)
        assert send("idle", 5) == 5


def test_an_unknown_model_fails_at_once_and_a_broken_one_says_why(server, repository):
    (repository / "broken/1").mkdir(parents=True)
    (repository / "broken/1/model.py").write_text("raise KeyError('vocab')")
    (repository / "broken/config.pbtxt").write_text('backend: "python"')
    with amd.HttpClient(server.http) as client:
        with pytest.raises(amd.BadStatus):
            client.modelLoad("broken")
        with pytest.raises(amd.ModelNotFoundError, match=r"failed to load.*vocab"):
            client.infer("broken", {"x": [1]})
        for model, words in (("unknown", "not loaded"), ("broken", "vocab")):
            with pytest.raises(amd.ModelNotFoundError, match=words):
                list(InferenceStage(client, model, reconnect=3600).map([{"x": [1]}]))


def test_a_stage_waits_out_a_clean_restart_even_on_its_first_use(server, repository):
    """It stops the module's server, so it comes last."""
    is_over, outcomes = threading.Event(), []
    options = {"errors": "yield", "resend": True, "reconnect": 200}
    records = ({"x": [n]} for n in itertools.takewhile(lambda _: not is_over.wait(0.005), itertools.count()))
    keyed = InferenceStage(server.http, "history", **options)
    keyed.submit(step("a", 1)).result(60)
    ports = [f"--{name}-port={getattr(server, name).split(':')[1]}" for name in ("http", "grpc")]
    with ThreadPoolExecutor(2) as threads:
        try:
            threads.submit(
                lambda: [
                    outcomes.append(each)
                    for each in InferenceStage(server.http, "probe", **options).map(records)
                ]
            )
            wait_until(lambda: outcomes)
            assert server.stop() == 0
            first_use = threads.submit(
                list, InferenceStage(server.http, "probe", **options).map([{"x": [7]}])
            )
            with RunningServer(
                repository,
                "--model-control-mode=explicit",
                "--load-model=probe",
                "--load-model=history",
                *ports,
            ):
                assert first_use.result(120)[0]["y"] == 8
                assert isinstance(keyed.submit(step("a", 2)).exception(60), amd.StateLostError)
                before = len(outcomes)
                wait_until(lambda: len(outcomes) > before + 20)
                is_over.set()
                threads.shutdown()
        finally:
            is_over.set()
    assert [each if isinstance(each, Exception) else each["y"][0] for each in outcomes] == list(
        range(1, len(outcomes) + 1)
    )
