import gc
import re
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http

import amdinfer_client as amd
import shm
from amdinfer_client._routing import route
from amdinfer_client._routing.request import Request
from shm.link import owner
from shm.memory import exports
from tests.support.exactness import check_exact
from tests.support.local_instance import LocalInstance
from tests.support.observe import metric, status_bytes
from tests.support.probe_sources.probes import Rows
from tests.support.raw_lane import RawClient, inline_frame, next_reply, read_reply, shared_frame
from tests.support.triton import CHECKOUT, wait_until

SHARING = ["reference", "lane"]
LARGE = 100_000


def ones(*shape):
    return np.ones(shape, np.float32)


def test_every_type_and_layout_comes_back_exact_and_nothing_is_logged(probes, client, transport):
    logged = probes.log()
    check_exact(client, transport)
    assert probes.log() == logged


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"z": ones(1, 2)}, "'z' is unknown; expected 'x' float32 [-1, -1]"),
        ({"x": np.ones((1, 2))}, "'x' is float64 [1, 2]; expected float32 [-1, -1]"),
        ({"x": np.ones((1, 2), complex)}, "'x' is complex128 [1, 2]; expected float32"),
        ({"x": ones(2)}, "'x' is float32 [2]; expected float32 [-1, -1]"),
        ({"x": ones(9, 2)}, "has 9 rows and the model takes 8"),
        ({"x": [[1], [2, 3]]}, "expected 'x' float32 [-1, -1]"),
        ({"x": [[1e300]]}, "float32 cannot hold 1e"),
        ({"x": -ones(1, 2)}, "-1 is not welcome"),
        ([ones(1, 2)], "pass the inputs by name"),
    ],
)
def test_a_wrong_input_shows_what_was_expected(client, transport, inputs, message):
    for _ in range(2):  # The second time takes an open lane's short cut.
        with pytest.raises(amd.InvalidArgumentError, match=re.escape(message)):
            client.infer("rows", inputs, transport)
        assert client.infer("rows", {"x": [[1, 2]]}, transport)["y"].tolist() == [[2, 4]]


def test_a_missing_input_is_named(http, transport):
    with pytest.raises(amd.RequestRejectedError, match="lacks 'x' float32"):
        http.infer("probe", {}, transport)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "raised KeyError: 'a bug'"),
        ("exit", "raised SystemExit"),
        ("write", "read-only"),
        ("dtype", r"output 'y' is int64 \[3\]; expected float32 \[3\]"),
        ("shape", r"output 'y' is float32 \[2\]; expected float32 \[3\]"),
        ("missing", "did not return 'y'"),
    ],
)
def test_a_broken_worker_fails_one_request(http, transport, fault, message):
    x = shm.empty(3, np.float32)
    x[:] = 1
    with pytest.raises(amd.BadStatus, match=message) as caught:
        http.infer("probe", {"x": x}, transport, parameters={"fault": fault})
    assert not isinstance(caught.value, amd.InvalidArgumentError)
    assert http.infer("probe", {"x": x}, transport)["y"].tolist() == [2, 2, 2]


def test_a_batch_of_no_rows_is_answered(client, transport):
    assert client.infer("rows", {"x": ones(0, 3)}, transport)["y"].shape == (0, 3)


@pytest.mark.parametrize("value", ["a\0b", "\ud800", float("nan"), 2**63, [1], None, "x" * 40_000])
def test_a_parameter_that_the_wire_would_change_is_refused(http, transport, value):
    with pytest.raises(amd.InvalidArgumentError, match="parameter"):
        http.infer("probe", {"x": ones(1)}, transport, parameters={"key": value})


def test_auto_picks_by_size_memory_and_model(client):
    def chosen(model, x):
        result = client.infer(model, {"x": x})
        return result.transport, result.reason

    assert chosen("touch", ones(4)) == ("wire", "the tensors are small")
    assert chosen("touch", shm.empty(4, np.float32)) == ("reference", "")
    transport, reason = chosen("touch", ones(LARGE))
    assert (transport, "'x' was copied once" in reason) == ("reference", True)
    assert chosen("foreign", ones(2, 50_000))[0] == "triton-shm"


def test_a_repeated_small_call_is_judged_by_its_own_arrays(client):
    square = np.arange(4, dtype=np.int32).reshape(1, 2, 2)
    for x in (
        square.copy(),
        square.copy(),
        square.copy(order="F"),
        square.copy(order="F"),
        square.astype(">i4"),
    ):
        assert client.infer("identity", {"INT32_cube": x}, "wire")["INT32_cube"].tolist() == square.tolist()
    given = ones(4), ones(4), shm.empty(4, np.float32), ones(4)
    assert [client.infer("touch", {"x": x}).transport for x in given] == ["wire", "wire", "reference", "wire"]


