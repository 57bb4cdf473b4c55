"""What can go wrong, by whose fault it is.

ModelRuntimeError
    ModelFileError          the file is missing, or is not an ONNX model that can run here
    DeviceUnavailableError  no such device or provider, or somebody else holds it
    InvalidTensorError      the caller's tensors were refused; nothing ran
    StateError              the object is closed, stopped, invalidated or not yet connected
    ExecutionError          the model failed on these values
        DeviceFaultError    the device failed, or ran out of memory
"""

import sys
import warnings
from collections.abc import Iterable


class ModelRuntimeError(RuntimeError):
    """The base of this package's errors."""


class ModelFileError(ModelRuntimeError):
    """The file is missing, or is not an ONNX model that can run here."""


class DeviceUnavailableError(ModelRuntimeError):
    """There is no such device or provider, or somebody else holds it."""


class InvalidTensorError(ModelRuntimeError, ValueError):
    """The caller's tensors were refused."""


class StateError(ModelRuntimeError):
    """The object is closed, stopped, invalidated or not yet connected."""


class ExecutionError(ModelRuntimeError):
    """The model failed on these values."""


class DeviceFaultError(ExecutionError):
    """The device failed, or ran out of memory."""


class IpuOptionWarning(UserWarning):
    """An option was set that has an effect only on an IPU."""


def warn_ipu_only(option: str) -> None:
    """Warn at the line that called into this package, however deep the option is read."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    message = f"{option} only has a meaning on an IPU, and is ignored here"
    warnings.warn(message, IpuOptionWarning, stacklevel=level)


def warn_changed_ipu_options(config: object, names: Iterable[str]) -> None:
    defaults = type(config)()
    for name in names:
        if str(getattr(config, name)) != str(getattr(defaults, name)):
            warn_ipu_only(name)
