"""Repeated small requests, which take a shortcut and must get just what any other request would."""

import contextlib
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import shm
from amdinfer_client import BadStatus, GrpcClient, HttpClient
from amdinfer_server.gateway.kserve.shortcuts import LEARN_EVERY, Pattern
from tests.support.front_door import Repeater, answer_on, call, grpc_floats, grpc_stub, outcome, warm_up
from tests.support.suspension import suspended
from tests.support.triton import wait_until


class GrpcRepeater:
    def __init__(self, stub, model, **parameters):
        self._stub, self._model, self._parameters = stub, model, parameters

    def start(self, values):
        request = grpc_floats(self._model, values)
        for name, value in self._parameters.items():
            request.parameters[name].int64_param = value
        answer = self._stub.ModelInfer.future(request, 60)
        return lambda: b"".join(answer.result().raw_output_contents) if not answer.exception() else None


@pytest.fixture(params=["http", "grpc"])
def repeaters(request, gateway):
    """Makes callers whose `start` gives a wait for the outputs' bytes, or for None if the request fails."""
    with contextlib.ExitStack() as stack:
        stub = stack.enter_context(grpc_stub(gateway.grpc))

        def make(count, model, **parameters):
            if request.param == "grpc":
                return [warm_up(GrpcRepeater(stub, model, **parameters))] * count
            made = [stack.enter_context(Repeater(gateway.http, model, **parameters)) for _ in range(count)]
            return list(map(warm_up, made))

        yield make


def seeded_inputs(count):
    """Mostly of one shape, with any bytes; some that the worker refuses, and some of another shape."""
    chance = random.Random(16)
    for _ in range(count):
        size = 3 if chance.random() < 0.03 else 2
        values = np.frombuffer(bytes(chance.choices(b'%b\0\r\n"A', k=4 * size)), "f4").copy()
        values[0] = -1 if chance.random() < 0.03 else values[0]
        yield values


def successes(server, model):
    stats = call(server.http, f"/v2/models/{model}/stats").json["model_stats"][0]
    return stats["inference_stats"]["success"]["count"]


def pending(server, model):
    line = f'nv_inference_pending_request_count{{model="{model}",version="1"}} '.encode()
    return int(call(server.metrics, "/metrics").body.partition(line)[2].split()[0])


def pid_in(outputs):
    return int.from_bytes(outputs[-8:], "little")


def test_a_pattern_matches_only_where_all_but_its_holes_is_the_same():
    chance = random.Random(0)
    for _ in range(300):
        sample = bytes(chance.choices(b"%b\0", k=12))
        cuts = sorted(chance.choices(range(13), k=4))
        pattern = Pattern(sample, [(cuts[0], cuts[1] - cuts[0]), (cuts[2], cuts[3] - cuts[2])])
        assert pattern.read(sample + b"x") is pattern.read(sample[1:]) is None
        for at in range(12):
            changed = sample[:at] + b"x" + sample[at + 1 :]
            if cuts[0] <= at < cuts[1] or cuts[2] <= at < cuts[3]:
                assert pattern.template % pattern.read(changed) == changed
            else:
                assert pattern.read(changed) is None


def test_http_answers_are_tritons(pair):
    with Repeater(pair.gateway.http, "probe") as ours, Repeater(pair.triton.http, "probe") as tritons:
        for values in seeded_inputs(300):
            mine, theirs = (each.call(values) for each in (ours, tritons))
            assert (mine.status, mine.body) == (theirs.status, theirs.body)
            assert mine.status != 200 or mine.headers == theirs.headers


def test_grpc_answers_are_tritons(pair):
    with grpc_stub(pair.gateway.grpc) as ours, grpc_stub(pair.triton.grpc) as tritons:
        for values in seeded_inputs(200):
            request = grpc_floats("probe", values)
            assert outcome(ours.ModelInfer, request) == outcome(tritons.ModelInfer, request)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_each_descriptor_is_its_own(gateway, protocol):
    arrays = [shm.empty(30_000, "f4") for _ in range(3)]
    with (HttpClient if protocol == "http" else GrpcClient)(getattr(gateway, protocol)) as client:
        for number in range(8 * LEARN_EVERY):
            (x := arrays[number % 3])[:] = -1 if number % 50 == 49 else number
            if x[0] == -1:
                with pytest.raises(BadStatus, match="not welcome"):
                    client.infer("probe", {"x": x}, transport="reference")
            else:
                assert (client.infer("probe", {"x": x}, transport="reference")["y"] == number + 1).all()


