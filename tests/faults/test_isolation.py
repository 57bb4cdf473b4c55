"""One client's mistakes, stalls or death cost the others nothing."""

import json
import os
import socket
from types import SimpleNamespace

import numpy as np
import pytest

import shm
from amdinfer_client import HttpClient, _errors
from shm.link import owner
from shm.memory import exports, host, named
from shm.protocol.descriptor import Descriptor, Purpose
from shm.protocol.frames import OFFER
from shm.protocol.handshake import Kind, Notice, OwnerAddress
from tests.support.callers import X, assert_serves, is_right, python_process
from tests.support.observe import mapped, memfds, status_bytes
from tests.support.raw_lane import RawClient, inline_frame, next_reply, read_reply, shared_frame, silent_owner
from tests.support.suspension import suspended
from tests.support.triton import wait_until

NEIGHBOUR = """
    import json, sys
    import numpy as np, shm
    from amdinfer_client import HttpClient
    from shm.memory import host
    from shm.link import owner

    client, secret = HttpClient(sys.argv[1]), shm.empty(50_000, "float32")
    secret[:] = 42
    while True:
        ways = "triton-shm", "reference", "lane"
        answers = [client.infer("probe", {"x": secret}, way)["y"] for way in ways]
        intact = bool((secret == 42).all() and (np.array(answers) == 43).all())
        print(json.dumps([intact, owner.current().address.name.hex(), host.locate(secret)]), flush=True)
        if (parameters := json.loads(input())) == "end":
            break
        if parameters:
            client.infer("probe", {"x": secret}, "lane", parameters=parameters)
"""


def is_intact(neighbour):
    print("null", file=neighbour.stdin)
    return json.loads(neighbour.stdout.readline())[0]


def named_regions(pid):
    return mapped(pid, r"/dev/shm/(amdinfer-[0-9a-f]{32})")


@pytest.fixture
def raw(probes):
    return RawClient(probes, "probe")


@pytest.fixture(scope="module")
def neighbour(probes):
    with python_process(NEIGHBOUR, probes.http) as process:
        _, name, process.place = json.loads(process.stdout.readline())
        process.name = bytes.fromhex(name)
        yield process
        process.communicate('"end"\n')  # Killing it would leave its regions registered.


def test_a_client_killed_in_a_request_leaves_nothing_and_its_neighbour_keeps_all(probes, neighbour, tmp_path):
    (worker,) = probes.worker_pids("probe")
    with python_process(NEIGHBOUR, probes.http) as victim:
        victim.stdout.readline()
        regions, names = memfds(victim.pid), named_regions(victim.pid)
        assert regions & memfds(worker) and names and names <= named_regions(probes.triton_pid)
        print(json.dumps({"started": f"{tmp_path}/started", "until": f"{tmp_path}/gate"}), file=victim.stdin)
        wait_until((tmp_path / "started").exists)
    (tmp_path / "gate").touch()
    wait_until(lambda: not regions & memfds(worker))
    with python_process(NEIGHBOUR, probes.http) as successor, HttpClient(probes.http) as client:
        successor.stdout.readline()
        registered = set(client._protocol.registered_regions(False, 60))
        successor.communicate('"end"\n')
    assert not names & (registered | named_regions(probes.triton_pid) | set(os.listdir(named.DIRECTORY)))
    assert named_regions(neighbour.pid) <= registered & set(os.listdir(named.DIRECTORY))
    assert memfds(neighbour.pid) & memfds(worker) and is_intact(neighbour)


def test_a_region_that_timed_out_is_unregistered_once_triton_has_finished_with_it(probes, tmp_path):
    with HttpClient(probes.http, transport="triton-shm") as client:
        before = set(client._protocol.registered_regions(False, 60))
        client.infer("probe", {"x": X})
        (first,) = set(client._protocol.registered_regions(False, 60)) - before
        held = {"started": f"{tmp_path}/started", "until": f"{tmp_path}/gate"}
        try:
            with pytest.raises(_errors.TimeoutError):
                client.infer("probe", {"x": X}, parameters=held, timeout=0.5)
            client.infer("touch", {"x": X})
        finally:
            (tmp_path / "gate").touch()
        wait_until(
            lambda: (
                is_right(client.infer("probe", {"x": X})) and first not in named_regions(probes.triton_pid)
            ),
            10,
        )


