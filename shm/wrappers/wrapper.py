"""One request's worth of memory that a client shares with Triton."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from shm.tensors.any_array import import_cupy, on_host
from shm.tensors.dtypes import BY_TRITON_NAME
from shm.wrappers.buffer import Buffer
from shm.wrappers.conversion import check_conversion
from shm.wrappers.devices import BufferFactory, buffer_factory
from shm.wrappers.host_buffer import HostBuffer
from shm.wrappers.inout import TritonInOut, array_for, lay_out
from shm.wrappers.registration import Registration
from shm.wrappers.triton_client import ModelInfo, TritonClient

DEFAULT_TIMEOUT = 60.0


class InputWrapper:
    """Builds tritonclient inputs and outputs that point into one region, for one request at a time.

    `config` maps the model's tensor names to `TritonInOut`. `device` is "cpu", "cuda:N", "xrt:N" or a
    function from a size to a `Buffer`; "auto" is CuPy's current GPU if CuPy is imported, else "cpu".

    Where the server cannot share the region, tensors travel in the message instead: `transport` is then
    "wire" rather than "system" or "cuda", and `reason` says why.
    """

    _must_share = False

    def __init__(
        self, client: Any, model_name: str, config: Mapping[str, Any], *, device: str | BufferFactory = "auto"
    ) -> None:
        self.model_name = model_name
        self.reason = ""
        self.closed = False
        self._client = TritonClient(client)
        self._config, nbytes = lay_out(config)
        self._buffer = self._allocate(buffer_factory(device), nbytes)
        try:
            for tensor in self._config.values():
                tensor.ptr = self._buffer.pointer(tensor.offset, tensor.bytes) if tensor.bytes else None
            self._registration = None if self.reason else self._register()
        except BaseException:
            self._buffer.close()
            raise
        self.device = self._buffer.device
        self.region_name = self._buffer.name
        self.transport = self._buffer.transport if self._registration else "wire"

    def get_bytes(self, name: str) -> int:
        """The room kept for a tensor."""
        return self._tensor(name).bytes

    def get_offset(self, name: str) -> int:
        """Where a tensor starts in the region: always on a page boundary."""
        return self._tensor(name).offset

    def get_ptr(self, name: str) -> Any:
        """A tensor's memory: a memoryview, a `cupy.cuda.MemoryPointer` or a `shm.xrt.Buffer`."""
        return self._with_room(name).ptr

    def get_array(self, name: str, shape: Sequence[int] | None = None) -> Any:
        """An array over a tensor's memory. Fill it and pass it to `build_input`, and nothing is copied."""
        tensor = self._with_room(name)
        shape = tensor.shape if shape is None else shape
        _checked_size(tensor, shape)
        return self._buffer.view(tensor.offset, shape, BY_TRITON_NAME[tensor.datatype])

    def build_input(self, name: str, data: Any, force_convert_inputs: bool = False) -> Any:
        """Store `data` and return the `InferInput` for it. It stays valid until the tensor is stored again.

        A change of type that loses nothing is automatic; any other raises unless it is forced.
        """
        tensor = self._tensor(name)
        array, dtype = array_for(tensor, data), BY_TRITON_NAME.get(tensor.datatype)
        if dtype is None:  # BYTES and BF16 are left for tritonclient to encode
            return self._input_in_message(tensor, on_host(array))
        nbytes = _checked_size(tensor, array.shape)
        check_conversion(self.model_name, name, array, dtype, force_convert_inputs)
        if not (self._registration and tensor.bytes and nbytes):
            return self._input_in_message(tensor, on_host(array).astype(dtype, copy=False))
        self._buffer.write(tensor.offset, array, dtype)
        return self._input_in_region(tensor, array.shape, nbytes)

    def build_input_from_ptr(self, name: str, shape: Sequence[int]) -> Any:
        """The `InferInput` for data that a kernel has written through `get_ptr`."""
        array = self.get_array(name, shape)
        tensor = self._config[name]
        self._buffer.flush(tensor.offset, array.nbytes)
        if self._registration and array.nbytes:
            return self._input_in_region(tensor, shape, array.nbytes)
        return self._input_in_message(tensor, on_host(array))

    def build_output(self, name: str) -> Any:
        """The `InferRequestedOutput` that has Triton write into the region, if the output has room."""
        output = self._client.module.InferRequestedOutput(name)
        tensor = self._room_for_output(name)
        if self._registration and tensor:
            output.set_shared_memory(self.region_name, tensor.bytes, tensor.offset)
        return output

    def get_output(self, name: str, result: Any, *, copy: bool = True) -> Any:
        """An output of this wrapper's last request, as a CuPy array on a GPU and a NumPy array otherwise.

        With `copy=False` it is the region itself, and the wrapper's next request overwrites it.
        """
        tensor = self._room_for_output(name)
        shape = self._client.output_shape(result, name)
        if shape is None:
            raise KeyError(f"the response of '{self.model_name}' has no output '{name}'")
        if tensor is None:
            return self._on_device(result.as_numpy(name))
        dtype = BY_TRITON_NAME[tensor.datatype]
        if not self._client.carries(result, name):
            self._buffer.refresh(tensor.offset, math.prod(shape) * dtype.itemsize)
        elif (array := result.as_numpy(name)).nbytes <= tensor.bytes:
            self._buffer.write(tensor.offset, array)
        else:
            raise ValueError(f"output '{name}' is {array.nbytes} bytes, but has room for {tensor.bytes}")
        return (self._buffer.read if copy else self._buffer.view)(tensor.offset, shape, dtype)

    def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        force_convert_inputs: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT,
        copy: bool = True,
    ) -> dict[str, Any]:
        """Run the model once, with tensors by the model's names. `timeout` applies to gRPC alone.

        A request that gets no answer closes the wrapper, as the server may still be using its memory.
        """
        built = [self.build_input(name, data, force_convert_inputs) for name, data in inputs.items()]
        names = [tensor.name for tensor in self._model.outputs]
        requested = [self.build_output(name) for name in names]
        try:
            result = self._send(built, requested, timeout)
        except BaseException as error:
            if not self._client.was_answered(error):
                if self._registration:
                    self._registration.abandon()  # so that closing does not wait for the request
                self.close()
            raise
        returned = (name for name in names if self._client.output_shape(result, name) is not None)
        return {name: self.get_output(name, result, copy=copy) for name in returned}

    def close(self) -> None:
        """Unregister and free the region, and no other. Closing twice is harmless."""
        if not self.closed:
            self.closed = True
            self._config.clear()  # and with it the pointers, which keep the memory alive
            (self._registration or self._buffer).close()

    def __enter__(self) -> InputWrapper:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _model(self) -> ModelInfo:
        return self._client.describe(self.model_name)

    def _allocate(self, factory: BufferFactory, nbytes: int) -> Buffer:
        try:
            return factory(nbytes)
        except MemoryError as error:
            if self._must_share or factory is not HostBuffer:
                raise
            self.reason = str(error)
            return HostBuffer(nbytes, shared=False)

    def _register(self) -> Registration | None:
        try:
            registration = Registration(self._client, self._buffer)
        except self._client.error as error:
            # Over gRPC a refusal can have the same status as a server that is down.
            if self._must_share or not self._client.is_reachable():
                raise
            self.reason = f"the server did not register the region: {error}"
            return None
        weakref.finalize(self, registration.abandon)
        return registration

    def _send(self, inputs: list[Any], outputs: list[Any], timeout: float | None) -> Any:
        options = {"outputs": outputs, **self._client.deadline(timeout)}
        try:
            return self._client.raw.infer(self.model_name, inputs, **options)
        except self._client.error as error:
            forgotten = "Unable to find" in str(error) and self.region_name in str(error)
            if not (self._registration and forgotten):
                raise
            self._registration.register()
        return self._client.raw.infer(self.model_name, inputs, **options)

    def _input_in_region(self, tensor: TritonInOut, shape: Sequence[int], nbytes: int) -> Any:
        built = self._client.module.InferInput(tensor.name, list(map(int, shape)), tensor.datatype)
        built.set_shared_memory(self.region_name, nbytes, tensor.offset)
        built._wrapper = self  # so that the region lasts as long as the input that points into it
        return built

    def _input_in_message(self, tensor: TritonInOut, array: np.ndarray) -> Any:
        built = self._client.module.InferInput(tensor.name, list(array.shape), tensor.datatype)
        built.set_data_from_numpy(array)
        return built

    def _on_device(self, array: np.ndarray) -> Any:
        if self._buffer.transport != "cuda" or array.dtype.kind not in "biuf":
            return array
        cupy = import_cupy()
        with cupy.cuda.Device(int(self.device.removeprefix("cuda:"))):
            return cupy.asarray(array)

    def _room_for_output(self, name: str) -> TritonInOut | None:
        self._check_open()
        tensor = self._config.get(name)
        is_input = any(declared.name == name for declared in self._model.inputs)
        return tensor if tensor and tensor.bytes and not is_input else None

    def _tensor(self, name: str) -> TritonInOut:
        self._check_open()
        if name not in self._config:
            raise KeyError(f"'{name}' is not a tensor of this wrapper, which has {', '.join(self._config)}")
        return self._config[name]

    def _with_room(self, name: str) -> TritonInOut:
        tensor = self._tensor(name)
        if not tensor.bytes:
            raise ValueError(
                f"'{name}' has no room in the region; it needs a numeric type and a largest shape"
            )
        return tensor

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("the wrapper is closed, by close() or by a request that got no answer")


class ShmInputWrapper(InputWrapper):
    """An `InputWrapper` that raises the server's refusal rather than fall back to the wire."""

    _must_share = True


def _checked_size(tensor: TritonInOut, shape: Sequence[int]) -> int:
    nbytes = math.prod(shape) * BY_TRITON_NAME[tensor.datatype].itemsize
    if len(shape) != len(tensor.shape) or any(
        0 <= largest < size for largest, size in zip(tensor.shape, shape, strict=True)
    ):
        raise ValueError(
            f"'{tensor.name}' has shape {list(shape)}, which does not fit in {list(tensor.shape)}"
        )
    if 0 < tensor.bytes < nbytes:
        raise ValueError(f"'{tensor.name}' needs {nbytes} bytes, but has room for {tensor.bytes}")
    return nbytes
