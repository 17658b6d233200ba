"""What is special to the nixl link. It runs the real library, over UCX on loopback."""

import gc
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import kvferry
from kvferry.errors import LeaseEndedError, LinkError, PeerError, PeerTimeoutError
from kvferry.settings import MIB, load_settings
from kvferry.store.server import StoreServer
from kvferry.transfer.address import parse_address
from kvferry.transfer.links.nixl import link, ucx
from kvferry.transfer.links.nixl.ports import NixlError, Port
from kvferry.transfer.links.nixl.reading import ReadingPort
from tests.support.agents import LOOPBACK, Gate, agent_pair, random_bytes
from tests.support.remote import RemoteAgent, spawn
from tests.support.waiting import at_most, eventually, freeze, resources

pytestmark = pytest.mark.slow

SHAPE = 12, 1 << 20
NIXL = {"links": "nixl"}


@pytest.fixture
def rdma_host(monkeypatch):
    """Its settings. UCX still has only loopback."""
    monkeypatch.setattr(link, "rdma_devices", lambda: ["mlx5_0"])
    monkeypatch.setattr(link, "_get_ucx_config", lambda _: ucx.LOOPBACK_CONFIG)
    return {"listen": LOOPBACK, "links": "nixl,tcp", "token": "secret"}


def store_at(settings):
    return StoreServer([parse_address(LOOPBACK)], load_settings(settings | {"memory": "64MiB"}))


def round_trip(store, rows, target, prefix):
    keys = [f"{prefix}{row}" for row in range(len(rows))]
    assert store.put(keys, rows) == [True] * len(rows)
    links = [store.link]
    assert store.get([*keys[:-1], "absent"], into=target) == [True] * (len(rows) - 1) + [False]
    assert np.array_equal(target[:-1], rows[:-1])
    return [*links, store.link]


@pytest.mark.parametrize("is_registered", [False, True])
def test_it_is_chosen_for_a_store_when_both_sides_have_rdma(rdma_host, is_registered):
    rows, target = random_bytes(SHAPE), np.zeros(SHAPE, np.uint8)
    with (
        store_at(rdma_host) as server,
        kvferry.connect(server.addresses[0], token="secret") as store,
        kvferry.Agent(**rdma_host) as agent,
    ):
        for memory in (rows, target) if is_registered else ():
            agent.register(memory, lasting=True)
        assert round_trip(store, rows, target, "a") == ["nixl", "nixl"]
        assert store.get(["a3"]) == [rows[3].tobytes()]
        assert store.put(["empty"], [b""]) == store.contains(["empty"]) == [True]


@pytest.mark.parametrize("changes", [{"links": "tcp"}, {"token": None}])
def test_otherwise_tcp_serves(rdma_host, changes):
    with (
        store_at(rdma_host | changes) as server,
        kvferry.connect(server.addresses[0], token="secret") as store,
    ):
        store.put(["key"], [b"value"])
        assert store.link == "tcp"
        assert "the peer has no RDMA" in store.link_reason


@pytest.mark.parametrize("operation", ["put", "get"])
@pytest.mark.parametrize(("owner", "method"), [(ReadingPort, "_post"), (Port, "_register")])
def test_when_rdma_fails_tcp_takes_over_in_the_same_call(
    rdma_host, monkeypatch, operation, owner, method
):
    def fail(*_):
        raise NixlError("no route")

    rows, target = random_bytes(SHAPE), np.zeros(SHAPE, np.uint8)
    keys = list(map(str, range(len(rows))))
    with (
        store_at(rdma_host) as server,
        kvferry.connect(server.addresses[0], token="secret") as store,
        kvferry.Agent(links="tcp") as agent,
    ):
        if operation == "get":
            store.put(keys, rows)
        agent.register(rows, lasting=True), agent.register(target, lasting=True)
        monkeypatch.setattr(owner, method, fail)
        store.put(keys, rows) if operation == "put" else store.get(keys, into=target)
        assert (store.link, store.fell_back) == ("tcp", True)
        assert "no route" in store.link_reason
        store.get(keys, into=target)
        assert "failed a moment ago" in store.link_reason
    assert np.array_equal(target, rows)


@pytest.fixture
def in_flight(monkeypatch):
    """On one host UCX copies at once. Emulated over TCP, a read takes a while, as with RDMA."""
    config = (("NET_DEVICES", "lo"), ("TLS", "tcp"))
    monkeypatch.setattr(link, "_get_ucx_config", lambda _: config)


@pytest.fixture
def reading(monkeypatch):
    """A remote owner, and a pull from it that is held just before its first read."""
    target = np.zeros(SHAPE, np.uint8)
    with spawn(RemoteAgent, NIXL, SHAPE) as owner, kvferry.Agent(timeout_s=2, **NIXL) as reader:
        region = reader.register(target, lasting=True)

        def pull(owner=owner):
            return reader.pull(owner.offer([*range(12)]), region, range(12))

        owner.keep_registered()
        pull().wait()
        target[:] = 0
        gate = Gate().before(monkeypatch, ReadingPort, "_post")
        transfer = pull()
        gate.await_arrival()
        yield owner, gate, transfer, target, pull


