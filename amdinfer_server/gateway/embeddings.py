"""The documents of OpenAI's `POST /v1/embeddings`, which both gateways answer."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from amdinfer_server.gateway.kserve.faults import NOT_FOUND, Fault, brief, malformed
from amdinfer_server.repository.names import is_valid_name

PATH = "/v1/embeddings"
EXAMPLE = '{"model": "all-MiniLM-L6-v2", "input": ["Hello"]}'
MAX_TEXTS = 2048
_FIELDS = ("model", "input", "encoding_format", "dimensions", "user")


@dataclass(frozen=True)
class Asked:
    model: str
    texts: list[bytes]
    in_base64: bool
    dimensions: int | None


def read(body: Any) -> Asked:
    if not isinstance(body, dict) or not isinstance(model := body.get("model"), str):
        raise malformed(f"the body must be a JSON object like {EXAMPLE}")
    if unknown := [key for key in body if key not in _FIELDS]:
        raise malformed(f"the field {brief(unknown[0])} is not supported; send only {', '.join(_FIELDS)}")
    # `amdinfer add OWNER/NAME` calls the model NAME.
    if not is_valid_name(name := model.rpartition("/")[2]):
        raise no_such_model(model)
    given = body.get("input")
    texts: list[Any] = given if isinstance(given, list) else [given]
    if not 0 < len(texts) <= MAX_TEXTS:
        raise malformed(f"'input' must have from 1 to {MAX_TEXTS:,} texts, not {len(texts):,}")
    if not all(isinstance(text, str) for text in texts):
        raise malformed("'input' must be a string or strings; OpenAI's token ids mean nothing to this model")
    if (encoding := body.get("encoding_format")) not in (None, "float", "base64"):
        raise malformed(f"'encoding_format' must be 'float' or 'base64', not {brief(encoding)}")
    if type(dimensions := body.get("dimensions")) not in (int, type(None)):
        raise malformed(f"'dimensions' must be a whole number, not {brief(dimensions)}")
    try:
        return Asked(name, [text.encode() for text in texts], encoding == "base64", dimensions)
    except UnicodeEncodeError:
        raise malformed("'input' is not valid Unicode; send it as UTF-8, with no lone surrogate") from None


def answer(asked: Asked, outputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    vectors = outputs.get("embedding")
    if vectors is None or vectors.shape[:-1] != (len(asked.texts),) or vectors.dtype.kind != "f":
        raise malformed(f"'{asked.model}' gives no 'embedding' for each text; name an embedding model")
    if asked.dimensions not in (None, width := vectors.shape[1]):
        raise malformed(f"'{asked.model}' gives only {width} 'dimensions'; leave that field out")
    rows = vectors.astype("<f4")
    values = [base64.b64encode(row.tobytes()).decode() for row in rows] if asked.in_base64 else rows.tolist()
    tokens = int(np.sum(outputs.get("token_count", 0)))
    return {
        "object": "list",
        "model": asked.model,
        "data": [{"object": "embedding", "index": at, "embedding": each} for at, each in enumerate(values)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def no_such_model(name: str) -> Fault:
    return Fault(NOT_FOUND, f"no model {brief(name)} is loaded; `amdinfer models` lists those that are")


def refusal(status: int, message: str) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "model_not_found" if status == NOT_FOUND.http else None
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
