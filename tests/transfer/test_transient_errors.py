"""After one failed system call or thread start, an agent works again unaided."""

import errno
import os
import socket
import threading
from unittest import mock

import numpy as np
import pytest

import kvferry
from kvferry.errors import PeerError
from kvferry.transfer import server, striping
from kvferry.transfer.handles import Offer
from kvferry.transfer.pool import Pool
from tests.support.agents import agent_pair, random_pages
from tests.support.interrupts import fail_once, fail_thread_starts
from tests.support.waiting import at_most, eventually, resources

EMFILE = OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def offer_block(owner, nbytes=64, **options):
    source = random_pages(owner, (1, nbytes))
    return owner.offer(owner.register(source), [0], **options), source


def assert_pulls(owner, reader, nbytes=64):
    offer, source = offer_block(owner, nbytes)
    target = np.zeros_like(source)
    reader.pull(offer.ticket, reader.register(target), [0]).wait()
    assert np.array_equal(target, source)


@pytest.mark.parametrize("error", [EMFILE, MemoryError()], ids=["EMFILE", "MemoryError"])
def test_the_accept_loop_survives_a_failed_accept(local_agents, monkeypatch, error):
    monkeypatch.setattr(server, "_ACCEPT_RETRY_S", 0)
    has_failed = fail_once(monkeypatch, socket.socket, "accept", error)
    assert_pulls(*local_agents)
    assert has_failed.is_set()


def test_the_accept_loop_survives_a_failed_thread_start(local_agents, monkeypatch):
    start_thread, errors = threading.Thread.start, [RuntimeError("can't start new thread")]

    def start_or_fail(thread):
        if thread.name == "kvferry-serve" and errors:
            raise errors.pop()
        start_thread(thread)

    monkeypatch.setattr(server, "_ACCEPT_RETRY_S", 0)
    monkeypatch.setattr(threading.Thread, "start", start_or_fail)
    with pytest.raises(PeerError):
        assert_pulls(*local_agents)
    assert_pulls(*local_agents)


@pytest.mark.parametrize("method", ["connect", "getsockopt"])
def test_a_failed_connect_raises_peer_error_and_the_next_succeeds(local_agents, method):
    with mock.patch.object(socket.socket, method, side_effect=EMFILE), pytest.raises(PeerError):
        assert_pulls(*local_agents)
    assert_pulls(*local_agents)


@pytest.mark.parametrize("started_count", [0, 1])
def test_an_agent_whose_threads_cannot_start_frees_its_address(address, started_count):
    baseline = resources()
    with fail_thread_starts(started_count), pytest.raises(RuntimeError) as failure:
        kvferry.Agent(listen=address)
    kvferry.Agent(listen=address).close()
    eventually(lambda: at_most(baseline))
    assert "thread" in str(failure.value)


def test_leases_still_expire_after_freeing_one_has_failed(local_agents, monkeypatch):
    owner, _ = local_agents
    has_failed = fail_once(monkeypatch, Offer, "free", MemoryError())
    failed_offer, _ = offer_block(owner, ttl_s=0.01)
    assert has_failed.wait(30)
    failed_offer.free(kvferry.Outcome.EXPIRED)
    assert offer_block(owner, ttl_s=0.01)[0].wait(30) == "expired"


def test_heartbeats_continue_after_one_has_failed(local_agents, monkeypatch):
    owner, reader = local_agents
    monkeypatch.setattr("kvferry.transfer.peer._IDLE_HEARTBEAT_S", 0.01)
    offer, _ = offer_block(owner, ttl_s=300)
    lease = owner._server.leases.renew(offer._lease_id)
    first_deadline = lease.deadline
    has_failed = fail_once(monkeypatch, Pool, "open_session", MemoryError())
    reader.keep(offer.ticket)
    eventually(lambda: lease.deadline > first_deadline)
    assert has_failed.is_set()


def test_a_request_succeeds_without_a_heartbeat_thread_and_the_next_starts_one(local_agents):
    owner, reader = local_agents
    offer, _ = offer_block(owner, ttl_s=300)
    peer = reader._find(offer.ticket)[1]
    with fail_thread_starts():
        reader.renew(offer.ticket)
    assert peer._keeper is None
    reader.renew(offer.ticket)
    assert peer._keeper is not None


@pytest.mark.slow
def test_lanes_run_in_turn_if_their_threads_cannot_start(monkeypatch):
    monkeypatch.setattr(striping, "threads_for", lambda _: 3)
    monkeypatch.setattr(striping, "_start_lane_thread", mock.Mock(side_effect=RuntimeError))
    with agent_pair("packed") as agents:
        assert_pulls(*agents, nbytes=1 << 20)
    assert striping._start_lane_thread.call_count == 2


def test_a_pull_uses_fewer_lanes_if_its_peer_is_at_the_connection_limit(monkeypatch):
    monkeypatch.setattr(striping, "threads_for", lambda _: 4)
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 2)
    with agent_pair("tcp") as agents:
        assert_pulls(*agents, nbytes=1 << 20)
