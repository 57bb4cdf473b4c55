"""Making a request from images, and a dict from a request."""

from __future__ import annotations

import base64
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

import shm
from amdinfer_client._compat.datatype import VALUES, DataType, Value
from amdinfer_client._compat.images import ImagePath, read_bgr, read_file
from amdinfer_client._compat.messages import InferenceRequest
from amdinfer_client._compat.metadata import ModelMetadata
from amdinfer_client._compat.releases import follows_0_4
from amdinfer_client._compat.tensors import InferenceRequestInput, snapshot
from amdinfer_client._errors import InvalidArgumentError
from shm.tensors.dtypes import name_of

Image = np.ndarray | ImagePath


def ImageInferenceRequest(
    images: Image | list[Image] | tuple[Image, ...],
    modelMetaData: ModelMetadata | bool | None = None,
    asTensor: bool = True,
    shape: Iterable[int] | None = None,
) -> InferenceRequest:
    """A request with one input for each image: an array, or the path of a file.

    A file is decoded to BGR pixels, or with `asTensor=False` sent as base64 text. As in amdinfer 0.3,
    `asTensor` may also be the second argument. `modelMetaData` gives the inputs their names, and `shape`
    replaces that of arrays. An array is copied, unless it is from `shm.empty`.
    """
    images = list(images) if isinstance(images, list | tuple) else [images]
    names = [f"input{index}" for index in range(len(images))]
    if isinstance(modelMetaData, ModelMetadata):
        names = [tensor.name for tensor in modelMetaData.getInputs()]
        if len(names) < len(images):
            raise InvalidArgumentError(f"got {len(images)} images, but the model's inputs are {names}")
    elif modelMetaData is not None:
        asTensor = bool(modelMetaData)
    shape = None if shape is None else list(shape)
    text_type = (
        DataType.BYTES if isinstance(modelMetaData, ModelMetadata) or follows_0_4() else DataType.STRING
    )

    request = InferenceRequest()
    for name, image in zip(names, images, strict=False):
        if isinstance(image, np.ndarray):
            tensor = _array_input(name, image, shape)
        elif not isinstance(image, str | os.PathLike):
            raise TypeError(f"an image is a NumPy array or a path, not {type(image).__name__}")
        elif asTensor:
            tensor = _array_input(name, read_bgr(image), None)
        else:
            text = base64.b64encode(read_file(image))
            tensor = InferenceRequestInput(text, [len(text)], text_type, name)
        request.addInputTensor(tensor)
    return request


def _array_input(name: str, array: np.ndarray, shape: list[int] | None) -> InferenceRequestInput:
    dtype = array.dtype.newbyteorder("=")
    if name_of(dtype) in ("", "BYTES"):
        raise InvalidArgumentError(f"an array of {array.dtype} has no DataType; convert it to a numeric one")
    data = array if shm.is_shared(array) else snapshot(array, dtype)
    return InferenceRequestInput(data, array.shape if shape is None else shape, VALUES[dtype], name)


def inference_request_to_dict(request: InferenceRequest) -> dict[str, Any]:
    """The request as plain values. Parameters are keys of the dict that they belong to, as in amdinfer."""
    result: dict[str, Any] = {"id": request.id} if request.id else {}
    result.update(request.parameters or ())
    result["inputs"] = [
        {
            "name": tensor.name,
            "shape": tensor.shape,
            "datatype": tensor.datatype.str(),
            **dict(tensor.parameters),
            "data": _flat_values(tensor),
        }
        for tensor in request.getInputs()
    ]
    if outputs := request.getOutputs():
        result["outputs"] = [{"name": output.name, **dict(output.parameters)} for output in outputs]
    return result


def _flat_values(tensor: InferenceRequestInput) -> list[Any]:
    array = tensor.getStringData() if tensor.datatype == Value.STRING else np.asarray(tensor)
    return list(array.reshape(-1).tolist())
