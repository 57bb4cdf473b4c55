"""Each limit of the data plane, and running out of files or memory, against a worker under a memory cap."""

import contextlib
import json
import queue
import resource
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest
import tritonclient.grpc

import shm
from amdinfer_client import GrpcClient, HttpClient, _errors
from amdinfer_worker.running.pulse import read_pulses
from shm import limits
from shm.memory import exports, host
from shm.protocol.descriptor import Descriptor, Purpose
from shm.protocol.frames import SIZES
from tests.support.callers import (
    X,
    assert_serves,
    is_right,
    memory_cap,
    outcome_of,
    python_process,
    soft_limit,
)
from tests.support.exactness import TRANSPORTS
from tests.support.faulty import workspace_of
from tests.support.observe import mapped_regions, status_bytes
from tests.support.probe_models import add_worker
from tests.support.raw_lane import RawClient, next_reply, read_reply, shared_frame, silent_owner
from tests.support.triton import RunningServer, wait_until

CAP = 64 << 20
QUEUE = 16


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("limits")
    add_worker(repository, "probe", "Probe")
    add_worker(repository, "count", "Count")
    add_worker(repository, "bounded", "Probe", "dynamic_batching {default_queue_policy {max_queue_size: 2}}")
    files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 4096)
    with (  # A gateway would take one of the worker's clients, and some of its lanes.
        RunningServer(repository, f"--queue-limit={QUEUE}", "--gateway=false") as running,
        soft_limit(0, resource.RLIMIT_NOFILE, files),
    ):
        yield running


@pytest.fixture
def worker(server):
    """Its process id. The same process must still serve after the test."""
    (pid,) = server.worker_pids("probe")
    yield pid
    assert_serves(server)
    assert server.worker_pids("probe") == [pid]


@pytest.fixture
def raw(server):
    return RawClient(server, "probe")


def address_for(kind, server):
    return server.http if kind is HttpClient else server.grpc


def head(tensors, note=None):
    text = json.dumps([tensors, note or {}, True]).encode()
    size = SIZES.size + len(text) + -(SIZES.size + len(text)) % 16
    return (SIZES.pack(size, size) + text).ljust(size)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (head([["x", "UINT8", [limits.MAX_TENSOR_BYTES + 1], True]]), "larger than 68,719,476,736 bytes"),
        (head([["x", "UINT8", [limits.MAX_WIRE_BYTES + 1], False]]), "do not fit in a message"),
        (head([["x", "FP32", [1] * 17, True]]), "up to 16"),
        (head([[str(n), "FP32", [1], True] for n in range(limits.MAX_TENSORS + 1)]), "up to 128 tensors"),
        (head([], {"a": "a" * limits.MAX_HEAD_BYTES}), "longer than 65,536 bytes"),
    ],
    ids=["tensor", "message", "rank", "tensors", "head"],
)
def test_a_frame_past_a_limit_is_refused_and_its_lane_goes_on(raw, worker, frame, message):
    with memory_cap(worker, CAP), raw.lane() as lane:
        assert message in raw.infer(frame)[0]["message"]
        lane.sendall(frame * 2)
        assert [message in read_reply(next_reply(lane))[0]["message"] for _ in range(2)] == [True, True]


def test_a_request_past_the_limit_is_refused_before_it_is_read(raw, worker):
    with memory_cap(worker, CAP), raw.lane() as lane:
        assert "longer than 4,194,304 bytes" in raw.infer(bytes(limits.MAX_REQUEST_BYTES))[0]["message"]
        lane.sendall(SIZES.pack(limits.MAX_REQUEST_BYTES + 1, 16))
        assert not next_reply(lane)


def test_clients_per_worker(raw, worker):
    frame = shared_frame((1,), (1, 0))
    before = status_bytes(worker, "RssAnon")
    # Each client has a thread, whose stack counts against the cap although little of it is touched.
    with memory_cap(worker, CAP + limits.MAX_CLIENTS * (9 << 20)), contextlib.ExitStack() as stack:
        notes = []
        for _ in range(limits.MAX_CLIENTS + 1):
            address, listening = silent_owner()
            stack.enter_context(listening)
            notes.append(raw.send(Descriptor(Purpose.INFER, address, frame))[0])
        assert status_bytes(worker, "RssAnon") - before < CAP
    assert {note["status"] for note in notes[:-2]} == {"not-attached"}  # This process may be a client too.
    assert "limit of 256 clients" in notes[-1]["message"]
    wait_until(lambda: "y" in raw.infer(shared_frame((1,), host.locate(shm.empty(1, "float32"))))[1])


