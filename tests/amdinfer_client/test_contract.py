"""One contract, on all four clients, against a real Triton."""

import asyncio
import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

import amdinfer
import shm
from amdinfer import DataType
from tests.support.api_models import request, tensor, text, write_repository
from tests.support.media import bgr_of, write_video
from tests.support.onnx_models import write_onnx
from tests.support.triton import free_port

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = np.ones((2, 3), np.float32)
PAYLOADS = [b"", b"\0", b"trailing\0\0", b"\xff\xfe\x80", "żółw 🐢\r\n".encode(), bytes(range(256)) * 1024]


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    models = ["mirror", "subtract", "count", "strings", "to_float", "spell", "halve"]
    repository = write_repository(tmp_path_factory.mktemp("repository"), *models, "broken")
    http, grpc = free_port(), free_port()
    with amdinfer.Server() as server:
        server.setModelRepository(repository)
        server.startHttp(http)
        server.startGrpc(grpc)
        made = {
            "http": amdinfer.HttpClient(f"http://127.0.0.1:{http}/"),
            "grpc": amdinfer.GrpcClient(f"127.0.0.1:{grpc}"),
            "native": amdinfer.NativeClient(),
            "websocket": amdinfer.WebSocketClient(f"ws://127.0.0.1:{http}", f"127.0.0.1:{http}"),
        }
        amdinfer.waitUntilServerReady(made["http"])
        onnx_file = repository / "to_float/1/model.onnx"
        with ThreadPoolExecutor(10) as pool:
            loads = [pool.submit(made["grpc"].modelLoad, name) for name in models]
            loads += [
                pool.submit(made["http"].workerLoad, name)
                for name in ("echo", "echoMulti", "InvertImage", "invertvideo")
            ]
            loads += [
                pool.submit(made["native"].workerLoad, "migraphx", {"model": onnx_file, "provider": "cpu"})
            ]
            for load in loads:
                load.result()
        yield made
        for client in made.values():
            client.__exit__()


@pytest.fixture(params=["http", "grpc", "native", "websocket"])
def client(request, clients):
    return clients[request.param]


def only_output(response):
    assert not response.isError()
    (output,) = response.getOutputs()
    return output


def subtraction(offset=0):
    return request(tensor(A + offset, "f"), tensor(B, "f"))


def rows_seen(responses):
    return [int(response.getOutputs()[1].getInt32Data()[0]) for response in responses]


class TestServer:
    def test_health_and_metadata(self, client):
        assert client.serverLive() is True and client.serverReady() is True
        metadata = client.serverMetadata()
        assert (metadata.name, metadata.version, type(metadata.extensions)) == ("amdinfer", "0.3.0", set)
        assert amdinfer.serverHasExtension(client, "ptzendnn") == bool(importlib.util.find_spec("torch"))
        assert not amdinfer.serverHasExtension(client, "aks")
        assert client.hasHardware("DPUCADF8H", 99) is False

    def test_every_client_sees_the_same_endpoints(self, client):
        assert {"echo", "echomulti", "invertimage", "mirror"} <= set(client.modelList())
        assert client.workerLoad("ECHO", amdinfer.RequestParameters()) == "echo"
        assert client.modelLoad("mirror") is None
        assert (
            client.modelReady("echo")
            and client.modelReady("echo", "1")
            and not client.modelReady("echo", "7")
        )

    def test_model_metadata(self, client):
        inverter = client.modelMetadata("invertimage")
        assert (inverter.name, inverter.getPlatform(), inverter.isReady()) == ("InvertImage", "CPU", True)
        assert [one.datatype for one in inverter.getInputs()] == [DataType.UINT8, DataType.STRING]
        subtract = client.modelMetadata("subtract")
        assert [(one.name, one.shape) for one in subtract.getInputs()] == [
            ("a", [-1, 2, 3]),
            ("b", [-1, 2, 3]),
        ]
        assert [one.getName() for one in subtract.getOutputs()] == ["difference", "rows"]

    def test_unknown_names(self, client):
        assert client.modelReady("absent") is False
        client.modelUnload("absent")
        client.workerUnload("absent")
        for call in (
            client.modelMetadata,
            client.modelLoad,
            client.workerLoad,
            lambda name: client.modelInfer(name, request(tensor([1], "I"))),
        ):
            with pytest.raises(amdinfer.ModelNotFoundError, match="absent") as caught:
                call("absent")
            # What each of amdinfer's own clients raises here.
            for kind in (amdinfer.BadStatus, amdinfer.InvalidArgumentError, amdinfer.FileNotFoundError):
                assert isinstance(caught.value, kind)

    def test_a_missing_model_file_is_named(self, client):
        with pytest.raises(amdinfer.BadStatus, match=r"absent\.onnx"):
            client.workerLoad("xmodel", {"model": "absent.onnx", "provider": "cpu"})
        assert client.serverReady()

    def test_a_wait_for_a_failed_model_gives_the_cause(self, clients):
        with pytest.raises(amdinfer.BadStatus, match="the weights are on fire"):
            clients["grpc"].modelLoad("broken")
        for client in clients.values():
            with pytest.raises(amdinfer.BadStatus, match="the weights are on fire"):
                amdinfer.waitUntilModelReady(client, "broken")
            assert client.serverReady()

    def test_waits_end(self, client):
        amdinfer.waitUntilModelReady(client, "echo", timeout=None)
        amdinfer.waitUntilModelNotReady(client, "absent")
        with pytest.raises(TimeoutError, match="'unheard_of'"):
            amdinfer.waitUntilModelReady(client, "unheard_of", timeout=0.02)
        with pytest.raises(amdinfer.TimeoutError, match="still ready"):
            amdinfer.waitUntilModelNotReady(client, "echo", timeout=0.02)


