"""The errors that only a stage gives."""

from amdinfer_client import _errors


class DroppedError(_errors.RuntimeError):
    """The item was not sent, because a newer one replaced it or it grew too old."""


class StageClosedError(_errors.RuntimeError):
    """The stage was closed."""


class StateLostError(_errors.BadStatus):
    """The model no longer has the state of this item's key. The key's next item starts a new sequence."""
