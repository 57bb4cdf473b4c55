"""Serves a worker with the real engine and no Triton."""

from amdinfer_worker import Settings
from amdinfer_worker.config import contract_from
from amdinfer_worker.running.engine import Engine
from amdinfer_worker.running.pulse import Pulse
from amdinfer_worker.running.turns import Turns
from amdinfer_worker.transports.descriptors import Descriptors
from tests.support.raw_lane import open_lane


class LocalInstance:
    """All of a worker instance that lies beneath the adapter, in this process."""

    def __init__(self, worker_class):
        self.logged, self.warned = [], []
        contract = contract_from(worker_class.declare(Settings()), Settings())
        self.engine = Engine(
            worker_class(), contract, Turns(Pulse("local")), self.logged.append, self.warned.append
        )
        self.descriptors = Descriptors(self.engine, "local")

    def lane(self):
        return open_lane(self.descriptors.lanes.open)

    def close(self):
        self.descriptors.close()
