"""Real Hugging Face models, from `amdinfer add` to each kind of caller, against their libraries' answers."""

import base64
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import openai
import pytest
import tritonclient.grpc
import tritonclient.http

import shm
from amdinfer_client import GrpcClient, HttpClient, InferenceStage, RequestRejectedError
from amdinfer_server.cli import main
from tests.support.front_door import call
from tests.support.hugging_face import references, run_amdinfer
from tests.support.observe import metric
from tests.support.triton import CHECKOUT, RunningServer, wait_until

pytestmark = pytest.mark.timeout(1800)  # The first run downloads and exports the models.
KINDS = ("embedder", "small", "sentiment", "reranker", "vit", "resnet18")


@pytest.fixture(scope="module")
def known():
    return json.loads((references() / "answers.json").read_text())


@pytest.fixture(scope="module")
def repository(known, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    sources = {**known["models"], "small": references() / "small"}
    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(
            lambda name: run_amdinfer("add", sources[name], "-n", name, "-r", folder, "--no-trial"), KINDS
        ):
            assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def server(repository):
    """Its Python has neither transformers nor timm."""
    with RunningServer(repository, "--gateway=true") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with HttpClient(server.http) as made:
        yield made


def photo_files(known):
    return [references() / name for name in known["photos"]]


def columns(known, kind):
    if kind in ("vit", "resnet18"):
        return {"image": [file.read_bytes() for file in photo_files(known)]}
    if kind == "reranker":
        return dict(zip(("query", "document"), map(list, zip(*known["pairs"], strict=True)), strict=True))
    return {"text": known["texts"]}


def check(known, kind, outputs, rows=slice(None)):
    expected = known[kind][rows]
    if kind in ("embedder", "small"):
        np.testing.assert_allclose(outputs["embedding"], expected, atol=1e-5 if kind == "embedder" else 1e-4)
    elif kind == "reranker":
        np.testing.assert_allclose(np.ravel(outputs["score"]), expected, atol=1e-3)
    elif kind == "sentiment":
        scores = [[each["NEGATIVE"], each["POSITIVE"]] for each in expected]
        np.testing.assert_allclose(outputs["scores"], scores, atol=1e-4)
        assert labels(outputs) == [max(each, key=each.get) for each in expected]
    elif kind == "vit":
        best = -np.sort(-np.array(outputs["scores"]))[:, :5]
        np.testing.assert_allclose(best, [[each["score"] for each in top] for top in expected], atol=1e-4)
        assert labels(outputs) == [top[0]["label"] for top in expected]
    else:
        powers = np.exp(expected)
        np.testing.assert_allclose(outputs["scores"], powers / powers.sum(1, keepdims=True), atol=1e-4)


def labels(outputs):
    return [label if isinstance(label, str) else label.decode() for label in np.ravel(outputs["label"])]


def joined(results):
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


@pytest.mark.parametrize("kind", KINDS)
def test_the_client_gets_the_librarys_answer(known, client, kind):
    check(known, kind, client.infer(kind, columns(known, kind)))


@pytest.mark.parametrize("kind", KINDS)
def test_the_stage_gets_it_a_row_at_a_time(known, client, kind):
    given = columns(known, kind)
    items = [dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True)][:2]
    results = list(InferenceStage(client, kind).map({k: [v] for k, v in item.items()} for item in items))
    check(known, kind, joined(results), slice(2))


@pytest.mark.parametrize("kind", KINDS)
def test_plain_tritonclient_gets_it(known, server, kind):
    for library, address in ((tritonclient.http, server.http), (tritonclient.grpc, server.grpc)):
        inputs = []
        for name, values in columns(known, kind).items():
            inputs.append(library.InferInput(name, [2, 1], "BYTES"))
            inputs[-1].set_data_from_numpy(np.array(values[:2], object).reshape(2, 1))
        with library.InferenceServerClient(address) as plain:
            result = plain.infer(kind, inputs)
        outputs = {name: result.as_numpy(name) for name in ("embedding", "score", "scores", "label")}
        check(known, kind, outputs, slice(2))


