"""The gateway's gRPC messages: refused, or read into tensors that can be written again."""

import contextlib

from google.protobuf.message import DecodeError

from amdinfer_client import InferenceResponse, InvalidArgumentError
from amdinfer_server.gateway import grpc_messages as messages

Infer, Load = messages.message_class("ModelInferRequest"), messages.message_class("ModelLoadRequest")
SEEDS = [
    message.SerializeToString()
    for message in (
        Infer(
            parameters={"key": {"string_param": "k"}, "rate": {"double_param": 0.5}},
            inputs=[
                {"datatype": "INT8", "shape": [2], "contents": {"int_contents": [-1, 127]}},
                {"datatype": "FP16", "shape": [1], "contents": {"fp32_contents": [1e9]}},
                {"datatype": "BYTES", "shape": [2], "contents": {"bytes_contents": [b"\xffab"]}},
            ],
        ),
        Infer(
            inputs=[{"datatype": "BOOL", "shape": [2]}, {"datatype": "STRING", "shape": [1]}],
            raw_input_contents=[b"\1\0", b"\2\0\0\0hi"],
        ),
        Load(name="m", second=[b"1", b"\n\1k\x12\2\x10\3"], parameters=[{"key": "a"}]),
    )
]


def check(data):
    with contextlib.suppress(DecodeError, InvalidArgumentError):
        messages.read_load(Load.FromString(data))
    with contextlib.suppress(DecodeError, InvalidArgumentError):
        response = InferenceResponse()
        for tensor in messages.read_request(Infer.FromString(data)).getInputs():
            response.addOutput(tensor)
        assert len(messages.response_message(response, "").outputs) == len(response.getOutputs())
