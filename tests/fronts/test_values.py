"""What both fronts promise of their values."""

import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import kvferry
from benchmarks.processes import free_port
from kvferry import errors
from kvferry.bench.serving import serve
from kvferry.fronts import limits
from kvferry.settings import FRONTS_NAMESPACE, KIB, MIB, Settings
from kvferry.store import admin
from tests.end_to_end.test_footprint import kernel_count
from tests.support.fronts import Fronts, Lm, Resp, serving
from tests.support.waiting import at_most, eventually, resources


def value_of(seed, nbytes):
    return random.Random(seed).randbytes(nbytes)


def test_values_of_any_size_come_back_and_are_replaced(fronts, dial):
    with dial(fronts) as client:
        assert (client.get("k"), client.exists("k")) == (None, False)
        for nbytes in (0, 1, 1000, 64 * KIB, 300 * KIB, 5 * MIB, 16 * MIB - 128, 7, 0):
            client.put("k", value := value_of(nbytes, nbytes))
            assert client.exists("k")
            assert client.get("k") == value
            assert fronts.memory("entries") == 1
    assert (fronts.memory("hits"), fronts.memory("misses")) == (9, 1)


def test_a_value_in_thousands_of_pieces(dial):
    with serving(memory="1MiB") as fronts, kvferry.connect(fronts.address) as store:
        keys = list(map(str, range(8192)))
        store.put(keys, [bytes(128)] * len(keys))
        store.delete(keys[::2])
        with dial(fronts) as client:
            for nbytes in (200 * KIB, 300 * KIB):  # received in place, and staged
                client.put("k", value := value_of(0, nbytes))
                assert client.get("k") == value
        assert set(store.get(keys)) == {None, bytes(128)}


