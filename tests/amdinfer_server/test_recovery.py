"""Real processes are killed, stopped and hung, and the server must come back and leave nothing behind."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from amdinfer_client import (
    BadStatus,
    ConnectionError,
    GrpcClient,
    HttpClient,
    waitUntilModelReady,
    waitUntilServerReady,
)
from amdinfer_client._control.operations import CONTROL_MODEL
from amdinfer_server.supervisor.recovery import Backoff
from amdinfer_server.supervisor.workspace import Workspace
from tests.support.callers import outcome_of
from tests.support.faulty import (
    QUICK,
    TENSORS,
    add_faulty,
    call,
    descendants,
    is_gone,
    kill,
    shared_memory_of,
    workspace_of,
)
from tests.support.fetching import get
from tests.support.observe import dead_pools, metric
from tests.support.suspension import holds_a_lock_of_tritons, suspend
from tests.support.triton import RunningServer, wait_until

LOCKER = """
import ctypes, re
import psutil

def hold_the_pools_lock(self, inputs, out):
    pool = np.memmap(Path("/dev/shm", psutil.Process().cmdline()[2]), mode="r+")
    first_mutex = re.search(rb"(?s).{16}\\x90\\0\\0\\0", pool).start()
    ctypes.CDLL(None).pthread_mutex_lock(ctypes.c_void_p(pool.ctypes.data + first_mutex))
    (self.folder / "busy").touch()
    time.sleep(600)

Faulty.run = hold_the_pools_lock
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("recovery")
    for name in ("bystander", "busy", "hung", "frozen", "doomed", "spare"):
        add_faulty(root, name)
    add_faulty(root, "ticker", worker="Ticker")
    add_faulty(root, "pair", "instance_group { kind: KIND_CPU count: 2 }")
    return root


@pytest.fixture(scope="module")
def server(repository):
    models = (
        f"--load-model={name}" for name in ("bystander", "busy", "hung", "frozen", "doomed", "pair", "ticker")
    )
    with RunningServer(repository, *models, "--hung-worker-secs=2", "--restart-limit=2") as running:
        yield running


@pytest.fixture
def client(server):
    start = len(server.log())
    with HttpClient(server.http, timeout=30) as client:
        yield client
    print(server.log()[start:])


def restarts(server, model):
    """None while the series is absent, which a sum would pass off as 0."""
    name = "amdinfer_worker_restarts_total"
    is_published = f'{name}{{model="{model}"}} ' in get(server.metrics, "/metrics")
    return metric(server, name, model=model) if is_published else None


def see_it_go_and_return(client, model):
    wait_until(lambda: not client.modelReady(model), what=f"{model} to be not ready")
    waitUntilModelReady(client, model)


def test_dead_workers_are_replaced_and_their_neighbours_left_alone(server, client, repository):
    bystander, pair = call(client, "bystander"), server.worker_pids("pair")
    pools = len(shared_memory_of(workspace_of(server.triton_pid)))
    with ThreadPoolExecutor(4) as pool, GrpcClient(server.grpc, timeout=60) as other:
        victim = call(other, "busy")
        in_flight = pool.submit(call, other, "busy", 600)
        wait_until((repository / "busy/1/busy").exists)
        returns = [pool.submit(see_it_go_and_return, client, model) for model in ("busy", "pair")]
        kill(victim)
        kill(pair[0])
        with pytest.raises(ConnectionError):
            in_flight.result()
        for done in returns:
            done.result()
        assert call(other, "busy") != victim
    wait_until(lambda: [restarts(server, name) for name in ("busy", "pair", "bystander")] == [1, 1, 0])
    wait_until(lambda: is_gone(pair[1]))
    assert (repository / "pair/1/closed").exists()
    assert len(server.worker_pids("pair")) == 2
    assert call(client, "pair") not in pair
    assert call(client, "bystander") == bystander
    wait_until(lambda: len(shared_memory_of(workspace_of(server.triton_pid))) == pools)


