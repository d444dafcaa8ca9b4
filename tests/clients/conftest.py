"""Serves two small real models with the binary that the ORIHON variable names."""

import os
import re
import subprocess
import time
from collections.abc import Iterator

import openai
import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "embedder=sentence-transformers/all-MiniLM-L6-v2"
START_SECONDS = 600  # The first run downloads the model.


@pytest.fixture(scope="session")
def model() -> str:
    return MODEL


@pytest.fixture(scope="session")
def client(tmp_path_factory: pytest.TempPathFactory) -> Iterator[openai.OpenAI]:
    binary = os.environ.get("ORIHON") or pytest.exit("set ORIHON to the orihon binary", 2)
    log = tmp_path_factory.mktemp("server") / "log"
    with log.open("wb") as stderr:
        server = subprocess.Popen(
            [binary, "serve", MODEL, EMBEDDER, "--device", "cpu", "--port", "0"],
            stderr=stderr,
            env={**os.environ, "ORIHON_LOG": "orihon=info"},
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while not (listening := re.search(r"listening on (\S+)\n", log.read_text())):
            if server.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"the server did not start:\n{log.read_text()}")
            time.sleep(0.1)
        with openai.OpenAI(
            base_url=f"{listening[1]}/v1",
            api_key="unused",
            max_retries=0,
            timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        ) as connected:
            yield connected
    finally:
        server.kill()
        server.wait()