@pytest.mark.parametrize("with_disk", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_readers_see_one_whole_value_while_writers_replace_it(dial, folder, with_disk):
    values = [bytes([number]) * size for number, size in enumerate([900, 400 * KIB, 70 * KIB])]
    disk = {"disk": folder / "disk", "disk_size": "64MiB"} if with_disk else {}
    done = threading.Event()

    def write(seed):
        with dial(fronts) as client:
            for value in random.Random(seed).choices(values, k=60):
                client.put("k", value)

    def read():
        seen = set()
        with dial(fronts) as client:
            while not done.is_set():
                assert client.exists("k")
                seen.add(values.index(client.get("k")))
        return seen

    with serving(**disk) as fronts, ThreadPoolExecutor(5) as pool:
        write(0)
        readers = [pool.submit(read) for _ in range(2)]
        try:
            list(pool.map(write, range(3)))
        finally:
            done.set()
        assert len(readers[0].result() | readers[1].result()) > 1
        assert fronts.memory("entries") == 1


def test_the_budget_and_a_quota_hold(dial):
    quotas = {FRONTS_NAMESPACE: "2MiB"}
    with serving(quotas=quotas) as fronts, kvferry.connect(fronts.address) as store:
        store.put(["native"], [bytes(MIB)])
        with dial(fronts) as client:
            for number in range(100):
                client.put(str(number), value_of(number, 300 * KIB))
            assert client.get("99") == value_of(99, 300 * KIB)
            assert MIB < store.status()["quotas"][FRONTS_NAMESPACE]["used_bytes"] <= 2 * MIB
            assert admin.clear(Settings(store=fronts.address), FRONTS_NAMESPACE) == 6
            assert client.get("99") is None
        assert store.contains(["native"]) == [True]


def test_values_expire(dial):
    with serving(ttl_s=0.1) as fronts, dial(fronts) as client:
        client.put("k", b"v")
        eventually(lambda: client.get("k") is None)


@pytest.mark.slow
def test_the_disk_holds_what_memory_cannot_and_the_last_value_outlives_a_restart(dial, folder):
    settings = {"memory": "2MiB", "disk": folder / "disk", "disk_size": "64MiB"}
    with serving(**settings) as fronts, dial(fronts) as client:
        for number in (*range(100, 120), *range(20)):
            client.put(str(number % 100), value_of(number, 300 * KIB))
    with serving(**settings) as fronts, dial(fronts) as client:
        assert client.exists("7")
        for number in range(20):
            assert client.get(str(number)) == value_of(number, 300 * KIB)
        assert fronts.server.tiers.status()["disk"]["entries"] == 20


def test_the_fronts_and_native_clients_cannot_reach_each_other(fronts):
    with Lm(fronts.lm) as lm, Resp(fronts.resp) as resp, kvferry.connect(fronts.address) as store:
        store.put(["k"], [b"native"])
        assert (lm.get("k"), resp.get("k")) == (None, None)
        lm.put("k", b"lm")
        assert resp.get("k") is None
        resp.put("k", b"resp")
        assert (store.get(["k"]), lm.get("k"), resp.get("k")) == ([b"native"], b"lm", b"resp")
        assert resp.ask(b"DEL", b"k") == b":1\r\n"
        assert store.clear() == 1
        assert lm.get("k") == b"lm"
    with pytest.raises(errors.SettingsError, match="kept for LMCache"):
        kvferry.connect(fronts.address, namespace=FRONTS_NAMESPACE)


@pytest.mark.parametrize("nbytes", [100, MIB, 6 * MIB])
@pytest.mark.parametrize("missing", [1, 3, 99])
def test_a_truncated_put_stores_nothing_and_keeps_the_old_value(fronts, dial, nbytes, missing):
    with dial(fronts) as client:
        client.put("old", b"value")
        for key in ("old", "new"):
            with dial(fronts) as cut_off:
                cut_off.send(cut_off.put_request(key, bytes(nbytes))[:-missing])
                cut_off.socket.shutdown(socket.SHUT_WR)
                assert cut_off.rest() == b""
        assert (fronts.memory("used_bytes"), fronts.memory("pinned_bytes")) == (64, 0)
        assert (client.get("old"), client.get("new")) == (b"value", None)


def test_stalled_clients_neither_empty_the_store_nor_hold_up_others(dial):
    with serving(timeout_s=600) as fronts, dial(fronts) as client, ExitStack() as stack:
        client.put("kept", kept := value_of(0, 6 * MIB))
        stack.enter_context(dial(fronts)).send(client.get_request("kept") * 3)
        for nbytes in (15 * MIB, 4 * MIB, 4 * MIB, 4 * MIB, MIB):
            stack.enter_context(dial(fronts)).send(client.put_request("k", bytes(nbytes))[:1000])
        stack.enter_context(dial(fronts)).send(client.get_request("k")[:5])
        eventually(lambda: fronts.memory("pinned_bytes") > 7 * MIB)
        for nbytes in (10, 2 * MIB):
            client.put("k", value := value_of(1, nbytes))
            assert client.get("k") == value
        assert client.get("kept") == kept
        assert fronts.memory("evictions") == 0


@pytest.mark.parametrize("stall", ["put", "trickle", "get"])
@pytest.mark.slow
def test_a_stalled_client_is_dropped_and_an_idle_one_is_not(dial, stall, caplog):
    with serving(timeout_s=0.2) as fronts, dial(fronts) as idle, dial(fronts) as stalled:
        idle.put("k", bytes(4 * MIB))
        request = idle.put_request("k", bytes(MIB))[:1000]
        stalled.send(idle.get_request("k") * 4 if stall == "get" else request)

        def was_dropped():
            if stall == "trickle" and "stalled" not in caplog.text:
                stalled.send(b"x")
            return "stalled" in caplog.text

        eventually(was_dropped)
        assert fronts.memory("pinned_bytes") == 0
        assert idle.get("k") == bytes(4 * MIB)


@pytest.mark.parametrize("nbytes", [100, 3 * MIB, 6 * MIB])
@pytest.mark.slow
def test_with_no_room_a_put_is_dropped_and_the_client_stays_in_step(nbytes, caplog):
    with serving(timeout_s=600) as fronts, Lm(fronts.lm) as lm, Resp(fronts.resp) as resp:
        lm.put("all", bytes(16 * MIB - 128))
        with Lm(fronts.lm) as reader:
            reader.send(lm.get_request("all"))
            eventually(lambda: fronts.memory("pinned_bytes"))
            lm.put("k", bytes(nbytes))
            assert resp.ask(b"SET", b"k", bytes(nbytes)) == b"$-1\r\n"  # as long as +OK
            assert (lm.get("k"), resp.get("k")) == (None, None)
    assert "Raise --memory" in caplog.text


@pytest.mark.slow
def test_values_that_wait_outside_the_store_are_limited_too():
    with serving(timeout_s=600) as fronts, Resp(fronts.resp) as client:
        with Resp(fronts.resp) as stalled:
            stalled.send(client.put_request("other", bytes(15 * MIB))[:-2])
            eventually(lambda: client.ask(b"SET", b"k", bytes(5 * MIB)) == b"$-1\r\n")
            client.put("small", bytes(MIB))
        eventually(lambda: client.ask(b"SET", b"k", bytes(15 * MIB)) == b"+OK\r\n")


@pytest.mark.slow
def test_many_values_at_once_wait_their_turn_and_none_is_lost(dial, monkeypatch):
    monkeypatch.setattr("kvferry.fronts.values.MAX_STAGED_BYTES", MIB)
    values = {str(number): value_of(number, MIB + number) for number in range(12)}
    with serving(timeout_s=600) as fronts, ExitStack() as stack, ThreadPoolExecutor(12) as pool:
        clients = {key: stack.enter_context(dial(fronts)) for key in values}
        for key, client in clients.items():
            client.send(client.put_request(key, values[key])[: 200 * KIB])
        eventually(lambda: fronts.memory("pinned_bytes") > 3 * MIB)

        def finish(key):
            clients[key].send(clients[key].put_request(key, values[key])[200 * KIB :])

        list(pool.map(finish, values))
        eventually(lambda: fronts.memory("entries") == len(values))
        with dial(fronts) as reader:
            assert {key: reader.get(key) for key in values} == values


def test_connections_are_limited_and_leave_nothing(dial, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 2)
    with serving() as fronts:
        baseline = resources()
        with dial(fronts) as first, dial(fronts) as second, dial(fronts) as third:
            assert third.rest() == b""
            assert (first.get("k"), second.get("k")) == (None, None)
        eventually(lambda: at_most(baseline))
        client = dial(fronts)
        client.put("k", b"v")
    with client:
        assert client.rest() == b""


@pytest.mark.slow
def test_a_value_within_a_quarter_of_the_budget_is_not_staged(dial):
    fronts = Fronts(None, *(f"127.0.0.1:{free_port()}" for _ in range(2)))
    with serve("--memory", "256MiB", "--lm", fronts.lm, "--resp", fronts.resp) as store:

        def growth(nbytes):
            Path(f"/proc/{store.process.pid}/clear_refs").write_text("5")
            before = kernel_count("VmHWM", store.process.pid)
            with dial(fronts) as client:
                client.put("k", bytes(nbytes))
                assert client.get("k") == bytes(nbytes)
            return kernel_count("VmHWM", store.process.pid) - before

        for _ in range(3):  # until all of the budget has been touched
            growth(100 * MIB)
        assert growth(64 * MIB) < 8 * MIB
        assert 50 * MIB < growth(65 * MIB) < 73 * MIB
