"""The real Traefik on loopback, in front of some servers."""

from contextlib import contextmanager

import yaml

from tests.support.fetching import get
from tests.support.programs import running
from tests.support.triton import free_port


@contextmanager
def traefik(folder, servers):
    """Gives its address, which takes both HTTP and gRPC."""
    address = f"127.0.0.1:{free_port()}"
    check = {"path": "/v2/health/ready", "interval": "250ms", "timeout": "10s"}
    grpc_check = {"mode": "grpc", "interval": "250ms", "timeout": "10s"}
    routes = {
        "routers": {
            "http": {"rule": "PathPrefix(`/v2`)", "service": "http", "middlewares": ["whole"]},
            "grpc": {"rule": "PathPrefix(`/inference.GRPCInferenceService`)", "service": "grpc"},
        },
        # Unbuffered, Traefik may hang up if the answer starts before it has seen the request's end.
        "middlewares": {"whole": {"buffering": {"memRequestBodyBytes": 1 << 24}}},
        "services": {
            "http": _balancer([f"http://{server.http}" for server in servers], check),
            "grpc": _balancer([f"h2c://{server.grpc}" for server in servers], grpc_check),
        },
    }
    (folder / "routes.yaml").write_text(yaml.safe_dump({"http": routes}))
    flags = [
        f"--entrypoints.web.address={address}",
        f"--providers.file.filename={folder}/routes.yaml",
        # Both would call Traefik's makers.
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
    ]
    with running("traefik", *flags, until=lambda: get(address, "/v2")):
        yield address


def _balancer(urls, check):
    return {"loadBalancer": {"servers": [{"url": url} for url in urls], "healthCheck": check}}
