"""sentence-transformers, in its own environment: `in-process FILE`, or `litserve PORT WORKERS PART`.

FastAPI reads the annotations here, so they are not postponed.
"""

import os
import sys
import time
from typing import Annotated, Any

import litserve
import numpy as np
from fastapi import Body, Response

from benchmarks.embeddings.sentences import CALLERS, MODEL, sentences

_PART = 8
"""`encode` sorts by length and then takes this many at a time, which saves it most of the padding."""


def load(workers: int = 1) -> Any:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    return SentenceTransformer(MODEL, device="cpu")


class Embedder(litserve.LitAPI):
    def __init__(self, workers: int, part: int) -> None:
        super().__init__(max_batch_size=CALLERS // workers, batch_timeout=0.005, api_path="/embed")
        self._workers, self._part = workers, part

    def setup(self, device: str) -> None:
        self._model = load(self._workers)

    def decode_request(self, request: Annotated[bytes, Body()]) -> str:
        return request.decode()

    def predict(self, texts: list[str]) -> Any:
        return list(self._model.encode(texts, batch_size=self._part, show_progress_bar=False))

    def encode_response(self, output: Any) -> Response:
        return Response(output.tobytes())


def in_process(file: str) -> None:
    """Saves the reference, and then prints the rates of one round for each line that it reads."""
    model, texts = load(), sentences()
    np.save(file, model.encode(texts))
    print(flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        for first in range(0, len(texts), CALLERS):
            model.encode(texts[first : first + CALLERS], batch_size=_PART)
        middle = time.perf_counter()
        model.encode(texts)
        print(len(texts) / (middle - start), len(texts) / (time.perf_counter() - middle), flush=True)
    os._exit(0)


if __name__ == "__main__":
    if sys.argv[1] == "in-process":
        in_process(sys.argv[2])
    port, workers, part = map(int, sys.argv[2:])
    server = litserve.LitServer(
        Embedder(workers, part), accelerator="cpu", workers_per_device=workers, timeout=False
    )
    server.run("127.0.0.1", port, log_level="warning", generate_client_file=False, access_log=False)
