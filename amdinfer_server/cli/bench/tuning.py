"""Chooses the configs to try: first how to share the cores out, and then the batch size for the best way."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import psutil

import amdinfer_client
from amdinfer_client.admin import Signature
from amdinfer_server.cli.bench.model_folder import DELAY, Change, ModelFolder
from amdinfer_server.cli.bench.trials import Goal, Trial, Trials
from amdinfer_server.errors import ServerError
from amdinfer_server.repository.folders import fingerprint_of
from amdinfer_server.repository.overrides import MAX_INSTANCES
from amdinfer_worker.loading.cores import usable_cores
from shm.limits import ANY_ROWS
from shm.tensors.model_config import usual_rows

_ONNX, _TORCH = ("threads", "intra_op_thread_count"), ("threads", "INTRA_OP_THREAD_COUNT", "NUM_THREADS")
_TENSORFLOW = ("intra_op", "TF_NUM_INTRA_THREADS")
_THREAD_PARAMETERS = {
    **{f"amdinfer_{worker}": _ONNX for worker in ("onnxruntime", "huggingface", "migraphx", "xmodel")},
    "amdinfer_ptzendnn": _TORCH,
    "amdinfer_tfzendnn": _TENSORFLOW,
    "onnxruntime": _ONNX,
    "pytorch": _TORCH[:2],
    "tensorflow": _TENSORFLOW,
}
"""By backend, in the order in which they count. NVIDIA's backends know only the last name."""
_REQUESTS_IN_A_BATCH = (1, 4, 16, 64)
_PROCESS_BYTES = 100 << 20

log = logging.getLogger(__name__)


def threads_parameter(signature: Signature) -> str:
    """The one that the config has, else the usual one. Empty if the backend has none."""
    names = _THREAD_PARAMETERS.get(signature.backend, ("",))
    usual = names[0] if signature.backend.startswith("amdinfer_") else names[-1]
    return next((name for name in names if name in signature.config.get("parameters", {})), usual)


def settings_of(signature: Signature) -> dict[str, Any]:
    """As the model really ran. None is for the backend's own choice of threads, and for no batching."""
    threads = signature.config.get("parameters", {}).get(threads_parameter(signature), {})
    count = threads.get("string_value", "").strip()
    return {
        "instances": signature.instances,
        "threads": (int(count) if count.isdecimal() else 0) or None,
        "batch_size": usual_rows(signature.config) or None,
    }


def shares_of(cores: int, has_threads: bool) -> list[tuple[int, int]]:
    """Instances, and threads for each. One thread alone may be best for a small model."""
    counts = sorted({min(2**power, cores) for power in range(MAX_INSTANCES.bit_length())})
    if not has_threads:  # Such a worker may spend its time waiting, so that even one core can keep two busy.
        return [(count, 0) for count in sorted({*counts, 2})]
    return list(dict.fromkeys([*((count, cores // count) for count in counts), (1, 1)]))


class Tuning:
    def __init__(self, model: ModelFolder, trials: Trials, goal: Goal, timeout: float) -> None:
        self._model, self._trials, self._goal, self._timeout = model, trials, goal, timeout
        self.notes: list[str] = []
        log.info("trying the present config")
        self.best = trials.run(Change(), timeout)
        self.tried = [self.best]

    def search(self) -> None:
        untried = 0
        for stage in (self._shares, self._batch_sizes):
            changes = list(stage())
            for number, change in enumerate(changes, 1):
                if self._goal.is_out_of_time:
                    untried += 1
                    continue
                log.info("trying %s (%d of %d)", _in_words(change), number, len(changes))
                try:
                    self._judge(self._trials.run(change, self._timeout))
                except (ServerError, amdinfer_client.RuntimeError) as error:
                    self.notes.append(f"{_in_words(change)} was left out: {error}")
        if untried:
            self.notes.append(f"the time ran out with {untried} more to try; raise --max-seconds")
        if self.best.is_within_p99 and self.best is not self.tried[0]:
            self._confirm()

    def _confirm(self) -> None:
        """The machine may have been busier during the first trial than since."""
        if self._goal.is_out_of_time:
            self.notes.append("no time was left to check the gain against a second trial")
            return
        log.info("trying the present config again")
        try:
            again = self._trials.run(Change(), self._timeout)
        except (ServerError, amdinfer_client.RuntimeError) as error:
            self.notes.append(f"the present config failed its second trial: {error}")
            return
        if not self.best.beats(again):
            self.best = self.tried[0] = again

    def _judge(self, trial: Trial) -> None:
        self.tried.append(trial)
        if trial.beats(self.best):
            self.best = trial

    def _shares(self) -> Iterator[Change]:
        if len(self._model.config.instance_group) > 1:
            self.notes.append("instances and threads were not tuned: the config has several instance groups")
            return
        signature, cores = self.best.signature, usable_cores()
        parameter, present = threads_parameter(signature), settings_of(signature)
        if not parameter:
            self.notes.append(
                f"threads were not tuned: the backend '{signature.backend}' has no such setting"
            )
        # Weights are often held twice while they load.
        each = _PROCESS_BYTES + 2 * self._version_bytes()
        for instances, threads in shares_of(cores, bool(parameter)):
            change = Change(instances, threads, threads_parameter=parameter)
            if instances > 1 and instances * each > psutil.virtual_memory().available:
                self.notes.append(f"{_in_words(change)} was left out: it may not fit in the free memory")
            elif instances != present["instances"] or threads not in (0, present["threads"] or cores):
                yield change

    def _batch_sizes(self) -> Iterator[Change]:
        signature, change = self.best.signature, self.best.change
        if not (limit := signature.max_batch_size):
            self.notes.append("batch sizes were not tuned: the model does not batch")
            return
        if self._goal.callers[-1] == 1:
            self.notes.append("batch sizes were not tuned: one caller's requests are never merged")
            return
        delay = int(signature.config.get("dynamic_batching", {}).get(DELAY, 0))
        for requests in _REQUESTS_IN_A_BATCH:
            size = requests * self._trials.rows
            # A limit that the config does not state is the worker's own, and 1 may mean that rows get mixed.
            is_allowed = size <= limit or self._model.config.max_batch_size > 1
            if is_allowed and size != usual_rows(signature.config):
                yield replace(change, batch_size=size, takes_any_rows=limit == ANY_ROWS, batch_delay=delay)
            if requests >= self._goal.callers[-1]:
                break

    def _version_bytes(self) -> int:
        versions = (folder for folder in self._model.path.iterdir() if folder.name.isdecimal())
        return max((sum(size for _, size, _ in fingerprint_of(each)) for each in versions), default=0)


def _in_words(change: Change) -> str:
    values = {"instances": change.instances, "threads": change.threads, "batch size": change.batch_size}
    return ", ".join(f"{name} {value}" for name, value in values.items() if value)
