"""Orihon as a Ray Serve application: `serve run orihon.ray:app model=MODEL`."""

try:
    from ._application import app
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: orihon.ray needs the extra orihon[ray]") from error

__all__ = ["app"]
