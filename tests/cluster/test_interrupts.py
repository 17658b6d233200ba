"""KeyboardInterrupt at any point of a call to a store or a cluster ends that call."""

import threading
from functools import partial
from unittest import mock

import numpy as np
import pytest

import kvferry
from kvferry.errors import TransferCancelledError
from kvferry.memory.rows import as_rows
from kvferry.native.tasks import TaskGroup
from kvferry.store.messages import pack_keys
from kvferry.transfer import borrowing
from kvferry.transfer.links.packing import Pace
from kvferry.transfer.workers import Workers
from tests.support.agents import Gate
from tests.support.cluster import entries, hits, node_here, nodes_here, nodes_up
from tests.support.interrupts import sweep_interrupts
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

KEYS, ROWS = entries(8, nbytes=64)
REUSED = 7  # what the caller writes to its buffer after the call
STEPS = {"shm": 1, "tcp": 3, "packed": 7, "cluster": 7}


@pytest.fixture(params=STEPS)
def kind(request):
    return request.param


@pytest.fixture
def store(kind, cluster, stack):
    """A client that must still work after the test, with no lease or connection left over."""
    nodes = stack.enter_context(nodes_here(cluster, 2 if kind == "cluster" else 1))
    address = {"cluster": cluster, "shm": nodes[0].addresses[1]}.get(kind, nodes[0].addresses[0])
    if kind == "packed":
        stack.enter_context(mock.patch.object(Pace, "should_pack", return_value=True))
    client = stack.enter_context(kvferry.connect(address, first_tier="off", timeout_s=60))
    client.put(KEYS, ROWS)
    yield client

    def has_no_leak(node):
        status = node.status()
        pinned_bytes = status["tiers"]["memory"]["pinned_bytes"]
        # One connection each for copies, heartbeats and lookups.
        return (status["leases"], pinned_bytes) == (0, 0) and status["connections"] <= 3

    eventually(lambda: all(map(has_no_leak, nodes)))
    assert all(client.put(KEYS, ROWS))
    assert hits(client, KEYS, ROWS) == len(KEYS)


def assert_no_request_is_open(store):
    stores = [store]
    if store.address.startswith("etcd"):
        copier = store._copier()
        assert [node.fault for node in copier.roster.nodes()] == [None, None]
        assert not any(node._busy for node in copier.roster.nodes())
        stores = [node_store for _, node_store in copier._stores._stores.values()]
    for peer in [node_store._peer() for node_store in stores]:
        assert (peer.held_leases, peer._data._active) == (0, set())


def test_an_interrupted_put_never_stores_the_reused_buffer(store, kind):
    attempts = []

    def make_put():
        keys, rows = entries(8, f"{len(attempts)} ", 64)
        attempts.append((keys, rows.copy(), rows))
        return partial(store.put, keys, rows)

    for _ in sweep_interrupts(make_put, STEPS[kind]):
        attempts[-1][2][:] = REUSED
        assert_no_request_is_open(store)
    for keys, expected_rows, _ in attempts:
        hits(store, keys, expected_rows)


def test_an_interrupted_get_never_writes_to_the_reused_buffer(store, kind):
    targets = []

    def make_get():
        targets.append(np.zeros_like(ROWS))
        return partial(store.get, KEYS, into=targets[-1])

    for _ in sweep_interrupts(make_get, STEPS[kind]):
        assert ((targets[-1] == ROWS) | (targets[-1] == 0)).all()
        targets[-1][:] = REUSED
        assert_no_request_is_open(store)
    assert (np.array(targets[1:]) == REUSED).all()


@pytest.mark.parametrize("kind", ["shm", "cluster"])
@pytest.mark.parametrize("method", ["contains", "delete", "flush"])
def test_other_interrupted_calls_leak_nothing(store, kind, method):
    def make_call():
        if method != "flush":
            return partial(getattr(store, method), KEYS)
        store.put(KEYS, ROWS)
        return store.flush

    for _ in sweep_interrupts(make_call, STEPS[kind]):
        assert_no_request_is_open(store)


def test_an_interrupt_does_not_wait_for_a_stalled_node(cluster, stack, monkeypatch):
    nodes = stack.enter_context(nodes_here(cluster, 2, replicas=2))
    store = stack.enter_context(kvferry.connect(cluster, first_tier="off", timeout_s=600))
    gate, write_rows = Gate(), borrowing.write
    stack.callback(gate.open)

    def interrupt_main_thread(*arguments):
        if threading.current_thread() is threading.main_thread():
            gate.await_arrival()
            raise KeyboardInterrupt
        write_rows(*arguments)

    for node in nodes:
        gate.before(monkeypatch, node.tiers, "publish")
    monkeypatch.setattr(borrowing, "write", interrupt_main_thread)
    with pytest.raises(KeyboardInterrupt):
        store.put(KEYS, ROWS)
    assert_no_request_is_open(store)
    assert nodes_up(store) == 2


def test_a_cancelled_shared_memory_put_keeps_its_reservation_until_its_copy_ends(
    cluster, stack, monkeypatch
):
    node = stack.enter_context(node_here(cluster))
    store = stack.enter_context(kvferry.connect(node.addresses[1]))
    sessions, gate = [], Gate()
    gate.before(monkeypatch, borrowing, "_drain", lambda session, *_: not sessions.append(session))
    group = TaskGroup(Workers(1).submit)
    task = group.start(partial(store.put_packed, pack_keys(0, KEYS), as_rows(ROWS, len(KEYS))))
    gate.await_arrival()
    sessions[0].abort.request()
    is_connected = sessions[0].channel.is_open_and_quiet()
    gate.open()
    assert is_connected
    with pytest.raises(TransferCancelledError):
        task.result()
    eventually(lambda: node.status()["leases"] == 0)
    assert node.status()["tiers"]["memory"]["entries"] == 0