def test_a_restart_keeps_the_completed_config_and_only_a_load_completes_it_again(tmp_path):
    imports = tmp_path / "imports"
    source = add_faulty(tmp_path / "models", "counted") / "model.py"
    source.write_text(f"with open({str(imports)!r}, 'a') as file: file.write('.')\n{source.read_text()}")
    with RunningServer(tmp_path / "models") as server, HttpClient(server.http) as client:
        victim, config = call(client, "counted"), client._protocol.model_config("counted", "", None)
        assert imports.read_text() == ".."
        for pid, so_far in ((victim, "..."), (server.triton_pid, "....")):
            (old,) = server.worker_pids("counted")
            kill(pid)
            wait_until(lambda old=old: is_gone(old) and isinstance(outcome_of(call, client, "counted"), int))
            assert imports.read_text() == so_far
            assert client._protocol.model_config("counted", "", None) == config
        source.write_text(source.read_text().replace('"pid"', '"process"'))
        client.modelLoad("counted")
        assert list(client.infer("counted", {"seconds": np.zeros(1)})) == ["process"]


def test_triton_is_restarted_once_it_holds_too_many_dead_workers(repository):
    with (
        RunningServer(repository, "--load-model=spare", "--zombie-limit=0") as server,
        HttpClient(server.http) as client,
    ):
        triton, victim = server.triton_pid, call(client, "spare")
        kill(victim)
        wait_until(lambda: not psutil.pid_exists(triton))
        waitUntilServerReady(client)
        waitUntilModelReady(client, "spare")
        assert call(client, "spare") != victim
        assert "makes 1 dead (--zombie-limit)" in server.log()


