"""The names that our clients and workers keep for themselves in a Triton request."""

DESCRIPTOR_INPUT = "__amdinfer_descriptor"
REPLY_OUTPUT = "__amdinfer_reply"
HIDDEN_TENSORS = frozenset({DESCRIPTOR_INPUT, REPLY_OUTPUT})
TRITON_SHM_PARAMETER = "__amdinfer_triton_shm"
"""For the metrics: a worker cannot tell Triton's shared memory from the wire by itself."""
