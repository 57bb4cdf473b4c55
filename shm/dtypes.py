"""Workers that 0.1.0 copied into a Triton's backend folder import this name from here."""

from shm.tensors.dtypes import TRITON_NAMES

__all__ = ["TRITON_NAMES"]