def test_a_frozen_owner_writes_nothing_once_the_transfer_has_ended(in_flight, reading):
    owner, gate, transfer, target, pull = reading
    frozen = freeze(owner.process)
    gate.open()
    with pytest.raises(PeerTimeoutError, match="RDMA"):
        transfer.wait(20)
    frozen.resume()
    time.sleep(0.5)
    assert not target.any()
    with spawn(RemoteAgent, NIXL, SHAPE) as another:
        pull(another).wait()
    assert np.array_equal(target, random_bytes(SHAPE))


def test_a_cancelled_read_is_done_only_when_it_has_landed(in_flight, reading):
    owner, gate, transfer, target, _ = reading
    frozen = freeze(owner.process)
    gate.open()
    time.sleep(0.2)
    transfer.cancel()
    time.sleep(0.2)
    assert not transfer.done()
    frozen.resume()
    transfer.settle()
    target[:] = 0
    time.sleep(0.3)
    assert not target.any()


def test_an_owner_that_dies(reading):
    owner, gate, transfer, target, _ = reading
    owner.kill()
    gate.open()
    with pytest.raises(PeerError):
        transfer.wait(20)
    assert not target.any()


def test_an_owner_that_frees_its_memory_survives_a_late_read(reading):
    owner, gate, transfer, _, _ = reading
    owner.free_pages(True)
    gate.open()
    with pytest.raises(LeaseEndedError, match="revoked"):
        transfer.wait(20)
    assert owner.addresses()


def test_an_owner_outlives_readers_that_are_killed_mid_read():
    with spawn(RemoteAgent, NIXL, SHAPE) as owner:
        for _ in range(3):
            with spawn(RemoteAgent, NIXL, SHAPE) as reader:
                reader.start_pulls([owner.offer([*range(12)]) for _ in range(100)])
        assert owner.addresses()


def test_where_ucx_could_only_emulate_rdma_it_is_not_used():
    with (
        spawn(RemoteAgent, NIXL, SHAPE, env={"UCX_TLS": "tcp"}) as owner,
        kvferry.Agent(**NIXL) as reader,
        pytest.raises(LinkError, match="allow tcp"),
    ):
        reader.pull(owner.offer([0]), reader.register(np.zeros(SHAPE, np.uint8)), [0]).wait()


def test_a_region_for_each_request_starts_no_port_and_leaks_nothing():
    with agent_pair("nixl") as (owner, reader):

        def hand_off(seed):
            source, target = random_bytes((1, MIB), seed), np.zeros((1, MIB), np.uint8)
            with owner.register(source) as offered, reader.register(target) as wanted:
                reader.pull(owner.offer(offered, [0]).ticket, wanted, [0]).wait()
            assert np.array_equal(source, target)

        hand_off(0)
        time.sleep(1.1)  # until the connection for heartbeats would have opened
        gc.collect()
        baseline = resources()
        for seed in range(30):
            hand_off(seed)
        eventually(lambda: at_most(baseline))


def test_without_a_token_ucx_listens_on_loopback_alone():
    with spawn(RemoteAgent, NIXL, SHAPE) as owner:
        sockets = psutil.Process(owner.process.pid).net_connections()
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}


def test_a_process_that_used_it_exits_cleanly():
    """It can fail only on a host with rdma-core's drivers."""
    program = "import kvferry; kvferry.Agent(links='nixl').close()"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("", "^tcp"),
        ("all", "^tcp"),
        ("^cma", "^cma,tcp"),
        ("rc,tcp,cuda_copy", "rc,cuda_copy"),
        ("rc,\\tcp,tcp:aux", "rc"),
        ("rc_x,sm", "rc_x,sm"),
    ],
)
def test_ucx_tls_loses_only_tcp(monkeypatch, variable, expected):
    monkeypatch.setenv("UCX_TLS", variable)
    assert dict(ucx.build_config_without_tcp(has_rdma=True))["TLS"] == expected


def test_ucx_tls_with_only_tcp_disables_link(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    assert "UCX_TLS=tcp" in link.obstacle(load_settings(NIXL | {"token": "secret"}))


def test_ucx_variables_are_restored(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "all")
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    with ucx.enforce_config((("TLS", "^tcp"), ("NET_DEVICES", "lo"))) as engine_config:
        assert engine_config == "NET_DEVICES=lo"
        assert subprocess.check_output(["printenv", "UCX_TLS"]) == b"^tcp\n"
    assert subprocess.check_output(["printenv", "UCX_TLS"]) == b"all\n"


def test_failed_nixl_start_is_retried(monkeypatch):
    def fail(_):
        raise OSError("Too many open files")

    settings = load_settings(NIXL)
    monkeypatch.setattr(link, "_readers", {})
    monkeypatch.setattr(link, "_start_failures", {})
    monkeypatch.setattr(link, "_START_RETRY_S", 0)
    with monkeypatch.context() as patch:
        patch.setattr(Port, "_start", fail)
        assert "Too many open files" in link.obstacle(settings)
    assert link.obstacle(settings) is None
