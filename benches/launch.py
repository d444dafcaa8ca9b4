"""Starts `orihon` on a free port, for the scripts beside this file."""

import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError

from client import Server


@contextmanager
def start(command: list[str], ready: bytes, lifetime: float) -> Iterator[tuple[str, int]]:
    """Gives the address that the pattern `ready` finds in the log, and the process's id.

    The process is killed after `lifetime` seconds, so that a hang becomes an error.
    """
    with tempfile.NamedTemporaryFile() as file:
        log, began = Path(file.name), time.monotonic()
        process = subprocess.Popen(command, stderr=file, env=os.environ | {"ORIHON_LOG": "info"})
        watchdog = threading.Timer(lifetime, process.kill)
        watchdog.start()
        try:
            while not (address := re.search(ready, log.read_bytes())):
                if process.poll() is not None:
                    raise RuntimeError(f"orihon ended with code {process.returncode}")
                time.sleep(0.02)
            yield address[1].decode(), process.pid
        except Exception as error:
            reply = error.read().decode() if isinstance(error, HTTPError) else ""
            age, tail = time.monotonic() - began, log.read_text(errors="replace")[-800:]
            story = f"{error} {reply}\nThe log after {age:.0f} of {lifetime:.0f} s:\n{tail}"
            raise RuntimeError(story.rstrip()) from error
        finally:
            watchdog.cancel()
            process.kill()
            process.wait()


@contextmanager
def serve(orihon: str, model: str, options: list[str], lifetime: float) -> Iterator[Server]:
    command = [orihon, "serve", f"m={model}", "--host=127.0.0.1", "--port=0", *options]
    with start(command, rb"listening on (http://[\d.:]+)\s", lifetime) as (url, pid):
        yield Server(url, "m", pid)
