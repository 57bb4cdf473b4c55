"""One model on one device."""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from model_runtime._core import cuda as _cuda
from model_runtime._core.arrays import Array, address_of, at_address, overlap
from model_runtime._core.contract import Feeds, Room, Targets, uses_gpu_memory
from model_runtime._core.cuda import CudaArray
from model_runtime._core.providers import (
    PROVIDERS,
    OnnxOptions,
    behind_default_stream,
    import_onnxruntime,
    open_session,
)
from model_runtime._core.tensor_spec import TensorSpec, is_native
from model_runtime._devices.device import Device
from model_runtime._devices.direct import DirectRuns
from model_runtime._errors import (
    DeviceFaultError,
    ExecutionError,
    InvalidTensorError,
    ModelFileError,
    ModelRuntimeError,
)
from model_runtime.popef import Model

_DEVICE_FAULT = re.compile(
    r"EP_FAIL|(CUDA|CUDNN|CUBLAS|HIP|MIOPEN) (failure|error)"
    r"|Failed to allocate memory|bad_alloc|Available memory"
    # A bound run loses its status code. A shape outside TensorRT's profile is the caller's fault.
    r"|TensorRT EP(?!.*setInputShape)|MGXKernel"
)
_NOWHERE = ctypes.c_int64()  # ONNX Runtime refuses a null pointer, even for an empty tensor.