class TestRequests:
    def test_echo_with_no_name_and_no_datatype(self, client):
        bare = amdinfer.InferenceRequestInput()
        bare.shape = [1]
        bare.setUint32Data([2**32 - 1])
        sent = request(bare)
        sent.id = "żółw 1"
        response = client.modelInfer("echo", sent)
        output = only_output(response)
        assert (response.model, response.id) == ("echo", "żółw 1")
        assert (output.name, output.shape, output.datatype) == ("", [1], DataType.UINT32)
        assert output.getUint32Data().tolist() == [0] and output.parameters.empty()

    def test_amdinfer_workers_go_by_position_whatever_the_names(self, client):
        sent = request(tensor([1], "I", name="input1"), tensor([2, 3], "I", name="input0"))
        response = client.modelInfer("echomulti", sent)
        assert response.model == "echoMulti"
        assert [(one.name, one.getUint32Data().tolist()) for one in response.getOutputs()] == [
            ("input1", [1]),
            ("input1", [2, 3, 1, 2]),
            ("input1", [3, 1, 2]),
        ]

    def test_requested_outputs_rename_or_select(self, client):
        def names(model, sent, *asked):
            for name in asked:
                output = amdinfer.InferenceRequestOutput()
                output.name = name
                sent.addOutputTensor(output)
            return [one.name for one in client.modelInfer(model, sent).getOutputs()]

        assert names("echo", request(tensor([1], "I", name="in")), "mine", "surplus") == ["mine"]
        assert names("subtract", subtraction()) == ["difference", "rows"]
        assert names("subtract", subtraction(), "rows") == ["rows"]

    @pytest.mark.parametrize(
        ("given", "returned"), [([6], [2, 3]), ([2, 3], [2, 3]), ([1, 6], [1, 2, 3]), ([1, 2, 3], [1, 2, 3])]
    )
    def test_the_batch_axis_comes_back_only_if_it_was_sent(self, client, given, returned):
        response = client.modelInfer("subtract", request(tensor(A, "f", given), tensor(B, "f", given)))
        difference = response.getOutputs()[0]
        assert difference.shape == returned
        np.testing.assert_array_equal(difference.getFp32Data(), (A - B).ravel())

    @pytest.mark.parametrize("shape", [[6], [1, 2, 3], [3, 2]])
    def test_migraphx_takes_any_shape_and_drops_the_batch_axis(self, client, shape):
        response = client.modelInfer("migraphx", request(tensor(A, "q", shape, name="mine")))
        output = only_output(response)
        assert (response.model, output.name) == ("migraphx", "mine")
        np.testing.assert_array_equal(np.asarray(output), A, strict=True)

    def test_names_beat_positions_when_all_match(self, client):
        sent = request(tensor(B, "f", name="b"), tensor(A, "f", name="a"))
        np.testing.assert_array_equal(client.modelInfer("subtract", sent).getOutputs()[0], A - B)

    def test_the_quickstart(self, client):
        numbers = amdinfer.InferenceRequestInput()
        numbers.name = "input_0"
        numbers.datatype = DataType.INT64
        numbers.shape = [2, 3]
        numbers.setInt64Data([1, 2, 3, 4, 5, 6])
        output = only_output(client.modelInfer("to_float", request(numbers)))
        assert (output.shape, output.datatype, output.getSize()) == ([2, 3], DataType.FP32, 6)
        assert output.getFp32Data().tolist() == [1, 2, 3, 4, 5, 6]

    def test_a_held_array_is_read_when_the_request_is_sent(self, client):
        value = np.array([1], np.uint32)
        sent = request(tensor(value, "I"))
        first = client.modelInfer("echo", sent)
        value[0] = 10
        second = client.modelInfer("echo", sent)
        assert [only_output(one).getUint32Data()[0] for one in (first, second)] == [2, 11]

    @pytest.mark.parametrize("model", ["mirror", "strings"])
    def test_text_and_binary_come_back_byte_for_byte(self, client, model):
        for payload in PAYLOADS:
            output = client.modelInfer(model, request(text(payload))).getOutputs()[0]
            assert (output.datatype, output.shape) == (DataType.STRING, [len(payload)])
            assert bytes(output.getStringData()) == payload

    def test_parameters_reach_the_worker(self, client):
        data = text("x")
        data.parameters.put("own", 1)
        data.parameters.put("both", "input")
        sent = request(data, both="request", flag=True, half=0.5, big=2**40, timeout="soon", priority=3)
        seen = json.loads(bytes(client.modelInfer("mirror", sent).getOutputs()[1].getStringData()))
        expected = {"own": 1, "both": "request", "flag": True, "half": 0.5, "big": 2**40}
        assert seen == {**expected, "amdinfer_timeout": "soon", "amdinfer_priority": 3}

    def test_images_travel_by_reference_or_as_text(self, client, tmp_path):
        image = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
        built = amdinfer.ImageInferenceRequest(image)
        assert shm.is_shared(np.asarray(built.getInputs()[0]))
        for sent in (built, request(tensor(image, "B"))):
            response = client.modelInfer("invertimage", sent)
            assert response.transport == (
                "lane" if isinstance(client, amdinfer.NativeClient) else "reference"
            )
            np.testing.assert_array_equal(np.asarray(only_output(response)), 255 - image, strict=True)

        cv2.imwrite(str(tmp_path / "dark.png"), np.full((8, 16, 3), 10, np.uint8))
        sent = amdinfer.ImageInferenceRequest(str(tmp_path / "dark.png"), False)
        output = only_output(client.modelInfer("invertimage", sent))
        assert (output.name, output.datatype) == ("input0", DataType.STRING)
        np.testing.assert_allclose(bgr_of(output.getStringData()), np.full((8, 16, 3), 245), atol=2)

    @pytest.mark.parametrize(
        ("model", "tensors", "message"),
        [
            ("echo", [], "has 0 input"),
            ("echo", [tensor([1], "I")] * 2, "has 2 input"),
            ("echo", [amdinfer.InferenceRequestInput()], "has no data"),
            ("echo", [tensor([1, 2], "I", [3])], r"holds 2 elements of UINT32, but its shape \[3\] takes 3"),
            ("echo", [tensor([1, 2], "I", [1])], r"holds 2 elements of UINT32, but its shape \[1\] takes 1"),
            ("echo", [tensor([1], "d")], "is FP64; expected 'input' UINT32"),
            ("subtract", [tensor(A, "f")], "'b'"),
            (
                "subtract",
                [tensor(A.T, "f"), tensor(B, "f")],
                r"shape \[3, 2\]; expected 'a' FP32 \[-1, 2, 3\]",
            ),
            (
                "subtract",
                [tensor(A, "f", name="b"), tensor(B, "f", name="typo")],
                "neither all named nor ordered",
            ),
        ],
    )
    def test_a_bad_request_says_what_was_expected(self, client, model, tensors, message):
        with pytest.raises(amdinfer.RequestRejectedError, match=message):
            client.modelInfer(model, request(*tensors))

    def test_a_workers_refusal_is_raised(self, client):
        with pytest.raises(amdinfer.BadStatus, match="not today"):
            client.modelInfer("mirror", request(text("x"), refuse="not today"))

    def test_a_call_times_out_and_the_next_gets_its_own_answer(self, client, tmp_path):
        gate = tmp_path / "gate"
        try:
            with pytest.raises(amdinfer.TimeoutError):
                client.modelInfer("mirror", request(text("slow"), until=str(gate)), timeout=0.05)
        finally:
            gate.touch()
        response = client.modelInfer("mirror", request(text("next")))
        assert bytes(response.getOutputs()[0].getStringData()) == b"next"

    @pytest.mark.parametrize("transport", ["wire", "reference", "lane"])
    def test_a_transport_can_be_named(self, client, transport):
        assert (
            client.modelInfer("echo", request(tensor([1], "I")), transport=transport).transport == transport
        )
        result = client.infer("echo", {"input": np.array([1], np.uint32)}, transport)
        assert (result.transport, result["output"].tolist()) == (transport, [2])


