"""Embed lines of text with MiniLM through an InferenceStage, and print those closest to a query.

pip install 'amdinfer-triton[hub]' tokenizers
python examples/embed_text.py [FILE] --query "a question" [--output embeddings.npy]
"""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download
from tqdm import tqdm

import amdinfer

MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256  # Longer lines are cut: the model was trained on no more.
LINES_PER_REQUEST = 16
SAMPLE = [
    "The kitten fell asleep on a warm windowsill.",
    "Shared memory lets two processes read the same bytes without a copy.",
    "Interest rates rose for the third quarter in a row.",
    "Knead the dough, then leave it to rise overnight.",
    "An FPGA can be rewired after it has left the factory.",
    "Rain is expected.",
]


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        sys.exit(f"error: {path} is not UTF-8; save it as UTF-8")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    if not text.strip():
        sys.exit(f"error: {path} has no text")
    return [line.strip() for line in text.split("\n") if line.strip()]


def load_tokenizer() -> Any:
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    if tokenizers.__version__.startswith("0."):  # Version 1 needs Python 3.11.
        tokenizer.enable_padding()
        tokenizer.enable_truncation(MAX_TOKENS)
        return tokenizer
    tokenizer.padding, tokenizer.truncation = tokenizers.Padding(), tokenizers.Truncation(MAX_TOKENS)
    return tokenizer.compile()


def requests(lines: list[str]) -> Iterator[dict[str, np.ndarray]]:
    """Each request is padded only to its own longest line, so their shapes differ."""
    tokenizer = load_tokenizer()
    for first in range(0, len(lines), LINES_PER_REQUEST):
        encodings = tokenizer.encode_batch(lines[first : first + LINES_PER_REQUEST])
        yield {
            "input_ids": np.array([each.ids for each in encodings], np.int64),
            "attention_mask": np.array([each.attention_mask for each in encodings], np.int64),
            "token_type_ids": np.array([each.type_ids for each in encodings], np.int64),
        }


def embed(client: amdinfer.Client, endpoint: str, lines: list[str]) -> np.ndarray:
    """One unit vector for each line: the mean over its tokens."""
    to_send, sent = itertools.tee(requests(lines))
    sums = []
    start = time.perf_counter()
    stage = amdinfer.InferenceStage(client, endpoint)
    with tqdm(total=len(lines), unit="line") as progress:
        # Results come in order, so each can be paired with the mask of its request.
        for result, request in zip(stage.map(to_send), sent, strict=True):
            is_token = request["attention_mask"][..., None].astype(bool)
            sums.append((result["last_hidden_state"] * is_token).sum(1))
            progress.update(len(sums[-1]))
    rate = len(lines) / (time.perf_counter() - start)
    print(f"{len(lines)} lines with the query, {rate:.0f} a second (transport: {result.transport})")
    vectors = np.concatenate(sums)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text; default: a few sample lines")
    parser.add_argument("--query", default="How do programs exchange data quickly?")
    parser.add_argument("--output", type=Path, metavar="FILE.npy", help="save a row for each line with text")
    args = parser.parse_args()
    lines = read_lines(args.file) if args.file else SAMPLE
    model = hf_hub_download(MODEL, "onnx/model.onnx")

    server = amdinfer.Server(allow_dirs=[Path(model).resolve().parent])
    with server, amdinfer.NativeClient(server) as client:
        embeddings = embed(client, client.workerLoad("onnxruntime", {"model": model}), [args.query, *lines])

    similarity = embeddings[1:] @ embeddings[0]
    print(f"closest to {args.query!r}:")
    for index in np.argsort(-similarity)[:3]:
        print(f"  {similarity[index]:5.2f}  {lines[index]}")
    if args.output:
        np.save(args.output, embeddings[1:])


if __name__ == "__main__":
    main()
