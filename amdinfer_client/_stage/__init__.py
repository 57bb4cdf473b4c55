"""The streaming stage."""

from amdinfer_client._stage.errors import DroppedError, StageClosedError, StateLostError
from amdinfer_client._stage.items import Item
from amdinfer_client._stage.meter import StageStats
from amdinfer_client._stage.prometheus import StageCollector
from amdinfer_client._stage.slots import Slot
from amdinfer_client._stage.stage import InferenceStage

__all__ = [
    "DroppedError",
    "InferenceStage",
    "Item",
    "Slot",
    "StageClosedError",
    "StageCollector",
    "StageStats",
    "StateLostError",
]