def test_tritons_own_port_needs_no_gateway(known, repository):
    body = {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [2, 1], "data": known["texts"][:2]}]}
    with RunningServer(
        repository, "--gateway=false", "--model-control-mode=explicit", "--load-model=small"
    ) as plain:
        outputs = call(plain.http, "/v2/models/small/infer", body).json["outputs"]
        with GrpcClient(plain.grpc) as client:
            for transport in ("wire", "auto"):
                check(known, "small", client.infer("small", columns(known, "small"), transport))
    check(
        known, "small", {each["name"]: np.reshape(each["data"], each["shape"]) for each in outputs}, slice(2)
    )


@pytest.fixture
def infer(server, capsys):
    def run(*words):
        status = main(["infer", *map(str, words), "--server", server.http, "--json"])
        out, err = capsys.readouterr()
        assert status == 0, err
        return [json.loads(line)["outputs"] for line in out.splitlines()]

    return run


@pytest.mark.parametrize("kind", KINDS)
def test_the_infer_command_gets_it(known, infer, kind):
    words = photo_files(known)[:2] if kind in ("vit", "resnet18") else known["texts"][:2]
    answers = infer(kind, *[f"query={known['pairs'][0][0]}"] * (kind == "reranker"), *words)
    results = [{name: output["data"] for name, output in answer.items()} for answer in answers]
    check(known, kind, joined(results), slice(2))
    if kind == "resnet18":
        assert "cat" in answers[0]["scores"]["top"][0][0]["label"] and "cat" in labels(results[0])[0]


def test_raw_tokens_get_the_networks_own_output_too(known, client, infer, tmp_path):
    tokens = {name: shm.empty(np.shape(values), np.int64) for name, values in known["tokens"].items()}
    for name, array in tokens.items():
        array[:] = known["tokens"][name]
        np.save(tmp_path / name, array)
    result = client.infer("embedder", tokens)
    assert result.transport != "wire"
    check(known, "embedder", result, slice(2))
    np.testing.assert_allclose(result["last_hidden_state"], known["hidden"], atol=1e-4)
    assert result["token_count"].tolist() == known["token_counts"][:2]
    # Without a mask every token counts, and a request of any size is taken.
    many = client.infer("embedder", {"input_ids": tokens["input_ids"][1:].repeat(150, axis=0)})
    np.testing.assert_allclose(many["embedding"], known["embedder"][1:2] * 150, atol=1e-5)
    files = [tmp_path / f"{name}.npy" for name in ("input_ids", "attention_mask", "token_type_ids")]
    (answer,) = infer("embedder", *files)
    np.testing.assert_allclose(answer["last_hidden_state"]["data"], known["hidden"], atol=1e-4)


def test_raw_pixels_get_the_logits(known, client):
    pixels = np.fromfile(references() / "pixels", np.float32).reshape(-1, 3, 224, 224)
    result = client.infer("resnet18", {"pixel_values": pixels})
    np.testing.assert_allclose(result["logits"], known["resnet18"], atol=1e-3)


def test_a_long_text_is_cut_and_a_pair_is_joined_as_the_library_does_it(known, client):
    counts = client.infer("embedder", {"text": known["texts"]})["token_count"].tolist()
    assert counts == known["token_counts"] and counts[-1] == 256
    pair = client.infer("sentiment", {"text": known["texts"][:1], "text_pair": known["texts"][3:4]})
    check({"sentiment": known["sentiment_of_pair"]}, "sentiment", pair)


def test_json_carries_a_photo_in_base64(known, server):
    text = base64.b64encode(photo_files(known)[0].read_bytes()).decode()
    data = [text, f"data:image/png;base64,{text}"]
    body = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [2, 1], "data": data}]}
    outputs = call(server.http, "/v2/models/resnet18/infer", body).json["outputs"]
    scores = next(np.reshape(each["data"], each["shape"]) for each in outputs if each["name"] == "scores")
    check({"resnet18": known["resnet18"][:1] * 2}, "resnet18", {"scores": scores})


def test_texts_of_different_lengths_from_different_callers_share_calls(known, server, client):
    texts = ["word " * (1 + number % 40) for number in range(200)]
    together = client.infer("embedder", {"text": texts[:40]})["embedding"].copy()

    def caller(first):
        with HttpClient(server.http) as own:
            return [own.infer("embedder", {"text": [text]})["embedding"][0] for text in texts[first::20]]

    requests = metric(server, "amdinfer_requests_total", model="embedder")
    before = metric(server, "amdinfer_worker_calls_total", model="embedder")
    with ThreadPoolExecutor(20) as pool:
        for first, rows in enumerate(pool.map(caller, range(20))):
            np.testing.assert_allclose(rows, together[np.arange(first, 200, 20) % 40], atol=1e-5)
    wait_until(lambda: metric(server, "amdinfer_requests_total", model="embedder") >= requests + 200)
    assert 0 < metric(server, "amdinfer_worker_calls_total", model="embedder") - before < 100