def test_without_the_token_a_neighbours_region_cannot_be_read_or_written(raw, neighbour):
    reading = shared_frame((4,), neighbour.place)
    writing = inline_frame(X[:5000])[: -OFFER.size] + OFFER.pack(*neighbour.place, 20480, 0)
    for token in (bytes(16), owner.current().address.token):
        address = OwnerAddress(neighbour.name, token, os.geteuid())
        for frame in (reading, writing):
            note, outputs = raw.infer(frame, address)
            assert (note["status"], outputs) == ("unreachable", {})
    assert is_intact(neighbour)


def test_a_regions_number_means_nothing_on_another_clients_link(raw, neighbour):
    note, outputs = raw.infer(shared_frame((4,), neighbour.place))
    assert "has no region" in note.get("message", "") or list(outputs["y"]) != [43] * 4


@pytest.mark.parametrize("flaw", ["unsealed", "shorter than stated", "empty"])
def test_a_region_that_could_give_a_bus_error_is_refused(raw, tmp_path, flaw):
    sealed = host.HostRegion(4096)
    (tmp_path / "plain").write_bytes(bytes(4096))
    with (tmp_path / "plain").open("r+b") as plain:
        fd = plain.fileno() if flaw == "unsealed" else sealed.notice().fd
        size = {"unsealed": 4096, "shorter than stated": 8192, "empty": 0}[flaw]
        number = exports.add(SimpleNamespace(notice=lambda: Notice(Kind.HOST, number, size, fd=fd)))
        note, _ = raw.infer(shared_frame((4,), (number, 0)))
    exports.withdraw(number)
    sealed.close()
    assert "sealed against shrinking" in note["message"]


@pytest.mark.parametrize(
    ("length", "offset", "offer"),
    [(1025, 0, None), (1, 4096, None), (1, 2, None), (1, 2**63, None), (1, 2**64 - 4, None)]
    + [(1, 0, offer) for offer in [(0, 4097), (4096, 16), (8, 16), (2**64 - 16, 32), (16, 2**64 - 16)]],
)
def test_tensors_and_offers_must_lie_within_their_region(raw, length, offset, offer):
    region = host.HostRegion(4096)
    offer = (region.id, *offer, 0) if offer else (0, 0, 0, 0)
    note, _ = raw.infer(shared_frame((length,), (region.id, offset), offer))
    assert raw.infer(shared_frame((1024,), (region.id, 0)))[1]["y"].sum() == 1024
    region.close()
    assert (note["status"], "does not lie within its region" in note["message"]) == ("rejected", True)


def test_the_worker_counts_a_descriptors_rows_whatever_its_placeholder_has(probes):
    raw = RawClient(probes, "rows")
    assert raw.infer(inline_frame(np.ones((4, 2), np.float32)))[1]["y"].sum() == 16
    assert "the model takes 8" in raw.infer(inline_frame(np.ones((9, 2), np.float32)))[0]["message"]


def test_a_stall_in_the_handshake_delays_nobody(probes, raw):
    address, listening = silent_owner()
    with listening, socket.socket(socket.AF_UNIX) as silent_worker:
        silent_worker.connect("\0" + owner.current().address.socket_name)
        silent_worker.send(b"half a hello")
        assert "instance" in raw.send(Descriptor(Purpose.OPEN_LANE, address, lane=1))[0]
        note, _ = raw.send(Descriptor(Purpose.INFER, address, shared_frame((4,), (1, 0))))
        assert note["status"] == "not-attached"
        with listening.accept()[0] as link, listening.accept()[0] as lane:
            link.send(b"\1")
            lane.send(shared_frame((4,), (1, 0)))
            assert_serves(probes)


def test_half_a_frame_delays_nobody(probes, raw):
    frame = inline_frame(X[:4])
    with raw.lane() as lane:
        for piece in (frame[:3], frame[3:20], frame[20:]):
            assert_serves(probes)
            lane.sendall(piece)
        assert list(read_reply(next_reply(lane))[1]["y"]) == [1, 2, 3, 4]


def test_a_client_that_stops_reading_is_held_back_and_loses_nothing(probes, raw):
    (worker,) = probes.worker_pids("probe")
    x = shm.empty(X.shape, X.dtype)
    x[:] = X
    frame = shared_frame(X.shape, host.locate(x))  # With no offer, each reply holds 200 kB.
    before = status_bytes(worker, "RssAnon")
    with raw.lane() as lane:
        lane.sendall(frame * 1000)
        for _ in range(3):
            assert_serves(probes)
        assert status_bytes(worker, "RssAnon") - before < 16 << 20
        assert all(is_right(read_reply(next_reply(lane))[1]) for _ in range(1000))


def test_a_stopped_client_delays_nobody(probes, neighbour):
    with suspended(neighbour.pid):
        assert_serves(probes)
    assert is_intact(neighbour)
