"""`Session`: a model whose anchors are connected to callbacks, arrays or queues."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from model_runtime._core.arrays import Array
from model_runtime._core.capi import Capsule
from model_runtime._core.contract import Contract, snapshot
from model_runtime._core.durations import Duration
from model_runtime._devices.device import Device, shared_device
from model_runtime._devices.engine import Engine
from model_runtime._errors import ExecutionError, StateError, warn_changed_ipu_options
from model_runtime._session.config import HandlerType, LaunchPolicy, SessionConfig
from model_runtime._session.policies import AnchorCallbackPolicy, PopefDataUsagePolicy
from model_runtime._session.ports import ArrayPort, InputCallbackPort, OutputCallbackPort, Port
from model_runtime._session.program import Memory, transfer, with_zeros
from model_runtime._session.queues import InputQueue, OutputQueue, QueueManager
from model_runtime._session.ring_buffer import InputRingBuffer, OutputRingBuffer
from model_runtime.popef import Anchor, Model, ModelSource, ProgramFlow, as_model

_Predicate = Callable[[Anchor], AnchorCallbackPolicy]
(_LOAD,), (_MAIN,), (_SAVE,) = ProgramFlow().load(), ProgramFlow().main(), ProgramFlow().save()


class Session:
    """Programs run on the calling thread, one at a time. Other threads may enqueue, and call `stop`."""

    def __init__(
        self,
        model: ModelSource | None = None,
        config: SessionConfig | None = None,
        *,
        popef_paths: ModelSource | None = None,
    ) -> None:
        config = config or SessionConfig()
        warn_changed_ipu_options(config, ("check_package_hash", "max_look_ahead"))
        self._model, self._options = as_model(model, popef_paths), config.onnx
        choose = config.pred_tensor_data
        self._user_anchors = [
            anchor
            for anchor in self._model.metadata.anchors()
            if _LOAD not in anchor.programs()
            or (choose and choose(anchor) is PopefDataUsagePolicy.USE_USER_DATA)
        ]
        user_weights = [anchor.spec for anchor in self._anchors_of(_LOAD)]
        self._contracts = {
            _LOAD: Contract((), (), user_weights),
            _MAIN: Contract(self._model.inputs, self._model.outputs),
        }
        self._ports: dict[Anchor, Port] = {}
        self._queues: QueueManager | None = None
        self._engine: Engine | None = None
        self._device: Device | None = None
        self._owns_device = self._stopped = self._weights_loaded = False
        self._turn = threading.RLock()
        if config.policy is LaunchPolicy.Immediate:
            self._device, self._owns_device = shared_device(config.onnx, config.wait_config), True
            try:
                self._load(self._device)
            except BaseException:
                self.unloadFromDevice()
                raise

    def model(self) -> Model:
        return self._model

    def getInputAnchors(self) -> list[Anchor]:
        return [anchor for anchor in self._model.metadata.anchors() if anchor.isInput()]

    def getUserInputAnchors(self) -> list[Anchor]:
        """The inputs that do not take their value from the model's file."""
        return [anchor for anchor in self._user_anchors if anchor.isInput()]

    def getUserOutputAnchors(self) -> list[Anchor]:
        return [anchor for anchor in self._user_anchors if not anchor.isInput()]

    def bindToDevice(self, device: Device) -> None:
        """Load the model on a device, leaving any that it was on."""
        if self._device is not None:
            self.unloadFromDevice()
        device.attach()
        self._load(device)

    def reload(self) -> None:
        """Load the model afresh, as is needed after `stop`. Queued entries and replaced weights are lost."""
        device = self._device
        if device is None:
            raise _no_device()
        self.stop()
        self._load(device)

    def unloadFromDevice(self) -> None:
        """Stop and free the model. A device that the session found for itself is released too."""
        self.stop()
        with self._turn:
            if self._device is not None and self._owns_device:
                self._device.detach()
            self._engine, self._device, self._owns_device = None, None, False

    def stop(self) -> None:
        """End the current program, which then returns early, and refuse others until `reload`."""
        self._stopped = True
        if engine := self._engine:
            engine.run_options.terminate = True
        if self._queues:
            self._queues.disconnectAll()

    def _load(self, device: Device) -> None:
        with self._turn:
            self._engine = None  # Two copies may not fit on the device.
            engine = Engine(self._model, device, self._options)
            if self._queues and self._stopped:
                self._queues.resetAll()
            self._engine, self._device = engine, device
            self._stopped, self._weights_loaded = False, not self._anchors_of(_LOAD)

    def setCallbackForAnchor(
        self, data: Any, name: Any = "", handler_type: HandlerType | None = None
    ) -> None:
        """Connect an anchor, as `(name, callback)` or as `(array, name, handler_type)`.

        A callback gets a capsule, which `TensorMemoryView` opens: memory to fill for an input, or the
        output, good until the callback returns. An array is read or written in place by every run; with
        an empty name it is connected to each anchor of that type.
        """
        if isinstance(data, str):
            if not callable(name):
                raise TypeError(f"the callback for '{data}' is not callable")
            self._connect_callback(data, name)
        elif isinstance(handler_type, HandlerType):
            self._connect_array(data, name, reading=handler_type is HandlerType.Input)
        else:
            raise TypeError(
                "with an array, give the anchor's name and HandlerType.Input or HandlerType.Output"
            )

    def _connect_callback(self, name: str, callback: Callable[[Capsule], None]) -> None:
        anchor = _named(self._user_anchors, name)  # the input, if an output has the same name
        self._ports[anchor] = (
            InputCallbackPort(anchor.spec, callback) if anchor.isInput() else OutputCallbackPort(callback)
        )

    def _connect_array(self, data: Any, name: str, *, reading: bool) -> None:
        candidates = self.getUserInputAnchors() if reading else self.getUserOutputAnchors()
        anchors = [_named(candidates, name)] if name else candidates
        for anchor in anchors:
            contract = self._contract_of(anchor)
            (contract.check_input if reading else contract.check_output)(anchor.name(), data)
        self._ports.update(dict.fromkeys(anchors, ArrayPort(data)))

    def createQueueManager(
        self,
        ring_size_multiplier: int | Callable[[Anchor], int] = 2,
        timeout_cb: Callable[[InputRingBuffer], None] | None = None,
        timeout_ns: Duration = timedelta(0),
        input_handle_predicate: _Predicate | None = None,
        output_handle_predicate: _Predicate | None = None,
        *,
        ring_size_multiplier_producer: Callable[[Anchor], int] | None = None,
    ) -> QueueManager:
        """Connect a queue to each user anchor that the predicates accept, replacing any earlier queues.

        The timeout applies to a run that is waiting for an input.
        """
        sizing = ring_size_multiplier_producer or ring_size_multiplier
        inputs, outputs, ports = {}, {}, dict[Anchor, Port]()
        for anchor in self._user_anchors:
            predicate = input_handle_predicate if anchor.isInput() else output_handle_predicate
            policy = (
                AnchorCallbackPolicy(predicate(anchor)) if predicate else AnchorCallbackPolicy.BIND_USER_CB
            )
            if policy is AnchorCallbackPolicy.BIND_EMPTY_CB:
                ports[anchor] = Port()
            elif policy is AnchorCallbackPolicy.BIND_USER_CB:
                name, size = anchor.name(), sizing(anchor) if callable(sizing) else sizing
                if anchor.isInput():
                    ring = InputRingBuffer(size, name, timeout_cb, timeout_ns)
                    inputs[name] = InputQueue(anchor, ring, self._contract_of(anchor))
                else:
                    outputs[name] = OutputQueue(
                        anchor, OutputRingBuffer(size, name), self._contract_of(anchor)
                    )
        queues = QueueManager(inputs, outputs)
        if old := self._queues:
            old.disconnectAll()
            self._ports = {anchor: port for anchor, port in self._ports.items() if port not in old._ports}
        self._ports.update({**ports, **{port.anchor: port for port in queues._ports}})
        self._queues = queues
        return queues

    def anchorsNotConnectedToCallbacks(self, progs: Iterable[int]) -> dict[int, list[Anchor]]:
        """The user anchors that lack a connection, for each of these programs that has any."""
        loose = {program: [a for a in self._anchors_of(program) if a not in self._ports] for program in progs}
        return {program: anchors for program, anchors in loose.items() if anchors}

    def errorIfAnchorsAreNotConnectedToCallbacks(self, progs: Iterable[int]) -> None:
        loose = self.anchorsNotConnectedToCallbacks(progs)
        if loose:
            names = [anchor.name() for anchors in loose.values() for anchor in anchors]
            raise StateError(
                f"anchors {names} are not connected; use setCallbackForAnchor or createQueueManager"
            )

    def runLoadPrograms(self) -> None:
        """Copy in the weights that `pred_tensor_data` chose to take from the user."""
        self.runPrograms([_LOAD])

    def runMainPrograms(self) -> None:
        """Run the model once, waiting for an entry in each queue."""
        self.runPrograms([_MAIN])

    def runSavePrograms(self) -> None:
        """Transfer nothing: an ONNX model has no state to save."""
        self.runPrograms([_SAVE])

    def runPrograms(self, programs: Iterable[int]) -> None:
        programs = list(programs)
        self.errorIfAnchorsAreNotConnectedToCallbacks(programs)
        with self._turn:
            if self._device is None:
                raise _no_device()
            if self._stopped or self._engine is None:
                raise StateError("this session has been stopped; call reload to run it again")
            if not self._device.attached:
                self._device._regain()
            try:
                for program in programs:
                    self._run(program, self._engine)
            except (StateError, ExecutionError):
                if not self._stopped:
                    raise

    def _run(self, program: int, engine: Engine) -> None:
        def load(inputs: Memory, outputs: Memory) -> dict[str, Array]:
            weights, _ = self._contracts[_LOAD].check(inputs, None)
            engine.set_constants(snapshot(weights))
            self._weights_loaded = True
            return {}

        def main(inputs: Memory, outputs: Memory) -> dict[str, Array]:
            contract = self._contracts[_MAIN]
            complete = len(inputs) == len(contract.inputs)
            return engine.run(*contract.check(inputs if complete else with_zeros(contract, inputs), outputs))

        if program == _MAIN and not self._weights_loaded:
            raise StateError("some weights are to come from the user; call runLoadPrograms first")
        if program != _SAVE:
            ports = {anchor: self._ports[anchor] for anchor in self._anchors_of(program)}
            transfer(ports, load if program == _LOAD else main)

    def _anchors_of(self, program: int) -> list[Anchor]:
        if program not in (_LOAD, _MAIN, _SAVE):
            raise ValueError(
                f"there is no program {program!r}; load is {_LOAD}, main {_MAIN} and save {_SAVE}"
            )
        return [anchor for anchor in self._user_anchors if program in anchor.programs()]

    def _contract_of(self, anchor: Anchor) -> Contract:
        return self._contracts[anchor.programs()[0]]

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.unloadFromDevice()

    def __repr__(self) -> str:
        return f"Session({self._model!r}, device={self._device!r})"


def _named(anchors: list[Anchor], name: str) -> Anchor:
    for anchor in anchors:
        if anchor.name() == name:
            return anchor
    raise ValueError(
        f"'{name}' is not among the user anchors {[anchor.name() for anchor in anchors]}. A weight "
        "becomes one through SessionConfig.pred_tensor_data"
    )


def _no_device() -> StateError:
    return StateError("this session has no device; call bindToDevice, or make it with LaunchPolicy.Immediate")
