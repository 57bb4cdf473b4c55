"""A stranger's gRPC request: refused, or written anew as one that reads the same. Cutting changes nothing."""

from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest

from amdinfer_client.admin import RAW_INPUTS, cut_raw_contents
from amdinfer_server.gateway.kserve import grpc_messages
from amdinfer_server.gateway.kserve.budget import Budget, Charge
from amdinfer_server.gateway.kserve.faults import Fault

_PLACE = {"shared_memory_region": {"string_param": "r"}, "shared_memory_byte_size": {"int64_param": 4}}
SEEDS = [
    request.SerializeToString(deterministic=True)
    for request in (
        ModelInferRequest(
            model_name="m",
            id="a",
            inputs=[
                {"name": "t", "datatype": "BYTES", "shape": [1]},
                {"name": "s", "datatype": "FP32", "shape": [1], "parameters": _PLACE},
                {"name": "x", "datatype": "INT8", "shape": [200]},
            ],
            raw_input_contents=[b"\2\0\0\0hi", bytes(200)],
            outputs=[{"name": "y", "parameters": {"classification": {"int64_param": 2}}}],
        ),
        ModelInferRequest(
            parameters={"priority": {"uint64_param": 2**63}},
            inputs=[
                {"name": "x", "datatype": "INT8", "shape": [2], "contents": {"int_contents": [-1, 5]}},
                {"name": "t", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [b"a"]}},
            ],
        ),
    )
]


def check(data):
    rest, raw = cut_raw_contents(memoryview(data), RAW_INPUTS)
    assert _raw_inputs(rest, raw) == _raw_inputs(data, [])
    try:
        request = _read(data)
    except Fault as fault:
        ModelInferRequest.FromString(grpc_messages.Refusals().stand_in(data, fault))
        return
    assert _plain(_read(grpc_messages.for_triton(request))) == _plain(request)


def _raw_inputs(data, before):
    try:
        return [*map(bytes, before), *ModelInferRequest.FromString(data).raw_input_contents]
    except DecodeError:
        return None


def _read(data):
    return grpc_messages.read_request(data, Charge(Budget(1 << 26)))


def _plain(request):
    inputs = [(*each[:3], None if each.data is None else bytes(each.data)) for each in request.inputs]
    return request.model, request.id, repr(sorted(request.parameters.items())), inputs, request.outputs
