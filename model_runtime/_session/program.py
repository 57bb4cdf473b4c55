"""Move one program's tensors between a session's ports and the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from model_runtime._core.arrays import Array
from model_runtime._core.contract import Contract, Feeds
from model_runtime._core.tensor_spec import substitute
from model_runtime._session.ports import Port, blank_array
from model_runtime.popef import Anchor

Memory = dict[str, Any]


def transfer(ports: Mapping[Anchor, Port], use: Callable[[Memory, Memory], Mapping[str, Array]]) -> None:
    """Gather the ports' input and output memory for `use`, and hand them what it returns.

    Either every port gives up one entry or none does, so a failure never leaves queues out of step.
    """
    with ExitStack() as opened:
        for port in ports.values():
            port.open()
            opened.callback(port.abandon)
        opened.pop_all()

    results: Mapping[str, Array] = {}
    try:
        inputs: Memory = {}
        outputs: Memory = {}
        for anchor, port in ports.items():
            if (memory := port.start()) is not None:
                (inputs if anchor.isInput() else outputs)[anchor.name()] = memory
        results = use(inputs, outputs)
    finally:
        # Free the places first, so that a callback can enqueue; one that raises does not stop the rest.
        for port in ports.values():
            port.release()
        with ExitStack() as callbacks:
            for anchor, port in reversed(list(ports.items())):
                callbacks.callback(port.finish, None if anchor.isInput() else results.get(anchor.name()))


def with_zeros(contract: Contract, inputs: Memory) -> Feeds:
    """Add zeros for each missing input, shaped to agree with those that were given."""
    feeds = {name: contract.check_input(name, data) for name, data in inputs.items()}
    sizes = contract.axis_sizes(feeds)
    for name, spec in contract.inputs.items():
        if name not in feeds:
            feeds[name] = blank_array(replace(spec, shape=substitute(spec.shape, sizes)))
    return feeds