class Engine:
    """Runs checked requests, from any number of threads, and keeps no reference to their memory.

    It calls the extension objects under `InferenceSession` and `IOBinding`: their Python wrappers
    would double the cost of a small run.
    """

    def __init__(self, model: Model, device: Device, options: OnnxOptions) -> None:
        onnxruntime = import_onnxruntime()
        provider = device.kind if options.provider == "auto" else options.provider
        if PROVIDERS[provider].device_kind != device.kind:
            raise ValueError(f"provider '{provider}' cannot run on {device!r}")
        options = replace(options, provider_options={**device._options, **options.provider_options})
        self._stream = 0
        if provider == "tensorrt" and options.follow_default_stream:
            self._stream, options = behind_default_stream(device.ordinal, options)
        self._wrapper = open_session(model, provider, device.ordinal, options)
        self._session = self._wrapper._sess
        self._accelerated = provider != "cpu"
        self._is_tensorrt = provider == "tensorrt"
        self._gpu_id = device.ordinal if device.kind == "cuda" else None
        self._host = onnxruntime.OrtDevice.make("cpu", 0)._get_c_device()
        if self._gpu_id is not None:
            self._gpu = onnxruntime.OrtDevice.make("cuda", self._gpu_id)._get_c_device()

        specs = (*model.inputs, *model.weights, *model.outputs)
        takes_codes = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 20)
        self._types = {spec.name: spec.data_type.value if takes_codes else spec.dtype for spec in specs}
        self._not_native = {spec.name for spec in specs if not is_native(spec)}
        # ONNX Runtime binds a NumPy array only to an ordinary input of one of NumPy's own types.
        self._bound_by_address = self._not_native | {spec.name for spec in model.weights}
        if self._not_native and not takes_codes:
            raise ModelFileError(f"to pass {sorted(self._not_native)}, upgrade to onnxruntime 1.20 or later")
        self._has_strings = any(spec.dtype.hasobject for spec in specs)
        if self._has_strings and self._not_native:  # The first cannot be bound, and the second must be.
            raise ModelFileError(
                f"ONNX Runtime cannot pass {sorted(self._not_native)} to or from a model that also has "
                "string tensors; add a Cast, so that they are float32"
            )
        self._outputs = {spec.name: spec for spec in model.outputs}
        self._output_names = list(self._outputs)
        self._input_names = {spec.name for spec in model.inputs}
        # For an output that is also an input, ONNX Runtime writes nothing and hands back the input.
        self._passed_through = {spec.name for spec in (*model.inputs, *model.weights)} & self._outputs.keys()
        self.run_options: Any = onnxruntime.RunOptions()  # Given None, each run would make its own.
        for key, value in options.run_config.items():
            self.run_options.add_run_config_entry(key, value)
        self.set_constants({})

    def set_constants(self, constants: Feeds) -> None:
        """Give inputs the values that every later run uses. Not to be called during a run."""
        self._constants = constants
        self._usual_feed_count = len(self._input_names - constants.keys())
        self._idle_bindings: list[Any] = []
        self._always_bind = bool(self._not_native or (constants and self._accelerated))

    def run(self, feeds: Feeds, targets: Targets) -> dict[str, Array]:
        """Return every output; those in `targets` are written there."""
        gpu_output = self._gpu_id is not None and uses_gpu_memory(feeds, targets)
        try:
            if (targets or gpu_output or self._always_bind) and not self._has_strings:
                return self._run_bound(feeds, targets, gpu_output)
            return self._run_plain(feeds, targets)
        except ModelRuntimeError:
            raise
        except Exception as error:
            raise _failure(error) from error

    def direct_runs(self) -> DirectRuns | None:
        """None if the model needs more than a plain call of ONNX Runtime."""
        if self._accelerated or self._not_native or self._constants or self._passed_through:
            return None
        return DirectRuns(self._session, self.run_options, self._output_names, self._bind_on_host, _failure)

    def _bind_on_host(self, feeds: Feeds, targets: Feeds) -> Any:
        binding = self._wrapper.io_binding()._iobinding
        self._bind_inputs(binding, feeds)
        for name, target in targets.items():
            binding.bind_output(name, self._host, self._types[name], target.shape, address_of(target))
        return binding

    def _run_plain(self, feeds: Feeds, targets: Targets) -> dict[str, Array]:
        if self._constants:
            feeds = {**self._constants, **feeds}
        for name, array in feeds.items():
            if type(array) is CudaArray:
                raise _on_wrong_device(name)
        values = self._session.run(self._output_names, feeds, self.run_options)
        results = dict(zip(self._output_names, values, strict=False))
        for name in self._passed_through:
            results[name] = results[name].copy()
        for name, target in targets.items():
            results[name] = deliver(name, results[name], target, self._gpu_id)
        return results

    def _run_bound(self, feeds: Feeds, targets: Targets, gpu_output: bool) -> dict[str, Array]:
        try:
            binding = self._idle_bindings.pop()
        except IndexError:
            binding = None
        if binding is None:
            binding = self._wrapper.io_binding()._iobinding
            self._bind_inputs(binding, self._constants)
        self._bind_inputs(binding, feeds)

        results: dict[str, Any] = {}
        allocated = False
        for name in self._output_names:
            target = results[name] = targets.get(name)
            if target is None or isinstance(target, Room) or not self._may_write(name, target, feeds):
                binding.bind_output(name, self._gpu if gpu_output else self._host)
                results[name], allocated = None, True
            else:
                address = address_of(target) or ctypes.addressof(_NOWHERE)
                device = self._host if type(target) is np.ndarray else self._device_of(name, target)
                binding.bind_output(name, device, self._types[name], target.shape, address)

        if self._accelerated and not self._stream:
            self._synchronize(binding.synchronize_inputs)  # The caller's kernels may still be writing.
        self._session.run_with_iobinding(binding, self.run_options)
        if self._accelerated:
            self._synchronize(binding.synchronize_outputs)

        if allocated:
            self._collect(binding, results, feeds, targets)
            if gpu_output:
                return results  # These arrays live in the binding, so it cannot serve again.
            binding.clear_binding_outputs()
        # A binding that failed, or that holds a replaced weight, would carry it into the next run.
        if len(feeds) == self._usual_feed_count:
            self._idle_bindings.append(binding)
        return results

    def _synchronize(self, through_provider: Callable[[], None]) -> None:
        """TensorRT's provider ignores that call, and its own stream waits for no other."""
        if not self._is_tensorrt or self._gpu_id is None:
            through_provider()
        elif self._stream:
            _cuda.finish_stream(self._stream, self._gpu_id)
        else:
            _cuda.finish_queued_work(self._gpu_id)

    def _may_write(self, name: str, target: Array, feeds: Feeds) -> bool:
        """Whether ONNX Runtime can fill `target` itself. It does not expect to overwrite an input."""
        for array in feeds.values():
            if overlap(array, target):
                return False
        return name not in self._passed_through

    def _bind_inputs(self, binding: Any, feeds: Feeds) -> None:
        for name, array in feeds.items():
            if type(array) is np.ndarray and name not in self._bound_by_address:
                binding.bind_input(name, array)
            else:
                address = address_of(array) or ctypes.addressof(_NOWHERE)
                binding.bind_input(
                    name, self._device_of(name, array), self._types[name], array.shape, address
                )

    def _collect(self, binding: Any, results: dict[str, Any], feeds: Feeds, targets: Targets) -> None:
        """Fill in the outputs that ONNX Runtime allocated."""
        values = binding.get_outputs()
        collected = {
            name: self._to_array(self._outputs[name], values[index], (binding, feeds.get(name)))
            for index, name in enumerate(self._output_names)
            if results[name] is None
        }
        # Only now, as a target may be the very input that another output was still to be copied from.
        for name, array in collected.items():
            results[name] = deliver(name, array, targets[name], self._gpu_id) if name in targets else array

    def _to_array(self, spec: TensorSpec, value: Any, owner: object) -> Array:
        shape = tuple(value.shape())
        nbytes = math.prod(shape) * spec.dtype.itemsize
        if not nbytes:
            return np.empty(shape, spec.dtype)
        if self._accelerated and value.device_name().lower() == "cuda":
            return CudaArray(value.data_ptr(), shape, spec.dtype, self._gpu_id, True, (owner, self._session))
        if spec.name in self._not_native or spec.name in self._passed_through:
            return at_address(value.data_ptr(), nbytes, False, value).view(spec.dtype).reshape(shape).copy()
        return value.numpy()  # type: ignore[no-any-return,unused-ignore]

    def _device_of(self, name: str, array: Array) -> Any:
        if not isinstance(array, CudaArray):
            return self._host
        if self._gpu_id is None or array.device_id not in (None, self._gpu_id):
            raise _on_wrong_device(name)
        return self._gpu


