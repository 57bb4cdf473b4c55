"""What an operator sees from outside: Prometheus metrics, and traces that arrive at a collector."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

import numpy as np
import pytest

import shm
from amdinfer_client import BadStatus, GrpcClient, HttpClient, RequestRejectedError
from tests.support.faulty import kill
from tests.support.fetching import get
from tests.support.observe import metric
from tests.support.probe_models import add_worker
from tests.support.programs import running
from tests.support.triton import CHECKOUT, RunningServer, free_port, wait_until

PAGE = (CHECKOUT / "docs/monitoring.md").read_text(encoding="utf-8")
TRANSPORTS = ["wire", "triton-shm", "reference", "lane"]


@pytest.fixture(scope="module")
def collector():
    """Takes OTLP over HTTP, as an OpenTelemetry collector does."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        listening.bodies = []
        threading.Thread(target=listening.serve_forever, args=(0.05,), daemon=True).start()
        yield listening
        listening.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    repository = tmp_path_factory.mktemp("repository")
    add_worker(repository, "counted", "Probe")
    add_worker(repository, "traced", "Probe")
    add_worker(repository, "stream", "Count")
    add_worker(repository, "timed", "Rows")
    (repository / "timed/1").rename(repository / "timed/3")
    flags = re.findall(
        r"--trace-config=\S+", PAGE.replace("localhost:4318", f"127.0.0.1:{collector.server_port}")
    )
    with RunningServer(
        repository, *flags, "--gateway=true", "--trace-config=opentelemetry,bsp_schedule_delay=50"
    ) as started:
        yield started


def reaches(server, expected, name, **labels):
    wait_until(lambda: metric(server, name, **labels) == expected, 15, f"{name} {labels} to be {expected}")


def test_requests_bytes_regions_and_lanes_show_by_transport(server):
    with HttpClient(server.http) as client:
        for calls, transport in enumerate(TRANSPORTS, 1):
            x = shm.empty(10_000 * calls, np.float32)
            x[:] = 1
            for _ in range(calls):
                client.infer("counted", {"x": x}, transport)
        with pytest.raises(RequestRejectedError):
            client.infer("counted", {"x": np.float32([-1])}, "lane")
        assert len(list(client.stream("stream", {"n": [3]}))) == 3

        for calls, transport in enumerate(TRANSPORTS, 1):
            failed = transport == "lane"
            labels = {"model": "counted", "transport": transport}
            reaches(server, calls + failed, "amdinfer_requests_total", **labels)
            reaches(server, calls * calls * 40_000 + 4 * failed, "amdinfer_input_bytes_total", **labels)
            reaches(server, failed, "amdinfer_request_failures_total", **labels)
            reaches(server, calls + failed, "amdinfer_request_seconds_bucket", le="+Inf", version=1, **labels)
        reaches(server, 11, "amdinfer_worker_calls_total", model="counted")
        reaches(server, 1, "amdinfer_requests_total", model="stream", transport="wire")
        reaches(server, 1, "amdinfer_request_seconds_count", model="stream", version=1)
        reaches(server, 1, "amdinfer_lanes", model="counted")
        assert metric(server, "amdinfer_regions", model="counted") >= 1
        successes = metric(server, "nv_inference_request_success", model="counted")
        failures = metric(server, "nv_inference_request_failure", model="counted")
        client.infer("counted", {"x": x}, "lane")
        with pytest.raises(RequestRejectedError):
            client.infer("counted", {"x": np.float32([-1])}, "reference")
        # Triton alone would miss the first and take the second for a success.
        reaches(server, successes + 1, "nv_inference_request_success", model="counted")
        assert metric(server, "nv_inference_request_failure", model="counted") == failures + 1
        assert metric(server, "amdinfer_busy_seconds_total", model="counted") > 0
        assert metric(server, "amdinfer_fallbacks_total", model="counted") == 0
    reaches(server, 0, "amdinfer_lanes", model="counted")


@pytest.fixture
def query(server, tmp_path):
    """Asks a Prometheus that scrapes the server. The answer has the samples of the model `timed`."""
    scrapes = {
        "job_name": "triton",
        "scrape_interval": "200ms",
        "static_configs": [{"targets": [server.metrics]}],
    }
    (tmp_path / "config.yml").write_text(json.dumps({"scrape_configs": [scrapes]}))
    address = f"127.0.0.1:{free_port()}"

    def ask(expression):
        answer = json.loads(get(address, "/api/v1/query?" + urlencode({"query": expression})))
        found = [row for row in answer["data"]["result"] if row["metric"].get("model", "timed") == "timed"]
        assert "warnings" not in answer and all(row["metric"].get("version", "3") == "3" for row in found)
        return [float(row["value"][1]) for row in found]

    flags = [f"--config.file={tmp_path}/config.yml", f"--storage.tsdb.path={tmp_path}/data"]
    flags += [f"--web.listen-address={address}"]
    with running("prometheus", *flags, until=lambda: get(address, "/-/ready")):
        yield ask