def test_callers_share_a_lane_wait_their_turn_and_are_counted(gateway, repeaters):
    """Without the express they would need more lanes, which only Triton can open."""
    callers = repeaters(8, "probe", pid=1)
    worker = pid_in(callers[0].start([0])())
    # A request is counted just after its reply, and so before the worker refuses the next.
    with HttpClient(gateway.http) as client, pytest.raises(BadStatus, match="not welcome"):
        client.infer("probe", {"x": np.float32([-1])}, transport="wire")
    before = successes(gateway, "probe")
    with suspended(gateway.triton_pid):
        with suspended(worker):
            waits = [caller.start([number]) for number, caller in enumerate(callers)]
            time.sleep(0.05)
        assert [wait()[:4] for wait in waits] == [np.float32(number + 1).tobytes() for number in range(8)]
    wait_until(lambda: successes(gateway, "probe") == before + 8, 5)


def test_a_load_fails_nothing_and_a_workers_death_fails_what_it_had(gateway, repeaters):
    def load(**config):
        body = {"parameters": {"config": json.dumps(config)} if config else {}}
        assert call(gateway.http, "/v2/repository/models/mortal/load", body).status == 200

    load()
    callers = repeaters(4, "mortal", pid=1)
    first = pid_in(callers[0].start([0])())
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(load, version_policy={"all": {}})
        while not loading.done():
            waits = [caller.start([1]) for caller in callers]
            assert all(wait() for wait in waits)
        loading.result()
    callers = list(map(warm_up, callers))
    second = pid_in(callers[0].start([0])())
    assert second != first
    with suspended(second):
        waits = [caller.start([2]) for caller in callers]
        wait_until(lambda: pending(gateway, "mortal") == 3)
        psutil.Process(second).kill()
    assert [wait() for wait in waits] == [None] * 4
    wait_until(lambda: callers[0].start([3])())
    assert call(gateway.http, "/v2/repository/models/mortal/unload", b"").status == 200


def test_a_caller_that_leaves_gives_up_its_place(gateway):
    with contextlib.ExitStack() as stack:
        callers = [warm_up(stack.enter_context(Repeater(gateway.http, "probe", pid=1))) for _ in range(5)]
        with grpc_stub(gateway.grpc) as stub:
            warm_up(GrpcRepeater(stub, "probe"))
            with suspended(pid_in(callers[0].start([0])())):
                waits = [caller.start([1]) for caller in callers[:4]]
                wait_until(lambda: pending(gateway, "probe") == 3)
                callers[4].start([1])
                cancelled = stub.ModelInfer.future(grpc_floats("probe", [1]))
                wait_until(lambda: pending(gateway, "probe") == 5)
                callers[4].connection.close()
                cancelled.cancel()
                wait_until(lambda: pending(gateway, "probe") == 3)
        assert all(wait() for wait in waits)


def test_a_request_may_come_in_pieces_or_before_the_last_is_answered(gateway):
    with Repeater(gateway.http, "probe") as caller:
        request = caller.request([4])
        for cut in (request.index(b"\r\n\r\n") + 4, 10, len(request) - 1):
            warm_up(caller).connection.sendall(request[:cut])
            time.sleep(0.01)
            caller.connection.sendall(request[cut:])
            assert answer_on(caller.connection).body.endswith(np.float32(5).tobytes())
        warm_up(caller)
        for number in range(20):
            caller.connection.sendall(caller.request([number]))
        caller.connection.sendall(b"GET /v2/health/live HTTP/1.0\r\n\r\n")
        with caller.connection.makefile("rb") as replies:
            answers = replies.read().split(b"HTTP/1.1 200")[1:-1]
    assert [answer[-4:] for answer in answers] == [np.float32(number + 1).tobytes() for number in range(20)]
