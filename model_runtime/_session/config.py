"""The options of a `Session`."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from model_runtime._core.providers import OnnxOptions
from model_runtime._devices.options import DeviceWaitConfig
from model_runtime._session.policies import PopefDataUsagePolicy
from model_runtime.popef import Anchor


class HandlerType(enum.Enum):
    Input = 0
    Output = 1


class LaunchPolicy(enum.Enum):
    Immediate = 0
    """Find a device and load the model when the session is made."""
    Deferred = 1
    """Wait for `bindToDevice`."""


@dataclass(slots=True)
class SessionConfig:
    policy: LaunchPolicy = LaunchPolicy.Deferred
    pred_tensor_data: Callable[[Anchor], PopefDataUsagePolicy] | None = None
    check_package_hash: bool = True
    wait_config: DeviceWaitConfig = field(default_factory=DeviceWaitConfig)
    max_look_ahead: int | str = "unlimited"
    _: KW_ONLY
    onnx: OnnxOptions = field(default_factory=OnnxOptions)