def test_regions_per_worker(raw, worker):
    region = host.HostRegion(4096)
    numbers = [Alias(region).number for _ in range(limits.MAX_REGIONS + 1)]
    with memory_cap(worker, CAP), raw.lane() as lane:
        lane.sendall(b"".join(shared_frame((1,), (number, 0)) for number in numbers))
        notes = [read_reply(next_reply(lane))[0] for _ in numbers]
        assert "limit of 1024 regions" in notes[-1]["message"] and notes[:1000] == [{"version": "1"}] * 1000
        assert mapped_regions(worker) >= limits.MAX_REGIONS
    for number in numbers:
        exports.withdraw(number)
    region.close()
    wait_until(lambda: mapped_regions(worker) < 20)


class Alias:
    """One region under another number."""

    def __init__(self, region):
        self._region = region
        self.number = exports.add(self)

    def notice(self):
        return self._region.notice()._replace(number=self.number)


def test_lanes_per_worker(server, raw, worker):
    with memory_cap(worker, CAP), contextlib.ExitStack() as stack, HttpClient(server.http) as client:
        for _ in range(limits.MAX_LANES):
            stack.enter_context(raw.lane())
        with pytest.raises(_errors.TransportError, match="limit of 512 lanes"):
            client.infer("probe", {"x": X}, "lane")
        assert is_right(client.infer("probe", {"x": X}, "reference"))
    wait_until(lambda: not isinstance(outcome_of(raw.lane), Exception))


def test_streams_per_worker(server):
    refusals = queue.SimpleQueue()
    n = tritonclient.grpc.InferInput("n", [1], "INT64").set_data_from_numpy(np.array([10**9]))
    with (
        memory_cap(*server.worker_pids("count"), CAP),
        tritonclient.grpc.InferenceServerClient(server.grpc) as client,
    ):
        client.start_stream(lambda result, error: error and refusals.put(error))
        for _ in range(limits.MAX_STREAMS + 2):
            client.async_stream_infer("count", [n], parameters={"sleep": 0.002})
        try:
            assert "limit of 256 streams" in str(refusals.get(timeout=60))
        finally:
            client.stop_stream(cancel_requests=True)


@pytest.mark.parametrize("transport", ["wire", "triton-shm", "reference"])
@pytest.mark.parametrize("kind", [HttpClient, GrpcClient])
def test_a_queue_policy_refuses_while_the_worker_is_still_busy(server, tmp_path, kind, transport):
    with kind(address_for(kind, server), transport=transport) as client:
        client.infer("bounded", {"x": X})
        request = (client.infer, "bounded", {"x": X})
        with ThreadPoolExecutor(8) as threads:
            held = {"until": str(tmp_path / "gate")}
            calls = [threads.submit(outcome_of, *request, parameters=held) for _ in range(8)]
            try:
                assert "overloaded" in str(next(as_completed(calls, 60)).result())
            finally:
                (tmp_path / "gate").touch()
    outcomes = [call.result() for call in calls]
    assert all(is_right(outcome) or "overloaded" in str(outcome) for outcome in outcomes)
    assert any(map(is_right, outcomes))


@pytest.mark.parametrize("transport", ["wire", "reference"])
@pytest.mark.parametrize("kind", [HttpClient, GrpcClient])
def test_the_requests_past_the_queue_limit_are_refused(server, worker, tmp_path, kind, transport):
    excess, held = 5, {"until": str(tmp_path / "gate"), "timeout": 0}  # So they wait in Triton.
    pulse = workspace_of(server.triton_pid) / "pulses"
    with (
        memory_cap(worker, CAP),
        kind(address_for(kind, server), transport=transport) as client,
        ThreadPoolExecutor(1 + QUEUE + excess) as threads,
    ):
        request = (client.infer, "probe", {"x": X})
        assert is_right(outcome_of(*request))
        calls = [threads.submit(outcome_of, *request, parameters=held) for _ in range(1 + QUEUE + excess)]
        try:
            wait_until(lambda: any(reading.excess == excess for reading in read_pulses(pulse)))
        finally:
            (tmp_path / "gate").touch()
    refusals = [call.result() for call in calls if not is_right(call.result())]
    assert len(refusals) >= excess  # The supervisor may look again while the refusals are under way.
    assert len(refusals) <= 2 * excess
    for refusal in refusals:
        assert type(refusal) is _errors.BadStatus
        assert "queue size of 16 (--queue-limit): the model is overloaded" in str(refusal)
    wait_until(lambda: not any(reading.excess for reading in read_pulses(pulse)))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_worker_out_of_memory_fails_one_request(server, worker, transport):
    with HttpClient(server.http, transport=transport) as client, memory_cap(worker, CAP):
        with pytest.raises(_errors.BadStatus, match="the worker is out of memory"):
            client.infer("probe", {"x": X}, parameters={"extra": CAP})
        assert is_right(client.infer("probe", {"x": X}))


