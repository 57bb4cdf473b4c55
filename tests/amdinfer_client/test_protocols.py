"""What the two protocols make of proxies, slow peers, headers and errors."""

import itertools
import json
import socket
import threading

import grpc
import numpy as np
import pytest

import amdinfer
from amdinfer_client._protocols import common, wording
from amdinfer_client._protocols.base import Call
from amdinfer_client._protocols.grpc import GrpcProtocol
from amdinfer_client._protocols.http import HttpProtocol
from tests.support.scripted import http_answer, scripted_grpc, scripted_http

ENVOY = "upstream connect error or disconnect/reset before headers. "
PROXIES = [
    ("no healthy upstream", False),
    ("no available server\n", False),
    (ENVOY + "reset reason: remote connection failure, transport failure reason: delayed connect", False),
    (ENVOY + "reset reason: overflow", False),
    (ENVOY + "reset reason: connection termination", True),
    (ENVOY + "retried and the latest reset reason: remote connection failure", True),
    ("could not resolve this in time", True),
    ("Service Unavailable", True),
    ("", True),
]
VALUES = np.arange(50_000, dtype=np.float32)
OUTPUT = {"name": "y", "datatype": "FP32", "shape": [50_000], "parameters": {"binary_data_size": 200_000}}
HEAD = json.dumps({"model_version": "7", "outputs": [OUTPUT]}).encode()
BODY = HEAD + VALUES.tobytes()
OK = b"HTTP/1.1 200 OK\r\nInference-Header-Content-Length: %d\r\n" % len(HEAD)
EVENTS = b"HTTP/1.1 200 OK\r\n\r\n"


def call(**options):
    return Call("m", {"x": np.zeros(1, np.uint8)}, **options)


def chunks(data, size):
    pieces = (data[start : start + size] for start in range(0, len(data), size))
    return b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)


@pytest.mark.parametrize("status", [502, 503, 504])
@pytest.mark.parametrize(("words", "may_have_run"), PROXIES)
def test_a_proxys_answer_means_never_ran_only_on_proof(status, words, may_have_run):
    with (
        scripted_http(http_answer(words.encode(), status)) as (address, _),
        pytest.raises(amdinfer.ConnectionError) as caught,
    ):
        HttpProtocol(address).infer(call(), 10)
    assert caught.value.may_have_run is may_have_run


@pytest.mark.parametrize(("words", "may_have_run"), PROXIES)
def test_unavailable_means_never_ran_only_on_proof(words, may_have_run):
    with (
        scripted_grpc(lambda _, context: context.abort(grpc.StatusCode.UNAVAILABLE, words)) as address,
        pytest.raises(amdinfer.ConnectionError) as caught,
    ):
        GrpcProtocol(address).infer(call(), 10)
    assert caught.value.may_have_run is may_have_run


def test_a_models_own_unavailable_is_no_lost_connection():
    def answer(method, context):
        return b"" if method == "ServerLive" else context.abort(grpc.StatusCode.UNAVAILABLE, "db is down")

    with scripted_grpc(answer) as address, pytest.raises(amdinfer.BadStatus, match=r"^db is down$") as caught:
        GrpcProtocol(address).infer(call(), 10)
    assert type(caught.value) is amdinfer.BadStatus


def test_only_a_grpc_port_proves_that_an_answer_which_is_not_http_ran_nothing():
    with (
        scripted_grpc(lambda *_: b"") as address,
        pytest.raises(ConnectionError, match="gRPC port") as caught,
    ):
        HttpProtocol(address).infer(call(), 10)
    assert not caught.value.may_have_run
    with scripted_http(b"done\r\n\r\n") as (address, _), pytest.raises(amdinfer.ConnectionError) as caught:
        HttpProtocol(address).infer(call(), 10)
    assert caught.value.may_have_run


FAILED = "Failed to process the request(s) for model instance 'm_0', message: "
DIED = "Stub process 'm_0' is not healthy."


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        ("INTERNAL", FAILED + DIED, amdinfer.ConnectionError),
        ("INTERNAL", f"in ensemble 'a', in ensemble 'b', {FAILED}{DIED}", amdinfer.ConnectionError),
        ("INTERNAL", f"{FAILED}ValueError: {DIED}\n\nAt:\n  model.py(3)", amdinfer.BadStatus),
        ("INVALID_ARGUMENT", "x is not healthy", amdinfer.RequestRejectedError),
        ("INVALID_ARGUMENT", "this topic is restricted", amdinfer.RequestRejectedError),
        ("INTERNAL", "Server not ready for such a question", amdinfer.BadStatus),
        ("NOT_FOUND", "no such word", amdinfer.RequestRejectedError),
        ("NOT_FOUND", "Request for unknown model: 'm' is not found", amdinfer.ModelNotFoundError),
        ("INTERNAL", f"{DIED} [amdinfer: rejected]", amdinfer.RequestRejectedError),
        ("INTERNAL", "in ensemble 'a', too dark [amdinfer: rejected]", amdinfer.RequestRejectedError),
        ("INVALID_ARGUMENT", "Request for unknown model: 'm' [amdinfer: failed]", amdinfer.BadStatus),
    ],
)
def test_a_models_words_do_not_pick_the_class(status, message, kind):
    error = common.status_error(status, message)
    assert type(error) is kind
    assert "[amdinfer" not in str(error)
    assert wording.says(error, wording.STUB_DIED) is (kind is amdinfer.ConnectionError)


