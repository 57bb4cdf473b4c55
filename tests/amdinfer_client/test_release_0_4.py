"""Scripts in amdinfer 0.4's style: `cplusplus`, chains, and its names for what comes back."""

import base64

import cv2
import numpy as np
import pytest

import amdinfer
from amdinfer import DataType, ParameterMap
from tests.support.api_models import request, tensor, text

PIXELS = np.full((16, 24, 3), (10, 100, 200), np.uint8)


def stock(*models):
    return ["CPlusPlus"] * len(models), [ParameterMap(["model"], [model]) for model in models]


def picture():
    encoded = amdinfer.stringToArray(base64.b64encode(cv2.imencode(".png", PIXELS)[1]))
    return request(amdinfer.InferenceRequestInput(encoded, encoded.shape, data_type=DataType.BYTES))


@pytest.fixture(scope="module")
def client():
    with amdinfer.Server() as server, amdinfer.NativeClient(server) as client:
        yield client


def test_a_chain_decodes_inverts_and_encodes(client):
    endpoints = amdinfer.loadEnsemble(client, *stock("base64_decode", "invert_image", "base64_encode"))
    response = client.modelInfer(endpoints[0], picture())
    (output,) = response.getOutputs()
    assert (response.model, output.name, output.datatype.str()) == ("invert_image", "output", "BYTES")
    negative = cv2.imdecode(
        np.frombuffer(base64.b64decode(output.getStringData()), np.uint8), cv2.IMREAD_COLOR
    )
    assert np.abs(negative.astype(int) - ~PIXELS).max() <= 2
    assert [one.datatype.str() for one in client.modelMetadata(endpoints[0]).getInputs()] == ["BYTES"]

    alone = client.modelInfer(endpoints[2], amdinfer.ImageInferenceRequest(PIXELS))
    assert (alone.model, client.modelMetadata(endpoints[2]).name) == ("", "CPlusPlus")
    with pytest.raises(amdinfer.RequestRejectedError, match="Decoded image is empty"):
        client.modelInfer(endpoints[0], request(text("no image")))
    with pytest.raises(amdinfer.RequestRejectedError, match="no pixels"):
        client.infer(endpoints[2], {"image": PIXELS[:0]})
    amdinfer.unloadModels(client, endpoints)
    assert not set(endpoints) & set(client.modelList())


def test_the_load_decides_how_outputs_are_named(client):
    def names(endpoint, *values):
        response = client.modelInfer(endpoint, request(*(tensor(one, "I", name="mine") for one in values)))
        return [response.model, *(output.name for output in response.getOutputs())]

    (several,) = amdinfer.loadEnsemble(client, *stock("echo_multi"))
    assert names(several, [1], [2, 3]) == ["echo_multi", "output0", "output1", "output2"]
    assert names(client.workerLoad("echo", amdinfer.RequestParameters()), [1]) == ["echo", "mine"]
    assert names(client.workerLoad("echo", ParameterMap()), [1]) == ["echo", ""]


def test_a_chain_that_fails_to_load_names_the_step_and_leaves_nothing(client):
    before = client.modelList()
    with pytest.raises(amdinfer.ModelNotFoundError, match=r"step 1 of 2 \(CPlusPlus\): .*'absent'"):
        amdinfer.loadEnsemble(client, *stock("absent", "echo"))
    assert client.modelList() == before
    with pytest.raises(TypeError, match="a list of workers"):
        amdinfer.loadEnsemble(client, "echo", [ParameterMap()])
