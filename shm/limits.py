"""The limits of the data plane. docs/limits.md explains each one."""

MAX_TENSOR_BYTES = 64 << 30
MAX_WIRE_BYTES = (2 << 30) - (1 << 20)
"""Triton takes 2 GiB in one message; the rest is room for its header."""
MAX_TENSORS = 128
"""In one request or one reply."""
MAX_HEAD_BYTES = 64 << 10
"""The names, shapes and parameters of one request."""
INLINE_BYTES = 16 << 10
"""Up to here a tensor is cheaper inside the message than in a block of its own."""
MAX_REQUEST_BYTES = 4 << 20
"""A descriptor or lane request, with its inline tensors."""
MAX_CLIENTS = 256
MAX_REGIONS = 1024
MAX_LANES = 512
MAX_STREAMS = 256
"""These four are for each worker instance."""
MAX_MERGED_BYTES = 1 << 20
"""Merging into a batch costs a copy, so a larger request runs alone."""
ANY_ROWS = 2**31 - 1
"""The `max_batch_size` of a model that takes any number of rows. See `model_config.usual_rows`."""