def test_a_foreign_model_gets_tritons_shared_memory_and_gives_it_back(probes, client):
    with tritonclient.grpc.InferenceServerClient(probes.grpc) as plain:
        before = set(plain.get_system_shared_memory_status().regions)
        results = [client.infer("foreign", {"x": ones(4, 50_000) * n}) for n in range(12)]
        ours = set(plain.get_system_shared_memory_status().regions) - before
        assert ours
        plain.unregister_system_shared_memory(min(ours))  # As after a restart.
        results += [client.infer("foreign", {"x": ones(4, 50_000) * n}) for n in range(12, 16)]
        client.close()
        assert set(plain.get_system_shared_memory_status().regions) <= before
    assert all(
        result.transport == "triton-shm" and (result["y"] == n + 1).all() for n, result in enumerate(results)
    )


@pytest.mark.parametrize("transport", SHARING)
def test_a_transport_that_cannot_be_had_raises(http, transport):
    with pytest.raises(amd.TransportError, match="not run by an amdinfer worker"):
        http.infer("foreign", {"x": ones(1, 50_000)}, transport)


@pytest.mark.parametrize("transport", SHARING)
def test_the_worker_sees_a_write_made_after_the_request_was_sent(http, transport, tmp_path):
    x = shm.empty(2 * LARGE, np.float32)[LARGE:]
    x[:] = 1
    gate = {"started": str(tmp_path / "started"), "until": str(tmp_path / "go")}
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(http.infer, "probe", {"x": x}, transport, parameters=gate)
        wait_until((tmp_path / "started").exists)
        x[-1] = 41
        (tmp_path / "go").touch()
        y = pending.result()["y"]
    assert (y[0], y[-1], shm.is_shared(y)) == (2, 42, True)


@pytest.mark.parametrize("transport", SHARING)
def test_a_gigabyte_adds_no_private_memory_to_the_server(probes, http, transport):
    pids = [probes.triton_pid, *probes.worker_pids("touch")]
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak, so a passing copy shows too.
    before = sum(status_bytes(pid, "VmRSS") for pid in pids)
    x = shm.empty(1 << 28, np.float32)
    x[0], x[-1] = 2, 3
    assert http.infer("touch", {"x": x}, transport)["y"] == 5
    assert sum(status_bytes(pid, "VmHWM") for pid in pids) - before < 32 << 20


def test_results_stay_valid_while_they_are_held(http, transport):
    results = [http.infer("probe", {"x": ones(LARGE) * n}, transport)["y"][10:] for n in range(20)]
    http.close()
    shm.trim()
    assert all((y == n + 1).all() for n, y in enumerate(results))


@pytest.mark.parametrize("transport", SHARING)
def test_an_output_that_does_not_fit_comes_back_without_a_second_run(http, transport, tmp_path):
    asked = {"extra": 500_000, "started": str(tmp_path / "runs")}
    first, second = (
        http.infer("probe", {"x": ones(1)}, transport, parameters=asked)["extra"] for _ in range(2)
    )
    assert np.array_equal(first, np.arange(500_000))
    assert np.array_equal(second, first)
    assert (shm.is_shared(first), shm.is_shared(second)) == (False, True)
    assert len((tmp_path / "runs").read_text().split()) == 2


@pytest.mark.parametrize("transport", SHARING)
def test_a_late_answer_overwrites_nothing(client, transport, tmp_path):
    client.infer("probe", {"x": ones(LARGE)}, transport)
    with pytest.raises(amd.TimeoutError, match=r"within 0\.3 s"):
        client.infer(
            "probe", {"x": ones(LARGE)}, transport, parameters={"until": str(tmp_path / "go")}, timeout=0.3
        )
    bystanders = [shm.empty(LARGE, np.float32) for _ in range(8)]
    for array in bystanders:
        array[:] = 7
    (tmp_path / "go").touch()
    assert client.infer("probe", {"x": ones(1) * 5}, transport)["y"] == 6
    assert all((array == 7).all() for array in bystanders)


def test_threads_share_a_client_and_a_batch_but_not_a_failure(client, transport):
    def call(n):
        try:
            return client.infer("rows", {"x": ones(1, 5000) * n}, transport, parameters={"sleep": 0.01})
        except amd.RequestRejectedError:
            return None

    values = [-1 if n % 16 == 15 else n for n in range(64)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(call, values))
    assert [result and result["y"].min() for result in results] == [None if n < 0 else 2 * n for n in values]
    assert max(result["batch"][0] for result in results if result) > 1