def test_the_pages_and_the_dashboards_queries_give_the_truth_on_prometheus(server, query):
    def call(value, transport, sleep=0):
        with contextlib.suppress(BadStatus):
            client.infer("timed", {"x": np.float32([[value]])}, transport, parameters={"sleep": sleep})

    def scraped(requests):
        names = "amdinfer_requests_total", "amdinfer_request_seconds_count"
        wait_until(lambda: all(query(f'sum({name}{{model="timed"}})') == [requests] for name in names))

    with HttpClient(server.http) as client:
        for transport in TRANSPORTS:
            call(1, transport)
        scraped(4)
        for transport in TRANSPORTS:
            for value in [1] * 7 + [-1] * 2:
                call(value, transport)
            call(1, transport, sleep=0.26 if transport == "lane" else "a bug")
        scraped(44)
    listed = dict(re.findall(r"^\| ([^`|]+) \| `([^`]*\([^`]*)`", PAGE.replace("\\|", "|"), re.MULTILINE))
    answers = {question: query(expression) for question, expression in listed.items()}
    assert all(answers[question] for question in listed if not question.endswith("?"))
    assert 0.25 < answers["p99 latency, in seconds"][0] <= 1
    assert answers["Error rate"] == [pytest.approx(11 / 40, rel=0.15)]
    assert answers["Error rate without the callers' mistakes"] == [pytest.approx(3 / 40, rel=0.15)]
    dashboard = json.loads((CHECKOUT / "docs/grafana-dashboard.json").read_bytes())
    for target in (target["expr"] for panel in dashboard["panels"] for target in panel["targets"]):
        values = query(target.replace("$model", "timed").replace("$__rate_interval", "1m"))
        assert values or "amdinfer_worker_restarts_total" in target, target  # It begins with a restart.
        assert np.isfinite(values).all(), target


CALLER = """
import sys, numpy, amdinfer
client = amdinfer.HttpClient(sys.argv[1])
print({client.infer("traced", {"x": numpy.ones(100_000, "float32")}).transport for _ in range(3)}, flush=True)
sys.stdin.read()
"""


def test_a_callers_regions_go_with_it_and_an_unreachable_one_is_a_fallback(server, tmp_path):
    command = [sys.executable, "-c", CALLER, server.http]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as near:
        assert near.stdout.readline() == b"{'reference'}\n"
        wait_until(lambda: metric(server, "amdinfer_regions", model="traced") >= 1)
    # It listens in a folder of which the server knows nothing, as in another container.
    far = subprocess.check_output(command, input=b"", env={**os.environ, "AMDINFER_SHM_DIR": str(tmp_path)})
    assert far == b"{'wire'}\n"
    reaches(server, 0, "amdinfer_regions", model="traced")
    reaches(server, 1, "amdinfer_fallbacks_total", model="traced")
    reaches(server, 3, "amdinfer_requests_total", model="traced", transport="wire")


def spans(collector):
    """The trace id and the parent span id of each."""
    return {
        (span["traceId"], span.get("parentSpanId"))
        for body in list(collector.bodies)
        for resource in json.loads(body)["resourceSpans"]
        for scope in resource["scopeSpans"]
        for span in scope["spans"]
    }


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_traceparent_reaches_tritons_spans(server, collector, protocol):
    sent, earlier = defaultdict(set), spans(collector)

    def headers(case):
        sent[case].add(context := (secrets.token_hex(16), secrets.token_hex(8)))
        return {"traceparent": "00-{}-{}-01".format(*context)}

    kind, address = {"http": HttpClient, "grpc": GrpcClient}[protocol], getattr(server, protocol)
    inputs = {"x": np.ones(100_000, np.float32)}
    # On gRPC, Triton 2.51 reads past the end of the header, and so drops about one in twenty from any client.
    for _ in range(8 if protocol == "grpc" else 1):
        with kind(address) as client:
            client.infer("traced", inputs)
            for transport in TRANSPORTS[:3]:
                result = client.infer("traced", inputs, transport, headers=headers(transport))
                assert result.transport == transport
        with kind(address, headers=headers("client")) as client:
            client.infer("traced", inputs, "wire")
    wait_until(lambda: all(case & spans(collector) for case in sent.values()), 15, "a span for each case")
    assert {trace for trace, _ in spans(collector)} <= {trace for trace, _ in earlier.union(*sent.values())}


def test_the_page_lists_every_metric_and_a_restart_shows(server):
    kill(server.worker_pids("stream")[0])
    reaches(server, 1, "amdinfer_worker_restarts_total", model="stream")
    published = set(re.findall(r"^# TYPE (\w+)", get(server.metrics, "/metrics"), re.MULTILINE))
    ours = {name for name in published if name.startswith("amdinfer_")}
    assert ours == set(re.findall(r"^\| `(amdinfer_\w+)`", PAGE, re.MULTILINE))
    assert set(re.findall(r"\bnv_\w+", PAGE)) <= published
