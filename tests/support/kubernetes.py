"""The manifests, and a real Kubernetes API server with no nodes."""

import secrets
from contextlib import contextmanager
from functools import cache

import yaml

from tests.support.fetching import get
from tests.support.programs import output_of, program, running
from tests.support.triton import CHECKOUT, free_port

FOLDER = CHECKOUT / "kubernetes"


@cache
def manifests(name):
    """What `kubectl apply -k` would send, by kind."""
    text = output_of(program("kubectl"), "kustomize", FOLDER / name)
    return {document["kind"]: document for document in yaml.safe_load_all(text)}


@contextmanager
def api_server(folder):
    """Gives a kubectl command line for it."""
    store, peer, api = (f"127.0.0.1:{free_port()}" for _ in range(3))
    token, key = secrets.token_hex(16), folder / "signing.key"
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    output_of("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", key)
    etcd = [
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls=http://{store}",
        f"--advertise-client-urls=http://{store}",
        f"--listen-peer-urls=http://{peer}",
    ]
    server = [
        f"--etcd-servers=http://{store}",
        f"--cert-dir={folder}",
        f"--secure-port={api.split(':')[1]}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--token-auth-file={folder}/tokens.csv",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        f"--service-account-issuer=https://{api}",
        # No controller runs here to make the default account.
        "--disable-admission-plugins=ServiceAccount",
    ]
    login = {"Authorization": f"Bearer {token}"}
    with (
        running("etcd", *etcd, until=lambda: get(store, "/version")),
        running("kube-apiserver", *server, until=lambda: get(api, "/readyz", login, tls=True)),
    ):
        yield [
            program("kubectl"),
            "--kubeconfig=/dev/null",
            f"--cache-dir={folder}/cache",
            f"--server=https://{api}",
            f"--token={token}",
            f"--certificate-authority={folder}/apiserver.crt",
        ]
