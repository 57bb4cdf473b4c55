"""The base of the migraphx and xmodel workers: an ONNX model on one of AMD's execution providers."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from amdinfer_worker import Arrays, BadInput, Declaration, Inputs, Settings, Tensor, Worker, WorkerError
from amdinfer_worker.loading.batching import batch_delay, requested_batch_size
from amdinfer_worker.loading.files import existing_file, model_file, named_model
from amdinfer_worker.onnx_serving.model_reader import read_model
from amdinfer_worker.onnx_serving.session import Session
from amdinfer_worker.onnx_serving.signature import BATCH, read_signature
from model_runtime import available_providers
from model_runtime.popef import Model

FALLBACK_VARIABLE = "AMDINFER_FALLBACK_PROVIDER"
_ADVICE = ". To run on another provider, set the parameter 'provider' or the server's --fallback-provider"
_log = logging.getLogger(__name__)


class AcceleratorWorker(Worker):
    """As in amdinfer, the first axis is the batch, and a model with a fixed one takes shorter batches too."""

    provider: ClassVar[str]
    compiled_suffix: ClassVar[str]
    compiled_advice: ClassVar[str]
    """What to do with a file in the vendor's compiled format, which ONNX Runtime cannot read."""
    usual_batch_size: ClassVar[int]

    @classmethod
    def declare(cls, settings: Settings) -> Declaration:
        model = read_model(cls._onnx_file(settings), settings.outputs)
        asked = requested_batch_size(settings)
        signature = read_signature(model, settings, batched=asked > 0)
        if rows := _fixed_rows(model):
            inputs, outputs = _with_batch_axis(signature.inputs), _with_batch_axis(signature.outputs)
            return Declaration(
                inputs, outputs, min(rows, settings.max_batch_size or rows), batch_delay(settings)
            )
        if not signature.has_batch_axis:
            return Declaration(signature.inputs, signature.outputs)
        rows = asked or (cls.usual_batch_size if signature.independent_rows else 1)
        return Declaration(signature.inputs, signature.outputs, rows, batch_delay(settings))

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        model = read_model(self._onnx_file(settings), settings.outputs)
        provider = self._choose_provider()
        options = self.provider_options() if provider == self.provider else {}
        self._session = Session(model, settings, provider, provider_options=options, advice=_ADVICE)
        self._outputs = [tensor.name for tensor in settings.outputs or model.outputs]
        # MIGraphX compiles the model anew for each batch size that it meets.
        pads = self._session.provider == "migraphx" and settings.flag("pad_batch", True)
        self._padded_rows = _fixed_rows(model) or (settings.max_batch_size if pads else 0)

    def provider_options(self) -> Mapping[str, str]:
        return {}

    def run(self, inputs: Inputs, out: Arrays) -> Arrays:
        if not self._padded_rows or (rows := len(next(iter(inputs.values())))) >= self._padded_rows:
            results = self._session.run(inputs, out)
            return {name: results[name] for name in self._outputs}
        if not rows:
            raise BadInput("the batch is empty, and this model runs only full ones; send at least one row")
        padded = {name: _padded(array, self._padded_rows) for name, array in inputs.items()}
        results = self._session.run(padded, {})
        return {name: results[name][:rows] for name in self._outputs}

    def close(self) -> None:
        self._session.close()

    def _choose_provider(self) -> str:
        if chosen := self.settings.text("provider", "").strip():
            return chosen
        fallback = os.environ.get(FALLBACK_VARIABLE)
        if not fallback or self.provider in available_providers():
            return self.provider
        _log.warning("'%s' runs on the fallback provider, %s", self.settings.name, fallback)
        return fallback

    @classmethod
    def _onnx_file(cls, settings: Settings) -> Path:
        """The ONNX file, which also stands in for a compiled file of the same name."""
        name = named_model(settings)
        if not name.lower().endswith(cls.compiled_suffix):
            try:
                return model_file(settings, ".onnx")
            except WorkerError:
                if name or not (compiled := sorted(settings.directory.glob(f"*{cls.compiled_suffix}"))):
                    raise
                name = compiled[0].name
        try:
            return existing_file(settings, name[: -len(cls.compiled_suffix)] + ".onnx")
        except WorkerError:
            raise WorkerError(
                f"{name!r} is a compiled model, which cannot run here, and no .onnx file of that name "
                f"can be read. {cls.compiled_advice}"
            ) from None


def _fixed_rows(model: Model) -> int:
    """The size of the first axis if it is fixed and the same in every tensor, else 0."""
    first, *others = {spec.shape[0] if spec.shape else 0 for spec in (*model.inputs, *model.outputs)}
    return first if isinstance(first, int) and first > 0 and not others else 0


def _with_batch_axis(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [Tensor(tensor.name, tensor.dtype, [BATCH, *tensor.shape[1:]]) for tensor in tensors]


def _padded(array: np.ndarray, rows: int) -> np.ndarray:
    # Zeros might be invalid, as an index or a divisor; a row that was really sent is not.
    return array.take(np.arange(rows), axis=0, mode="clip")
