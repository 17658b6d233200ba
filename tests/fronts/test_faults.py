"""A value that a client has replaced or deleted stays gone, and a bad client stays small."""

import errno
import resource
import time

import numpy as np
import pytest

from kvferry.errors import DiskError
from kvferry.fronts import limits
from kvferry.settings import KIB, MIB
from kvferry.store.disk.folder import Folder
from kvferry.store.disk.tier import DiskTier
from kvferry.store.messages import pack_keys
from tests.support.fronts import Lm, Resp, resp_request, serving


@pytest.fixture
def disk(folder):
    return {"disk": folder / "disk", "disk_size": "64MiB"}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["delete", "overwrite"])
def test_a_value_too_large_to_serve_for_now_is_erased_too(disk, ending):
    with serving(**disk) as fronts, Resp(fronts.resp) as client:
        client.put("k", b"first")
        client.put("k", bytes(2 * MIB))
    with serving(memory="1MiB", **disk) as fronts, Resp(fronts.resp) as client:
        client.ask(b"DEL", b"k") if ending == "delete" else client.put("k", b"new")
    with serving(**disk) as fronts, Resp(fronts.resp) as client:
        assert client.get("k") == (None if ending == "delete" else b"new")
        client.put("k", b"newest")
        assert client.get("k") == b"newest"


@pytest.mark.slow
def test_a_delete_that_the_disk_cannot_keep_is_an_error(disk, monkeypatch):
    def fail(*_):
        raise DiskError("It could return.\r\n+OK")

    with serving(**disk) as fronts, Resp(fronts.resp) as client, monkeypatch.context() as patch:
        client.put("k", b"old")
        patch.setattr(DiskTier, "await_erasure", fail)
        client.put("k", b"new")
        assert client.ask(b"DEL", b"k") == b"-ERR It could return.\\r\\n+OK\r\n"


@pytest.mark.slow
def test_running_out_of_descriptors_is_a_miss_and_damages_nothing(disk, monkeypatch):
    def fail(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    with serving(**disk) as fronts, Resp(fronts.resp) as client:
        client.put("k", b"value")
    with serving(**disk) as fronts, Resp(fronts.resp) as client:
        with monkeypatch.context() as patch:
            patch.setattr(Folder, "reading_data", fail)
            assert client.get("k") is None
        assert client.get("k") == b"value"


def test_the_fronts_leave_most_descriptors_to_others(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    assert limits.max_connections() == 256


def test_a_set_with_no_room_takes_the_old_value_with_it():
    with serving(memory="4MiB") as fronts, Resp(fronts.resp) as client:
        client.put("k", b"old")
        held = fronts.server.memory.reserve(pack_keys(0, ["full"]), np.array([4 * MIB - 64 * KIB]))
        assert client.ask(b"SET", b"k", bytes(512 * KIB)) == b"$-1\r\n"
        fronts.server.memory.unpin(held)
        assert client.get("k") is None
        assert fronts.server.status()["front_events"]["dropped"] == 1


def test_lookups_are_counted(fronts):
    with Lm(fronts.lm) as client:
        client.put("k", b"value")
        assert [client.exists(key) for key in "kxy"] == [True, False, False]
    events = fronts.server.status()["front_events"]
    assert (events["found"], events["absent"]) == (1, 2)


def test_a_stranger_can_neither_send_much_nor_log_its_password(caplog):
    with serving(resp_password="hunter2") as fronts:
        with Resp(fronts.resp) as client:
            client.send(b"AUTH hunter2\r\n")
            assert b"inline" in client.rest()
        with Resp(fronts.resp) as client:
            client.send(resp_request(b"SET", b"k", bytes(8 * KIB))[:100])
            assert client.rest().startswith(b"-NOAUTH")
    assert "hunter2" not in caplog.text


@pytest.mark.slow
def test_a_trickle_is_a_stall_even_if_each_piece_comes_in_time():
    with serving(timeout_s=0.5) as fronts, Resp(fronts.resp) as client:
        request = resp_request(b"SET", b"k", bytes(6 * MIB))  # so large that it is staged
        with pytest.raises(ConnectionError):  # noqa: PT012
            for start in range(0, 700 * KIB, 70 * KIB):
                client.send(request[start : start + 70 * KIB])
                time.sleep(0.2)
