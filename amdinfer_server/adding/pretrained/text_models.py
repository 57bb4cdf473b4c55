"""Loads each kind of text model with the library that people use for it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from amdinfer_server.adding.pretrained import networks
from amdinfer_server.adding.pretrained.networks import Network
from amdinfer_server.errors import InvalidRequest
from amdinfer_worker.pretrained.recipe import TextSteps

_CLASSIFIER = "AutoModelForSequenceClassification"


def embedding(name: str, folder: Path) -> Network:
    from sentence_transformers import SentenceTransformer

    if not (folder / "modules.json").exists():
        networks.transformers_model(name, folder, "AutoModel")
    model = SentenceTransformer(str(folder), **_options()).eval()

    def forward(tensors: dict[str, Any]) -> tuple[Any, Any]:
        features = model(tensors)
        return features["token_embeddings"], features["sentence_embedding"][:, : model.truncate_dim]

    steps = _steps(name, model.tokenizer, model.max_seq_length)
    steps = replace(steps, prompt=model.prompts.get(model.default_prompt_name) or "")
    return Network(model, forward, model.encode, tokenizer=model.tokenizer, text=steps)


def reranking(name: str, folder: Path) -> Network:
    from sentence_transformers import CrossEncoder

    network = networks.transformers_model(name, folder, _CLASSIFIER)
    model = CrossEncoder(str(folder), **_options())

    def forward(tensors: dict[str, Any]) -> tuple[Any, Any]:
        logits = network(**tensors).logits
        return logits, model.activation_fn(logits)[:, 0]

    def reference(queries: list[str], documents: list[str]) -> Any:
        return model.predict(list(zip(queries, documents, strict=True)))

    steps = _steps(name, model.tokenizer, model.tokenizer.model_max_length)
    return Network(network, forward, reference, tokenizer=model.tokenizer, text=steps)


def classification(name: str, folder: Path) -> Network:
    model = networks.transformers_model(name, folder, _CLASSIFIER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    positions = getattr(model.config, "max_position_embeddings", None) or tokenizer.model_max_length
    steps = _steps(name, tokenizer, min(tokenizer.model_max_length, positions))

    def forward(tensors: dict[str, Any]) -> tuple[Any, Any]:
        logits = model(**tensors).logits
        return logits, networks.class_scores(model.config, logits)

    def reference(texts: list[str]) -> Any:
        cut = {"truncation": True, "max_length": steps.max_tokens, "return_tensors": "pt"}
        encoded = (tokenizer(text, **cut) for text in texts)
        return [forward({name: each[name] for name in steps.tensors})[1][0].numpy() for each in encoded]

    return Network(model, forward, reference, networks.class_labels(model.config), tokenizer, steps)


def _options() -> dict[str, Any]:
    return {"device": "cpu", "trust_remote_code": False, "model_kwargs": dict(networks.LOADING)}


def _steps(name: str, tokenizer: Any, max_tokens: int) -> TextSteps:
    # With no vocabulary the library makes a tokenizer that knows only its special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InvalidRequest(f"{name} has no tokenizer that can be served; save its tokenizer.json beside it")
    if tokenizer.pad_token_id is None or not 0 < max_tokens < 1 << 24:
        raise InvalidRequest(f"{name} needs a pad_token and a model_max_length in its tokenizer_config.json")
    tensors = ["input_ids", "attention_mask"]
    tensors += ["token_type_ids"] * ("token_type_ids" in tokenizer.model_input_names)
    return TextSteps(
        tensors, max_tokens, tokenizer.pad_token_id, tokenizer.padding_side, tokenizer.truncation_side
    )
