"""When a worker may start without peers. This needs no cluster."""

import asyncio
from types import SimpleNamespace

import pytest
from orihon.ray import _roster
from orihon.ray._roster import CONFIRM_SECONDS, Roster


class LiveActor:
    __ray_ready__ = SimpleNamespace(remote=lambda: asyncio.sleep(0))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(_roster, "time", clock)
    return clock


def enter(roster, actor):
    return asyncio.run(roster.enter("swarm", actor, alone=False))


def test_a_new_roster_waits_for_the_workers_that_outlived_the_last(clock):
    roster, newcomer = Roster(), LiveActor()
    clock.now = CONFIRM_SECONDS
    assert enter(roster, newcomer) is None
    asyncio.run(roster.confirm("swarm", LiveActor(), "survivor"))
    assert enter(roster, newcomer) == ["survivor"]


def test_only_one_worker_starts_without_peers(clock):
    roster = Roster()
    clock.now = 3 * CONFIRM_SECONDS
    assert [enter(roster, LiveActor()) for _ in range(2)] == [[], None]
