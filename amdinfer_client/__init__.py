"""The amdinfer client API, for Triton."""

from amdinfer_client import pre_post, testing
from amdinfer_client._client import Client
from amdinfer_client._clients import GrpcClient, HttpClient, NativeClient
from amdinfer_client._compat.datatype import DataType
from amdinfer_client._compat.messages import InferenceRequest, InferenceRequestOutput, InferenceResponse
from amdinfer_client._compat.metadata import ModelMetadata, ModelMetadataTensor, ServerMetadata
from amdinfer_client._compat.parameters import ParameterMap, RequestParameters
from amdinfer_client._compat.requests import ImageInferenceRequest, inference_request_to_dict
from amdinfer_client._compat.tensors import InferenceRequestInput, InferenceTensor, Tensor, stringToArray
from amdinfer_client._control.server import Server
from amdinfer_client._errors import (
    BadStatus,
    ConnectionError,
    EnvironmentNotSetError,
    ExternalError,
    FileNotFoundError,
    FileReadError,
    InvalidArgumentError,
    ModelNotFoundError,
    RequestRejectedError,
    RuntimeError,
    TimeoutError,
    TransportError,
)
from amdinfer_client._overlap import inferAsyncOrdered, inferAsyncOrderedBatched, parallel_infer
from amdinfer_client._routing import Result
from amdinfer_client._stage import (
    DroppedError,
    InferenceStage,
    Item,
    Slot,
    StageClosedError,
    StageCollector,
    StageStats,
    StateLostError,
)
from amdinfer_client._waiting import (
    loadEnsemble,
    serverHasExtension,
    start_http_client_server,
    unloadModels,
    waitUntilModelNotReady,
    waitUntilModelReady,
    waitUntilServerReady,
)
from amdinfer_client._websocket import WebSocketClient

InferenceResponseOutput = InferenceRequestInput

__all__ = [
    "BadStatus",
    "Client",
    "ConnectionError",
    "DataType",
    "DroppedError",
    "EnvironmentNotSetError",
    "ExternalError",
    "FileNotFoundError",
    "FileReadError",
    "GrpcClient",
    "HttpClient",
    "ImageInferenceRequest",
    "InferenceRequest",
    "InferenceRequestInput",
    "InferenceRequestOutput",
    "InferenceResponse",
    "InferenceResponseOutput",
    "InferenceStage",
    "InferenceTensor",
    "InvalidArgumentError",
    "Item",
    "ModelMetadata",
    "ModelMetadataTensor",
    "ModelNotFoundError",
    "NativeClient",
    "ParameterMap",
    "RequestParameters",
    "RequestRejectedError",
    "Result",
    "RuntimeError",
    "Server",
    "ServerMetadata",
    "Slot",
    "StageClosedError",
    "StageCollector",
    "StageStats",
    "StateLostError",
    "Tensor",
    "TimeoutError",
    "TransportError",
    "WebSocketClient",
    "inferAsyncOrdered",
    "inferAsyncOrderedBatched",
    "inference_request_to_dict",
    "loadEnsemble",
    "parallel_infer",
    "pre_post",
    "serverHasExtension",
    "start_http_client_server",
    "stringToArray",
    "testing",
    "unloadModels",
    "waitUntilModelNotReady",
    "waitUntilModelReady",
    "waitUntilServerReady",
]
