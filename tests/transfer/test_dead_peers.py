"""Clean-up needs no polite exit, and no traffic."""

import gc
import os
import select
import time

import numpy as np
import pytest

import kvferry
from kvferry.errors import (
    ClosedError,
    LeaseEndedError,
    LimitError,
    PeerError,
    PeerTimeoutError,
    TransferCancelledError,
)
from kvferry.transfer import borrowing
from kvferry.transfer.address import parse_address
from kvferry.transfer.channel import Channel
from kvferry.transfer.handshake import dial
from kvferry.transfer.protocol import Hello
from tests.support.agents import LINK_SETTINGS, Gate, agent_pair, random_bytes, random_pages
from tests.support.remote import RemoteAgent, spawn
from tests.support.waiting import at_most, eventually, freeze, resources

SHAPE = 4, 1 << 20


@pytest.fixture
def reader():
    gc.collect()
    with kvferry.Agent(timeout_s=1) as agent:
        agent.target = np.zeros(SHAPE, np.uint8)
        region = agent.register(agent.target)
        agent.pull_all = lambda ticket: agent.pull(ticket, region, range(4))
        yield agent


@pytest.mark.parametrize("link", ["shm", "cma", "tcp"])
@pytest.mark.slow
def test_an_owner_killed_mid_transfer_and_restarted_at_its_address(reader, link, address):
    settings = LINK_SETTINGS[link] | ({} if link == "tcp" else {"listen": address})
    baseline, old_ticket = resources(), None
    for _ in range(2):
        with spawn(RemoteAgent, settings, SHAPE) as owner, pytest.MonkeyPatch.context() as patch:
            settings["listen"] = owner.addresses()[-1]
            if old_ticket:
                with pytest.raises(LeaseEndedError, match="restarted"):
                    reader.pull_all(old_ticket).wait()
                reader.release(old_ticket)
            reader.pull_all(owner.offer([0, 1, 2, 3])).wait()
            assert np.array_equal(reader.target, random_bytes(SHAPE))
            gate = Gate().before(patch, borrowing, "read")
            old_ticket = owner.offer([0, 1, 2, 3])
            transfer = reader.pull_all(old_ticket)
            gate.await_arrival()
        gate.open()
        with pytest.raises(PeerError, match="Lost"):
            transfer.wait(10)
        with pytest.raises(PeerError, match="Cannot reach"):
            reader.pull_all(old_ticket).wait()
    eventually(lambda: at_most(baseline))


@pytest.mark.parametrize("link", ["shm", "tcp"])
@pytest.mark.slow
def test_a_reader_killed_mid_transfer(link):
    with kvferry.Agent(**LINK_SETTINGS[link]) as owner:
        region = owner.register(random_pages(owner, SHAPE))
        baseline = resources()
        for _ in range(2):
            with spawn(RemoteAgent, {}, SHAPE) as reader:
                offer = owner.offer(region, range(4), ttl_s=0.5)
                reader.pull_until_copy(offer.ticket, [0, 1, 2, 3])
            assert offer.wait(10) == "expired"
        eventually(lambda: at_most(baseline))


@pytest.mark.slow
def test_memory_that_a_live_owner_frees_is_unmapped_here(reader):
    with spawn(RemoteAgent, {}, SHAPE) as owner:
        mapped = resources()[1]
        reader.pull_all(owner.offer([0, 1, 2, 3])).wait()
        assert resources()[1] == mapped + 1
        owner.free_pages()
        eventually(lambda: resources()[1] == mapped)


@pytest.mark.slow
def test_a_frozen_owner_costs_a_whole_queue_one_timeout(reader):
    with spawn(RemoteAgent, {}, SHAPE) as owner:
        tickets = [owner.offer([0, 1, 2, 3]) for _ in range(200)]
        frozen = freeze(owner.process)
        for transfer in [reader.pull_all(ticket) for ticket in tickets]:
            with pytest.raises(PeerTimeoutError, match="no progress"):
                transfer.wait(10)
        frozen.resume()
        assert reader.pull_all(tickets[0]).wait().nbytes == reader.target.nbytes


@pytest.mark.slow
def test_cancel_does_not_wait_for_a_frozen_owner():
    with spawn(RemoteAgent, {}, SHAPE) as owner, kvferry.Agent(timeout_s=200) as reader:
        ticket = owner.offer([0])
        freeze(owner.process)
        transfer = reader.pull(ticket, reader.register(np.zeros(SHAPE, np.uint8)), [0])
        time.sleep(0.1)
        transfer.cancel()
        with pytest.raises(TransferCancelledError):
            transfer.wait(10)


def test_closing_leaves_nothing_behind(link):
    with agent_pair(link) as (owner, reader):  # NIXL and the staging pools start once, and stay
        offer = owner.offer(owner.register(random_pages(owner, SHAPE)), [0])
        reader.pull(offer.ticket, reader.register(np.zeros(SHAPE, np.uint8)), [0]).wait()
    gc.collect()
    baseline = resources()
    with agent_pair(link) as (owner, reader):
        offered = owner.register(random_pages(owner, SHAPE))
        wanted = reader.register(np.zeros(SHAPE, np.uint8))
        offers = [owner.offer(offered, range(4)) for _ in range(20)]
        transfers = [reader.pull(offer.ticket, wanted, range(4)) for offer in offers[:15]]
        transfers[0].wait()
    assert all(handle.done() for handle in offers + transfers)
    eventually(lambda: at_most(baseline))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_use_or_disturb_the_agent(local_agents):
    owner, reader = local_agents
    offer = owner.offer(owner.register(random_pages(owner, (1, 8))), [0])
    if not (child := os.fork()):
        try:
            owner.register(np.zeros(1))
        except ClosedError:
            owner.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    reader.pull(offer.ticket, reader.register(np.zeros((1, 8), np.uint8)), [0]).wait()


def test_a_full_server_is_heard_although_it_left_before_the_greeting(monkeypatch):
    def once_refused(channel, message):
        if isinstance(message, Hello):
            hang_up = select.poll()
            hang_up.register(channel.socket, select.POLLHUP)
            assert hang_up.poll(10_000)
        send(channel, message)

    send = Channel.send
    monkeypatch.setattr(Channel, "send", once_refused)
    monkeypatch.setattr("kvferry.transfer.server.MAX_CONNECTIONS", 0)
    with kvferry.Agent() as full, pytest.raises(LimitError, match="too many connections"):
        dial(parse_address(full.addresses[0]), full.settings, lambda _: None)