class TestOverlap:
    def test_ordered_requests_overlap(self, client):
        responses = amdinfer.inferAsyncOrdered(client, "subtract", [subtraction(i) for i in range(24)])
        assert [one.getOutputs()[0].getFp32Data()[1] for one in responses] == list(range(24))
        assert max(rows_seen(responses)) > 1
        assert amdinfer.inferAsyncOrdered(client, "subtract", []) == []

    def test_any_number_of_waves(self, client):
        requests = [subtraction(i) for i in range(14)]
        responses = amdinfer.inferAsyncOrderedBatched(client, "subtract", requests, batch_sizes=4)
        assert [one.getOutputs()[0].getFp32Data()[1] for one in responses] == list(range(14))
        assert 1 < max(rows_seen(responses)) <= 4

    def test_parallel_infer_returns_the_responses(self, client):
        responses = amdinfer.parallel_infer(client, "subtract", [[A + i, B] for i in range(12)], 4)
        assert [one.getOutputs()[0].getFp32Data()[1] for one in responses] == list(range(12))
        assert 1 < max(rows_seen(responses)) <= 4

    def test_the_first_failure_is_raised(self, client):
        requests = [
            request(text("x")),
            request(text("x"), refuse="first"),
            request(text("x"), refuse="second"),
        ]
        with pytest.raises(amdinfer.BadStatus, match="first"):
            amdinfer.inferAsyncOrdered(client, "mirror", requests)

    def test_asyncio(self, client):
        async def run():
            responses = await asyncio.gather(
                *(client.modelInferAsync("subtract", subtraction()) for _ in range(8))
            )
            result = await client.infer_async("echo", {"input": np.array([4], np.uint32)}, timeout=30)
            inputs = {"text": amdinfer.stringToArray("n")}
            answers = [one async for one in client.stream_async("count", inputs, parameters={"count": 2})]
            with pytest.raises(amdinfer.ModelNotFoundError):
                await client.modelInferAsync("absent", subtraction())
            return responses, result, answers

        responses, result, answers = asyncio.run(run())
        assert max(rows_seen(responses)) > 1
        assert result["output"].tolist() == [5]
        assert [one["message_text"].tobytes() for one in answers] == [b"n0", b"n1"]