@pytest.mark.parametrize(
    "answer",
    [
        OK + b"Content-Length: %d\r\n\r\n" % len(BODY) + BODY,
        OK + b"Transfer-Encoding: chunked\r\n\r\n" + chunks(BODY, 4099) + b"0\r\n\r\n",
        OK + b"\r\n" + BODY,
        b"HTTP/1.1 100 Continue\r\n\r\n" + OK + b"Content-Length: %d\r\n\r\n" % len(BODY) + BODY,
    ],
    ids=["length", "chunks", "until closed", "after a 100"],
)
def test_every_framing_of_an_answer_reads_the_same_and_none_when_cut_short(answer):
    sent = call()
    with scripted_http([answer[:5], answer[5:70], answer[70:]], pause=0.002) as (address, _):
        assert np.array_equal(HttpProtocol(address).infer(sent, 10)["y"], VALUES)
    assert sent.answered_version == "7"
    with scripted_http(answer[:-9]) as (address, _), pytest.raises(amdinfer.BadStatus):
        HttpProtocol(address).infer(sent, 10)


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nA: ", OK + b"Content-Length: 999999\r\n\r\n" + HEAD])
def test_the_timeout_bounds_an_answer_that_drips(start):
    with (
        scripted_http(itertools.chain([start], itertools.repeat(b"a")), pause=0.01) as (address, _),
        pytest.raises(amdinfer.TimeoutError),
    ):
        HttpProtocol(address).infer(call(), 0.1)


def test_the_timeout_bounds_the_resolver(monkeypatch):
    done = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: done.wait() and [])
    with pytest.raises(amdinfer.ConnectionError, match="timed out") as caught:
        HttpProtocol("slow.invalid:1").server_live(0.05)
    done.set()
    assert not caught.value.may_have_run


def test_a_stream_has_one_timeout_for_its_first_answer_and_one_for_each_later():
    idle = itertools.repeat(b": still here\n\n")
    with (
        scripted_http(itertools.chain([EVENTS], idle), pause=0.01) as (address, _),
        pytest.raises(amdinfer.TimeoutError),
    ):
        next(HttpProtocol(address).stream(call(), 0.1, None))
    with scripted_http(itertools.chain([EVENTS + b'data: {"y": 1}\n\n'], idle), pause=0.01) as (address, _):
        answers = HttpProtocol(address).stream(call(), None, 0.1)
        assert next(answers)["y"].tolist() == [1]
        with pytest.raises(amdinfer.TimeoutError):
            next(answers)


def test_a_callers_header_replaces_ours_in_any_case():
    with scripted_http(http_answer(b'{"outputs": []}', head="Connection: close\r\n")) as (address, heads):
        protocol = HttpProtocol(
            address, headers={"HOST": "a", "Amdinfer-API-Key": "b", "x": "1"}, api_key="c"
        )
        protocol.infer(call(), 10)
        with pytest.warns(UserWarning, match="'content-LENGTH' is not sent"):
            protocol.infer(call(headers={"host": "d", "X": "2", "content-LENGTH": "9"}), 10)
    first, second = (head.lower().splitlines()[1:] for head in heads)
    assert first[:3] == ["host: a", "amdinfer-api-key: b", "x: 1"]
    assert second == ["host: d", "amdinfer-api-key: b", "x: 2", *first[3:]]


def test_grpc_sends_each_header_once_and_refuses_what_it_cannot_carry():
    seen = []
    with scripted_grpc(lambda _, context: seen.extend(context.invocation_metadata()) or b"") as address:
        protocol = GrpcProtocol(address, headers={"Host": "a", "User-Agent": "mine", "X": "1"}, api_key="")
        protocol.infer(call(headers={"x": "2"}), 10)
        for headers in ({"a!": "1"}, {"a-bin": "1"}, {"a": "\t"}, {1: "a"}, {"a\nb": ""}):
            with pytest.raises(amdinfer.InvalidArgumentError, match="cannot be sent"):
                protocol.infer(call(headers=headers), 10)
    assert [value for name, value in seen if name == "x"] == ["2"]
    assert dict(seen)["user-agent"].startswith("mine ")


def test_a_streams_first_error_is_not_the_requests_fault_for_being_a_400():
    answer = http_answer(b'data: {"error": "%s"}\n\n' % DIED.encode(), 400)
    with scripted_http(answer) as (address, _), pytest.raises(amdinfer.ConnectionError, match="died"):
        next(HttpProtocol(address).stream(call(), 10, 10))


def test_two_answers_to_one_request_are_refused():
    with (
        scripted_http(2 * http_answer(b"{}")) as (address, _),
        amdinfer.HttpClient(address) as client,
        pytest.raises(amdinfer.ConnectionError, match="two answers to one request"),
    ):
        client.serverMetadata()
