"""A Hugging Face model takes either text or files, or raw tensors. This finds which a command line gives."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence

from amdinfer_client.admin import Signature
from shm.tensors.spec import Tensor

BACKEND = "amdinfer_huggingface"


def narrowed(signature: Signature, arguments: Sequence[str]) -> Signature:
    """With only the inputs of that kind, and with those required that the arguments are to fill."""
    if signature.backend != BACKEND:
        return signature
    raw = [tensor for tensor in signature.inputs if not tensor.dtype.hasobject]
    array_files = sum(map(_is_array_file, arguments))
    if array_files or any(_gives(argument, raw[0]) for argument in arguments):
        chosen, required = raw, [tensor.name for tensor in raw[: max(array_files, 1)]]
    else:
        chosen = [tensor for tensor in signature.inputs if tensor.dtype.hasobject]
        required = [tensor.name for tensor in chosen if tensor.name != "text_pair"]
    signature = copy.copy(signature)
    signature.inputs = tuple(
        Tensor(each.name, each.dtype, each.shape, optional=each.name not in required) for each in chosen
    )
    return signature


def takes_a_file(signature: Signature, tensor: Tensor) -> bool:
    return signature.backend == BACKEND and tensor.name == "image"


def _is_array_file(argument: str) -> bool:
    return argument.lower().endswith((".npy", ".npz", ".json")) and os.path.isfile(argument)


def _gives(argument: str, tensor: Tensor) -> bool:
    is_named = argument.lower().startswith(f"{tensor.name}=")
    return is_named or (argument.lstrip().startswith("{") and f'"{tensor.name}"' in argument)
