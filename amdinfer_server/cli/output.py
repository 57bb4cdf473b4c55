"""Prints results on standard output, as text or as JSON."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shm.tensors.spec import Tensor


def say(text: str = "") -> None:
    """Print, even a file name that the terminal's encoding cannot hold."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def say_json(value: object) -> None:
    print(json.dumps(value, allow_nan=False), flush=True)


def table(rows: Sequence[Sequence[str]], numeric: Sequence[int] = ()) -> str:
    """The columns in `numeric` are set flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if place in numeric else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def tensor_json(tensor: Tensor) -> dict[str, Any]:
    dtype = "bytes" if tensor.dtype.hasobject else tensor.dtype.name
    return {"name": tensor.name, "dtype": dtype, "shape": list(tensor.dims), "optional": tensor.optional}


def tensor_text(described: dict[str, Any]) -> str:
    optional = " (optional)" if described.get("optional") else ""
    return f"{described['name']} {described['dtype']} {described['shape']}{optional}"


def tensor_lines(model: dict[str, Any]) -> list[str]:
    return [f"  {side:<6}  {tensor_text(each)}" for side in ("input", "output") for each in model[f"{side}s"]]


def model_text(model: dict[str, Any]) -> str:
    """`model` is what `served.describe` gives."""
    facts = ["ready" if model["ready"] else "NOT READY", model["backend"]]
    if versions := model["versions"]:
        chosen = " (chosen with --version)" if model["chosen"] else ""
        facts.append(f"version{'s' * (len(versions) > 1)} {' and '.join(versions)}{chosen}")
    if model["next"]:
        facts.append(f"then {model['next']}")
    if model["instances"] > 1:
        facts.append(f"{model['instances']} instances")
    if model["max_batch_size"] == 2**31 - 1:  # shm.limits.ANY_ROWS, whose import would load NumPy.
        facts.append("batches of any size")
    elif model["max_batch_size"]:
        facts.append(f"batches of up to {model['max_batch_size']}")
    if model["streaming"]:
        facts.append("streaming")
    warnings = (f"  warning: {_indented(warning)}" for warning in model["warnings"])
    return "\n".join([f"{model['name']}: {', '.join(facts)}", *tensor_lines(model), *warnings])


def failure_text(failure: dict[str, str]) -> str:
    return f"{failure['name']}: NOT LOADED\n  error: {_indented(failure['error'])}"


def _indented(text: str) -> str:
    return text.replace("\n", "\n    ")
