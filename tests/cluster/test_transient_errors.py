"""After one failed request, system call or thread start, a cluster works again unaided."""

import contextlib
import errno
import os
import socket
import threading
from pathlib import Path
from unittest import mock

import pytest

import kvferry
from kvferry.cache.reporting import Reporter
from kvferry.cluster import member
from kvferry.cluster.node import Node
from kvferry.cluster.standing import Standing
from kvferry.errors import DiskError, FlushIncompleteError, LimitError, PeerError
from kvferry.settings import Settings
from kvferry.telemetry.requests import RequestRecord
from kvferry.transfer.address import parse_address
from kvferry.transfer.handshake import dial
from tests.support.cluster import entries, hits, node_here, nodes_here, nodes_up
from tests.support.interrupts import fail_once, fail_thread_starts
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

KEYS, ROWS = entries(64)
EMFILE = OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def connect_client(stack, address):
    return stack.enter_context(kvferry.connect(address, first_tier="off"))


def is_answering(store):
    with contextlib.suppress(PeerError):
        return store.contains(["key"]) == [False]
    return False


def test_a_reset_after_the_handshake_raises_peer_error_and_the_node_rejoins(cluster, stack):
    node = stack.enter_context(node_here(cluster))
    store = connect_client(stack, cluster)
    not_connected = OSError(errno.ENOTCONN, os.strerror(errno.ENOTCONN))
    with mock.patch.object(socket.socket, "getpeername", side_effect=not_connected) as getpeername:
        with pytest.raises(PeerError, match="not connected"):
            kvferry.connect(node.addresses[0])
        with pytest.raises(PeerError):
            store.put(KEYS, ROWS)
        call_count = getpeername.call_count
        eventually(lambda: getpeername.call_count > call_count + 6)  # several probes have failed
    eventually(lambda: is_answering(store))
    assert all(store.put(KEYS, ROWS))


def test_a_node_rejoins_after_a_probe_has_raised(cluster, stack, monkeypatch, caplog):
    stack.enter_context(node_here(cluster))
    store = connect_client(stack, cluster)
    has_failed = fail_once(monkeypatch, Node, "probe", MemoryError())
    store._copier().roster.nodes()[0].fail(PeerError("injected"))
    eventually(lambda: is_answering(store))
    assert has_failed.is_set()
    caplog.clear()


def test_a_node_at_its_connection_limit_fails_over_to_a_replica(cluster, stack, monkeypatch):
    nodes = stack.enter_context(nodes_here(cluster, 2, replicas=2))
    with kvferry.connect(cluster, first_tier="off") as writer:
        writer.put(KEYS, ROWS)
    reader, writer = (connect_client(stack, cluster) for _ in range(2))
    for client in reader, writer:
        client.contains(KEYS)  # opens the connections for lookups, but none for copies
    monkeypatch.setattr("kvferry.transfer.server.MAX_CONNECTIONS", 32)

    def fill_connections():
        with contextlib.suppress(LimitError):
            while True:
                stack.callback(dial(parse_address(nodes[0].addresses[0]), Settings())[0].close)

    fill_connections()
    assert hits(reader, KEYS, ROWS) == len(KEYS)
    fill_connections()
    assert all(writer.put(*entries(64, "new")))


def test_calls_to_a_cluster_succeed_while_no_thread_can_start(cluster, stack):
    stack.enter_context(nodes_here(cluster, 2))
    store = connect_client(stack, cluster)
    with fail_thread_starts():
        assert all(store.put(KEYS, ROWS))
        store.flush()
        assert hits(store, KEYS, ROWS) == len(KEYS)
        assert all(store.delete(KEYS))
    assert nodes_up(store) == 2


def test_a_client_whose_second_thread_cannot_start_stops_the_first(cluster, monkeypatch):
    is_registry_closed = threading.Event()
    monkeypatch.setattr("kvferry.cluster.etcd.Source.close", lambda _: is_registry_closed.set())
    with fail_thread_starts(after_count=1), pytest.raises(RuntimeError):
        kvferry.connect(cluster)
    assert is_registry_closed.wait(15)


def test_a_node_whose_second_thread_cannot_start_is_unlisted(cluster, monkeypatch):
    start_thread, started = threading.Thread.start, []

    def start_or_fail(thread):
        if thread.name == "kvferry-member":
            if started:
                raise RuntimeError("can't start new thread")
            started.append(thread)
        start_thread(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_fail)
    with pytest.raises(RuntimeError), node_here(cluster):
        pass
    assert not started[0].is_alive()
    with pytest.raises(PeerError, match="has no nodes"):
        kvferry.connect(cluster)


