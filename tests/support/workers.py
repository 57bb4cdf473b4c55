"""Calls workers with no Triton."""

import json

import numpy as np

from amdinfer_worker import Inputs, Settings


def settings(directory=None, **parameters):
    folder = {"directory": directory} if directory else {}
    return Settings(parameters={key: str(value) for key, value in parameters.items()}, **folder)


def offered_outputs(declaration, inputs):
    """The arrays that the adapter would hand to `run`."""
    sizes = {
        axis: size
        for tensor in declaration.inputs
        if tensor.name in inputs
        for axis, size in zip(tensor.shape, inputs[tensor.name].shape, strict=True)
        if isinstance(axis, str)
    }
    shapes = {tensor: [sizes.get(axis, axis) for axis in tensor.shape] for tensor in declaration.outputs}
    return {
        tensor.name: np.empty(shape, tensor.dtype)
        for tensor, shape in shapes.items()
        if not tensor.optional and all(isinstance(size, int) and size >= 0 for size in shape)
    }


def run(worker, **arrays):
    """One call, on read-only inputs."""
    inputs = Inputs({name: np.asarray(array).view() for name, array in arrays.items()})
    for array in inputs.values():
        array.flags.writeable = False
    return worker.run(inputs, offered_outputs(worker.declare(worker.settings), inputs))


def text(value):
    return np.frombuffer(value if isinstance(value, bytes) else str(value).encode(), np.uint8)


def messages(worker, source, **parameters):
    """The decoded messages of one request to a video worker."""
    inputs = Inputs(video_text=text(source))
    inputs.parameters = parameters
    return [json.loads(answer["message_text"].tobytes()) for answer in worker.stream(inputs)]
