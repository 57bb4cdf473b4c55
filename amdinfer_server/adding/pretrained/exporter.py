"""The process that exports a model, and then holds the worker's answers against the library's own."""

from __future__ import annotations

import io
import json
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from amdinfer_server.adding.pretrained.exports import REFUSAL_FILE
from amdinfer_server.adding.pretrained.networks import Network, check_needs_no_code
from amdinfer_server.adding.pretrained.packing import write_packed_graph
from amdinfer_server.adding.pretrained.source import Kind
from amdinfer_server.errors import InvalidRequest
from amdinfer_worker import Inputs, Settings
from amdinfer_worker.pretrained import packed, recipe, tensors
from amdinfer_worker.pretrained.worker import HuggingFaceWorker
from shm.tensors.contract import Contract

_OPSET = 20
"""The first with Gelu as one operator."""
_TOLERANCE = 2e-3
"""Of the largest value in an answer."""
_LONGEST_TRIAL = 1024
_TEXTS = (
    "Yes.",
    "A short text.",
    "Two short texts, Côte à côte.",
    "Où est la gare? 駅はどこですか。 It's at No. 12!",
)


class _Graph(torch.nn.Module):
    def __init__(self, network: Network, names: list[str]) -> None:
        super().__init__()
        self.network, self._forward, self._names = network.module, network.forward, names

    def forward(self, given: list[Any]) -> tuple[Any, Any]:
        return self._forward(dict(zip(self._names, given, strict=True)))


def _load(name: str, folder: Path, kind: Kind) -> Network:
    if not kind.is_timm:
        check_needs_no_code(name, json.loads((folder / "config.json").read_bytes()))
    if kind.task == recipe.IMAGE_CLASSES:
        from amdinfer_server.adding.pretrained import image_models

        return (image_models.from_timm if kind.is_timm else image_models.from_transformers)(name, folder)
    from amdinfer_server.adding.pretrained import text_models

    loaders = {recipe.EMBEDDING: text_models.embedding, recipe.RERANKING: text_models.reranking}
    return loaders.get(kind.task, text_models.classification)(name, folder)


def _export(network: Network, task: str, folder: Path) -> None:
    free = torch.export.Dim.DYNAMIC
    if network.text:
        encoded = network.tokenizer(list(_TEXTS[:3]), padding=True, return_tensors="pt")
        example, axes = {name: encoded[name] for name in network.text.tensors}, {0: free, 1: free}
        network.tokenizer.backend_tokenizer.save(str(folder / recipe.TOKENIZER_FILE))
    else:
        assert network.image
        example, axes = {"pixel_values": torch.zeros(2, 3, *network.image.crop)}, {0: free}
    graph, given = _Graph(network, list(example)).eval(), list(example.values())
    program = torch.onnx.export(
        graph,
        (given,),
        input_names=list(example),
        output_names=recipe.GRAPH_OUTPUTS[task],
        dynamic_shapes=([axes] * len(given),),
        opset_version=_OPSET,
        dynamo=True,
        verbose=False,
    )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
        for value in node.outputs:
            # The exporter names values after their operators, and one of those is "embedding".
            if value.name in recipe.GRAPH_OUTPUTS[task] and not value.is_graph_output():
                value.name += "_within"
    program.save(folder / recipe.GRAPH_FILE, external_data=True)
    if network.text:
        write_packed_graph(folder)
    raw, answer = graph(given)
    made = recipe.Recipe(task, answer[0].numel(), raw.shape[-1], network.labels, network.text, network.image)
    made.save(folder)


def _trial_inputs(network: Network, task: str) -> tuple[list[list[Any]], list[list[bytes]]]:
    """For the library, and the same for the worker."""
    if network.text:
        texts = [*_TEXTS, "one two " * (min(network.text.max_tokens, _LONGEST_TRIAL) // 2)]
        columns = [texts[::-1], texts] if task == recipe.RERANKING else [texts]
        return columns, [[text.encode() for text in column] for column in columns]
    from PIL import Image

    colours = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8))
    images = [colours.resize(size) for size in ((500, 375), (333, 641), (97, 80))]
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        image.save(file, "BMP")
    return [images], [[file.getvalue() for file in files]]


def _check(name: str, network: Network, task: str, folder: Path) -> None:
    for_library, for_worker = _trial_inputs(network, task)
    expected = np.asarray(network.reference(*for_library))
    inputs = Inputs(zip(tensors.NEEDED[task], (np.array(each, object) for each in for_worker), strict=True))
    settings = Settings(directory=folder)
    declared = HuggingFaceWorker.declare(settings)
    known = Contract(declared.inputs, declared.outputs, declared.max_batch_size).plan_for(inputs).known
    with closing(HuggingFaceWorker(settings)) as worker:
        outputs = worker.run(inputs, {each.name: np.empty(each.shape, each.dtype) for each in known})
    error = np.abs(outputs[recipe.GRAPH_OUTPUTS[task][1]] - expected).max() / np.abs(expected).max()
    if not error <= _TOLERANCE and (folder / packed.GRAPH_FILE).exists():
        (folder / packed.GRAPH_FILE).unlink()  # Its answers may depend on the padding's values.
        _check(name, network, task, folder)
    elif not error <= _TOLERANCE:
        raise InvalidRequest(
            f"the export of {name} answers {error:.1%} away from its library, so the model has a step that "
            "the worker lacks; serve it from a worker of your own"
        )


def main() -> None:
    job = json.load(sys.stdin)
    name, kind, result = job["name"], Kind(**job["kind"]), Path(job["result"])
    try:
        with torch.no_grad():
            network = _load(name, Path(job["source"]), kind)
            _export(network, kind.task, result)
            _check(name, network, kind.task, result)
    except InvalidRequest as error:
        (result / REFUSAL_FILE).write_bytes(os.fsencode(str(error)))
    except Exception as error:  # The libraries report a model that they cannot take with any class.
        cause = error.__cause__ if isinstance(error, torch.onnx.OnnxExporterError) else error
        text = f"{name} cannot be exported: {type(cause or error).__name__}: {str(cause or error)[:1000]}"
        (result / REFUSAL_FILE).write_bytes(os.fsencode(text))
    os._exit(0)  # Unloading torch takes seconds.