def test_a_merged_batch_that_is_run_again_leaves_a_line_in_the_log():
    instance = LocalInstance(Rows)
    with instance.lane() as lane:
        lane.sendall(b"".join(inline_frame(ones(1, 2) * n) for n in (1, -1, 2)))
        notes = [read_reply(next_reply(lane))[0] for _ in range(3)]
    instance.close()
    assert [note.get("status") for note in notes] == [None, "rejected", None]
    assert instance.warned == [
        "a merged batch of 3 requests failed, so each is run again alone (BadInput: -1 is not welcome)"
    ]


def test_a_caller_takes_a_lane_to_the_instance_that_is_idle(http, tmp_path):
    def instance(**parameters):
        result = http.infer("twins", {"x": [1]}, "lane", parameters={"pid": True, **parameters})
        return result["extra"].item()

    instance()
    request = Request("twins", "", 60)
    lanes = http._router.route(request).lanes(request)
    lanes.idle += [lanes.open(request) for _ in range(5)]
    lanes.idle.sort(key=lambda lane: lane.instance)  # The latest two lead to the same one.
    assert len({lane.instance for lane in lanes.idle}) == 2
    assert lanes.idle[-1].instance == lanes.idle[-2].instance
    with ThreadPoolExecutor(1) as threads:
        held = threads.submit(instance, started=str(tmp_path / "started"), until=str(tmp_path / "gate"))
        try:
            wait_until((tmp_path / "started").exists)
            others = {instance() for _ in range(3)}
        finally:
            (tmp_path / "gate").touch()
    assert held.result() not in others


def test_large_requests_run_unmerged(http):
    def call(_):
        return http.infer("rows", {"x": ones(1, 300_000)}, parameters={"sleep": 0.01})["batch"][0]

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(call, range(12))) == {1}


@pytest.mark.parametrize(("module", "port"), [(tritonclient.http, "http"), (tritonclient.grpc, "grpc")])
def test_plain_tritonclient_can_call_a_worker(probes, module, port):
    x = module.InferInput("x", [1, 2], "FP32").set_data_from_numpy(ones(1, 2))
    with module.InferenceServerClient(getattr(probes, port)) as plain:
        result = plain.infer("rows", [x])
    assert result.as_numpy("y").tolist() == [[2, 2]]


def test_triton_counts_the_rows_of_a_request_by_reference(probes, http):
    http.infer("rows", {"x": ones(1, 2)}, "reference")
    before = metric(probes, "nv_inference_count", model="rows")
    http.infer("rows", {"x": ones(5, 2)}, "reference")
    wait_until(lambda: metric(probes, "nv_inference_count", model="rows") == before + 5, 5)


def test_an_unknown_model_is_named(client):
    with pytest.raises(amd.ModelNotFoundError, match="no/such"):
        client.infer("no/such", {})


def test_a_request_too_large_for_the_wire_is_refused_at_once(client):
    with pytest.raises(amd.RequestRejectedError, match="the wire carries"):
        client.infer("touch", {"x": np.empty(1 << 29, np.float32)}, "wire")


def test_threads_that_start_together_share_one_set_of_lanes(probes, monkeypatch):
    """Or each would open a lane that no later call can use."""
    together, make, used = threading.Barrier(8, timeout=60), route.Reference, set()
    monkeypatch.setattr(route, "Reference", lambda *arguments: (together.wait(), make(*arguments))[1])
    infer = route.Lanes.infer
    monkeypatch.setattr(route.Lanes, "infer", lambda lanes, request: used.add(lanes) or infer(lanes, request))
    with amd.HttpClient(probes.http, transport="lane") as client, ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda n: client.infer("probe", {"x": [n]})["y"][0] - n, range(8))) == [1] * 8
    assert len(used) == 1


def test_a_forked_child_has_its_own_memory_and_lanes(probes):
    program = """
import os, sys, numpy as np, shm, amdinfer_client as amd
clients = amd.HttpClient(sys.argv[1], timeout=20), amd.GrpcClient(sys.argv[2], timeout=20)
def work(n):
    x = np.full(100_000, n, np.float32)
    transports = ("triton-shm", "reference", "lane") * 10
    results = [client.infer("probe", {"x": x}, each)["y"] for client in clients for each in transports]
    assert all((y == n + 1).all() for y in results)
    return results[-1]
kept = work(1)
if (child := os.fork()) == 0:
    work(2)
    assert (kept == 2).all()
    sys.exit()
del kept
work(3)
assert os.waitpid(child, 0)[1] == 0
work(4)
"""
    command = [sys.executable, "-c", program, probes.http, probes.grpc]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=CHECKOUT, check=False)
    assert done.returncode == 0, done.stderr


