"""Whether the GPU libraries work. ONNX Runtime lists its providers whether or not they can start."""

from __future__ import annotations

import importlib.util
import re
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata

from amdinfer_server.cli.doctor import NOTE, OK, Finding
from model_runtime._core.providers import INSTALL_GPU_BUILD, PROVIDERS, available_providers

_CUPY = "pip install 'amdinfer-triton[cuda]'"
_MODEL = '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Add(x, x) }'
_TIMEOUT = 120


def examine_gpus(environment: Mapping[str, str], has_nvidia_gpu: bool) -> list[Finding]:
    builds = [name for name in ("onnxruntime", "onnxruntime-gpu") if any(metadata.distributions(name=name))]
    if len(builds) == 2:
        detail = "onnxruntime and onnxruntime-gpu are both installed, and one has overwritten the other"
        findings = [Finding("ONNX Runtime", NOTE, detail, INSTALL_GPU_BUILD)]
    elif has_nvidia_gpu and "onnxruntime-gpu" not in builds:
        findings = [Finding("CUDA", NOTE, "this build of ONNX Runtime cannot use the GPU", INSTALL_GPU_BUILD)]
    else:
        findings = []
    for name in available_providers():
        if name != "cpu":
            findings.append(
                _tried(name, f"ONNX Runtime's {name} provider", PROVIDERS[name].remedy, environment)
            )
    if has_nvidia_gpu and importlib.util.find_spec("cupy"):
        findings.append(_tried("cupy", "CuPy", _CUPY, environment))
    elif has_nvidia_gpu:
        detail = "there is an NVIDIA GPU but no CuPy, so tensors stay on the host"
        findings.append(Finding("CUDA", NOTE, detail, _CUPY))
    return findings


def _tried(name: str, what: str, fix: str, environment: Mapping[str, str]) -> Finding:
    """In a child, so that a broken driver cannot take us with it."""
    command = [sys.executable, "-m", __name__, name]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, timeout=_TIMEOUT, errors="replace"
        )
    except subprocess.TimeoutExpired:
        return Finding(name, NOTE, f"{what} gave no answer in {_TIMEOUT} s", fix)
    if done.returncode == 0:
        return Finding(name, OK, f"{what} ran a small computation")
    absent = re.search(r"lib[\w.+-]+: cannot open shared object file", done.stderr)
    cause = (
        absent[0] if absent else done.stderr.strip().rpartition("\n")[2][:300] or f"status {done.returncode}"
    )
    return Finding(name, NOTE, f"{what} is installed, but does not run: {cause}", fix)


def _compute(name: str) -> list[float]:
    if name == "cupy":
        import cupy

        return list((cupy.ones(2) * 2).tolist())  # This compiles a kernel, which needs CUDA's toolkit.
    import numpy as np
    import onnx.parser

    from model_runtime import ModelRunner, ModelRunnerConfig, OnnxOptions

    config = ModelRunnerConfig(onnx=OnnxOptions(name, device_id=0))
    with ModelRunner(onnx.parser.parse_model(_MODEL).SerializeToString(), config) as runner:
        return list(runner.execute({"x": np.ones(2, np.float32)})["y"].tolist())


if __name__ == "__main__":
    sys.exit(None if (answer := _compute(sys.argv[1])) == [2, 2] else f"1 + 1 came to {answer}")
