"""What a stop signal does to the gets and puts that are under way."""

import signal
from pathlib import Path

import pytest

import kvferry
from kvferry import errors
from kvferry.bench.serving import serve
from kvferry.settings import MIB
from tests.support.agents import LOOPBACK, random_bytes
from tests.support.remote import RemoteClient, spawn
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def is_refused(store):
    try:
        store.get(["read"])
    except errors.PeerError as error:
        return "is stopping" in str(error)
    return False


@pytest.fixture
def set_inherited_sighup():
    """Sets the SIGHUP disposition that child processes inherit."""
    previous = signal.getsignal(signal.SIGHUP)
    yield lambda disposition: signal.signal(signal.SIGHUP, disposition)
    signal.signal(signal.SIGHUP, previous)


def test_sighup_stays_ignored_under_nohup(address, set_inherited_sighup):
    set_inherited_sighup(signal.SIG_IGN)
    with serve("--listen", address, "--memory", "8MiB") as server:
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        ignored_mask = int(status.partition("SigIgn:")[2].split()[0], 16)
        assert ignored_mask >> (signal.SIGHUP - 1) & 1


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGHUP])
def test_calls_under_way_finish_and_reach_the_disk(
    address, tmp_path, monkeypatch, set_inherited_sighup, stop_signal
):
    set_inherited_sighup(signal.SIG_DFL)
    monkeypatch.setenv("KVFERRY_TIMEOUT_S", "60")
    flags = "--listen", address, "--memory", "8MiB", "--disk", str(tmp_path), "--disk-size", "64MiB"
    with (
        serve(*flags, "--listen", LOOPBACK) as server,
        kvferry.connect(address) as store,
        spawn(RemoteClient, address) as reader,
        spawn(RemoteClient, server.addresses[1]) as writer,
    ):
        store.put(["read"], [b"\7" * MIB])
        reader.get_until_copy(["read"], MIB)
        writer.put_until_copy(["written"], MIB)
        server.process.send_signal(stop_signal)
        eventually(lambda: is_refused(store))
        server.process.send_signal(signal.SIGHUP)  # which does not count as a second signal
        assert (reader.resume(), reader.largest_byte()) == ([True], 7)
        assert writer.resume() == [True]
        assert server.process.wait(20) == 0
    with serve(*flags), kvferry.connect(address) as store:
        assert store.get(["written"]) == [random_bytes(MIB).tobytes()]


@pytest.mark.parametrize(("timeout_s", "signals"), [("1", 1), ("600", 2)])
def test_a_stuck_client_does_not_keep_it_running(address, monkeypatch, timeout_s, signals):
    monkeypatch.setenv("KVFERRY_TIMEOUT_S", timeout_s)
    with (
        serve("--listen", address, "--memory", "8MiB") as server,
        kvferry.connect(address) as store,
        spawn(RemoteClient, address) as writer,
    ):
        writer.put_until_copy(["written"], MIB)
        server.process.terminate()
        if signals == 2:
            eventually(lambda: is_refused(store))
            server.process.terminate()
        assert server.process.wait(20) == 0
        assert writer.resume() == "PeerError"
