"""How a session treats each anchor."""

import enum


class AnchorCallbackPolicy(enum.Enum):
    """What `createQueueManager` connects to an anchor."""

    BIND_USER_CB = 0
    """A queue."""
    BIND_EMPTY_CB = 1
    """Nothing to do: an input is zeros, a weight keeps its value in the file, and an output is dropped."""
    SKIP_CB = 2
    """Leave the anchor as it is, for `setCallbackForAnchor`."""


class PopefDataUsagePolicy(enum.Enum):
    """Where an input that has a value in the model's file gets its data."""

    USE_POPEF_DATA_IF_ANY = 0
    USE_USER_DATA = 1
