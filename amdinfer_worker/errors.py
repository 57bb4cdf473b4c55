"""Errors that a worker raises on purpose. Their text reaches the caller; any other is logged in full."""


class BadInput(ValueError):
    """The request is at fault. It fails alone, with an invalid-argument status."""


class WorkerError(RuntimeError):
    """The worker cannot load or run, for a reason that the message explains."""


class StateLost(WorkerError):
    """A request continues a sequence that this instance has not seen start."""
