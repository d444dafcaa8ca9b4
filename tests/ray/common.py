"""Requests to the application, and a look at its processes."""

import http.client
import json
import sys
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
from ray.serve.context import _get_global_client

MODEL = f"tiny={Path(__file__).parents[2] / 'fixtures/llama'}"
FAKE_BINARY = str(Path(__file__).with_name("fake_orihon.py"))
SERVE_COMMAND = str(Path(sys.executable).with_name("serve"))
KEY = "a-key-for-tests"
PATIENCE_SECONDS = 90
# It runs for several seconds, so it is still running when a test acts on it.
LONG = {"prompt": "a", "n": 128, "max_tokens": 1800, "ignore_eos": True}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
    return result


def send(path, body=None, *, method=None, headers=None):
    """Returns the connection, without waiting for a reply."""
    connection = http.client.HTTPConnection("127.0.0.1", 8000, timeout=PATIENCE_SECONDS)
    connection.request(
        method or ("GET" if body is None else "POST"),
        path,
        json.dumps(body) if isinstance(body, dict) else body,
        {"Authorization": f"Bearer {KEY}"} if headers is None else headers,
    )
    return connection


def finish(connection):
    with closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    is_json = response.headers["content-type"] == "application/json"
    return SimpleNamespace(
        status=response.status,
        headers=response.headers,
        replica=response.headers["x-orihon-replica"],
        text=text,
        json=json.loads(text) if is_json and text else None,
    )


def ask(path, body=None, **options):
    return finish(send(path, body, **options))


def fresh_text():
    """It fills several blocks of the cache, and shares none with another."""
    return uuid.uuid4().hex * 5


def dashboard():
    """What Serve's dashboard shows."""
    return _get_global_client().get_serve_details()


def actors(deployment):
    """The process of each running replica, by its name."""
    deployments = dashboard()["applications"].get("default", {}).get("deployments", {})
    running = {}
    for replica in deployments.get(deployment, {}).get("replicas", []):
        with suppress(psutil.NoSuchProcess):
            if replica["state"] == "RUNNING" and is_alive(actor := psutil.Process(replica["pid"])):
                running[replica["replica_id"]] = actor
    return running


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def processes(command):
    """Every `orihon COMMAND` that the application started, orphans too."""
    everything = psutil.process_iter(["cmdline"])
    wanted = {command, "--threads", "--port"}
    return [each for each in everything if wanted <= set(each.info["cmdline"] or [])]


def option(process, name):
    words = process.cmdline()
    return words[words.index(name) + 1]
