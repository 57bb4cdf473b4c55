"""/docs and /openapi.json, made from the metadata of the loaded models."""

from __future__ import annotations

import html
import json
import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from amdinfer_server.gateway.kserve.messages import ITEM_BYTES

_WRITTEN_OUT = 64
"""A longer tensor is sent from /dev/zero."""
_STYLE = (
    "body{font:16px system-ui;max-width:60rem;margin:2rem auto;padding:0 1rem}"
    "td,th{text-align:left;padding:.2rem 1.5rem .2rem 0}"
    "pre{white-space:pre-wrap;overflow-wrap:anywhere;background:#8882;padding:.8rem}"
)
PAGE_HEADERS = (
    b"Content-Type: text/html; charset=utf-8\r\n"
    b"Content-Security-Policy: default-src 'none'; style-src 'unsafe-inline'\r\n"
)


class Served(NamedTuple):
    metadata: Mapping[str, Any]
    config: Mapping[str, Any]

    @property
    def path(self) -> str:
        return f"/v2/models/{self.metadata['name']}/{'generate_stream' if self.is_streaming else 'infer'}"

    @property
    def is_streaming(self) -> bool:
        return bool(self.config.get("model_transaction_policy", {}).get("decoupled"))

    @property
    def needed(self) -> list[tuple[str, str, list[int]]]:
        """The least inputs that it takes."""
        optional = {entry["name"] for entry in self.config.get("input", ()) if entry.get("optional")}
        every = [(t["name"], t["datatype"], list(map(abs, t["shape"]))) for t in self.metadata["inputs"]]
        return [tensor for tensor in every if tensor[0] not in optional] or every[:1]

    def example(self, most: int) -> dict[str, Any]:
        """A request of blanks. An input with more than `most` values is left to follow it as binary."""
        inputs: list[dict[str, Any]] = []
        for name, datatype, shape in self.needed:
            inputs.append({"name": name, "datatype": datatype, "shape": shape})
            if (count := math.prod(shape)) <= most or self.is_streaming:
                inputs[-1]["data"] = [{"BYTES": "text", "BOOL": False}.get(datatype, 0)] * count
            else:
                inputs[-1]["parameters"] = {"binary_data_size": count * (ITEM_BYTES[datatype] or 4)}
        if self.is_streaming:
            return {entry["name"]: entry["data"] for entry in inputs}
        if "sequence_batching" in self.config:
            return {
                "inputs": inputs,
                "parameters": {"sequence_id": 1, "sequence_start": True, "sequence_end": True},
            }
        return {"inputs": inputs}


def curl_line(model: Served, origin: str, has_key: bool) -> str:
    request = model.example(_WRITTEN_OUT)
    text = json.dumps(request, separators=(",", ":"))
    curl = f"curl {shlex.quote(origin + model.path)}"
    curl += ' -H "Authorization: Bearer $AMDINFER_API_KEY"' * has_key
    inputs = [] if model.is_streaming else request["inputs"]
    if not (zeros := sum(entry.get("parameters", {}).get("binary_data_size", 0) for entry in inputs)):
        return f"{curl} -d {shlex.quote(text)}"
    return (
        f"{{ printf %s {shlex.quote(text)}; head -c {zeros} /dev/zero; }} | "
        f"{curl} -H 'Inference-Header-Content-Length: {len(text)}' --data-binary @-"
    )


def docs_page(models: Sequence[Served], origin: str, has_key: bool) -> bytes:
    def tag(name: str, text: object) -> str:
        return f"<{name}>{html.escape(str(text))}</{name}>"

    page = [
        '<!doctype html><html lang="en"><meta name="color-scheme" content="light dark">',
        f"<title>Models</title><style>{_STYLE}</style><h1>Models</h1>",
        "<p>This server speaks KServe v2. An axis of -1 takes any size. Each command sends blanks.",
        'The routes are in <a href="openapi.json">openapi.json</a>.</p>',
        "" if models else "<p>No model is loaded.</p>",
    ]
    for model in models:
        page += [
            tag("h2", model.metadata["name"]),
            tag("p", f"Versions: {', '.join(model.metadata['versions'])}"),
        ]
        page.append("<table><tr><th></th><th>Name</th><th>Type</th><th>Shape</th></tr>")
        for side in ("input", "output"):
            for tensor in model.metadata[f"{side}s"]:
                cells = side, tensor["name"], tensor["datatype"], tensor["shape"]
                page.append(f"<tr>{''.join(tag('td', cell) for cell in cells)}</tr>")
        page += ["</table>", tag("pre", curl_line(model, origin, has_key))]
    return "\n".join(page).encode(errors="replace")


