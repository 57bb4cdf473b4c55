"""The request that a benchmark repeats."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from amdinfer_client import Client, TransportError
from amdinfer_client.admin import WIRE, Parameters, Signature
from amdinfer_server.cli.arguments import request_parameters
from amdinfer_server.cli.inference import requests_for
from amdinfer_server.cli.served import signature_of
from amdinfer_server.errors import InvalidRequest
from amdinfer_server.inputs.made_up import made_up
from amdinfer_server.inputs.request import Arrays, in_shared_memory, open_inputs
from shm.tensors.spec import Tensor, describe

_FREE_AXIS = 224


@dataclass(frozen=True)
class Workload:
    client: Client
    signature: Signature
    arrays: Arrays
    parameters: Parameters

    @property
    def input_bytes(self) -> int:
        return sum(sum(map(len, a.flat)) if a.dtype.hasobject else a.nbytes for a in self.arrays.values())

    def call(self, transport: str) -> Mapping[str, np.ndarray]:
        """For a streaming model, one call is a whole stream, and returns its last answer."""
        model, version = self.signature.name, self.signature.version
        if not self.signature.streaming:
            return self.client.infer(
                model, self.arrays, transport, version=version, parameters=self.parameters
            )
        if transport not in (WIRE, "auto"):
            raise TransportError("a stream always takes the wire")
        last: Mapping[str, np.ndarray] = {}
        for answer in self.client.stream(model, self.arrays, version=version, parameters=self.parameters):
            last = answer
        return last


def workload_for(client: Client, model: str, args: argparse.Namespace) -> Workload:
    signature = signature_of(client, model, args.model_version)
    requests = requests_for(client, signature, args.input, args)
    if len(requests.groups) > 1:
        raise InvalidRequest("a benchmark repeats one request; give each input once")
    arrays = fill_inputs(signature, requests.read(requests.groups[0]), args.shape, shared=not args.copy)
    return Workload(client, signature, arrays, request_parameters(args.param))


def fill_inputs(
    signature: Signature, given: Arrays, shapes: Sequence[tuple[str, tuple[int, ...]]], shared: bool
) -> Arrays:
    """`given`, and made-up values for the other inputs. A shape with no name is for all that it fits."""
    chosen: dict[str, tuple[int, ...]] = {}
    for name, shape in sorted(shapes, key=lambda pair: bool(pair[0])):
        fitting = [
            tensor.name
            for tensor in (signature.inputs if name else open_inputs(signature, given))
            if name in ("", tensor.name) and tensor.name not in given and tensor.accepts(tensor.dtype, shape)
        ]
        if not fitting or -1 in shape:
            raise InvalidRequest(
                f"--shape {list(shape)} must give every size of an input that has no --input; "
                f"'{signature.name}' takes {describe(signature.inputs)}"
            )
        chosen |= dict.fromkeys(fitting, shape)
    known = [*(array.shape for array in given.values()), *chosen.values()]
    arrays = dict(given)
    unsettled = open_inputs(signature, {**given, **chosen})
    for tensor in signature.inputs:
        if tensor.name in chosen or tensor in unsettled:
            if tensor.is_text:
                raise InvalidRequest(f"text cannot be made up; give it with --input {tensor.name}=TEXT")
            arrays[tensor.name] = made_up(
                tensor, chosen.get(tensor.name) or _usual_shape(tensor, signature, known)
            )
    return {
        name: in_shared_memory(array) if shared else np.array(array, order="C")
        for name, array in arrays.items()
    }


def _usual_shape(tensor: Tensor, signature: Signature, known: Sequence[tuple[int, ...]]) -> Sequence[int]:
    """That of another input if it fits, as a mask follows its tokens."""
    if like := next((shape for shape in known if tensor.accepts(tensor.dtype, shape)), None):
        return like
    shape = [_FREE_AXIS if size < 0 else size for size in tensor.dims]
    if tensor.dtype == np.uint8 and tensor.dims == (-1, -1, -1) and not signature.max_batch_size:
        return [_FREE_AXIS, _FREE_AXIS, 3]
    if tensor.dims[:1] == (-1,) and (signature.max_batch_size or len(shape) > 1):
        shape[0] = known[0][0] if known and known[0] and signature.max_batch_size else 1
    return shape
