"""What an agent's statistics count, on each link."""

import numpy as np
import pytest

from kvferry import errors
from kvferry.transfer import borrowing
from tests.support.agents import LINK_SETTINGS, LOOPBACK, Gate, agent_pair, random_pages
from tests.support.waiting import eventually


def counts(agent):
    """Successes, failed sends, failed receives and expiries."""
    return [value for name, value in agent.stats.reduce().items() if name.startswith("Num")]


def regions(owner, reader):
    return owner.register(random_pages(owner, (8, 64))), reader.register(np.zeros((8, 64), "u1"))


@pytest.mark.parametrize("link", LINK_SETTINGS)
def test_a_pull_adds_a_row_before_it_is_done(link):
    with agent_pair(link) as (owner, reader):
        source, target = regions(owner, reader)
        offer = owner.offer(source, [0, 1, 2])
        transfer = reader.pull(offer.ticket, target, [0, 1, 5]).wait(10)
        assert list(reader.stats.data.values()) == [[transfer.seconds], [192], [2], [], [], []]
        assert not transfer.fell_back
        with pytest.raises(errors.LeaseEndedError):
            reader.pull(offer.ticket, target, [0, 1, 5]).wait()
    assert (counts(owner), counts(reader)) == ([0, 0, 0, 0], [1, 0, 1, 0])


def test_a_lease_that_nobody_uses_expires_and_one_that_is_released_does_not():
    with agent_pair("shm") as (owner, reader):
        source, _ = regions(owner, reader)
        reader.release(owner.offer(source, [0]).ticket)
        offer = owner.offer(source, [0], ttl_s=0.01)
        assert (offer.wait(10), offer.expired_unused) == ("expired", True)
        assert counts(owner) == [0, 0, 0, 1]


@pytest.mark.parametrize("ending", ["cancelled", "revoked", "expired"])
def test_a_pull_that_breaks_off_is_one_failed_send(monkeypatch, ending):
    with agent_pair("shm") as (owner, reader):
        source, target = regions(owner, reader)
        gate = Gate().before(monkeypatch, borrowing, "read")
        monkeypatch.setattr("kvferry.transfer.peer.Peer.hold", lambda *_: None)  # as if frozen
        offer = owner.offer(source, [0], ttl_s=0.3 if ending == "expired" else 30)
        transfer = reader.pull(offer.ticket, target, [0])
        gate.await_arrival()
        {"cancelled": transfer.cancel, "revoked": offer.cancel, "expired": offer.wait}[ending]()
        gate.open()
        transfer.settle()
        eventually(lambda: not owner._server.connection_count)
        assert (counts(owner), offer.expired_unused) == ([0, 1, 0, 0], False)
        assert counts(reader) == [0, 0, ending != "cancelled", 0]


def test_tcp_is_a_fallback_only_if_a_faster_link_was_allowed():
    with agent_pair("tcp", links="shm,tcp", listen=LOOPBACK) as (owner, reader):
        source, target = (each.register(np.zeros((1, 8))) for each in (owner, reader))
        assert reader.pull(owner.offer(source, [0]).ticket, target, [0]).wait().fell_back