def test_a_worker_that_dies_with_tritons_lock_ends_triton_and_the_log_says_so(tmp_path):
    add_faulty(tmp_path, "bystander", TENSORS)
    version = add_faulty(tmp_path, "locker", TENSORS)
    with (version / "model.py").open("a") as source:
        source.write(LOCKER)
    with (
        RunningServer(tmp_path, QUICK, "--gateway=false") as server,
        HttpClient(server.http, transport="wire", timeout=60) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        triton, (victim,) = server.triton_pid, map(psutil.Process, server.worker_pids("locker"))
        in_flight = thread.submit(outcome_of, call, client, "locker")
        wait_until((version / "busy").exists)
        is_holding = holds_a_lock_of_tritons(victim)
        victim.kill()
        assert is_holding
        assert isinstance(in_flight.result(), ConnectionError)
        wait_until(lambda: is_gone(triton) and isinstance(outcome_of(call, client, "bystander"), int), 60)
        waitUntilModelReady(client, "locker")
        assert "Triton was killed by signal 6, because a worker died while it held a lock" in server.log()


def test_hung_workers_are_replaced(server, client):
    before = [call(client, "hung"), call(client, "frozen")]
    suspend(before[1])
    with pytest.raises(ConnectionError):
        call(client, "hung", 600)
    for model, pid in zip(("hung", "frozen"), before, strict=True):
        wait_until(lambda model=model: restarts(server, model) == 1)
        assert is_gone(pid)
        assert call(client, model) != pid
    assert "'hung' hung for more than 2 s" in server.log()


def test_a_worker_that_cannot_come_back_is_given_up_and_the_control_model_never_is(
    server, client, repository
):
    (repository / "doomed/1/broken").touch()
    kill(call(client, "doomed"))
    kill(server.worker_pids(CONTROL_MODEL)[0])
    wait_until(lambda: not client.modelReady("doomed"))
    with pytest.raises(BadStatus, match=r"(?s)upside down.*gave up after 2 restarts"):
        waitUntilModelReady(client, "doomed")
    assert "doomed" not in client.modelList()


def test_the_pools_of_dead_workers_are_given_back(server, client):
    triton = server.triton_pid
    if not dead_pools(triton):  # The tests above leave some, which saves most of the wait.
        with pytest.raises(ConnectionError):  # Through Triton: a death on a lane leaves no pool behind.
            call(client, "busy", -1, parameters={"timeout": 0})
    wait_until(lambda: set(dead_pools(triton)) == {0}, 60)
    of_zombies = {f"/proc/{pid}/stat" for pid in descendants(triton) if is_gone(pid)}
    assert of_zombies
    wait_until(lambda: not of_zombies & {file.path for file in psutil.Process(server.pid).open_files()})
    assert call(client, "busy") and server.triton_pid == triton


def test_triton_is_restarted_with_its_endpoints(server, client):
    for model in ("hung", "frozen", "pair", "doomed"):
        client.modelUnload(model)
    client.modelLoad("spare", {"colour": "red"})
    triton, old_worker = server.triton_pid, call(client, "spare")
    old, old_pools = descendants(triton), set(shared_memory_of(workspace_of(triton))[1:])
    kill(triton)
    wait_until(lambda: is_gone(triton))
    wait_until(client.serverLive)
    assert sorted(client.modelList()) == ["busy", "bystander", "spare", "ticker"]
    assert call(client, "spare") != old_worker
    assert client._protocol.model_config("spare", "", None)["parameters"]["colour"] == {"string_value": "red"}
    assert not any(map(psutil.pid_exists, old))
    assert not old_pools & set(shared_memory_of(workspace_of(server.triton_pid)))
    wait_until(lambda: metric(server, "amdinfer_triton_restarts_total") == 1)


def test_a_triton_that_stops_answering_is_replaced(server, client):
    triton = server.triton_pid
    suspend(triton)
    wait_until(lambda: is_gone(triton))
    wait_until(client.serverLive)
    assert call(client, "bystander")


def test_a_process_that_dies_before_triton_watches_it_fails_its_load(server, client):
    with pytest.raises(BadStatus, match="'doomed' died while it loaded"):
        client.modelLoad("doomed", {"fault": "die_declaring"})
    wait_until(client.serverLive)
    assert call(client, "bystander")


def test_streams_do_not_wait_on_a_dead_worker(repository):
    with (
        RunningServer(repository, "--load-model=ticker") as server,
        GrpcClient(server.grpc, timeout=30) as client,
    ):
        triton, answers = server.triton_pid, client.stream("ticker", {"seconds": np.array([0.05])})
        kill(next(answers)["pid"].item())
        with pytest.raises(ConnectionError):
            list(answers)
        wait_until(lambda: is_gone(triton))
        wait_until(client.serverLive)
        waitUntilModelReady(client, "ticker")
        assert next(client.stream("ticker", {"seconds": np.array([0.05])}))


def test_a_killed_supervisor_leaves_nothing_and_its_neighbour_loses_nothing(server, client, tmp_path):
    add_faulty(tmp_path, "model", TENSORS)
    neighbour = workspace_of(server.triton_pid)
    neighbours_files = shared_memory_of(neighbour)
    with RunningServer(tmp_path, QUICK) as victim:
        processes, workspace = descendants(victim.pid), workspace_of(victim.triton_pid)
        assert len(shared_memory_of(workspace)) > 1
        kill(victim.pid)
        wait_until(lambda: all(map(is_gone, processes)))
    Workspace().close()  # The first thing that any start does.
    assert not workspace.exists()
    assert not shared_memory_of(workspace)
    assert neighbour.exists()
    assert shared_memory_of(neighbour) == neighbours_files
    assert call(client, "bystander")


def test_sigterm_drains_and_does_not_wait_for_idle_connections(tmp_path):
    version = add_faulty(tmp_path, "model", TENSORS)
    # Were an idle connection to hold it up, `stop` would give up long before this.
    with (
        RunningServer(tmp_path, QUICK, "--exit-timeout-secs=3600") as server,
        HttpClient(server.http) as client,
    ):
        processes, workspace = descendants(server.pid), workspace_of(server.triton_pid)
        with ThreadPoolExecutor(1) as pool:
            in_flight = pool.submit(call, client, "model", 1)
            wait_until((version / "busy").exists)
            assert server.stop() == 0
        assert in_flight.result() in processes
    assert (version / "closed").exists()
    assert "Fatal Python error" not in server.log()
    assert not any(map(psutil.pid_exists, processes))
    assert not workspace.exists()
    assert not shared_memory_of(workspace)


def test_restarts_back_off_to_a_bound_and_a_steady_run_starts_the_count_again():
    backoff, now = Backoff(limit=7), time.monotonic()
    assert [backoff.next_delay(now) for _ in range(8)] == [0, 0.25, 0.5, 1, 2, 4, 4, None]
    backoff.started(now)
    assert backoff.next_delay(now + 1) is None
    backoff.started(now)
    assert backoff.next_delay(now + Backoff.STEADY_SECONDS + 1) == 0
