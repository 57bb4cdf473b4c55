"""A real Ray cluster on the loopback of a network namespace of its own. All of it ends with the namespace."""

from contextlib import contextmanager

from amdinfer_worker.loading.cache import cache_folder
from tests.support.containers import Container, as_program, this_machine


def _run_nodes(environments):
    import os
    import signal

    from ray.cluster_utils import Cluster

    no_extras = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
    cluster = Cluster()
    for environment in environments:
        os.environ.update(environment)  # A node's workers inherit what it was started with.
        cluster.add_node(num_cpus=1, resources={"amdinfer": 1}, object_store_memory=200 << 20, **no_extras)
    print("the nodes are up")
    signal.pause()


@contextmanager
def ray_cluster(folder, environments):
    """One node for each mapping of variables. Gives a container, in which `ray.init("auto")` finds them."""
    # Without this file Ray asks the clouds' metadata services where it is, even with statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    env = {
        "HOME": folder,
        "AMDINFER_CACHE_DIR": cache_folder(),
        "RAY_TMPDIR": "/var/tmp",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this keeps Ray on loopback on Linux too, with no search for an outward address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ADDRESS": "auto",
        # Ray starts a score of Python processes, which would otherwise starve or each compile Ray anew.
        "RAY_worker_niceness": "0",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    with Container(
        this_machine(), as_program(_run_nodes, environments), env=env, tmpfs=["/var/tmp"]
    ) as cluster:
        yield cluster.wait_for("the nodes are up")
