"""An application from a YAML file, under a route prefix and without a key."""

import subprocess

import pytest
import yaml
from common import LONG, MODEL, SERVE_COMMAND, actors, ask, option, processes, send, wait_until


@pytest.fixture(scope="module", autouse=True)
def deployed(cluster, application, tmp_path_factory):
    scaling = {
        "min_replicas": 1,
        "max_replicas": 2,
        "target_ongoing_requests": 1,
        "metrics_interval_s": 0.5,
        "look_back_period_s": 2,
        "upscale_delay_s": 1,
        "downscale_delay_s": 1,
    }
    config = {
        "name": "default",
        "route_prefix": "/llm",
        "import_path": "orihon.ray:app",
        "args": {"model": MODEL, "cpus": 2, "max_requests": 2, "args": ["--max-queue", 4000]},
        "deployments": [{"name": "Replica", "autoscaling_config": scaling}],
    }
    path = tmp_path_factory.mktemp("serve") / "config.yaml"
    path.write_text(yaml.safe_dump({"applications": [config]}))
    command = [SERVE_COMMAND, "run", "--non-blocking", "--address", cluster[0], path]
    subprocess.run(command, check=True)
    wait_until(lambda: actors("Replica") and ask("/llm/health").status == 200)


def test_the_host_guard_holds():
    assert ask("/llm/v1/models", headers={"Host": "stranger.example"}).status == 403
    assert ask("/llm/v1/models", headers={"Host": "orihon.internal"}).status == 200


def test_threads_follow_the_cpus_and_arguments_are_passed_on():
    [server] = processes("serve")
    assert (option(server, "--threads"), option(server, "--max-queue")) == ("2", "4000")


def test_replicas_follow_the_queue():
    connections = [send("/llm/v1/completions", LONG) for _ in range(6)]
    wait_until(lambda: len(actors("Replica")) == 2)
    for connection in connections:
        connection.close()
    wait_until(lambda: len(processes("serve")) == 1)
    assert ask("/llm/v1/completions", {"prompt": "a"}).status == 200
