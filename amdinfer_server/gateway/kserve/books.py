"""Adds what Triton has not seen to its statistics and its metrics, and takes out what is ours."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from amdinfer_client.admin import HIDDEN_PREFIX
from amdinfer_server.gateway.kserve.plane import Model
from amdinfer_worker.running.ledger import read_ledgers

Key = tuple[str, str]
_SUFFIX = ".queues"
_SERIES = re.compile(r"(nv_inference_\w+)\{(.*)\} (\S+)")
_LABEL = re.compile(r'(\w+)="([^"]*)"')
_METRICS = {
    "nv_inference_request_success": ("successes", 1),
    "nv_inference_request_failure": ("failures", 1),
    "nv_inference_count": ("rows", 1),
    "nv_inference_exec_count": ("calls", 1),
    "nv_inference_request_duration_us": ("total_ns", 1000),
    "nv_inference_queue_duration_us": ("queue_ns", 1000),
    "nv_inference_compute_infer_duration_us": ("compute_ns", 1000),
    "nv_inference_pending_request_count": ("waiting", 1),
}


class Books:
    """Each gateway process keeps the figures of its queues in a file beside the workers' ledgers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = folder / f"{os.getpid()}{_SUFFIX}"
        self._waited: Counter[Key] = Counter()
        self._written: list[Any] = []

    def note_queues(self, models: Iterable[Model]) -> None:
        waiting: Counter[Key] = Counter()
        for model in models:
            key = model.signature.name, model.version
            at_work = model.signature.instances * max(model.signature.max_batch_size, 1)
            waiting[key] += max(model.turnstile.present() - at_work, 0)
            self._waited[key] += model.turnstile.take_waited_ns()
        rows = [[*key, waiting[key], ns] for key, ns in self._waited.items() if ns or waiting[key]]
        if rows and not self._file.exists() and self._written:  # It went with a Triton and its counts.
            self._waited, rows = Counter(), []
        if rows != self._written:
            with contextlib.suppress(OSError):
                (draft := self._file.with_suffix(".draft")).write_text(json.dumps(rows))
                draft.replace(self._file)
                self._written = rows

    def statistics(self, answer: dict[str, Any]) -> dict[str, Any]:
        """`answer` is Triton's, as its JSON or as its message's."""
        ours = self._read(since_load=True)
        shown = [row for row in answer.get("model_stats", []) if not row["name"].startswith(HIDDEN_PREFIX)]
        for row in shown:
            if (more := ours.get((row["name"], row.get("version", "")))) is None:
                continue
            _add(row, inference_count=more["rows"], execution_count=more["calls"])
            row["last_inference"] = max(int(row.get("last_inference", 0)), more["last_ms"])
            steps = defaultdict(dict, row.get("inference_stats", {}))
            _add(steps["success"], count=more["successes"], ns=more["total_ns"])
            _add(steps["fail"], count=more["failures"])
            _add(steps["queue"], count=more["successes"], ns=more["queue_ns"])
            _add(steps["compute_infer"], count=more["successes"], ns=more["compute_ns"])
            for step in ("compute_input", "compute_output"):
                _add(steps[step], count=more["successes"])
            row["inference_stats"] = dict(steps)
        return {"model_stats": shown}

    def metrics(self, page: str) -> str:
        ours, lines = self._read(since_load=False), []
        for line in page.splitlines():
            # A chain's step does its work in a hidden model, which only our own series count once.
            is_a_steps_work = line.startswith("amdinfer_") and f'model="{HIDDEN_PREFIX}model_of_' in line
            if f'model="{HIDDEN_PREFIX}' in line and not is_a_steps_work:
                continue
            if (series := _SERIES.fullmatch(line)) and series[1] in _METRICS:
                labels = dict(_LABEL.findall(series[2]))
                more = ours.get((labels.get("model", ""), labels.get("version", "")))
                if more and labels.get("reason", "BACKEND") == "BACKEND":
                    field, unit = _METRICS[series[1]]
                    value = max(int(float(series[3])) + more[field] // unit, 0)
                    line = f"{series[1]}{{{series[2]}}} {value}"
            lines.append(line)
        return "\n".join([*lines, ""])

    def _read(self, since_load: bool) -> dict[Key, Counter[str]]:
        ours = read_ledgers(self._folder, since_load)
        for file in self._folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                is_alive = os.path.exists(f"/proc/{file.stem}")
                for name, version, waiting, ns in json.loads(file.read_bytes()):
                    # Until a model's first answer, the gateway does not know which version is the latest.
                    version = version or max((v for n, v in ours if n == name), key=int, default="")
                    if (name, version) in ours:
                        ours[name, version].update(waiting=waiting * is_alive, queue_ns=ns, total_ns=ns)
        return ours


def _add(figures: dict[str, Any], **more: int) -> None:
    for name, number in more.items():
        figures[name] = max(int(figures.get(name, 0)) + number, 0)
