"""What the HTTP and the gRPC handlers of one process share."""

from __future__ import annotations

from pathlib import Path

from amdinfer_client import admin
from amdinfer_server.gateway.kserve.books import Books
from amdinfer_server.gateway.kserve.budget import Budget
from amdinfer_server.gateway.kserve.control import Control
from amdinfer_server.gateway.kserve.express import Express
from amdinfer_server.gateway.kserve.keys import Keys
from amdinfer_server.gateway.kserve.plane import Plane
from amdinfer_server.gateway.kserve.settings import Settings


class Parts:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.is_draining = False
        self.keys = {name: Keys(name, settings.locks, settings.api_key) for name in ("http", "grpc")}
        self.budget = Budget(settings.limits.in_flight_bytes)
        self.express = Express()
        self.control = Control(settings.supervisor)
        self.books = Books(Path(settings.pulses))
        headers = self.keys["http"].for_triton("inference", "model-config")
        protocol = admin.connect("http", f"unix:{settings.triton['http']}", headers)
        self.plane = Plane(protocol, self.control, settings.limits.queue)