class TestStreams:
    @pytest.fixture
    def socket(self, clients):
        yield clients["websocket"]
        clients["websocket"].close()

    def test_every_client_streams_binary_data(self, client):
        for payload in PAYLOADS[:-1]:
            responses = client.modelInferStream("count", request(text(payload), count=2))
            assert [bytes(only_output(one).getStringData()) for one in responses] == [
                payload + b"0",
                payload + b"1",
            ]

    def test_messages_keep_their_order_and_the_request_may_be_reused(self, socket):
        sent = request(text("a"), count=100)
        socket.modelInferWs("COUNT", sent)
        sent.getInputs()[0].setStringData("é")
        sent.getInputs()[0].shape = [2]
        socket.modelInferWs("count", sent)
        assert [socket.modelRecv() for _ in range(200)] == [f"{key}{i}" for key in "aé" for i in range(100)]
        with pytest.raises(amdinfer.BadStatus, match="no message is on its way"):
            socket.modelRecv()

    def test_a_script_streams_its_own_video(self, socket, tmp_path):
        video = write_video(tmp_path / "my clip.avi", np.zeros((3, 16, 32, 3), np.uint8))
        for count, frames in ((2, 2), (99, 3)):
            path = text(str(video))
            path.parameters.put("count", count)
            socket.modelInferWs("InvertVideo", request(path, key="k"))
            rate, *images = (json.loads(socket.modelRecv())["data"]["img"] for _ in range(1 + frames))
            assert float(rate) == 15 and all(image.startswith("data:image/jpg;base64,") for image in images)
            with pytest.raises(amdinfer.BadStatus, match="no message is on its way"):
                socket.modelRecv()

    def test_a_unary_model_gives_one_message(self, socket):
        socket.modelInferWs("mirror", request(text(b"\xff\0")))
        assert asyncio.run(socket.modelRecvAsync()).encode(errors="surrogateescape") == b"\xff\0"

    def test_a_workers_error_is_a_message(self, socket):
        socket.modelInferWs("count", request(text("a"), count=1, refuse="out of film"))
        assert socket.modelRecv() == "a0"
        assert "out of film" in socket.modelRecv()

    def test_an_unknown_model_raises_where_amdinfer_hangs(self, socket):
        with pytest.raises(amdinfer.ModelNotFoundError):
            socket.modelInferWs("absent", request(text("a")))

    def test_a_receive_times_out_and_loses_nothing(self, socket, tmp_path):
        gate = tmp_path / "gate"
        try:
            socket.modelInferWs("count", request(text("a"), count=1, until=str(gate)))
            with pytest.raises(amdinfer.TimeoutError):
                socket.modelRecv(timeout=0.01)
        finally:
            gate.touch()
        assert socket.modelRecv() == "a0"

    def test_close_abandons_a_stream_and_the_client_goes_on(self, socket):
        socket.modelInferWs("count", request(text("old"), count=500, sleep=0.001))
        assert socket.modelRecv() == "old0"
        socket.close()
        socket.modelInferWs("count", request(text("new"), count=1))
        assert socket.modelRecv() == "new0"


