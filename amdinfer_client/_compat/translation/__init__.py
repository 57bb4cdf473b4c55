"""Between amdinfer's tensors (by position, flat, one sample) and Triton's (by name, as declared)."""

from amdinfer_client._compat.translation.describe import model_metadata
from amdinfer_client._compat.translation.translator import Translator

__all__ = ["Translator", "model_metadata"]
