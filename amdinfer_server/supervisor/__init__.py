"""The process that owns Triton and the endpoint table."""

import os

# As NumPy is imported, OpenBLAS starts a thread for each core, and they spin for 2**28 cycles, which slows
# every start. Set before our own import of it, and inherited by Triton's stubs.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "22")