def test_an_endpoint_that_another_client_replaced(clients, tmp_path):
    """The cached signature and plan of the old model must not be used for the new one."""
    old = request(tensor(A, "q"))
    for client in clients.values():
        client.modelInfer("migraphx", old)
    negation = write_onnx(tmp_path, "(int64[n, 3, 2] x) => (int64[n, 3, 2] y) { y = Neg(x) }")
    with amdinfer.NativeClient() as other:
        amdinfer.unloadModels(other, ["migraphx"])
        amdinfer.waitUntilModelNotReady(other, "migraphx")
        assert other.workerLoad("migraphx", {"model": negation, "provider": "cpu"}) == "migraphx"
    for client in clients.values():
        np.testing.assert_array_equal(only_output(client.modelInfer("migraphx", old)), -A.reshape(3, 2))


@pytest.mark.parametrize("words", [[], [b""], [b"\0"], PAYLOADS[:-1], [bytes(range(256))]])
def test_a_stream_carries_any_strings_exactly(client, words):
    answers = list(client.stream("spell", {"words": np.array(words, object)}))
    assert [answer["word"].tolist() for answer in answers] == [[word] for word in [*words, b"end"]]
    assert answers[-1]["all"].tolist() == words


def test_a_stream_takes_an_empty_input(client):
    answers = client.stream("count", {"text": np.zeros(0, np.uint8)}, parameters={"count": 2})
    assert [answer["message_text"].tobytes() for answer in answers] == [b"0", b"1"]


@pytest.mark.parametrize("size", [3, 6000])
def test_bfloat16(client, size):
    values = np.resize([1.0, -3.0, 2.0**100], size)
    one = amdinfer.InferenceRequestInput(values, [size], DataType.BF16)
    output = only_output(client.modelInfer("halve", request(one), transport="wire"))
    assert output.datatype == client.modelMetadata("halve").getInputs()[0].datatype == DataType.BF16
    assert output.getBf16Data().astype(float).tolist() == (values / 2).tolist()
