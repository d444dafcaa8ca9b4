"""How the roster keeps workers from forming two groups. This needs no cluster."""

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


def confirm(roster, actor, address, peers):
    return asyncio.run(roster.confirm("swarm", actor, address, peers))


def test_a_new_roster_waits_for_the_workers_that_outlived_the_last(clock):
    roster, newcomer = Roster(), LiveActor()
    clock.now = CONFIRM_SECONDS
    assert enter(roster, newcomer) is None
    confirm(roster, LiveActor(), "survivor", ["survivor", "lost"])
    assert enter(roster, newcomer) == ["survivor"]


def test_only_one_worker_starts_without_peers(clock):
    roster = Roster()
    clock.now = 3 * CONFIRM_SECONDS
    assert [enter(roster, LiveActor()) for _ in range(2)] == [[], None]


def test_only_a_worker_that_has_met_a_listed_one_is_listed():
    roster, first = Roster(), LiveActor()
    assert confirm(roster, first, "a", []) == ["a"]
    assert confirm(roster, LiveActor(), "late", ["late", "lost"]) is None
    assert confirm(roster, LiveActor(), "b", ["a"]) == ["a", "b"]
    assert confirm(roster, first, "a", ["a"]) == ["a", "b"]
