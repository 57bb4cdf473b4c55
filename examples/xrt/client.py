"""Calls the scale_add kernel on shared pages. Start `tritonserver --model-repository=repository` first."""

import argparse
import sys

import numpy as np

import amdinfer
import shm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="localhost:8001", help="Triton's gRPC address")
    parser.add_argument("--count", type=int, default=1 << 20, help="elements in each vector")
    options = parser.parse_args()

    a, b = shm.empty(options.count, np.float32), shm.empty(options.count, np.float32)
    random = np.random.default_rng(0)
    random.random(dtype=np.float32, out=a)
    random.random(dtype=np.float32, out=b)

    with amdinfer.GrpcClient(options.address) as client:
        result = client.infer("scale_add", {"a": a, "b": b})
        if not np.allclose(result["c"], 2.5 * a + b):
            sys.exit("c differs from 2.5 * a + b (as it must in XRT's noop mode, which computes nothing)")
        print(f"{options.count} elements are right (transport: {result.transport})")


if __name__ == "__main__":
    try:
        main()
    except amdinfer.RuntimeError as error:
        sys.exit(f"error: {error}")
