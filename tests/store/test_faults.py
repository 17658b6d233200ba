"""Clients and servers that die, freeze or lie."""

import contextlib
import gc
import os
import signal

import numpy as np
import pytest

import kvferry
from kvferry import errors
from kvferry.bench.serving import serve
from kvferry.settings import MIB, load_settings
from kvferry.store.messages import Commit, Contains, Flags, Keys, Leased, Lookup, Reserve, pack_keys
from kvferry.transfer import striping
from kvferry.transfer.address import parse_address
from kvferry.transfer.handshake import dial
from kvferry.transfer.links import tcp
from kvferry.transfer.protocol import Done, Finish, Read, Release, Write
from tests.support.agents import LOOPBACK, random_bytes
from tests.support.remote import RemoteClient, spawn
from tests.support.waiting import at_most, eventually, freeze, resources

SERVE_FLAGS = "--memory", "4MiB"


def pinned_bytes(store):
    return store.status()["tiers"]["memory"]["pinned_bytes"]


@pytest.fixture
def short_leases(address, monkeypatch):
    monkeypatch.setenv("KVFERRY_LEASE_S", "0.4")
    with serve("--listen", address, *SERVE_FLAGS) as server, kvferry.connect(address) as store:
        store.pid = server.process.pid
        yield store


@pytest.mark.slow
def test_clients_killed_mid_copy_leave_nothing(short_leases):
    store = short_leases
    store.put(["kept"], [bytes(MIB)])
    baseline = resources(store.pid)
    for action, key in (("put", "torn"), ("get", "kept")):
        with spawn(RemoteClient, store.address) as client:
            client.call(f"{action}_until_copy", [key], MIB)
            assert pinned_bytes(store) == MIB
        eventually(lambda: pinned_bytes(store) == 0)
    assert store.contains(["torn", "kept"]) == [False, True]
    assert store.status()["leases"] == 0
    own_heartbeat_connection = np.array([1, 0, 1])
    eventually(lambda: at_most(baseline + own_heartbeat_connection, store.pid))


@pytest.mark.slow
def test_a_frozen_reader_loses_its_pins_but_a_frozen_writer_keeps_its_slots(short_leases):
    store, theirs = short_leases, b"\xff" * MIB
    with spawn(RemoteClient, store.address) as reader, spawn(RemoteClient, store.address) as writer:
        store.put(["read"], [b"\1" * MIB])
        writer.put_until_copy(["written"], MIB)
        reader.get_until_copy(["read"], MIB)
        frozen = [freeze(writer.process), freeze(reader.process)]
        eventually(lambda: pinned_bytes(store) == MIB)
        assert store.put([*"abcd"], [theirs] * 4) == [True, True, True, False]
        assert store.contains(["written", "read"]) == [False, False]
        for process in frozen:
            process.resume()
        assert (reader.resume(), reader.largest_byte()) == ("LeaseEndedError", 0)
        assert writer.resume() == [True]
    assert store.get([*"abc", "written"]) == [theirs] * 3 + [random_bytes(MIB).tobytes()]


@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize("step", ["reply", "bulk"])
@pytest.mark.slow
def test_frequent_signals_do_not_defeat_the_timeout(step, monkeypatch):
    with serve("--listen", LOOPBACK, "--memory", "16MiB") as server:
        store, send = kvferry.connect(server.addresses[0], timeout_s=0.3), tcp.send
        if step == "reply":
            freeze(server.process)
        monkeypatch.setattr(tcp, "send", lambda *args: (freeze(server.process), send(*args)))
        monkeypatch.setattr(striping, "threads_for", lambda _: 1)
        previous = signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        try:
            with store, pytest.raises(errors.PeerTimeoutError):
                store.put(["k"], [bytes(16 * MIB)])
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)
            server.process.kill()


@pytest.mark.slow
def test_a_store_frozen_killed_and_restarted_at_its_address(address):
    gc.collect()
    baseline, store = resources(), None
    for value in (b"first life", b"second life"):
        with serve("--listen", address, *SERVE_FLAGS) as server:
            store = store or kvferry.connect(address, timeout_s=0.5)
            assert store.get(["k"]) == [None]
            store.put(["k"], [value])
            frozen = freeze(server.process)
            with pytest.raises(errors.PeerTimeoutError):
                store.get(["k"])
            frozen.resume()
            assert store.get(["k"]) == [value]
            server.process.kill()
        with pytest.raises(errors.PeerError, match="Cannot reach"):
            store.flush()
    eventually(lambda: at_most(baseline))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_uses_connections_of_its_own(store):
    store.put(["parent"], [b"1"])
    if not (child := os.fork()):
        try:
            os._exit(store.put(["child"], store.get(["parent"])) != [True])
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert store.get(["child"]) == [b"1"]


@pytest.fixture
def raw(server):
    with contextlib.closing(
        dial(parse_address(server.addresses[1]), load_settings({}))[0]
    ) as channel:
        yield channel


def reserve(raw, size, mapped=False):
    return raw.call(Reserve(pack_keys(0, ["k"]), np.int64(size).tobytes(), mapped), Leased).lease


@pytest.mark.parametrize("sent", ["nothing", "one lane of two", "a truncated lane"])
def test_an_entry_is_invisible_until_it_is_whole(server, raw, sent):
    lease = reserve(raw, 100)
    if sent != "nothing":
        raw.call(Write(lease, 100, 0, 2), Done)
        raw.socket.sendall(bytes(50 if sent == "one lane of two" else 49))
    if sent == "one lane of two":
        raw.expect(Done)
    if sent != "a truncated lane":
        with pytest.raises(errors.ProtocolError, match="not arrived whole"):
            raw.call(Commit(lease), Done)
    raw.close()
    eventually(lambda: server.memory.status()["used_bytes"] == 0)
    assert server.memory.status()["entries"] == 0


@pytest.mark.parametrize(
    "misuse",
    [
        lambda raw: reserve(raw, -1),
        lambda raw: reserve(raw, 8, mapped=True),
        lambda raw: raw.call(Reserve(pack_keys(0, ["a", "b"]), bytes(8), False), Leased),
        lambda raw: raw.call(Reserve(pack_keys(0, ["a"]), bytes(7), False), Leased),
        lambda raw: raw.call(Contains(Keys(0, b"\5", b"abc")), Flags),
        lambda raw: raw.call(Contains(Keys(0, b"\xc8", bytes(200))), Flags),
        lambda raw: raw.call(Lookup(pack_keys(0, ["k"]), bytes(24)), Leased),
        lambda raw: raw.call(Read(reserve(raw, 8), b"", 8, 0, 1), Done),
        lambda raw: raw.call(Finish(reserve(raw, 8)), Done),
        lambda raw: raw.call(Release(reserve(raw, 8)), Done),
        lambda raw: raw.call(Commit(raw.call(Lookup(pack_keys(0, [])), Leased).lease), Done),
    ],
)
def test_bad_requests_are_refused_while_others_go_on(server, raw, misuse):
    with kvferry.connect(server.addresses[0]) as other:
        with pytest.raises(errors.ProtocolError):
            misuse(raw)
        other.put(["k"], [b"fine"])
        assert other.get(["k"]) == [b"fine"]
    eventually(lambda: server.memory.status()["pinned_bytes"] == 0)


def test_a_remote_client_learns_no_offsets(raw):
    assert raw.call(Reserve(pack_keys(0, ["k"]), np.int64(8).tobytes(), False), Leased).spans == b""