@pytest.mark.parametrize(
    ("kind", "message"),
    [(resource.RLIMIT_NOFILE, "no file descriptor left"), (resource.RLIMIT_AS, "cannot map the region")],
)
def test_a_worker_with_no_room_for_a_region_says_so_and_auto_takes_the_wire(server, worker, kind, message):
    region = host.HostRegion(1 << 30)
    x = region.bytes[: X.nbytes].view(np.float32)
    x[:] = X
    with HttpClient(server.http) as client:
        client.infer("probe", {"x": X}, "lane")
        room = 3 if kind == resource.RLIMIT_NOFILE else status_bytes(worker, "VmSize") + CAP
        with soft_limit(worker, kind, room):
            for transport in ("reference", "lane", "lane"):
                with pytest.raises(_errors.TransportError, match=message):
                    client.infer("probe", {"x": x}, transport)
            result = client.infer("probe", {"x": x})
            assert is_right(result) and result.transport == "wire" and message in result.reason
        assert is_right(client.infer("probe", {"x": x}, "lane"))
    region.close()


SHORT_OF_FILES = """
    import contextlib, json, os, resource, sys
    import amdinfer_client, google.protobuf.descriptor_pb2
    from tests.support.callers import X, is_right, outcome_of

    kind = getattr(amdinfer_client, sys.argv[3])
    first = kind(sys.argv[1])  # The libraries load and start before the files run out.
    first.infer("probe", {"x": X}, "wire")
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    hoard, seen = [], []
    with contextlib.suppress(OSError):
        while True:
            hoard.append(os.dup(0))
    client = kind(sys.argv[1], transport=sys.argv[2], timeout=20)
    while not is_right(outcome := outcome_of(client.infer, "probe", {"x": X})):
        seen.append([isinstance(outcome, (OSError, RuntimeError)), str(outcome)])
        os.close(hoard.pop())
    print(json.dumps(seen))
"""


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("kind", [HttpClient, GrpcClient])
def test_a_client_gets_an_error_at_each_file_that_it_lacks(server, kind, transport):
    with python_process(SHORT_OF_FILES, address_for(kind, server), transport, kind.__name__) as process:
        seen = json.loads(process.stdout.readline())
    assert seen
    for is_ordinary, message in seen:
        assert is_ordinary and "ulimit -n" in message, message


SHORT_OF_MEMORY = """
    import json, resource, sys
    import numpy as np, shm
    import amdinfer_client
    from tests.support.callers import X, is_right, outcome_of, soft_limit
    from tests.support.exactness import TRANSPORTS
    from tests.support.observe import status_bytes

    client, large = getattr(amdinfer_client, sys.argv[2])(sys.argv[1]), np.zeros(20 << 20, np.float32)
    for transport in TRANSPORTS:
        client.infer("probe", {"x": X}, transport)
        with soft_limit(0, resource.RLIMIT_AS, status_bytes("self", "VmSize") + (8 << 20)):
            outcome = outcome_of(client.infer, "probe", {"x": large}, transport)
        recovered = is_right(client.infer("probe", {"x": X}, transport))
        print(json.dumps([isinstance(outcome, MemoryError), recovered, str(outcome)]), flush=True)
"""


@pytest.mark.parametrize("kind", [HttpClient, GrpcClient])
def test_a_client_out_of_memory_gets_an_error_and_goes_on(server, kind):
    with python_process(SHORT_OF_MEMORY, address_for(kind, server), kind.__name__) as process:
        seen = [json.loads(line) for line in process.stdout]
    assert [outcome[:2] for outcome in seen] == [[True, True]] * len(TRANSPORTS), seen
    assert not any("/dev/shm" in message for _, _, message in seen)
