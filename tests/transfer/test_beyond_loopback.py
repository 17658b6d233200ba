"""The defaults on addresses other than loopback. Each scenario runs in a new network namespace."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from pyroute2 import IPRoute

import kvferry
from kvferry.errors import AuthError, SettingsError
from kvferry.settings import load_settings
from kvferry.store.server import StoreServer
from kvferry.transfer.address import parse_address
from kvferry.transfer.links.nixl import link as nixl
from kvferry.transfer.links.nixl import ucx
from tests.support.agents import random_bytes
from tests.support.relay import Relay
from tests.support.remote import RemoteAgent, spawn

pytestmark = pytest.mark.slow

MODULE = "tests.transfer.test_beyond_loopback"
HOST_IP = "10.77.0.1"
KEY, VALUE = "plaintext key", b"plaintext value " * 4096
TOKEN = {"token": "secret"}
TLS_FIELD_ON, TLS_FIELD_OFF = b"\xa3tls\xc3", b"\xa3tls\xc2"


def configure_namespace():
    with IPRoute() as routes:
        assert [link.get("ifname") for link in routes.get_links() if link["flags"] & 1] == []
        routes.link("add", ifname="eth0", kind="veth", peer="eth1")
        (index,) = routes.link_lookup(ifname="eth0")
        routes.addr("add", index=index, address=HOST_IP, prefixlen=24)
        for name in ("lo", "eth0", "eth1"):
            routes.link("set", index=routes.link_lookup(ifname=name)[0], state="up")


@contextmanager
def start_store(ip=HOST_IP, **settings):
    settings = load_settings(TOKEN | {"memory": "4MiB"} | settings)
    with StoreServer([parse_address(f"tcp://{ip}:0")], settings) as server:
        yield server.addresses[0]


def start_proxy(address, listen_ip):
    listener = socket.create_server((listen_ip, 0))
    with mock.patch.object(socket, "create_server", return_value=listener):
        proxy = Relay(address)
    proxy.address = f"tcp://{listen_ip}:{listener.getsockname()[1]}"
    return proxy


def is_encrypted(server_ip, server_tls, client_ip, client_tls):
    """Each side sees its peer at the given IP, since a proxy lies between them."""
    with (
        start_store(server_ip, tls=server_tls) as address,
        start_proxy(address, client_ip) as proxy,
        kvferry.connect(proxy.address, tls=client_tls, **TOKEN) as store,
    ):
        assert store.put([KEY], [VALUE]) == [True]
        assert store.get([KEY]) == [VALUE]
    return b"plaintext" not in proxy.seen


def check_tls_negotiation():
    for server_tls in (None, False, True):
        for client_tls in (None, False, True):
            expected = (server_tls, client_tls) != (False, False)
            actual = is_encrypted(HOST_IP, server_tls, HOST_IP, client_tls)
            assert actual == expected, (server_tls, client_tls)
    assert is_encrypted("127.0.0.1", None, HOST_IP, None)
    assert is_encrypted(HOST_IP, None, "127.0.0.1", None)
    assert not is_encrypted("127.0.0.1", None, "127.0.0.1", None)
    with start_store() as address, kvferry.connect(address, tls=False, **TOKEN) as store:
        store.put([KEY], [VALUE])
        assert "tls=false is not set on the peer" in store.link_reason


def check_altered_handshake_is_refused():
    alterations = [(TLS_FIELD_ON, TLS_FIELD_OFF), (b"needs_token\xc3", b"needs_token\xc2")]
    for server_tls, client_tls in (None, None), (None, False), (False, None):
        for old, new in alterations:
            with start_store(tls=server_tls) as address, start_proxy(address, HOST_IP) as proxy:
                proxy.alter = lambda data, old=old, new=new: data.replace(old, new)
                with pytest.raises(AuthError):
                    kvferry.connect(proxy.address, tls=client_tls, **TOKEN)


def check_missing_openssl_is_an_error():
    with (
        start_store(tls=False) as address,
        mock.patch("kvferry.transfer.handshake.load_tls", side_effect=SettingsError("No OpenSSL.")),
    ):
        with pytest.raises(SettingsError, match=r"No OpenSSL.*tls=false"):
            kvferry.connect(address, **TOKEN)
        with pytest.raises(SettingsError, match=r"No OpenSSL.*tls=false"), start_store():
            pass
        kvferry.connect(address, tls=False, **TOKEN).close()


def check_rdma_is_allowed_unless_tls_is_true():
    with (
        mock.patch.object(nixl, "rdma_devices", return_value=["mlx5_0"]),
        mock.patch.object(nixl, "_get_ucx_config", return_value=ucx.LOOPBACK_CONFIG),
    ):
        cases = [(None, None, "nixl"), (True, None, "tcp"), (None, True, "tcp")]
        for server_tls, client_tls, expected_link in cases:
            with (
                start_store(tls=server_tls) as address,
                start_proxy(address, HOST_IP) as proxy,
                kvferry.connect(proxy.address, tls=client_tls, **TOKEN) as store,
            ):
                store.put([KEY], [VALUE])
                assert (store.get([KEY]), store.link) == ([VALUE], expected_link)
            assert b"plaintext" not in proxy.seen


def check_ucx_variables_open_no_listener():
    os.environ.update(UCX_TLS="all", UCX_NET_DEVICES="all")
    shape = (2, 1 << 16)
    for token, expected_ips in ("secret", set()), (None, {"127.0.0.1"}):
        settings = {"links": "nixl", "token": token}
        with spawn(RemoteAgent, settings, shape) as owner, kvferry.Agent(**settings) as reader:
            target = np.zeros(shape, np.uint8)
            reader.pull(owner.offer([0, 1]), reader.register(target), [0, 1]).wait()
            assert np.array_equal(target, random_bytes(shape))
            sockets = psutil.Process(owner.process.pid).net_connections()
            assert {sock.laddr.ip for sock in sockets} == expected_ips


SCENARIOS = {
    "tls": [
        check_tls_negotiation,
        check_altered_handshake_is_refused,
        check_missing_openssl_is_an_error,
    ],
    "nixl": [check_rdma_is_allowed_unless_tls_is_true],
    "ucx": [check_ucx_variables_open_no_listener],
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_defaults_beyond_loopback(scenario):
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", MODULE, scenario]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])


if __name__ == "__main__":
    configure_namespace()
    for check in SCENARIOS[sys.argv[1]]:
        check()