def openapi(models: Sequence[Served], has_key: bool) -> dict[str, Any]:
    model, version = "/v2/models/{model}", "/v2/models/{model}/versions/{version}"
    questions = {"": "Metadata", "/ready": "Readiness", "/config": "Config", "/stats": "Statistics"}
    routes = [
        ("get", "/v2", "The server's metadata"),
        ("get", "/v2/health/live", "Whether the server is alive"),
        ("get", "/v2/health/ready", "Whether the server takes requests"),
        ("get", "/v2/models/stats", "Statistics of all models"),
        *(
            ("get", at + end, f"{what} of a model")
            for at in (model, version)
            for end, what in questions.items()
        ),
        *(("post", f"{at}/infer", "Run a model") for at in (model, version)),
        ("post", f"{model}/generate", "Run a model on an object of inputs by name"),
        ("post", f"{model}/generate_stream", "The same, answered with server-sent events"),
        ("post", "/v2/repository/index", "List the repository's models"),
        ("post", "/v2/repository/models/{model}/load", "Load a model, or load it again"),
        ("post", "/v2/repository/models/{model}/unload", "Unload a model"),
    ]
    paths = {path: {method: _operation(path, summary)} for method, path, summary in routes}
    for served in models:
        operation = _operation(served.path, f"Run {served.metadata['name']}")
        operation["description"] = json.dumps({side: served.metadata[side] for side in ("inputs", "outputs")})
        if all(math.prod(shape) <= _WRITTEN_OUT for _, _, shape in served.needed):
            operation["requestBody"]["content"]["application/json"]["example"] = served.example(_WRITTEN_OUT)
        paths[served.path] = {"post": operation}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "amdinfer-triton",
            "version": "2",
            "description": "KServe v2, as Triton speaks it.",
        },
        "paths": paths,
        "security": [{"key": []}] if has_key else [],
        "components": {
            "schemas": _schemas(),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(path: str, summary: str) -> dict[str, Any]:
    def content(schema: str) -> dict[str, Any]:
        described = {"$ref": f"#/components/schemas/{schema}"} if schema else {"type": "object"}
        return {"content": {"application/json": {"schema": described}}}

    runs = path.endswith("/infer")
    operation: dict[str, Any] = {
        "summary": summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in ("model", "version")
            if f"{{{name}}}" in path
        ],
        "responses": {
            "200": {"description": "Done", **(content("Answer") if runs else {})},
            "default": {"description": "Refused or failed", **content("Error")},
        },
    }
    if runs or "/generate" in path:
        operation["requestBody"] = {"required": True, **content("Request" if runs else "")}
    return operation


def _schemas() -> dict[str, Any]:
    def record(required: Sequence[str], **fields: Any) -> dict[str, Any]:
        return {"type": "object", "required": list(required), "properties": fields}

    def array(items: Any) -> dict[str, Any]:
        return {"type": "array", "items": items}

    text = {"type": "string"}
    parameters = {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean"]}}
    tensors = array({"$ref": "#/components/schemas/Tensor"})
    wanted = array(record(["name"], name=text, parameters=parameters))
    shape, datatype = array({"type": "integer", "minimum": 0}), {"enum": list(ITEM_BYTES)}
    return {
        "Tensor": record(
            ["name", "datatype", "shape"],
            name=text,
            datatype=datatype,
            shape=shape,
            data=array({}),
            parameters=parameters,
        ),
        "Request": record(["inputs"], id=text, parameters=parameters, inputs=tensors, outputs=wanted),
        "Answer": record(
            ["model_name", "outputs"], id=text, model_name=text, model_version=text, outputs=tensors
        ),
        "Error": record(["error"], error=text),
    }
