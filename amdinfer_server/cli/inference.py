"""The work of `amdinfer infer`."""

from __future__ import annotations

import argparse
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from amdinfer_client import Client, ModelNotFoundError, RequestRejectedError, Result
from amdinfer_client.admin import SHARE_FROM_BYTES, WIRE, Admin, Signature
from amdinfer_server.cli import results
from amdinfer_server.cli.arguments import request_parameters
from amdinfer_server.cli.class_names import BadLabels, ClassNames
from amdinfer_server.cli.exits import BAD_USAGE
from amdinfer_server.cli.output import say, say_json, tensor_text
from amdinfer_server.cli.saving import array_file, in_numpy_type
from amdinfer_server.cli.served import signature_of
from amdinfer_server.errors import InvalidRequest
from amdinfer_server.inputs import hints
from amdinfer_server.inputs.request import Arrays, Requests, brief, in_shared_memory
from amdinfer_server.progress import progress

_DEFAULT_TOP = 5

log = logging.getLogger(__name__)


def requests_for(
    client: Client, signature: Signature, words: Sequence[str], args: argparse.Namespace
) -> Requests:
    version = signature.version
    if not version and hints.differs_by_version(signature.config, hints.PIXELS):
        admin = Admin(client)
        version = admin.control.model_versions(admin.timeout).get(signature.name, [""])[-1]
    pixels = args.pixels or hints.hint(signature.config, hints.PIXELS, version).lower() or None
    return Requests(signature, words, pixels=pixels, fit=args.fit, bgr=args.bgr, raw=args.raw)


class Inference:
    def __init__(self, client: Client, args: argparse.Namespace) -> None:
        self._client, self._args = client, args
        self._signature = signature = signature_of(client, args.model, args.model_version)
        self._requests = requests_for(client, signature, args.inputs, args)
        self._text_outputs = {tensor.name for tensor in signature.outputs if tensor.is_text}
        self._class_names = ClassNames(client, signature, args.labels, request_parameters(args.param))
        if signature.streaming and args.transport not in ("auto", WIRE):
            raise InvalidRequest(f"'{args.model}' is streaming, and a stream always takes the wire")
        if args.output and args.output.suffix.lower() != ".npz":
            has_one_answer = len(self._requests.groups) == 1 and not signature.streaming
            is_one_array = has_one_answer and len(signature.outputs) == 1
            if args.output.suffix.lower() != ".npy" or not is_one_array:
                raise InvalidRequest("--output must end in .npz, or in .npy for one request with one output")

    def run(self) -> int:
        """Among several requests, a bad one is reported and the rest go on."""
        groups = self._requests.groups
        status = 0
        with (
            array_file(self._args.output) as save,
            progress(f"running {self._args.model}", total=len(groups), unit="request") as bar,
        ):
            for number, group in enumerate(groups):
                source = " ".join(map(brief, group or self._args.inputs))
                try:
                    arrays = self._requests.read(group)
                    for place, (result, seconds) in enumerate(self._answers(arrays)):
                        labels = self._class_names.of(arrays, result)
                        self._save(save, result, number, place)
                        with bar.external_write_mode(file=sys.stdout):
                            self._show(source, result, seconds, labels)
                except (InvalidRequest, RequestRejectedError) as error:
                    if len(groups) == 1 or isinstance(error, ModelNotFoundError | BadLabels):
                        raise
                    log.error("error: %s", error if source in str(error) else f"{source}: {error}")
                    status = BAD_USAGE
                bar.update()
        return status

    def _answers(self, arrays: Arrays) -> Iterator[tuple[Result, float]]:
        args = self._args
        options: dict[str, Any] = {
            "version": args.model_version,
            "parameters": request_parameters(args.param),
        }
        if self._signature.ours and args.transport != WIRE:
            arrays = {
                name: in_shared_memory(array) if array.nbytes >= SHARE_FROM_BYTES else array
                for name, array in arrays.items()
            }
        start = time.perf_counter()
        if self._signature.streaming:
            for answer in self._client.stream(args.model, arrays, **options):
                yield answer if isinstance(answer, Result) else Result(answer), time.perf_counter() - start
        else:
            result = self._client.infer(args.model, arrays, args.transport, **options)
            yield result, time.perf_counter() - start

    def _save(self, save: Callable[[Arrays], None], result: Result, number: int, place: int) -> None:
        prefix = f"{number}/" if len(self._requests.groups) > 1 else ""
        prefix += f"{place}/" if self._signature.streaming else ""
        save({prefix + name: array for name, array in result.items()})

    def _show(self, source: str, result: Result, seconds: float, labels: Mapping[str, Sequence[str]]) -> None:
        arrays = {name: in_numpy_type(array) for name, array in result.items()}
        top = self._args.top
        outputs = {
            name: self._describe(name, array, labels.get(name, ()), top or _DEFAULT_TOP * (name in labels))
            for name, array in result.items()
        }
        if self._args.json:
            head = {
                "model": self._args.model,
                "version": result.version,
                "input": source,
                "transport": result.transport,
            }
            say_json({**head, "reason": result.reason, "seconds": seconds, "outputs": outputs})
            return
        why = f", as {result.reason}" if result.reason else ""
        version = f" version {result.version};" if result.version else ""
        say(f"{source}  ({seconds * 1000:.1f} ms;{version} transport: {result.transport}{why})")
        for name, output in outputs.items():
            say(f"  {tensor_text({'name': name, **output})}")
            for line in results.as_text(arrays[name], name in self._text_outputs, output.get("top", [])):
                say(f"    {line}")

    def _describe(self, name: str, array: np.ndarray, labels: Sequence[str], top: int) -> dict[str, Any]:
        is_text = name in self._text_outputs
        dtype = "text" if is_text else "bytes" if array.dtype.hasobject else array.dtype.name
        output: dict[str, Any] = {"dtype": dtype, "shape": list(array.shape)}
        array = in_numpy_type(array)
        if top and (best := results.ranking(array, labels, top)):
            output["top"] = best
        if self._args.json and not self._args.output:
            output["data"] = results.text_of(array.tobytes()) if is_text else results.plain(array)
        return output
