"""Saves give way to the hand-offs of their engine."""

import os

import numpy as np
import pytest

import kvferry
from kvferry.cache.jobs import Load, Save
from kvferry.cache.manifest import Endpoint, new_manifest
from kvferry.cache.prefix import Stretch
from kvferry.cache.rank import RankCache
from kvferry.cache.sharing import SharedPrefixes
from kvferry.kv.resuming import Group
from kvferry.kv.shape import Part, Shape
from kvferry.memory.precedence import current_gate, hand_offs
from kvferry.transfer import borrowing
from tests.support.agents import Gate
from tests.support.waiting import eventually

STRETCHES = [Stretch(0, 0, 16, [0], [b"key"])]


@pytest.fixture
def rank():
    with kvferry.Agent() as agent, kvferry.connect(memory="1MiB") as store:
        pages = kvferry.paged_kv([np.ones((2, 16, 8))], "block token dim")
        shape = Shape((Group(),), ((Part("kv", pages.layout.shard),),))
        cache = RankCache(agent, [agent.register(pages)], shape, 0, SharedPrefixes(store))
        yield cache, shape, agent
        cache.close()


def test_a_save_copies_in_the_background(rank, monkeypatch):
    gates = []
    monkeypatch.setattr(borrowing, "write", lambda *_: gates.append(current_gate.get()))
    rank[0].start(Save(0, STRETCHES))
    eventually(rank[0].take_ended)
    assert gates == [hand_offs.gate]


def test_a_pull_has_precedence_until_it_ends_in_any_way(rank, monkeypatch):
    cache, shape, agent = rank
    terms = {"secret": os.urandom(16), "model": bytes(16), "key": b"key", "tokens": 16, "ttl_s": 9}
    manifest = new_manifest(shape, (Endpoint(agent.addresses, bytes(16)),), {0: 0}, **terms)
    gate = Gate().before(monkeypatch, kvferry.transfer.pull.Pull, "run")
    cache.start(Load(0, STRETCHES, manifest))
    gate.await_arrival()
    assert hand_offs.under_way == 1
    gate.open()
    eventually(lambda: cache.take_ended() == [(0, "ticket_ended")])
    assert hand_offs.under_way == 0
