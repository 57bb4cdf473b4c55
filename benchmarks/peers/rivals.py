"""The rows of the comparison: each is a server, and one way to call it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchmarks.peers import callers
from benchmarks.peers.confinement import ONE_CORE, QUOTA, Confinement
from benchmarks.peers.results import ASIDE, LIMIT, OURS, PEER
from benchmarks.peers.servers.model import Plan
from benchmarks.peers.workloads import Workload


@dataclass(frozen=True)
class Rival:
    name: str
    title: str
    side: str
    server: str | None
    connect: Callable[[Plan, Workload], callers.Caller]
    copies: int
    """About how many times each tensor in flight is in memory, client and server together."""
    batches: bool = True
    release: Callable[[Plan], None] | None = None
    """Frees what the server would keep for callers that have gone."""
    echoes: bool = False
    """It runs no model, and answers with the request."""
    model: str = ""
    """If set, the only one that it takes part with."""
    most_callers: int = 256
    confinement: Confinement | None = None

    @property
    def on_wire(self) -> bool:
        return self.copies > 2


def _ours(name: str, title: str, transport: str, copies: int, **options: bool) -> Rival:
    return Rival(name, title, OURS, "amdinfer", partial(callers.ours, transport, **options), copies)


def _on_triton_shm(server: str, title: str) -> Rival:
    connect, release = callers.triton_shared_memory, callers.release_triton_shared_memory
    return Rival(f"{server}-shm", f"{title}, shared memory", PEER, server, connect, 2, release=release)


def _floor(name: str, title: str, connect: Any, model: str, copies: int = 1, most_callers: int = 1) -> Rival:
    return Rival(name, title, ASIDE, name, connect, copies, False, None, True, model, most_callers)


def _confined(kind: str, title: str, may_spin: bool) -> Rival:
    name, title = f"lane-{kind}" + "-asleep" * (not may_spin), title + ", never spinning" * (not may_spin)
    rival = _ours(name, title, "lane", 1, shared=True)
    confinement = Confinement(kind, may_spin)
    return replace(rival, side=ASIDE, batches=False, model="echo", most_callers=8, confinement=confinement)


_CONFINED = {ONE_CORE: "Our lane on one core", QUOTA: "Our lane under a quota of one core"}
_BY_REFERENCE = partial(callers.ours, "reference", shared=True)
_OUR_GRPC = partial(callers.ours, "wire", grpc=True)
RIVALS = {
    each.name: each
    for each in (
        Rival("in-process", "In-process", LIMIT, None, callers.in_process, 1, batches=False),
        _ours("lane", "Our lane", "lane", 1, shared=True),
        _ours("lane-copy", "Our lane, ordinary array", "lane", 2),
        _ours("reference", "Ours, by reference", "reference", 1, shared=True),
        _ours("our-http", "Our HTTP", "wire", 3),
        _ours("our-grpc", "Our gRPC", "wire", 6, grpc=True),
        Rival("our-http-bare", "Our HTTP, minimal client", ASIDE, "amdinfer", callers.bare_kserve, 3),
        Rival("our-http-stock", "Our HTTP, tritonclient", ASIDE, "amdinfer", callers.triton_http, 5),
        Rival("our-grpc-stock", "Our gRPC, tritonclient", ASIDE, "amdinfer", callers.triton_grpc, 6),
        Rival("reference-direct", "By reference, no gateway", ASIDE, "direct", _BY_REFERENCE, 1),
        *(_confined(*each, may_spin) for each in _CONFINED.items() for may_spin in (True, False)),
        _floor("ping-pong", "Bare Unix socket", callers.ping_pong, "echo"),
        _floor("iceoryx2", "Bare iceoryx2", callers.iceoryx2, "echo"),
        _floor("tcp-echo", "Bare TCP echo", callers.tcp_echo, "inout", 3, 256),
        _on_triton_shm("triton", "Triton"),
        Rival("triton-http-bare", "Triton, HTTP, minimal client", PEER, "triton", callers.bare_kserve, 5),
        Rival("triton-grpc-bare", "Triton, gRPC, our client", PEER, "triton", _OUR_GRPC, 6),
        Rival("triton-http", "Triton, HTTP", PEER, "triton", callers.triton_http, 5),
        Rival("triton-grpc", "Triton, gRPC", PEER, "triton", callers.triton_grpc, 6),
        # Its own client wraps tritonclient's wire, so it can only be slower than this.
        _on_triton_shm("pytriton", "PyTriton"),
        # It batches only on its V2 endpoints.
        Rival("mlserver", "MLServer", PEER, "mlserver", callers.bare_http, 3, batches=False),
        Rival("litserve", "LitServe", PEER, "litserve", callers.bare_http, 5),
        Rival("mosec", "mosec", PEER, "mosec", callers.bare_http, 3),
    )
}
