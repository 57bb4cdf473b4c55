"""Checks that tensors come back exact. As a program it does so for another environment's NumPy."""

import sys

import numpy as np

import shm
from amdinfer_client import GrpcClient, HttpClient
from shm.tensors.dtypes import BY_TRITON_NAME

TRANSPORTS = ("wire", "triton-shm", "reference", "lane")


def samples(dtype):
    """Pairs of a rank's name and an array. Random bits include NaNs, infinities and the extremes."""
    bits = np.random.default_rng(7).integers(0, 256, 30_000 * dtype.itemsize, np.uint8)
    flat = (bits & 1 if dtype.kind == "b" else bits).view(dtype)
    cube = flat.reshape(20, 30, 50)
    shared = shm.empty(cube.shape, dtype)
    shared[:] = cube
    frozen = flat[:9].copy()
    frozen.flags.writeable = False
    yield from (
        ("scalar", array) for array in (flat[0], flat[1:2].reshape(()), shared[0, 0, 3:4].reshape(()))
    )
    yield from (("flat", array) for array in (flat, flat[:1], flat[:0], flat[::-3], frozen, shared[1, 2]))
    yield "flat", flat[:50].astype(dtype.newbyteorder(">"))
    for source in (cube, shared):
        views = source, source.T, source[:, ::2, 1:], source[3:7], source[:2, :2, :2].T, source[:, :0]
        yield from (("cube", view) for view in views)
    yield "cube", np.broadcast_to(flat[:5], (2, 3, 5))


def check_exact(client, transport):
    for type_name, dtype in BY_TRITON_NAME.items():
        for rank, array in samples(dtype):
            name = f"{type_name}_{rank}"
            result = client.infer("identity", {name: array}, transport)
            assert (result.transport, list(result)) == (transport, [name])
            back = result[name]
            assert (back.dtype, back.shape, back.flags.writeable) == (dtype, array.shape, True), name
            assert back.tobytes() == np.asarray(array).astype(dtype).tobytes(), name


if __name__ == "__main__":
    for client in (HttpClient(sys.argv[1]), GrpcClient(sys.argv[2])):
        for transport in TRANSPORTS:
            check_exact(client, transport)
    print(np.__version__)
