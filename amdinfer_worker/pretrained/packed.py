"""A text model's second graph, for a CPU, whose dense layers skip the padding. Older exports have none."""

from __future__ import annotations

import numpy as np

GRAPH_FILE = "packed.onnx"
KEPT, PLACES = "packed.kept", "packed.places"


def indices(mask: np.ndarray) -> dict[str, np.ndarray]:
    """Its extra inputs: the tokens to work on, and for each place in the batch the one that fills it."""
    kept = mask.astype(bool)
    kept[:, 0] = True  # A text may have no tokens.
    return {KEPT: np.flatnonzero(kept), PLACES: kept.cumsum().reshape(kept.shape) - 1}