def deliver(name: str, result: Array, target: Array | Room, gpu_id: int | None = None) -> Array:
    """Copy an output that could not be written in place, and return it as it lies in `target`."""
    if isinstance(target, Room):
        if result.nbytes > target.memory.nbytes:
            raise ExecutionError(
                f"output '{name}' came to {result.nbytes} bytes, and its memory has {target.memory.nbytes}"
            )
        target = target.memory[: result.nbytes].view(result.dtype).reshape(result.shape)
    if target.shape != result.shape:
        raise ExecutionError(
            f"output '{name}' came out as {list(result.shape)}, and its memory is {list(target.shape)}"
        )
    if isinstance(target, np.ndarray) and isinstance(result, np.ndarray):
        np.copyto(target, result)
    elif gpu_id is None:
        raise _on_wrong_device(name)
    elif result.nbytes:
        _cuda.copy(address_of(target), address_of(result), result.nbytes, gpu_id)
    return target


def _failure(error: Exception) -> ModelRuntimeError:
    faulted = isinstance(error, MemoryError) or _DEVICE_FAULT.search(str(error))
    return (DeviceFaultError if faulted else ExecutionError)(f"the model failed: {error}")


def _on_wrong_device(name: str) -> InvalidTensorError:
    return InvalidTensorError(
        f"'{name}' is on a GPU that this model cannot read; copy it to the host, or run the model on that "
        "GPU (a model with string tensors takes host memory only)"
    )
