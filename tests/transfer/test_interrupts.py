"""KeyboardInterrupt at any point of an agent's call ends that call."""

from functools import partial

import numpy as np
import pytest

from kvferry.transfer.handles import Transfer
from kvferry.transfer.workers import Workers
from tests.support.agents import agent_pair, random_pages
from tests.support.interrupts import sweep_interrupts
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

REUSED = 0xEE  # what the caller writes to its block after the call


class PullFixture:
    """Pulls one offered block into a new target block each time."""

    def __init__(self, owner, reader):
        self.reader, self.source = reader, random_pages(owner, (1, 64))
        self.offer = owner.offer(owner.register(self.source), [0], readers=1 << 20, ttl_s=300)
        self.target = np.zeros((1 << 14, 64), np.uint8)
        self.region, self.block = reader.register(self.target), -1
        self.peer = reader._find(self.offer.ticket)[1]

    def start_pull(self):
        self.block += 1
        return self.reader.pull(self.offer.ticket, self.region, [self.block])

    def reuse_block(self):
        assert not self.region._handles
        assert (self.peer.held_leases, self.peer._data._active) == (0, set())
        block = self.target[self.block]
        assert ((block == self.source[0]) | (block == 0)).all()
        block[:] = REUSED


@pytest.fixture(params=["shm", "tcp"])
def pulls(request):
    with agent_pair(request.param) as (owner, reader):
        fixture = PullFixture(owner, reader)
        fixture.step = 1 if request.param == "shm" else 5
        yield fixture
        assert (fixture.target[1 : fixture.block + 1] == REUSED).all()
        fixture.start_pull().wait()
        assert np.array_equal(fixture.target[fixture.block], fixture.source[0])
        eventually(lambda: owner._server.connection_count <= 2)  # for copies and heartbeats
        fixture.offer.drain()
        assert fixture.offer.wait(30) == "revoked"


def test_an_interrupted_pull_leaves_no_transfer_running(pulls):
    transfers = {}

    def pull_block():
        transfers[pulls.block] = pulls.reader.pull(pulls.offer.ticket, pulls.region, [pulls.block])

    def make_pull():
        pulls.block += 1
        return pull_block

    for _ in sweep_interrupts(make_pull, pulls.step):
        while transfers:
            transfers.popitem()[1].wait()
        pulls.reuse_block()


@pytest.mark.parametrize("copying_thread", ["caller", "worker"])
def test_an_interrupted_wait_returns_only_when_the_transfer_is_done(
    pulls, copying_thread, monkeypatch
):
    if copying_thread == "caller":
        monkeypatch.setattr(Workers, "_add_thread", lambda _: None)
    transfers = []

    def make_wait():
        transfers.append(pulls.start_pull())
        return partial(Transfer.wait, transfers[-1], None if copying_thread == "caller" else 30)

    for attempt, _ in enumerate(sweep_interrupts(make_wait, pulls.step)):
        if attempt < 2:  # no code can guard the first instruction of `wait`
            transfers[-1].cancel_and_wait()
        assert transfers[-1].done()
        pulls.reuse_block()


def test_an_interrupted_offer_leaves_no_lease(local_agents):
    owner, _ = local_agents
    region, offers = owner.register(random_pages(owner, (1, 64))), set()

    def offer_block():
        nonlocal offers
        offers |= {owner.offer(region, [0], ttl_s=300)}  # `add` could be interrupted

    for _ in sweep_interrupts(lambda: offer_block):
        assert len(owner._server.leases) == len(region._handles) == len(offers)
    assert owner.offer(region, [0], ttl_s=0.01).wait(30) == "expired"
