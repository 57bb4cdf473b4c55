"""What `ModelRunner` costs and saves, beside a plain `InferenceSession` on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx.parser

import model_runtime as mr
from benchmarks.harness import Report, interleave
from model_runtime._core.providers import import_onnxruntime

_LARGE_ELEMENTS = 32 * 3 * 224 * 224
_THREADS, _REQUESTS_PER_THREAD, _WIDTH = 8, 20, 4096


def _model(graph: str, **weights: np.ndarray) -> bytes:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> model {graph}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    return bytes(model.SerializeToString())


def _runner(model: bytes, threads: int = 0, **options: Any) -> mr.ModelRunner:
    return mr.ModelRunner(model, mr.ModelRunnerConfig(onnx=mr.OnnxOptions("cpu", threads=threads), **options))


def _session(model: bytes, threads: int = 0) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


_NEGATE = _model("(float[n] x) => (float[n] y) { y = Neg(x) }")


def overhead(report: Report) -> None:
    session, runner = _session(_NEGATE), _runner(_NEGATE)
    inputs, outputs = {"x": np.ones(4, np.float32)}, {"y": np.empty(4, np.float32)}
    input_views, output_views = mr.InputMemoryView(inputs), mr.OutputMemoryView(outputs)
    forms = {
        "execute": partial(runner.execute, inputs),
        "execute, preallocated": partial(runner.execute, inputs, outputs),
        "execute, views": partial(runner.execute, input_views),
        "execute, preallocated views": partial(runner.execute, input_views, output_views),
    }
    timings = interleave(
        {
            "InferenceSession.run": partial(session.run, None, inputs),
            **forms,
            "executeAsync and wait": lambda: runner.executeAsync(inputs).wait(),
        },
        seconds=0.5,
        rounds=50,
    )
    report.rows("one node", timings)
    added = max(timings[name].median for name in forms) - timings["InferenceSession.run"].median
    report.target("microseconds that the slowest form of execute adds", added * 1e6, at_most=15)


def large_tensor(report: Report) -> None:
    # One thread each: an idle pool spins, which would slow whichever rival comes next.
    session, runner = _session(_NEGATE, threads=1), _runner(_NEGATE, threads=1)
    x, y = np.ones(_LARGE_ELEMENTS, np.float32), np.empty(_LARGE_ELEMENTS, np.float32)
    timings = interleave(
        {
            "run, result left in ORT's memory": lambda: session.run(None, {"x": x}),
            "run, result copied to the caller": lambda: np.copyto(y, session.run(None, {"x": x})[0]),
            "execute, preallocated": lambda: runner.execute({"x": x}, {"y": y}),
            "np.negative(out=), the floor": lambda: np.negative(x, out=y),
        }
    )
    report.rows("19 MB", timings)
    ours = timings["execute, preallocated"].median
    copied = timings["run, result copied to the caller"].median
    report.target(
        "19 MB into the caller's memory, times faster than run and copy", copied / ours, at_least=1.3
    )
    # `run` returns a view of its warm arena and copies nothing, so there is no work left to remove.
    alone = timings["run, result left in ORT's memory"].median
    report.row("19 MB: times faster than run alone", f"{alone / ours:10.2f}")


def batching(report: Report) -> None:
    weights = np.random.default_rng(0).random((_WIDTH, _WIDTH), np.float32)
    model = _model(f"(float[n, {_WIDTH}] x) => (float[n, {_WIDTH}] y) {{ y = MatMul(x, w) }}", w=weights)
    inputs = {"x": np.ones((1, _WIDTH), np.float32)}
    with ThreadPoolExecutor(_THREADS) as pool:

        def from_threads(runner: mr.ModelRunner) -> Callable[[], object]:
            def requests(thread: int) -> None:
                for _ in range(_REQUESTS_PER_THREAD):
                    runner.execute(inputs)

            return lambda: list(pool.map(requests, range(_THREADS)))

        timings = interleave(
            {
                "without batching_dim": from_threads(_runner(model, thread_safe=True)),
                "with batching_dim": from_threads(_runner(model, thread_safe=True, batching_dim=0)),
            },
            rounds=5,
        )
    rates = {name: _THREADS * _REQUESTS_PER_THREAD / timing.median for name, timing in timings.items()}
    for name, rate in rates.items():
        report.row(f"{_THREADS} threads, 64 MB of weights: {name}", f"{rate:10.0f} requests/s")
    gain = rates["with batching_dim"] / rates["without batching_dim"]
    report.target("times the throughput with batching_dim", gain, at_least=2)


def main() -> None:
    report = Report("model_runtime")
    for measure in (overhead, large_tensor, batching):
        measure(report)
    report.print()


if __name__ == "__main__":
    main()
