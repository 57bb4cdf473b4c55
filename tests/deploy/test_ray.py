"""InferenceStage as a Ray Data actor, on two real nodes with a real server each."""

import csv
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from amdinfer_server.demo import sample_photos
from tests.support.models import add_model, resnet50_onnx
from tests.support.observe import metric
from tests.support.probe_models import add_worker
from tests.support.ray_cluster import ray_cluster
from tests.support.resnet50_reference import TOP_3
from tests.support.triton import CHECKOUT, RunningServer, wait_until

EXAMPLE = ["python", CHECKOUT / "examples/ray_classify_folder.py"]


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """Each node has its own folder for sockets, so only its own server can reach an actor's memory."""
    folders = [tmp_path_factory.mktemp("node") for _ in range(2)]
    return [{"AMDINFER_SHM_DIR": str(folder), "AMDINFER_SERVER": f"unix:{folder}/http"} for folder in folders]


@pytest.fixture(scope="module")
def starting_servers(nodes, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    config = add_model(repository, "resnet50", resnet50_onnx()) / "config.pbtxt"
    config.write_text('backend: "amdinfer_onnxruntime"\n')
    add_worker(repository, "rows", "Rows")

    def start(node):
        flags = f"--http-address={node['AMDINFER_SERVER']}", "--metrics-address=127.0.0.1"
        return stack.enter_context(RunningServer(repository, *flags, env=node))

    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        yield [threads.submit(start, node) for node in nodes]


@pytest.fixture(scope="module")
def cluster(nodes, starting_servers, tmp_path_factory):
    with ray_cluster(tmp_path_factory.mktemp("home"), nodes) as container:
        yield container


@pytest.fixture(scope="module")
def servers(starting_servers):
    return [future.result() for future in starting_servers]


def double_rows():
    import os

    import numpy as np
    import ray

    import amdinfer

    class Located(amdinfer.InferenceStage):
        def __call__(self, batch):
            node = ray.get_runtime_context().get_node_id()
            return super().__call__(batch) | {"node": np.full(len(batch["id"]), node)}

    def rows(batch):
        x = np.repeat(batch["id"][:, None], 20_000, 1).astype(np.float32)
        return {"id": batch["id"], "name": np.array([f"n°{n}" for n in batch["id"]]), "features": x}

    ray.init()
    ray.data.DataContext.get_current().wait_for_min_actors_s = 200
    results = (
        ray.data.range(200, override_num_blocks=10)
        .map_batches(rows, batch_size=None)
        .map_batches(
            Located,
            fn_constructor_args=(lambda: os.environ["AMDINFER_SERVER"], "rows"),
            fn_constructor_kwargs={"input_names": {"features": "x"}, "output_names": {"y": "doubled"}},
            compute=ray.data.ActorPoolStrategy(size=2, max_tasks_in_flight_per_actor=1),
            batch_size=20,
            num_cpus=0,
            resources={"amdinfer": 1},
        )
        .take_all()
    )
    for row in results:
        assert set(row) == {"id", "name", "doubled", "batch", "node"}
        assert (row["doubled"] == 2 * row["id"]).all() and row["name"] == f"n°{row['id']}"
    return sorted(int(row["id"]) for row in results), len({row["node"] for row in results})


def test_each_actor_uses_a_lane_to_its_own_nodes_server(cluster, servers):
    assert cluster.call(double_rows) == [list(range(200)), 2]

    def by_lane():
        return [
            metric(server, "amdinfer_requests_total", model="rows", transport="lane") for server in servers
        ]

    # The model takes 8 rows at a time, so each batch of 20 makes three requests.
    wait_until(lambda: sum(by_lane()) == 30, 10, "every request to be counted on a lane")
    assert min(by_lane()) > 0


def test_the_example_classifies_a_folder_as_people_keep_one(cluster, servers, tmp_path):
    folder = tmp_path / "mes photos, été"
    (folder / "album.jpg").mkdir(parents=True)
    expected = {}
    for photo, name in zip(
        sample_photos(), ["a.png", "B.PNG", "album.jpg/c.jpg", os.fsdecode(b"\xe9.png")], strict=False
    ):
        shutil.copy(photo, folder / name)
        expected[str(folder / name)] = TOP_3[photo.name][0]
    for name in ("notes.txt", "._a.png", "broken.jpg"):
        (folder / name).write_text("no image")

    done = cluster.exec([*EXAMPLE, folder])
    assert done.returncode == 1, done.stderr
    (error,) = re.findall(r"^error: .*", done.stderr, re.MULTILINE)
    assert "broken.jpg: it is not a photo" in error
    rows = {row["path"]: row for row in csv.DictReader(done.stdout.splitlines())}
    assert set(rows) == set(expected)
    for path, (_, label, probability) in expected.items():
        assert (rows[path]["label"], float(rows[path]["probability"])) == (
            label,
            pytest.approx(probability, abs=0.01),
        )


def test_the_example_names_a_missing_model(cluster, servers):
    done = cluster.exec([*EXAMPLE, sample_photos()[0].parent, "--model=absent"])
    assert done.returncode == 1
    assert re.match(r"error: on the node 127.0.0.1: .*'absent'", done.stderr.splitlines()[-1]), done.stderr