@pytest.mark.parametrize(
    ("model", "inputs", "said"),
    [
        ("embedder", {"text": [b"caf\xe9"]}, "not UTF-8"),
        ("embedder", {"text": ["x" * (2**20 + 1)]}, "the limit is 1,048,576"),
        ("embedder", {"text": ["a"], "input_ids": np.int64([[101]])}, "send either 'text'"),
        ("embedder", {"attention_mask": np.int64([[1]])}, "send either 'text'"),
        ("embedder", {"input_ids": np.int64([[40_000]])}, "vocabulary"),
        ("embedder", {"input_ids": np.ones((1, 513), np.int64)}, "513 tokens"),
        ("reranker", {"query": ["a"]}, "'query' and 'document'"),
        ("resnet18", {"image": ["cat.jpg"]}, "not its name"),
        ("resnet18", {"image": [b"\xff\xd8 cut short"]}, "cannot be used"),
        ("resnet18", {"image": [b"P5 1 60000 255\n" + b"\xff" * 60000]}, "too narrow"),
    ],
)
def test_bad_input_is_refused_with_its_cause(client, model, inputs, said):
    with pytest.raises(RequestRejectedError, match=said):
        client.infer(model, inputs)


@pytest.fixture(scope="module", params=["front door", "amdinfer gateway"])
def openai_client(request, server):
    with ExitStack() as stack:
        address = server.http
        if request.param == "amdinfer gateway":
            command = [
                sys.executable,
                "-m",
                "amdinfer_server.cli",
                "gateway",
                "--port=0",
                "--server",
                address,
            ]
            gateway = stack.enter_context(
                subprocess.Popen(
                    command,
                    cwd=CHECKOUT,
                    stdout=subprocess.PIPE,
                    env={**os.environ, "AMDINFER_API_KEY": "key"},
                )
            )
            stack.callback(gateway.terminate)
            address = f"127.0.0.1:{int(gateway.stdout.readline().split()[-1])}"
        yield stack.enter_context(
            openai.OpenAI(base_url=f"http://{address}/v1", api_key="key", max_retries=0)
        )


def test_openais_client_gets_embeddings(known, openai_client):
    for options in ({}, {"encoding_format": "float", "dimensions": 384, "user": "me"}):
        reply = openai_client.embeddings.create(model="embedder", input=known["texts"], **options)
        check(known, "embedder", {"embedding": [each.embedding for each in reply.data]})
        assert [each.index for each in reply.data] == list(range(len(known["texts"])))
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(known["token_counts"])
    (one,) = openai_client.embeddings.create(model="owner/embedder", input=known["texts"][0]).data
    check(known, "embedder", {"embedding": [one.embedding]}, slice(1))
    assert len(openai_client.embeddings.create(model="small", input=["a"] * 2048).data) == 2048


@pytest.mark.parametrize(
    ("asked", "status", "said"),
    [
        ({"model": "absent"}, 404, "no model 'absent'"),
        ({"model": "a b?"}, 404, "no model"),
        ({"model": "sentiment"}, 400, "name an embedding model"),
        ({"model": "resnet18"}, 400, "text"),
        ({"input": []}, 400, "from 1 to 2,048"),
        ({"input": ["a"] * 2049}, 400, "from 1 to 2,048"),
        ({"input": [[1, 2]]}, 400, "token ids"),
        ({"input": "x" * (2**20 + 1)}, 400, "the limit is"),
        ({"dimensions": 64}, 400, "only 384"),
        ({"encoding_format": "int8"}, 400, "'float' or 'base64'"),
        ({"extra_body": {"truncate": False}}, 400, "'truncate' is not supported"),
    ],
)
def test_openais_client_understands_a_refusal(openai_client, asked, status, said):
    with pytest.raises(openai.APIStatusError) as raised:
        openai_client.embeddings.create(**{"model": "embedder", "input": "a", **asked})
    assert raised.value.status_code == status and said in raised.value.body["message"]
