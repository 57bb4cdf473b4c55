"""The worker: prepares what it is sent, and runs the exported graph on it."""

from __future__ import annotations

import numpy as np

from amdinfer_worker import Arrays, BadInput, Declaration, Inputs, Settings, Worker
from amdinfer_worker.loading.batching import batch_delay, in_parts, requested_batch_size
from amdinfer_worker.loading.extras import require
from amdinfer_worker.media.images import pixel_limit
from amdinfer_worker.onnx_serving.model_reader import read_model
from amdinfer_worker.onnx_serving.session import Session
from amdinfer_worker.pretrained import packed, photos, tensors, texts
from amdinfer_worker.pretrained.recipe import GRAPH_FILE, GRAPH_OUTPUTS, TOKENIZER_FILE, ImageSteps, Recipe

_USUAL_TEXTS, _USUAL_IMAGES = 128, 16


class HuggingFaceWorker(Worker):
    @classmethod
    def declare(cls, settings: Settings) -> Declaration:
        recipe, rows = Recipe.read(settings.directory), requested_batch_size(settings)
        return Declaration(
            [*tensors.encoded_inputs(recipe), *tensors.raw_inputs(recipe)],
            tensors.outputs(recipe),
            rows or (_USUAL_TEXTS if recipe.text else _USUAL_IMAGES),
            batch_delay(settings),
            takes_more_rows=not rows,
        )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._recipe = recipe = Recipe.read(settings.directory)
        if recipe.text:
            self._tokenizer = texts.Tokenizer(settings.directory / TOKENIZER_FILE, recipe.text)
        else:
            require("PIL.Image")
            self._max_pixels = pixel_limit(settings)
        provider, for_cpu = settings.text("provider", "").strip(), settings.directory / packed.GRAPH_FILE
        self._is_packed = for_cpu.exists() and (provider or settings.device) == "cpu"
        graph = for_cpu if self._is_packed else settings.directory / GRAPH_FILE
        self._session = Session(read_model(graph), settings, provider)
        on_cpu = self._session.provider == "cpu"
        if on_cpu and for_cpu.exists() and not self._is_packed:  # A GPU has given way to it, say.
            self._session.close()
            self._session, self._is_packed = Session(read_model(for_cpu), settings, "cpu"), True
        self._grouping = texts.PACKED if self._is_packed else texts.ON_CPU if on_cpu else texts.ON_ACCELERATOR
        self._encoded = [tensor.name for tensor in tensors.encoded_inputs(recipe)]
        self._raw = [tensor.name for tensor in tensors.raw_inputs(recipe)]
        self._answer = GRAPH_OUTPUTS[recipe.task][1]
        self._labels = np.array([label.encode() for label in recipe.labels], object)

    def run(self, inputs: Inputs, out: Arrays) -> Arrays:
        recipe, needed = self._recipe, tensors.NEEDED[self._recipe.task]
        results = dict(out)
        if {self._raw[0]} <= inputs.keys() <= {*self._raw}:
            results |= self._run_raw(inputs, out)
        elif not {*needed} <= inputs.keys() <= {*self._encoded}:
            raise BadInput(
                f"send either {' and '.join(map(repr, needed))}, or raw {', '.join(map(repr, self._raw))}; "
                f"the request has {', '.join(map(repr, inputs)) or 'no inputs'}"
            )
        elif recipe.image:
            self._run_images(inputs["image"], recipe.image, out[self._answer])
        else:
            self._run_texts(inputs, out)
        if recipe.labels:
            results["label"] = self._labels[results[self._answer].argmax(axis=1)]
        return results

    def _run_texts(self, inputs: Inputs, out: Arrays) -> None:
        columns = [texts.decoded(name, inputs[name]) for name in self._encoded if name in inputs]
        encodings = self._tokenizer.encode(*columns)
        out["token_count"][:] = lengths = list(map(len, encodings))
        for rows in texts.by_length(lengths, self._grouping):
            batch = Inputs(self._tokenizer.tensors([encodings[row] for row in rows]))
            if self._is_packed:
                batch |= packed.indices(batch["attention_mask"])
            out[self._answer][rows] = self._session.run_declared(batch, {})[self._answer]

    def _run_images(self, files: np.ndarray, steps: ImageSteps, scores: np.ndarray) -> None:
        for start in range(0, len(files), _USUAL_IMAGES):
            rows = slice(start, start + _USUAL_IMAGES)
            pixels = np.array([photos.pixel_values(file, steps, self._max_pixels) for file in files[rows]])
            scores[rows] = self._session.run({"pixel_values": pixels}, {})[self._answer]

    def _run_raw(self, inputs: Inputs, out: Arrays) -> Arrays:
        first, rows = inputs[self._raw[0]], _USUAL_IMAGES
        if not first.size:
            raise BadInput(f"'{self._raw[0]}' is empty; send at least one element")
        if self._recipe.text:
            rows = max(1, self._grouping.tokens // first.shape[1])
            absent = [name for name in self._raw if name not in inputs]
            inputs = Inputs(
                inputs, **{name: np.full_like(first, name == "attention_mask") for name in absent}
            )
            out["token_count"][:] = np.count_nonzero(inputs["attention_mask"], axis=1)
        room = {self._answer: out[self._answer]}
        try:
            if len(first) <= rows:
                return self._run_whole(inputs, room)
            return in_parts(self._run_whole, inputs, room, rows)
        except BadInput as error:
            if not self._recipe.text:
                raise
            raise BadInput(
                f"the network cannot take rows of {first.shape[1]} tokens with ids up to {first.max()}; "
                f"keep to its vocabulary and to {self._recipe.text.max_tokens} tokens, or send text ({error})"
            ) from None

    def _run_whole(self, inputs: Inputs, out: Arrays) -> Arrays:
        """With the padding too, for which the network's own output has values."""
        extra = packed.indices(np.ones_like(inputs["input_ids"])) if self._is_packed else {}
        return self._session.run({**inputs, **extra}, out)

    def close(self) -> None:
        self._session.close()