@pytest.mark.parametrize("error", [DiskError("stuck"), PeerError("stopping")], ids=repr)
def test_a_retried_flush_raises_until_its_node_has_flushed(cluster, stack, error):
    node = stack.enter_context(node_here(cluster))
    store = connect_client(stack, cluster)
    store.put(KEYS, ROWS)
    with mock.patch.object(node.tiers, "flush", side_effect=error):
        for _ in range(3):
            with pytest.raises(type(error)):
                store.flush()
    eventually(lambda: is_answering(store))
    with mock.patch.object(node.tiers, "flush") as flush_tiers:
        store.flush()
        store.flush()
    assert flush_tiers.call_count == 1


def test_a_flush_reports_the_error_of_every_node(cluster, stack):
    stuck_node, failed_node = (stack.enter_context(node_here(cluster)) for _ in range(2))
    store = connect_client(stack, cluster)
    eventually(lambda: nodes_up(store) == 2)
    store.put(*entries(100))
    with (
        mock.patch.object(stuck_node.tiers, "flush", side_effect=FlushIncompleteError("Stuck.")),
        mock.patch.object(failed_node.tiers, "flush", side_effect=DiskError("Lost.")),
        pytest.raises(FlushIncompleteError) as raised,
    ):
        store.flush()
    assert set(str(raised.value).split()) == {"Stuck.", "Lost."}


def test_a_put_to_another_node_does_not_cancel_the_retry_of_a_flush(cluster, stack):
    node, _ = (stack.enter_context(node_here(cluster)) for _ in range(2))
    store = connect_client(stack, cluster)
    eventually(lambda: nodes_up(store) == 2)
    store.put(*entries(100))
    (other_key, *_) = (key for key in entries(100)[0] if not is_stored_on(node, key))
    with (
        mock.patch.object(node.tiers, "flush", side_effect=PeerError("stopping")),
        pytest.raises(PeerError),
    ):
        store.flush()
    eventually(lambda: nodes_up(store) == 2)
    store.put([other_key], [b"value"])
    with mock.patch.object(node.tiers, "flush") as flush_tiers:
        store.flush()
    assert flush_tiers.call_count == 1


def is_stored_on(node, key):
    with kvferry.connect(node.addresses[0]) as client:
        return client.contains([key])[0]


def test_a_failed_read_of_a_nodes_id_does_not_replace_it(cluster, folder):
    with node_here(cluster, disk=folder / "disk", disk_size="16MiB") as node:
        (path,) = (folder / "disk").glob("*.node")
        expected_bytes = path.read_bytes()
        with mock.patch.object(Path, "read_bytes", side_effect=EMFILE), pytest.raises(DiskError):
            Standing(node, "cluster", node.addresses[0])
        assert path.read_bytes() == expected_bytes


def test_a_clear_whose_record_failed_once_is_not_repeated_at_a_restart(
    cluster, folder, monkeypatch
):
    def start_node():
        return node_here(cluster, disk=folder / "disk", disk_size="16MiB")

    def replace_or_fail(path, target):
        if Path(target).suffix != ".node":
            return replace(path, target)
        if errors:
            raise errors.pop()
        replace(path, target)
        return is_saved.set()

    replace, errors, is_saved = Path.replace, [EMFILE], threading.Event()
    monkeypatch.setattr(member, "RENEW_S", 0.05)
    with start_node(), kvferry.connect(cluster) as store:
        monkeypatch.setattr(Path, "replace", replace_or_fail)
        store.clear()
        store.put(KEYS, ROWS)
        store.flush()
        assert is_saved.wait(15)
    with start_node(), kvferry.connect(cluster) as store:
        assert hits(store, KEYS, ROWS) == len(KEYS)


@pytest.mark.parametrize("failure", ["thread start", "report"])
def test_a_reporter_sends_every_record_after_a_failure(
    cluster, stack, monkeypatch, caplog, failure
):
    node = stack.enter_context(node_here(cluster))
    store = connect_client(stack, cluster)
    reporter = Reporter(store)
    stack.callback(reporter.close)
    if failure == "report":
        fail_once(monkeypatch, store, "report", MemoryError())
    with fail_thread_starts(after_count=int(failure == "report")):
        reporter.add(RequestRecord(requests=1))
    eventually(lambda: reporter._sender is None)
    reporter.add(RequestRecord(requests=1))
    eventually(lambda: node.status()["requests"]["requests"] == 2)
    caplog.clear()
