"""Two real servers behind the real Traefik. Only one can reach the caller's memory."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from urllib.parse import quote

import numpy as np
import psutil
import pytest
import yaml

import amdinfer
from tests.support.containers import as_program
from tests.support.fetching import get
from tests.support.kubernetes import FOLDER, manifests
from tests.support.observe import metric
from tests.support.probe_models import add_worker
from tests.support.programs import output_of, running
from tests.support.traefik import traefik
from tests.support.triton import RunningServer, free_port, wait_until


class Fleet:
    """The caller listens in a folder, which only `near` knows."""

    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        add_worker(folder / "models", "add", "AddOne")
        add_worker(folder / "models", "rows", "Rows")
        (folder / "sockets").mkdir()
        self._sharing = {"AMDINFER_SHM_DIR": str(folder / "sockets")}
        self.servers = {}
        with ThreadPoolExecutor() as threads:
            list(threads.map(self.start, ("near", "far")))
        self.address = stack.enter_context(traefik(folder, [self.servers["near"], self.servers["far"]]))

    def start(self, name):
        flags = ["--model-control-mode=none"]
        if old := self.servers.get(name):
            flags += [f"--http-port={old.http.split(':')[1]}", f"--grpc-port={old.grpc.split(':')[1]}"]
        server = RunningServer(self._folder / "models", *flags, env=self._sharing if name == "near" else {})
        self.servers[name] = self._stack.enter_context(server)

    def lose(self, name):
        """As when its node loses power."""
        supervisor = psutil.Process(self.servers[name].pid)
        for process in [supervisor, *supervisor.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def caller(self, function, *arguments):
        command = [sys.executable, *as_program(function, *arguments)[1:]]
        return {"args": command, "env": os.environ | self._sharing}

    def call(self, function, *arguments):
        caller = self.caller(function, *arguments)
        return json.loads(output_of(*caller["args"], env=caller["env"]))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with ExitStack() as stack:
        yield Fleet(tmp_path_factory.mktemp("fleet"), stack)


@pytest.mark.parametrize("kind", [amdinfer.HttpClient, amdinfer.GrpcClient])
def test_one_clients_work_spreads(fleet, kind):
    def counts():
        return np.array(
            [metric(s, "nv_inference_request_success", model="add") for s in fleet.servers.values()]
        )

    before = counts()
    with kind(fleet.address) as client:
        for number in range(40):
            assert client.infer("add", {"x": np.float32([number])})["y"] == [number + 1]
    assert (counts() - before).tolist() == [20, 20]


def send_large_tensors(address, kind):
    import numpy as np

    import amdinfer

    routes = []
    # Whichever replica is next in turn, some of eight clients meet each first. The first to meet `near` may
    # be told to ask again while their memory is attached, and so end up at `far`: then it takes more.
    for attempt in range(60):
        if attempt >= 8 and any(transport == "reference" for transport, _ in routes):
            break
        client = getattr(amdinfer, kind)(address)
        for _ in range(attempt % 4):
            client.serverLive()
        for number in range(5):
            x = np.arange(100_000, dtype=np.float32) + number
            result = client.infer("add", {"x": x})
            assert np.array_equal(result["y"], x + 1)
            routes.append([result.transport, result.reason])
    return routes


@pytest.mark.parametrize("kind", ["HttpClient", "GrpcClient"])
def test_a_replica_that_cannot_reach_the_memory_gets_the_wire(fleet, kind):
    routes = fleet.call(send_large_tensors, fleet.address, kind)
    assert {transport for transport, _ in routes} == {"reference", "wire"}
    assert all(
        "cannot reach this process's memory" in why for transport, why in routes if transport == "wire"
    )


def work_on_a_lane(address, seconds):
    import numpy as np

    import amdinfer

    client = amdinfer.HttpClient(address, transport="lane")
    for _ in range(20):
        client.infer("rows", {"x": np.ones((1, 1), np.float32)}, parameters={"sleep": seconds / 20})


def test_the_autoscalers_query_sees_work_on_lanes(fleet, tmp_path):
    values = yaml.safe_load((FOLDER / "replicated/prometheus-adapter-values.yaml").read_text())
    (rule,) = values["rules"]["custom"]
    (wanted,) = manifests("replicated")["HorizontalPodAutoscaler"]["spec"]["metrics"]
    assert wanted["pods"]["metric"]["name"] == rule["name"]["as"]

    pods = [
        {"targets": [s.metrics], "labels": {"namespace": "a", "pod": n}} for n, s in fleet.servers.items()
    ]
    config = {"scrape_configs": [{"job_name": "pods", "scrape_interval": "200ms", "static_configs": pods}]}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"

    def ask(query):
        answer = get(address, f"/api/v1/query?query={quote(query)}")
        return json.loads(answer)["data"]["result"] if answer else []

    flags = f"--config.file={tmp_path}/config.yaml", f"--storage.tsdb.path={tmp_path}/data"
    discovered = partial(ask, f'{rule["seriesQuery"]} and {{model="rows"}}')
    with running(
        "prometheus", *flags, f"--web.listen-address={address}", until=lambda: len(discovered()) == 2
    ):
        series = discovered()[0]["metric"]["__name__"]
        assert re.search(rule["name"]["matches"], series)
        template = {"Series": series, "LabelMatchers": 'namespace="a"', "GroupBy": "pod"}
        query = re.sub(r"<<\.(\w+)>>", lambda name: template[name[1]], rule["metricsQuery"])

        def busy_seconds():  # The rate is over two minutes.
            return {row["metric"]["pod"]: float(row["value"][1]) * 120 for row in ask(query)}

        fleet.call(work_on_a_lane, fleet.servers["near"].http, 1.0)
        wait_until(lambda: busy_seconds().get("near", 0) > 0.9, 30, "the lane's second of work to show")
        assert busy_seconds()["far"] < 0.5
    assert metric(fleet.servers["near"], "nv_inference_request_success", model="rows") >= 5


def stream_through_a_loss(address, resend):
    import numpy as np

    import amdinfer

    def items():
        for number in range(120):
            if number == 30:
                print("lose one now")
                input()
            yield {"x": np.full((1, 20_000), number, np.float32)}

    def new_stage():
        return amdinfer.InferenceStage(
            address, "rows", errors="yield", resend=resend, parameters={"sleep": 0.005}
        )

    # Without resend, take the wire to both replicas. With it, wait until a stage gets a lane to the near one.
    for attempt in range(60):
        stage = new_stage()
        if (next(stage.map([next(items())])).transport == "lane") == resend:
            break
        for _ in range(attempt % 4):  # A fixed number could keep step with the proxy's turns for ever.
            amdinfer.HttpClient(address).serverLive()
    else:
        raise SystemExit("no stage reached the wanted replica")

    outcomes = []
    for number, result in enumerate(stage.map(items())):
        if isinstance(result, Exception):
            outcomes.append(type(result).__name__)
        else:
            outcomes.append(result.transport if (result["y"] == 2 * number).all() else "a wrong answer")
    return outcomes


def outcomes_of_losing(fleet, name, resend):
    caller = fleet.caller(stream_through_a_loss, fleet.address, resend)
    with subprocess.Popen(**caller, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "lose one now\n"
            fleet.lose(name)
            outcomes = json.loads(process.communicate("\n", timeout=120)[0])
        finally:
            process.kill()
    assert len(outcomes) == 120
    return outcomes


def test_losing_a_replica_gives_errors_at_worst_and_the_run_goes_on(fleet):
    outcomes = outcomes_of_losing(fleet, "far", resend=False)
    fleet.start("far")
    assert set(outcomes) <= {"wire", "lane", "ConnectionError"}
    assert outcomes[0] == "wire" and outcomes[-1] != "ConnectionError"


def test_with_resend_a_stage_moves_from_a_lost_lane_to_the_other_replica(fleet):
    outcomes = outcomes_of_losing(fleet, "near", resend=True)
    assert (set(outcomes), outcomes[0], outcomes[-1]) == ({"lane", "wire"}, "lane", "wire")
