"""Every name and keyword of amdinfer's API page, the 0.4 additions, and the alias package."""

import inspect
import operator
import re
import subprocess
import sys

import pytest

import amdinfer
import amdinfer_client
from tests.support.triton import CHECKOUT

KINDS = [
    "Fp16",
    "Fp32",
    "Fp64",
    "Int8",
    "Int16",
    "Int32",
    "Int64",
    "Uint8",
    "Uint16",
    "Uint32",
    "Uint64",
    "String",
]
TYPES = "BOOL FLOAT16 FLOAT32 FLOAT64 BYTES " + " ".join(KINDS).upper()
CLIENT = """
    hasHardware(name,num) modelInfer(model,request,version) modelList() modelLoad(model,parameters,version)
    modelMetadata(model,version) modelReady(model,version) modelUnload(model,version) serverLive()
    serverMetadata() serverReady() workerLoad(model,parameters) workerUnload(model)"""

DOCUMENTED = {
    "": """
        BadStatus ConnectionError EnvironmentNotSetError ExternalError FileNotFoundError FileReadError
        InvalidArgumentError RuntimeError Client GrpcClient(address) HttpClient(address,headers,parallelism)
        NativeClient(server) WebSocketClient(ws_address,http_address)
        InferenceRequestInput(data,shape,dataType,name)
        ImageInferenceRequest(images,modelMetaData,asTensor,shape)
        inferAsyncOrdered(client,model,requests,version)
        inferAsyncOrderedBatched(client,model,requests,batch_sizes,version)
        inference_request_to_dict(request) parallel_infer(client,model,data,processes)
        serverHasExtension(client,extension) start_http_client_server(address,extension)
        waitUntilModelReady(client,model,version) waitUntilServerReady(client)
        waitUntilModelNotReady(client,model,version) unloadModels(client,models,version)
        loadEnsemble(client,models,parameters)
        ParameterMap(keys,values) InferenceResponseOutput Tensor(name,shape,dataType)
        InferenceTensor(name,shape,dataType) stringToArray(data)""",
    "DataType": f"{TYPES} size() str()",
    "DataType.Value": f"{TYPES} FP32.name FP32.value",
    "GrpcClient": CLIENT,
    "HttpClient": CLIENT,
    "NativeClient": CLIENT,
    "WebSocketClient": f"{CLIENT} close() modelInferWs(model,request) modelRecv()",
    "InferenceRequest": """
        addInputTensor(input) addOutputTensor(output) getInputSize() getInputs() getOutputs() id
        parameters""",
    "InferenceRequestInput": "datatype name parameters shape getSize() "
    + " ".join(f"get{kind}Data() set{kind}Data(data)" for kind in KINDS),
    "InferenceRequestOutput": "data name parameters",
    "InferenceResponse": """
        addOutput(output) getContext() getError() getOutputs() getParameters() id isError() model
        setContext""",
    "ModelMetadata": """
        addInputTensor addOutputTensor(name,datatype,shape) getInputs() getPlatform() isReady() name
        setReady""",
    "ModelMetadataTensor": "getDataType() getName() getShape()",
    "RequestParameters": "empty() erase getBool getFloat getInt getString has(key) put size()",
    "Server": """
        enableRepositoryMonitoring(use_polling) setModelRepository(path) startGrpc(port) startHttp(port)
        stopGrpc() stopHttp()""",
    "ServerMetadata": "extensions name version",
    "pre_post": "ImageOrder.NHWC ImageOrder.NCHW "
    + " ".join(
        f"ImagePreprocessOptions{k} imagePreprocess{k}(paths,options) resnet50Postprocess{k}(output,k)"
        for k in ("Float", "Fp16", "Fp32", "Int8")
    ),
    "testing": "getPathToAsset(key)",
}


@pytest.mark.parametrize("owner", DOCUMENTED)
def test_documented_names_take_their_keywords_in_order(owner):
    for entry in DOCUMENTED[owner].split():
        name, _, keywords = entry.removesuffix(")").partition("(")
        found = operator.attrgetter(f"{owner}.{name}".lstrip("."))(amdinfer)
        if "(" in entry:
            parameters = inspect.signature(found).parameters.values()
            names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"]
            wanted = keywords.split(",") if keywords else []
            assert names[: len(wanted)] == wanted, entry


def test_both_packages_give_the_same_objects():
    import amdinfer.pre_post
    import amdinfer.testing
    from amdinfer.pre_post import ImageOrder

    for name in amdinfer_client.__all__:
        assert getattr(amdinfer, name) is getattr(amdinfer_client, name)
    assert ImageOrder is amdinfer_client.pre_post.ImageOrder
    assert sys.modules["amdinfer.testing"] is amdinfer_client.testing


def test_a_star_import_leaves_the_builtin_timeout_error():
    scope = {}
    exec("from amdinfer import *", scope)
    assert "HttpClient" in scope and "TimeoutError" not in scope


def test_importing_loads_nothing_heavy():
    code = "import sys, amdinfer; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], cwd=CHECKOUT, text=True).split())
    heavy = {
        "amdinfer_server",
        "asyncio",
        "cupy",
        "cv2",
        "gevent",
        "grpc",
        "onnxruntime",
        "tensorflow",
        "torch",
    }
    assert not loaded & heavy


def test_the_reference_has_every_public_name():
    page = set(re.findall(r"\w+", (CHECKOUT / "docs/api.md").read_text()))
    methods = [name for name in dir(amdinfer.WebSocketClient) if not name.startswith("_")]
    assert {*amdinfer_client.__all__, *amdinfer.pre_post.__all__, *methods} <= page
