"""The application's arguments, as strings from a command line or as values from YAML or Python."""

import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

_OWN_OPTIONS = {
    "--host": "Serve's http_options give the address",
    "--port": "Serve's http_options give the address",
    "--threads": "it follows the CPUs that Ray gives",
    "--layers": "`workers` gives the layers",
    "--peer": "`workers` are found without it",
    "--swarm-key": "each application makes its own",
}


def _split_words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _split_commas(value: object) -> object:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _check_option(word: str) -> str:
    option = word.partition("=")[0]
    if option in _OWN_OPTIONS:
        raise ValueError(f"leave out {option}: {_OWN_OPTIONS[option]}")
    return word


def _check_layers(layers: str) -> str:
    span = re.fullmatch(r"([0-9]+)\.\.([0-9]+)", layers)
    if layers != "auto" and not (span and int(span[1]) < int(span[2])):
        raise ValueError(f"{layers!r} is neither auto nor A..B with A below B")
    return layers


_Options = Annotated[
    list[Annotated[str, AfterValidator(_check_option)]], BeforeValidator(_split_words)
]
_Spans = Annotated[
    list[Annotated[str, AfterValidator(_check_layers)]], BeforeValidator(_split_commas)
]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    model: str = Field(min_length=1)
    args: _Options = []
    binary: str | None = None
    cpus: float = Field(default=1, ge=0)
    gpus: float = Field(default=0, ge=0)
    min_replicas: int = Field(default=1, ge=0)
    max_replicas: int = Field(default=1, ge=1)
    max_requests: int = Field(default=64, ge=1)
    workers: _Spans = []
    worker_args: _Options = []
    worker_cpus: float = Field(default=1, ge=0)
    worker_gpus: float = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _check_together(self) -> "Settings":
        given = self.model_fields_set
        if "max_replicas" not in given:
            self.max_replicas = max(self.min_replicas, 1)
        if self.max_replicas < self.min_replicas:
            raise ValueError("max_replicas is below min_replicas")
        if not self.workers and any(name.startswith("worker_") for name in given):
            raise ValueError("worker_args, worker_cpus and worker_gpus need workers")
        if self.workers and self.gpus:
            raise ValueError("with workers, replicas hold no layers: use worker_gpus, not gpus")
        if self.worker_gpus > 1:
            raise ValueError("a worker has one device: start one for each GPU, with worker_gpus=1")
        return self


def parse_settings(arguments: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(arguments)
    except ValidationError as error:
        # Pydantic's own text quotes the input, which may hold a key.
        problems = "; ".join(map(_describe, error.errors()))
        raise ValueError(f"bad arguments for orihon.ray:app: {problems}") from None


def _describe(problem: Mapping[str, Any]) -> str:
    message = str(problem["msg"]).removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        message = f"unknown; the arguments are {', '.join(Settings.model_fields)}"
    return f"{problem['loc'][0]}: {message}" if problem["loc"] else message
