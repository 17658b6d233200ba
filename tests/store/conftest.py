import pytest

import kvferry
from kvferry.settings import load_settings
from kvferry.store.server import StoreServer
from kvferry.transfer.address import parse_address
from tests.support.agents import LOOPBACK


@pytest.fixture
def server(address):
    addresses = [parse_address(address), parse_address(LOOPBACK)]
    with StoreServer(addresses, load_settings({"memory": "16MiB"})) as running:
        yield running


@pytest.fixture(params=["shm", "tcp", "tcp-unix"])
def store(request, server):
    settings = {"links": "tcp"} if request.param == "tcp-unix" else {}
    with kvferry.connect(server.addresses[request.param == "tcp"], **settings) as client:
        client.expected_link = request.param.partition("-")[0]
        yield client


@pytest.fixture
def disk(folder):
    return folder / "disk"
