"""One copy of a runner's model, and its recovery from a device fault."""

from __future__ import annotations

import logging
import threading

from model_runtime._core.arrays import Array
from model_runtime._core.contract import Feeds, Targets
from model_runtime._devices.device import Device, shared_device
from model_runtime._devices.direct import DirectRuns
from model_runtime._devices.engine import Engine
from model_runtime._errors import DeviceFaultError, StateError
from model_runtime._runner.config import ModelRunnerConfig
from model_runtime.popef import Model

_log = logging.getLogger("model_runtime")


class Replica:
    def __init__(self, model: Model, config: ModelRunnerConfig, replica_id: int, frozen: Feeds) -> None:
        given = config.replica_to_device.get(replica_id)
        self._owns_device = given is None
        self.device: Device = given or shared_device(config.onnx, config.device_wait_config, replica_id)
        self._model, self._options, self._frozen = model, config.onnx, frozen
        self._auto_reset = config.auto_reset
        self._turn = None if config.thread_safe else threading.Lock()
        self._reset_lock = threading.Lock()
        self._engine: Engine | None = None
        self._closed = False
        try:
            self.device.attach()
            self._load()
        except BaseException:
            self.close()
            raise

    def run(self, feeds: Feeds, targets: Targets) -> dict[str, Array]:
        engine = self._engine or self._load()
        if not self.device.attached:
            self.device._regain()
        try:
            if self._turn is None:
                return engine.run(feeds, targets)
            with self._turn:
                return engine.run(feeds, targets)
        except DeviceFaultError as fault:
            if self._auto_reset and self._engine is engine:
                _log.warning("resetting %r on %r after: %s", self._model, self.device, fault)
                self._engine = None  # The next run loads it again, by when its memory may have been freed.
            raise

    def direct_runs(self) -> DirectRuns | None:
        return self._load().direct_runs()

    def _load(self) -> Engine:
        with self._reset_lock:
            if self._closed:
                raise StateError("this ModelRunner is closed")
            engine = self._engine
            if engine is None:
                engine = Engine(self._model, self.device, self._options)
                engine.set_constants(self._frozen)
                self._engine = engine
            return engine

    def close(self) -> None:
        with self._reset_lock:
            self._closed, self._engine = True, None
        if self._owns_device:
            self.device.detach()