def test_a_streaming_model_answers_in_order_and_fails_at_its_place(client):
    pairs = [answer["pair"].tolist() for answer in client.stream("count", {"n": [300]})]
    assert pairs == [[[n, -n]] for n in range(300)]
    assert list(client.stream("count", {"n": [0]})) == []
    answers = client.stream("count", {"n": [5]}, parameters={"fail_at": 1})
    assert next(answers)["pair"].dtype == np.int64
    with pytest.raises(amd.BadStatus, match="1 is unlucky"):
        next(answers)
    with pytest.raises(amd.RequestRejectedError, match=r"client\.stream"):
        client.infer("count", {"n": [1]})


def test_streams_take_turns_and_closing_one_cancels_it(client, tmp_path):
    endless = client.stream(
        "count", {"n": [10**9]}, parameters={"sleep": 0.005, "closed": str(tmp_path / "closed")}
    )
    next(endless)
    assert len(list(client.stream("count", {"n": [3]}))) == 3
    endless.close()
    wait_until((tmp_path / "closed").exists, 10)


def test_a_stream_takes_the_transport_that_is_named(probes, client, transport):
    (answer,) = client.stream("probe", {"x": shm.empty(0, np.float32)}, transport)
    assert answer.transport == transport
    with amd.HttpClient(probes.http, transport=transport) as fixed:
        assert [answer.transport for answer in fixed.stream("probe", {"x": ones(LARGE)})] == [transport]
        if transport != "wire":
            with pytest.raises(amd.TransportError, match="is streaming"):
                list(client.stream("count", {"n": [2]}, transport=transport))
            with pytest.warns(UserWarning, match=f"no '{transport}' transport"):
                assert len(list(fixed.stream("count", {"n": [2]}))) == 2
    assert len(list(client.stream("count", {"n": [2]}, transport="wire"))) == 2


@pytest.mark.parametrize("words", ["x is not healthy", "Request for unknown model: 'x'", "Server not ready"])
def test_a_workers_words_do_not_choose_the_errors_class(client, transport, tmp_path, words):
    asked = {"refuse": words, "started": str(tmp_path / "runs")}
    stage = amd.InferenceStage(client, "probe", transport=transport, parameters=asked, resend=True)
    with pytest.raises(amd.RequestRejectedError, match=f"{words}$") as caught:
        list(stage.map([{"x": [1]}]))
    assert type(caught.value) is amd.RequestRejectedError
    assert len((tmp_path / "runs").read_text().split()) == 1


def test_one_deadline_covers_all_the_steps_of_a_call(probes, transport, monkeypatch):
    """Each step is within the timeout, and their sum is not."""
    with amd.HttpClient(probes.http) as client:
        clock, granted = time.monotonic, []
        for module in (amd._limits, amd._routing.request):
            monkeypatch.setattr(module, "monotonic", lambda: clock() + 40 * len(granted))
        monkeypatch.setattr(amd._control.operations, "Deadline", amd._limits.Deadline)

        def step(real, *args):
            granted.append(args[-1])
            return real(*args)

        for name in ("model_config", "server_metadata", "infer"):
            monkeypatch.setattr(client._protocol, name, partial(step, getattr(client._protocol, name)))
        with pytest.raises(amd.TimeoutError, match=r"model 'probe' .* within 100\.0 s"):
            client.infer("probe", {"x": ones(LARGE)}, transport, timeout=100)
    assert [round(seconds / 20) * 20 for seconds in granted] == [100, 60, 20]


def test_the_thread_that_hands_out_regions_outlives_an_error(probes, http, caplog):
    class Broken:
        def notice(self):
            raise KeyError("no notice")

    number = exports.add(Broken())
    note, _ = RawClient(probes, "probe").infer(shared_frame((4,), (number, 0)), owner.current().address)
    exports.withdraw(number)
    assert note["status"] == "unreachable"
    wait_until(lambda: "no notice" in caplog.text)
    shm.trim()
    assert http.infer("probe", {"x": ones(LARGE)}, "reference")["y"].min() == 2


def test_a_client_that_is_dropped_makes_no_network_call(probes, monkeypatch):
    client, calls = amd.HttpClient(probes.http), []
    assert client.infer("foreign", {"x": ones(1, 50_000)}).transport == "triton-shm"
    monkeypatch.setattr(type(client._protocol), "unregister_region", lambda *args: calls.append(args))
    (name,), gone = client._router._triton_shm._registry.names, weakref.ref(client._router)
    del client
    gc.collect()
    assert (gone(), calls) == (None, [])
    monkeypatch.undo()
    with amd.HttpClient(probes.http) as later, tritonclient.grpc.InferenceServerClient(probes.grpc) as plain:
        later.infer("foreign", {"x": ones(1, 50_000)})
        assert name not in plain.get_system_shared_memory_status().regions
