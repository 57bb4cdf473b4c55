"""Score single log records with a small ONNX model, and join each score back to its record.

python examples/pipelines/log_stream.py [--records 500000]
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx.parser

import amdinfer_client as amd

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
score (float[n, 4] features) => (float[n] risk)
<float[4] weights = {0.01, 0.2, 1.0, 0.5}, float bias = {-8.0}> {
    weighted = MatMul(features, weights)
    logit = Add(weighted, bias)
    risk = Sigmoid(logit)
}
"""


def log(count: int) -> Iterator[amd.Item]:
    """A stand-in for a consumer of Kafka or syslog. Every 50,000th record is an attack."""
    usual = np.random.default_rng(0).random((1000, 4), np.float32)
    attack = np.float32([300, 5, 9, 1])
    for offset in range(count):
        yield amd.Item({"features": attack if offset % 50_000 == 123 else usual[offset % 1000]}, offset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--records", type=int, default=500_000)
    count = parser.parse_args().records
    with tempfile.TemporaryDirectory() as folder, amd.Server() as server, amd.NativeClient(server) as client:
        onnx.save(onnx.parser.parse_model(MODEL), path := Path(folder, "score.onnx"))
        model = client.workerLoad("onnxruntime", {"model": str(path), "batch_size": 128})
        with amd.InferenceStage(client, model, max_delay=0.002, max_in_flight=4) as stage:
            start = time.perf_counter()
            for result in stage.map(log(count)):
                if result["risk"] > 0.9:
                    print(f"record {result.context}: risk {result['risk']:.2f}")
            seconds, stats = time.perf_counter() - start, stage.stats()
    print(f"{stats.completed} records, {count / seconds:,.0f} a second; p99 {stats.p99 * 1000:.1f} ms")


if __name__ == "__main__":
    main()
