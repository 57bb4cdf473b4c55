"""Loads a `torch.export` archive, which unlike TorchScript says what tensors it takes and gives."""

from __future__ import annotations

import os
import re
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from amdinfer_worker import Declaration, Settings, Tensor, WorkerError
from amdinfer_worker.frameworks.common import numbered_places
from amdinfer_worker.loading.batching import batch_delay, requested_batch_size
from amdinfer_worker.loading.extras import require
from shm.tensors import dtypes

_MARKS = ("archive_format", "serialized_exported_program.json")
_WEIGHTS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
_PICKLED_OBJECT = re.compile(r"(custom|opaque)_obj_")


def is_exported(path: Path) -> bool:
    return any(name.rpartition("/")[2] in _MARKS for name in _members(path))


class Exported:
    """Its tensors are named by `forward`'s arguments, and by the keys or fields of what it returns."""

    def __init__(self, path: Path) -> None:
        self._torch, self._trees = require("torch"), require("torch.utils._pytree")
        self._program = program = _load(self._torch, path)
        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        signature = program.graph_signature
        self._arguments = [spec.arg for spec in signature.input_specs if spec.kind.name == "USER_INPUT"]
        results = [spec.arg for spec in signature.output_specs if spec.kind.name == "USER_OUTPUT"]
        self._axis_names: dict[str, str] = {}
        self._most_rows: dict[str, Any] = {}
        self._inputs = {
            place: self._tensor(argument.name, values[argument.name], is_input=True)
            for place, argument in enumerate(self._arguments)
            if not hasattr(argument, "value")  # A constant was fixed by the export.
        }
        names = self._output_names(len(results))
        self._outputs = {
            place: self._tensor(names[place], values[result.name], is_input=False)
            for place, result in enumerate(results)
            if not hasattr(result, "value")
        }

    def declare(self, settings: Settings) -> Declaration:
        inputs = [tensor for _, tensor in _matched(self._inputs, settings.inputs)]
        outputs = [tensor for _, tensor in _matched(self._outputs, settings.outputs)]
        if len(inputs) < len(self._inputs):
            raise WorkerError(
                f"the config must list all of {[t.name for t in self._inputs.values()]}, or none"
            )
        rows = requested_batch_size(settings)
        # Dim.AUTO gives each input an axis of its own, so a batch size is taken as word that they agree.
        for tensor in (*inputs, *outputs) if rows else ():
            if not tensor.shape or self._most_rows.get(str(tensor.shape[0]), 0) < rows:
                raise WorkerError(
                    f"batches of {rows} rows need every tensor's first axis exported as a "
                    f"torch.export.Dim that allows so many, but there is {tensor}"
                )
        return Declaration(inputs, outputs, rows, batch_delay(settings))

    def open(self, declaration: Declaration, place: str) -> None:
        """Make it callable, with tensors in the declaration's order."""
        self._input_places = [place for place, _ in _matched(self._inputs, declaration.inputs)]
        self._output_places = [place for place, _ in _matched(self._outputs, declaration.outputs)]
        self._module = require("torch.export.passes").move_to_device_pass(self._program, place).module()
        written = self._written_places(place)
        self.written = frozenset(
            tensor.name
            for tensor, at in zip(declaration.inputs, self._input_places, strict=True)
            if at in written
        )
        """The inputs that `forward` changes in place, as `x -= mean` does."""

    def __call__(self, *tensors: Any) -> list[Any]:
        leaves = [getattr(argument, "value", None) for argument in self._arguments]
        for place, tensor in zip(self._input_places, tensors, strict=True):
            leaves[place] = tensor
        results = self._run(leaves)
        return [results[place] for place in self._output_places]

    def _run(self, leaves: list[Any]) -> list[Any]:
        arguments, keywords = self._trees.tree_unflatten(leaves, self._program.call_spec.in_spec)
        return list(self._trees.tree_leaves(self._module(*arguments, **keywords)))

    def _written_places(self, device: str) -> set[int]:
        """An exported graph does the same for all values, so one run on its own example shows which."""
        if not self._program.example_inputs:
            return {*self._inputs}
        leaves = self._trees.tree_leaves(self._program.example_inputs)
        with self._torch.no_grad():
            copies = {place: leaves[place].to(device, copy=True) for place in self._inputs}
            before = {place: tensor._version for place, tensor in copies.items()}
            state = [(buffer, buffer.clone()) for buffer in self._module.buffers()]
            self._run([copies.get(place, leaf) for place, leaf in enumerate(leaves)])
            for buffer, saved in state:
                buffer.copy_(saved)
        return {place for place, tensor in copies.items() if tensor._version != before[place]}

    def _tensor(self, name: str, value: Any, *, is_input: bool) -> Tensor:
        try:
            if not isinstance(value, self._torch.Tensor):
                raise TypeError(f"it is a {type(value).__name__}, and only tensors can be sent")
            dtype = dtypes.supported(str(value.dtype).removeprefix("torch."))
        except TypeError as error:
            raise WorkerError(f"the model's '{name}' cannot be served: {error}") from None
        shape: list[int | str] = []
        for place, size in enumerate(value.shape):
            if not isinstance(size, int) and is_input and size.node.expr.is_symbol:
                axis = self._axis_names.setdefault(str(size), f"{name}[{place}]")
                self._most_rows[axis] = self._program.range_constraints[size.node.expr].upper
            # A config has no axis of size 0, and cannot say that one axis is twice another.
            shape.append((size or -1) if isinstance(size, int) else self._axis_names.get(str(size), -1))
        return Tensor(name, dtype, shape)

    def _output_names(self, count: int) -> list[str]:
        result = self._trees.tree_unflatten(range(count), self._program.call_spec.out_spec)
        names = []
        for path, _ in self._trees.tree_flatten_with_path(result)[0]:
            steps = [
                str(getattr(step, "key", getattr(step, "name", getattr(step, "idx", "")))) for step in path
            ]
            name = "_".join(steps)
            names.append(f"output{name}" if not name or hasattr(path[0], "idx") else name)
        return names


