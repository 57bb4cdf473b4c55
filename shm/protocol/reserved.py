"""The names that our clients and workers keep for themselves in a Triton request."""

DESCRIPTOR_PARAMETER = "__amdinfer_descriptor"
TRITON_SHM_PARAMETER = "__amdinfer_triton_shm"
"""For the metrics: a worker cannot tell Triton's shared memory from the wire by itself."""
EMPTY_INPUTS_PARAMETER = "__amdinfer_empty_inputs"
"""JSON of each input that stands in for an empty one, and the axis that is empty."""
HIDDEN_TENSORS = frozenset({"__amdinfer_descriptor", "__amdinfer_reply"})
"""A server of 0.1.0 adds these to each model, and a config that was saved from one names them."""
SCHEDULING_PARAMETERS = frozenset({"priority", "timeout", "sequence_id", "sequence_start", "sequence_end"})
"""Triton acts on these itself."""
