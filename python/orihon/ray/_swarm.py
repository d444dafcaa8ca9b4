"""What the fronts and workers of one split model share: a key, and the roster."""

import asyncio
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import SecretStr
from ray.exceptions import RayActorError

from ._binary import find_binary

_POLL_SECONDS = 0.5
_LOOKUP_SECONDS = 3


def generate_key(binary: str | None) -> SecretStr:
    with tempfile.TemporaryDirectory() as private_folder:
        path = Path(private_folder, "key")
        command = [find_binary(binary), "keygen", str(path)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"orihon keygen failed:\n{done.stderr}")
        return SecretStr(path.read_text())


@dataclass(frozen=True)
class Swarm:
    """It reaches actors as a constructor's argument, which Serve neither logs nor shows."""

    name: str
    key: SecretStr
    roster: Any

    async def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the roster, waiting for it to be replaced if need be."""
        while True:
            try:
                return await getattr(self.roster, method).remote(self.name, *arguments)
            except RayActorError:
                await asyncio.sleep(_POLL_SECONDS)

    async def workers(self) -> list[str]:
        """The addresses of the live workers, or none while the roster is away."""
        try:
            return list(await asyncio.wait_for(self.ask("addresses"), _LOOKUP_SECONDS))
        except TimeoutError:
            return []

    async def wait_for_workers(self) -> list[str]:
        while not (workers := await self.workers()):
            await asyncio.sleep(_POLL_SECONDS)
        return workers
