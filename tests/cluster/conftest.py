import contextlib
import uuid

import pytest

from benchmarks.etcd import Etcd
from tests.support.cluster import NameServer

IPS = "127.0.0.2", "127.0.0.3", "127.0.0.4"


@pytest.fixture(scope="package")
def shared_etcd(tmp_path_factory):
    with contextlib.closing(Etcd(tmp_path_factory.mktemp("etcd")).start()) as running:
        yield running


@pytest.fixture
def cluster(shared_etcd):
    """The address of a cluster in etcd that has no nodes yet."""
    return shared_etcd.address(uuid.uuid4().hex)


@pytest.fixture
def names():
    """A DNS server that lists three addresses. `listens` has what their nodes listen on."""
    with NameServer(IPS) as server:
        server.listens = [f"tcp://{ip}:{server.node_port}" for ip in IPS]
        yield server


@pytest.fixture
def stack():
    with contextlib.ExitStack() as undo:
        yield undo


@pytest.fixture(autouse=True)
def _brisk(monkeypatch, caplog):
    monkeypatch.setattr("kvferry.cluster.roster.POLL_S", 0.1)
    monkeypatch.setattr("kvferry.cluster.roster.PROBE_S", 0.05)
    yield
    assert "unexpectedly" not in "".join(each.message for each in caplog.get_records("call"))
