"""Puts the deployments together: a gateway before replicas, and perhaps workers behind them."""

import os
import uuid
from collections.abc import Mapping
from typing import Any

from pydantic import SecretStr
from ray import serve

from ._gateway import Gateway
from ._replica import Replica
from ._roster import Roster
from ._router import ConversationRouter
from ._settings import Settings, parse_settings
from ._swarm import Swarm, generate_key
from ._worker import Worker

# Serve notices a dead actor only when it checks its health.
_HEALTH_CHECKS: dict[str, Any] = {"health_check_period_s": 2}
# Requests must queue before the replicas, where the autoscaler counts them.
_UNLIMITED: dict[str, Any] = {"max_ongoing_requests": 1 << 20, "ray_actor_options": {"num_cpus": 0}}
_DRAIN_SECONDS = 300


def app(arguments: Mapping[str, Any]) -> serve.Application:
    """Builds the application, as in `serve.run(app({"model": MODEL, "max_replicas": 4}))`.

    Raises ValueError for bad arguments.
    """
    settings = parse_settings(arguments)
    swarm, workers = None, []
    if settings.workers:
        roster = serve.deployment(Roster, **_UNLIMITED, **_HEALTH_CHECKS).bind()
        swarm = Swarm(uuid.uuid4().hex, generate_key(settings.binary), roster)
        workers = [_worker(settings, index, swarm) for index in range(len(settings.workers))]
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        **_UNLIMITED,
        **_HEALTH_CHECKS,
    )
    application: serve.Application = gateway.bind(_replicas(settings, swarm), *workers)
    return application


def _replicas(settings: Settings, swarm: Swarm | None) -> serve.Application:
    # A running cluster does not inherit this environment, and would serve without the key.
    api_key = os.environ.get("ORIHON_API_KEY")
    return serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": settings.cpus, "num_gpus": settings.gpus},
        max_ongoing_requests=settings.max_requests,
        autoscaling_config={
            "min_replicas": settings.min_replicas,
            "max_replicas": settings.max_replicas,
            # The other half is room for conversations to stay where they are.
            "target_ongoing_requests": settings.max_requests / 2,
        },
        request_router_config={"request_router_class": ConversationRouter},
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        **_HEALTH_CHECKS,
    ).bind(settings, None if api_key is None else SecretStr(api_key), swarm)


def _worker(settings: Settings, index: int, swarm: Swarm) -> serve.Application:
    return serve.deployment(
        Worker,
        name=f"Worker{index}",
        ray_actor_options={"num_cpus": settings.worker_cpus, "num_gpus": settings.worker_gpus},
        **_HEALTH_CHECKS,
    ).bind(settings, settings.workers[index], swarm)
