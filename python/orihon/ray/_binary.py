"""Finding the `orihon` binary on this node."""

import os
import shutil
import sys


def find_binary(chosen: str | None) -> str:
    if chosen := chosen or os.environ.get("ORIHON"):
        found, problem = shutil.which(chosen), f"{chosen} is not a program on this node"
    else:
        found = shutil.which("orihon", path=os.path.dirname(sys.executable))
        found = found or shutil.which("orihon")
        problem = f"orihon is neither beside {sys.executable} nor on PATH"
    if not found:
        raise FileNotFoundError(f"{problem}: give its path as the argument `binary`, or in ORIHON")
    return found