def _matched(own: dict[int, Tensor], listed: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
    """Each tensor with its place. A config picks them by name, or renames them by Triton's rule."""
    names, places = [tensor.name for tensor in listed], {tensor.name: place for place, tensor in own.items()}
    if places.keys() >= {*names}:
        return [(places[name], own[places[name]]) for name in names or places]
    numbers = numbered_places(names)
    if max(numbers) >= len(own) or len({*numbers}) < len(numbers):
        raise WorkerError(f"the config lists {names}, but the model has {list(places)}")
    chosen = [list(own)[number] for number in numbers]
    return [(at, Tensor(name, own[at].dtype, own[at].shape)) for name, at in zip(names, chosen, strict=True)]


def _members(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except zipfile.BadZipFile:
        return []


def _load(torch: Any, path: Path) -> Any:
    members = "\n".join(_members(path))
    if "/aotinductor/" in members:
        raise WorkerError(f"{path.name} was compiled by AOTInductor; give what torch.export.save writes")
    if _PICKLED_OBJECT.search(members):
        raise WorkerError(
            f"{path.name} holds pickled objects, which are never loaded; export it without them"
        )
    # Unless it is forced not to, torch unpickles whatever the archive's weights and examples hold.
    was_forced = _WEIGHTS_ONLY in os.environ
    os.environ[_WEIGHTS_ONLY] = "1"
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            program = torch.export.load(file)
    except Exception as error:  # Each step of torch's loader has errors of its own.
        cause = str(error).strip().partition("\n")[0]
        raise WorkerError(
            f"torch {torch.__version__} cannot load {path.name} ({cause}); export it with this release, "
            "and from a model that takes and returns only tensors, tuples, lists and dicts"
        ) from None
    finally:
        if not was_forced:
            del os.environ[_WEIGHTS_ONLY]
    graphs = (module.graph for module in program.graph_module.modules() if hasattr(module, "graph"))
    if any("aten.from_file" in str(node.target) for graph in graphs for node in graph.nodes):
        raise WorkerError(f"{path.name} opens files, with aten::from_file; export it without that call")
    return program
