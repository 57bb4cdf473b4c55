"""Finds the names of the classes that a served model's outputs score."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import webencodings

from amdinfer_client import Client, Result
from amdinfer_client.admin import Admin, Call, Parameters, Signature, in_wire_shapes
from amdinfer_server.errors import InvalidRequest
from amdinfer_server.inputs import hints
from amdinfer_server.inputs.labels import class_count, read_labels


class BadLabels(InvalidRequest):
    """No fault of one request, so it ends them all."""


class ClassNames:
    """From the caller's file, else what `amdinfer add` noted, else the config's `label_filename`."""

    def __init__(
        self, client: Client, signature: Signature, file: Path | None, parameters: Parameters
    ) -> None:
        self._admin, self._signature = Admin(client), signature
        self._file, self._parameters = file, parameters
        self._by_version: dict[str, dict[str, Sequence[str]]] = {}

    def of(self, inputs: Mapping[str, np.ndarray], result: Result) -> Mapping[str, Sequence[str]]:
        """By output. Read at the first answer, as a config need not say how many classes there are."""
        if result.version not in self._by_version:
            self._by_version[result.version] = self._read(inputs, result)
        return self._by_version[result.version]

    def _read(self, inputs: Mapping[str, np.ndarray], result: Result) -> dict[str, Sequence[str]]:
        counts = {name: count for name, a in result.items() if (count := class_count(a.dtype, a.shape))}
        try:
            if self._file:
                return dict.fromkeys(result, read_labels(self._file, list(counts.values())))
        except InvalidRequest as error:
            raise BadLabels(str(error)) from None
        config = self._signature.config
        if noted := hints.hint(config, hints.CLASS_NAMES, result.version).splitlines():
            return dict.fromkeys(result, noted)
        named = [entry["name"] for entry in config.get("output", ()) if entry.get("label_filename")]
        counts = {name: counts[name] for name in named if name in counts}
        # Another request would be another step of a sequence, or a whole stream.
        if not counts or self._signature.streaming or "sequence_batching" in config:
            return {}
        return self._from_triton(inputs, result, counts)

    def _from_triton(
        self, inputs: Mapping[str, np.ndarray], result: Result, counts: Mapping[str, int]
    ) -> dict[str, Sequence[str]]:
        """Triton shows a label file only in a classification, so this asks for one with every class."""
        signature = self._signature
        is_batched = signature.max_batch_size > 0
        arrays = in_wire_shapes(signature, {name: a[:1] if is_batched else a for name, a in inputs.items()})
        call = Call(
            signature.name,
            {name: np.ascontiguousarray(array) for name, array in arrays.items()},
            result.version,
            self._parameters,
            classes={name: (result[name][0] if is_batched else result[name]).size for name in counts},
        )
        names: dict[str, Sequence[str]] = {}
        for name, answer in self._admin.protocol.infer(call, self._admin.timeout).items():
            entries = ([*entry.split(b":", 2), b""] for entry in np.asarray(answer).flat)
            found = {int(index): label for _score, index, label, *_ in entries}
            labels = (found.get(index, b"") for index in range(counts[name]))
            names[name] = [webencodings.decode(label, "utf-8")[0].strip() for label in labels]
        return names
