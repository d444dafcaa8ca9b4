"""A local Ray cluster, which starts only where there is no route out."""

import json
import os
import subprocess
import tempfile

import pytest

# Ray reads these as it is imported, and its processes inherit them.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_DEDUP_LOGS"] = "0"
os.environ.pop("ORIHON_API_KEY", None)


def routes_out():
    shown = subprocess.check_output(["ip", "-json", "route", "show", "table", "all"])
    return [route for route in json.loads(shown) if route.get("dev") != "lo"]


@pytest.fixture(scope="session")
def cluster():
    """Its address, and the folder of its logs."""
    if routes_out():
        pytest.exit("Ray probes outside addresses: run these tests with .ci/ray", 2)
    if "ORIHON" not in os.environ:
        pytest.exit("set ORIHON to the orihon binary", 2)
    import ray
    from ray import serve

    # pytest's own folders are too deep for the paths of sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Ray would leave a token in the user's home.
        os.environ["HOME"] = folder
        # Ray only counts CPUs and GPUs, so they need not exist.
        started = ray.init(
            "local",
            num_cpus=6,
            num_gpus=3,
            object_store_memory=200 << 20,
            include_dashboard=False,
            _temp_dir=folder,
            # At Ray's 15, other work on the machine starves the actors past Serve's deadlines.
            _system_config={"worker_niceness": 0},
        )
        try:
            serve.start()
            yield started.address_info["gcs_address"], f"{folder}/session_latest/logs"
        finally:
            ray.shutdown()


@pytest.fixture(scope="module")
def application(cluster):
    """Deletes the module's application afterwards, which must leave no process behind."""
    from common import processes, wait_until
    from ray import serve

    yield
    serve.delete("default")
    wait_until(lambda: not processes("serve") and not processes("worker"))
