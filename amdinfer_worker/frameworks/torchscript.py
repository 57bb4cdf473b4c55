"""Loads, inspects and compiles TorchScript models."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from amdinfer_worker import Declaration, WorkerError
from amdinfer_worker.frameworks.common import numbered_places
from amdinfer_worker.frameworks.torch_tensors import is_text
from amdinfer_worker.loading.extras import require

_log = logging.getLogger(__name__)
_IN_PLACE = re.compile(r"aten::\w+[^_]_\(")
_FILE_OPERATOR = re.compile(r"aten::(from_file|save)\b")


def load_script(path: Path, device: str) -> Any:
    torch = require("torch")
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            # torch deprecates the format, which is not the operator's choice.
            warnings.simplefilter("ignore")
            module = torch.jit.load(file, map_location=device).eval()
        graph = str(module.inlined_graph)
    except (RuntimeError, ValueError, AttributeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise WorkerError(
            f"{path.name} is not a TorchScript model ({cause}); "
            "save it with torch.jit.trace(model, example).save(path)"
        ) from None
    if operator := _FILE_OPERATOR.search(graph):
        raise WorkerError(f"{path.name} opens files, with {operator[0]}; export it without that call")
    return module


class Script:
    """A TorchScript model, called with its inputs in the config's order; None stands for one left out.

    As on Triton, inputs go to `forward` by its arguments' names, else by the number in NAME__NUMBER, else
    in order. If it takes one dict, they go into that.
    """

    def __init__(self, module: Any, declaration: Declaration) -> None:
        self._module = module
        self._names = names = [tensor.name for tensor in declaration.inputs]
        self._outputs = [tensor.name for tensor in declaration.outputs]
        self._output_places = numbered_places(self._outputs)
        self.inlined_graph = graph = module.inlined_graph
        _self, *arguments = module.forward.schema.arguments
        _self, *values = graph.inputs()
        self._takes_dict = len(arguments) == 1 and arguments[0].type.kind() == "DictType"
        places = [0] * len(names) if self._takes_dict else _input_places(names, arguments)
        self._keywords = [arguments[place].name for place in places]
        aliases = graph.alias_db()
        self.written = frozenset(
            name
            for name, place in zip(names, places, strict=True)
            # The analysis does not follow a tensor out of a dict.
            if aliases.has_writers(values[place]) or (self._takes_dict and _IN_PLACE.search(str(graph)))
        )
        """The inputs that `forward` may change in place, as `x -= mean` does."""

    def __call__(self, *tensors: Any) -> list[Any]:
        keys = self._names if self._takes_dict else self._keywords
        given = {key: tensor for key, tensor in zip(keys, tensors, strict=True) if tensor is not None}
        return self._declared(self._module(given) if self._takes_dict else self._module(**given))

    def _declared(self, result: Any) -> list[Any]:
        """The declared outputs: a dict's by name if it has them, and else by their numbers or in order."""
        if isinstance(result, dict):
            if result.keys() >= {*self._outputs}:
                return [result[name] for name in self._outputs]
            result = [*result.values()]
        values = result if isinstance(result, list | tuple) and not is_text(result) else [result]
        if max(self._output_places) >= len(values):
            raise WorkerError(f"the model gave {len(values)} outputs, which is too few for {self._outputs}")
        return [values[place] for place in self._output_places]


def _input_places(names: Sequence[str], arguments: Sequence[Any]) -> Sequence[int]:
    known = [argument.name for argument in arguments]
    needed = {place for place, argument in enumerate(arguments) if not argument.has_default_value()}
    by_name = [known.index(name) for name in names if name in known]
    places = by_name if len(by_name) == len(names) and needed <= {*by_name} else numbered_places(names)
    if len({*places}) < len(places) or max(places) >= len(known) or not needed <= {*places}:
        raise WorkerError(
            f"the inputs {list(names)} do not match forward({', '.join(known)}); in the config, "
            "list one for each argument, by its name or as NAME__NUMBER counting from 0"
        )
    return places


def compile_with_zentorch(module: Any, arguments: Sequence[Any]) -> Any:
    """Return `module` compiled for these shapes, or as it is if zentorch cannot do that."""
    torch = require("torch")
    try:
        import zentorch  # noqa: F401  (registers the backend)
        from torch.fx.experimental.proxy_tensor import make_fx

        # zentorch is a torch.compile backend, which cannot look into TorchScript; so trace its operators.
        with torch.inference_mode(), torch.jit.optimized_execution(False):
            traced = make_fx(lambda *tensors: module(*tensors))(*arguments)
            compiled = torch.compile(traced, backend="zentorch", dynamic=False)
            compiled(*arguments)
    except Exception as error:
        _log.warning("zentorch cannot compile this model, so plain PyTorch runs it: %s", error)
        return module
    return compiled
