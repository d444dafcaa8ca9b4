"""Ranks replicas for Serve, which takes the least busy one of the first rank that has room."""

import random

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from ._messages import Route

# Serve skips a replica that takes over 0.1 s to report its load, and doubles that with each rank.
_PATIENT_RANKS = 4


class ConversationRouter(RequestRouter):  # type: ignore[misc, unused-ignore]
    @property
    def max_num_routing_tasks(self) -> int:
        # Serve's two for each replica could all be waiting for one that is full.
        return int(self.max_num_routing_tasks_cap)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        # Of equally busy replicas, Serve takes the first.
        replicas = random.sample(candidate_replicas, len(candidate_replicas))
        if pending_request is None:
            return [replicas]
        # Without this, Serve asks again in a busy loop while all are full.
        pending_request.routing_context.should_backoff = True

        route: Route = pending_request.args[0]
        untried = [each for each in replicas if each.replica_id.unique_id not in route.tried]
        preferred = [each for each in untried if each.replica_id.unique_id == route.preferred]
        if preferred and route.insist:
            return [preferred]
        patience = _PATIENT_RANKS if self.select_available_replicas(preferred) else 1
        return [preferred] * patience + [untried or replicas]
