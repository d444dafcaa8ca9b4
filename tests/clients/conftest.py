"""Serves small real models with the binary that the ORIHON variable names."""

import os
import re
import subprocess
import time
from contextlib import contextmanager

import pytest
from common import MODEL, anthropic_client, openai_client

EMBEDDER = "embedder=sentence-transformers/all-MiniLM-L6-v2"
START_SECONDS = 600  # The first run downloads the model.

# SmolLM2's turns, with the answer opened as reasoning models open it.
THINKING_TEMPLATE = r"""
{%- for message in messages -%}
{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}
{{ '<|im_start|>assistant\n<think>\n' }}
{%- endif -%}
"""


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """`with serve(*arguments) as url` runs `orihon serve`. The URL has no /v1."""
    binary = os.environ.get("ORIHON") or pytest.exit("set ORIHON to the orihon binary", 2)

    @contextmanager
    def serving(*arguments):
        log = tmp_path_factory.mktemp("server") / "log"
        with log.open("wb") as stderr:
            server = subprocess.Popen(
                [binary, "serve", *map(str, arguments), "--port", "0"],
                stderr=stderr,
                env={**os.environ, "ORIHON_LOG": "orihon=info"},
            )
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (listening := re.search(r"listening on (\S+)\n", log.read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield listening[1]
        finally:
            server.kill()
            server.wait()

    return serving


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(scope="session")
def model():
    return MODEL


@pytest.fixture(scope="session")
def url(serve):
    with serve(MODEL, EMBEDDER, "--device", "cpu") as started:
        yield started


@pytest.fixture(scope="session")
def thinking_url(serve, tmp_path_factory):
    """The same model, whose every answer starts inside `<think>`."""
    template = tmp_path_factory.mktemp("template") / "thinking.jinja"
    template.write_text(THINKING_TEMPLATE.strip())
    with serve(MODEL, "--device", "cpu", "--chat-template", template) as started:
        yield started


@pytest.fixture(scope="session")
def client(url):
    with openai_client(url) as connected:
        yield connected


@pytest.fixture(scope="session")
def messages_client(url):
    with anthropic_client(url) as connected:
        yield connected
