"""tests/transfer/test_links.py has what it shares with the other links."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import kvferry
from kvferry.bench.serving import serve
from kvferry.errors import AuthError, PeerError, PeerTimeoutError, SettingsError
from kvferry.settings import MIB, load_settings
from kvferry.store.server import StoreServer
from kvferry.transfer.address import parse_address
from kvferry.transfer.links import tcp
from kvferry.transfer.links.nixl import link as nixl
from tests.support.agents import LOOPBACK
from tests.support.relay import Relay
from tests.support.waiting import freeze

pytestmark = pytest.mark.slow

KEY, VALUE = "a telling key", b"a telling value " * 200_000
TOKEN, TLS = {"token": "secret"}, {"token": "secret", "tls": True}


@contextmanager
def relayed(settings):
    with (
        StoreServer([parse_address(LOOPBACK)], load_settings(settings | {"memory": "16MiB"})) as it,
        Relay(it.addresses[0]) as relay,
    ):
        yield relay


@pytest.mark.parametrize(
    ("server", "client", "is_hidden"),
    [
        (TOKEN, TOKEN, False),
        (TLS, TOKEN, True),
        (TOKEN, TLS, True),
        (TLS | {"old_token": "old"}, TLS | {"token": "old", "old_token": "secret"}, True),
        (TLS, TLS | {"token": "new", "old_token": "secret"}, True),
    ],
)
def test_if_either_side_asks_nothing_can_be_read_on_the_way(server, client, is_hidden):
    with relayed(server) as relay, kvferry.connect(relay.address, **client) as store:
        assert (store.put([KEY], [VALUE]), store.get([KEY])) == ([True], [VALUE])
    assert (b"a telling" not in relay.seen) == is_hidden


def test_a_changed_byte_is_an_error_and_never_a_value():
    with relayed(TLS) as relay, kvferry.connect(relay.address, **TLS) as store:
        store.put([KEY], [VALUE])
        relay.alter = lambda data: data[:-1] + bytes([data[-1] ^ (len(data) > 10_000)])
        with pytest.raises(PeerError):
            store.get([KEY])


@pytest.mark.parametrize(("old", "new"), [(b"tls\xc3", b"tls\xc2"), (b"\xa3cma", b"\xa3xyz")])
def test_the_plain_part_of_the_handshake_cannot_be_changed(old, new):
    with relayed(TOKEN | {"tls": old != b"tls\xc3"}) as relay:
        relay.alter = lambda data: data.replace(old, new)
        with pytest.raises(PeerError):
            kvferry.connect(relay.address, **TLS)


def test_it_needs_the_token_on_both_sides_and_rules_out_rdma():
    with pytest.raises(SettingsError, match="KVFERRY_TOKEN"):
        kvferry.Agent(tls=True)
    with relayed({}) as relay, pytest.raises(AuthError, match="cannot encrypt"):
        kvferry.connect(relay.address, **TLS)
    assert "not encrypted" in nixl.obstacle(load_settings(TLS | {"links": "nixl"}))


def test_a_store_that_freezes_in_a_transfer_costs_one_timeout(monkeypatch):
    monkeypatch.setenv("KVFERRY_TOKEN", "secret")
    monkeypatch.setenv("KVFERRY_TLS", "true")
    with serve("--listen", LOOPBACK, "--memory", "128MiB") as server:
        with kvferry.connect(server.addresses[0], tls=False) as store:
            store.put([KEY], rows := np.ones((1, 64 * MIB), np.uint8))
        receive = tcp.receive
        monkeypatch.setattr(tcp, "receive", lambda *args: (freeze(server.process), receive(*args)))
        with (
            kvferry.connect(server.addresses[0], timeout_s=0.3) as store,
            pytest.raises(PeerTimeoutError),
        ):
            store.get([KEY], into=rows)
        server.process.kill()


DYING_PEER = """
import signal, kvferry
from kvferry.bench.serving import serve
from kvferry.transfer.links import tcp

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
with serve("--listen", "tcp://127.0.0.1:0", "--memory", "64MiB") as (server, addresses):
    send = tcp.send
    tcp.send = lambda *args: (server.kill(), server.wait(), send(*args))
    kvferry.connect(addresses[0], tls=True).put(["k"], [bytes(32 << 20)])
"""


def test_a_peers_death_is_an_error_even_if_sigpipe_is_fatal(monkeypatch):
    monkeypatch.setenv("KVFERRY_TOKEN", "secret")
    ended = subprocess.run([sys.executable, "-c", DYING_PEER], capture_output=True, check=False)
    assert (ended.returncode, b"PeerError: Lost" in ended.stderr) == (1, True)
