"""A model of two layers, split over two workers."""

import json
import os
import stat
from pathlib import Path

import pytest
from common import (
    FAKE_BINARY,
    MODEL,
    actors,
    ask,
    dashboard,
    is_alive,
    option,
    processes,
    wait_until,
)
from orihon.ray import app
from ray import serve

# The real binary could not use the cluster's made-up GPUs, and on `auto` would take both layers.
ARGUMENTS = {
    "fake": {"binary": FAKE_BINARY, "workers": "auto,auto", "worker_gpus": 1},
    "real": {"workers": ["0..1", "1..2"]},
}


@pytest.fixture(scope="module", params=ARGUMENTS, autouse=True)
def binary(request, application):
    """The second deploys over the first, as an update with a new key."""
    serve.run(app({"model": MODEL, "worker_cpus": 2, **ARGUMENTS[request.param]}))
    return request.param


def answer():
    def complete():
        if ask("/health").status == 200:
            reply = ask("/v1/completions", {"prompt": "Once", "temperature": 0})
            return reply.status == 200 and reply.json["choices"]

    return wait_until(complete)


def kill(victims):
    for victim in victims:
        victim.kill()
    wait_until(lambda: not any(map(is_alive, victims)))


def test_each_worker_has_its_own_resources(binary):
    assert answer()
    workers = processes("worker")
    device = "cuda:0" if binary == "fake" else "cpu"
    options = [(option(worker, "--threads"), option(worker, "--device")) for worker in workers]
    assert options == [("2", device)] * 2
    if binary == "fake":
        assert len({worker.environ()["CUDA_VISIBLE_DEVICES"] for worker in workers}) == 2


def test_the_key_is_private(cluster):
    nodes = processes("worker") + processes("serve")
    files = [Path(f"/proc/{n.pid}/fd", Path(option(n, "--swarm-key")).name) for n in nodes]
    [key] = {file.read_text().strip() for file in files}
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o600] * 3
    assert all(os.readlink(file).endswith("(deleted)") for file in files)
    assert key not in json.dumps([dashboard(), *([n.cmdline(), n.environ()] for n in nodes)])
    logs = [path.read_bytes() for path in Path(cluster[1]).rglob("*") if path.is_file()]
    assert any(b"serving layers" in log for log in logs)
    assert not any(key.encode() in log for log in logs)


def test_the_seed_rejoins_and_the_front_stays_even_if_the_roster_dies_too():
    before, fronts = answer(), actors("Replica")
    [seed] = [worker for worker in processes("worker") if "--peer" not in worker.cmdline()]
    kill([seed.parent(), *actors("Roster").values()])
    wait_until(lambda: not is_alive(seed) and actors("Worker0") and actors("Worker1"))
    assert answer() == before
    assert actors("Replica") == fronts and len(processes("worker")) == 2


def test_a_worker_that_stalls_while_the_roster_is_replaced_meets_the_newcomer():
    before = answer()
    [stalled], [lost] = actors("Worker0").values(), actors("Worker1").values()
    stalled.suspend()
    try:
        kill([lost, *actors("Roster").values()])
        wait_until(lambda: actors("Worker1"))
    finally:
        stalled.resume()
    assert answer() == before


def test_the_model_comes_back_after_all_workers_die_at_once():
    before = answer()
    kill(processes("worker"))
    wait_until(lambda: actors("Worker0") and actors("Worker1"))
    assert answer() == before
