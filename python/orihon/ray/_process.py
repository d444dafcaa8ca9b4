"""An `orihon` process that has its actor's resources, and shares its fate."""

import asyncio
import logging
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
from pydantic import SecretStr

from ._binary import find_binary

_logger = logging.getLogger("ray.serve")
_TETHER = Path(__file__).with_name("_tether.py")


class Process:
    """Create it on a thread that lasts: Linux kills the process when that thread ends."""

    def __init__(
        self,
        binary: str | None,
        arguments: Sequence[str],
        *,
        announcement: str,
        api_key: SecretStr | None = None,
        swarm_key: SecretStr | None = None,
    ) -> None:
        """`announcement` matches the log's line that says "ready", and captures an address."""
        command = [find_binary(binary), *arguments, *_resource_options(arguments)]
        environment = {**os.environ, "ORIHON_LOG": _log_filter()}
        if api_key is not None:
            environment["ORIHON_API_KEY"] = api_key.get_secret_value()
        # The file is private and has no name, so not even kill -9 leaves the key behind.
        with tempfile.TemporaryFile("w") as key_file:
            if swarm_key:
                key_file.write(swarm_key.get_secret_value())
                key_file.seek(0)
                command += ["--swarm-key", f"/dev/fd/{key_file.fileno()}"]
            self._child = subprocess.Popen(
                [sys.executable, "-I", "-S", _TETHER, str(os.getpid()), *command],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                errors="replace",
                env=environment,
                pass_fds=[key_file.fileno()] if swarm_key else [],
            )
        self._is_wanted = True
        self._address: Future[str] = Future()
        self._address.set_running_or_notify_cancel()
        threading.Thread(target=self._watch, args=[announcement], daemon=True).start()

    async def address(self) -> str:
        """Waits until the process is ready. If it exits first, the error has its last words."""
        return await asyncio.wrap_future(self._address)

    def crash(self) -> None:
        """Kills the process, and so this actor."""
        self._child.kill()

    def stop(self) -> None:
        # Serve has drained the requests by now, and there is nothing to save.
        self._is_wanted = False
        self._child.kill()
        self._child.wait()

    def _watch(self, announcement: str) -> None:
        assert self._child.stderr
        last_lines: deque[str] = deque(maxlen=20)
        for line in self._child.stderr:
            sys.stderr.write(line)
            last_lines.append(line)
            if not self._address.done() and (found := re.search(announcement, line)):
                self._address.set_result(found[1])
        ending = f"orihon exited with code {self._child.wait()}"
        if not self._address.done():
            self._address.set_exception(RuntimeError(f"{ending}:\n{''.join(last_lines)}"))
        elif self._is_wanted:
            _logger.error(f"{ending}, so its replica exits too")
            # Routers shun a dead actor at once, but an unhealthy one only after three checks.
            os._exit(1)


def _resource_options(arguments: Sequence[str]) -> list[str]:
    context: Any = ray.get_runtime_context()
    cpus = context.get_assigned_resources().get("CPU", 0)
    options = ["--threads", str(max(int(cpus), 1))]
    if not any(word.partition("=")[0] == "--device" for word in arguments):
        # Ray shows an actor only its own GPUs, but all of them to an actor that has none.
        gpus = context.get_accelerator_ids().get("GPU", [])
        options += ["--device", ",".join(f"cuda:{index}" for index in range(len(gpus))) or "cpu"]
    return options


def _log_filter() -> str:
    """The user's filter, widened if it would hide the announcement."""
    chosen = os.environ.get("ORIHON_LOG") or os.environ.get("RUST_LOG") or "warn"
    if re.search(r"(^|,)(orihon=)?(debug|trace)(,|$)", chosen, re.IGNORECASE):
        return chosen
    return f"{chosen},orihon=info"
