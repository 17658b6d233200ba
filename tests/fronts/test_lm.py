import socket

import psutil
import pytest

from kvferry import errors
from kvferry.bench.serving import serve
from kvferry.settings import GIB, KIB, MIB, load_settings
from tests.support.fronts import ANY_PORT, GET, HEALTH, LIST, PUT, Lm, lm_put, lm_request, serving


def test_replies_carry_the_record_that_was_put(fronts):
    with Lm(fronts.lm) as client:
        assert client.ask(HEALTH) == (200, 0, 1, 2, 0, 0, 0, 0, 0)
        assert client.ask(GET, "k") == client.ask(LIST) == (400, 0, 1, 2, 0, 0, 0, 0, 0)
        client.send(lm_request(PUT, "k" * 150, 48, 6, 3, (1, 2, 3, 4)) + bytes(range(48)))
        assert client.ask(GET, "k" * 150) == (200, 48, 6, 3, 1, 2, 3, 4, 0)
        assert client.file.read(48) == bytes(range(48))
        assert client.get("k" * 149) is None


def test_puts_that_queue_up_keep_their_order(fronts):
    sizes = [10, 4 * KIB, 0, 64 * KIB, 300 * KIB, 77, 5]
    puts = [(str(n % 5), bytes([n]) * sizes[n % len(sizes)]) for n in range(200)]
    with Lm(fronts.lm) as client:
        client.send(b"".join(lm_put(*put) for put in puts))
        assert {key: client.get(key) for key in dict(puts)} == dict(puts)
        assert fronts.memory("entries") == 5


def test_whole_puts_before_a_truncated_one_are_stored(fronts):
    with Lm(fronts.lm) as client:
        client.send(lm_put("a", b"1") + lm_put("b", b"2") + lm_put("c", b"33")[:-1])
        client.socket.shutdown(socket.SHUT_WR)
        client.rest()
    with Lm(fronts.lm) as client:
        assert list(map(client.get, "abc")) == [b"1", b"2", None]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (lm_request(PUT, "k", GIB + 1), "over the limit"),
        (lm_request(PUT, "k", -1), "is -1"),
        (lm_request(PUT, "k", 1, fmt=9), "no format 9"),
        (lm_request(PUT, "k", 1, dtype=-1), "no dtype -1"),
        (lm_request(6, "k"), "no command 6"),
    ],
)
def test_a_bad_request_ends_its_connection_before_anything_is_allocated(request_, cause, caplog):
    with serving(timeout_s=600) as fronts, Lm(fronts.lm) as client:
        client.send(request_)
        assert client.rest() == b""
        assert fronts.server.memory.arena.populated_bytes == 0
    assert cause in caplog.text


def test_a_chunk_too_large_for_the_store_evicts_nothing_and_hides_the_old_value(fronts, caplog):
    with Lm(fronts.lm) as client:
        client.put("k", b"old")
        client.put("other", b"kept")
        client.put("k", bytes(16 * MIB))
        assert (client.get("k"), client.get("other")) == (None, b"kept")
    assert "Raise the store's --memory" in caplog.text


def test_only_the_listed_networks_are_served(caplog):
    with serving(lm_allow="127.0.0.2, 127.0.1.0/24") as fronts:
        for source in ("127.0.0.2", "127.0.1.9"):
            with Lm(fronts.lm, source) as client:
                assert client.get("k") is None
        with Lm(fronts.lm, "127.0.0.3") as stranger:
            assert stranger.rest() == b""
    assert "client at 127.0.0.3. To admit it, add it to --lm-allow" in caplog.text


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"lm": "0.0.0.0:0", "token": "t", "resp_password": "p"}, "--lm-allow 10.0.0.0/8"),
        ({"resp": "[::]:0", "token": "t", "lm_allow": "::/0"}, "KVFERRY_RESP_PASSWORD"),
        ({"lm": "9400"}, "Write HOST:PORT"),
        ({"lm_allow": "10.0.0.1/8"}, "host bits set"),
        ({"lm_allow": ["everyone"]}, "Write a network"),
    ],
)
def test_unsafe_and_malformed_settings_are_refused(settings, remedy):
    with pytest.raises(errors.SettingsError, match=remedy), serving(**settings):
        pass


def test_the_password_is_not_shown():
    assert "hunter2" not in repr(load_settings({"resp": ANY_PORT, "resp_password": "hunter2"}))


@pytest.mark.slow
def test_serve_opens_no_port_unless_asked():
    def ports(*flags):
        with serve("--memory", "1MiB", *flags) as store:
            return psutil.Process(store.process.pid).net_connections("tcp")

    assert ports() == []
    (listener,) = ports("--lm", "127.0.0.1:0", "--lm-allow", "127.0.0.2")
    assert listener.laddr.ip == "127.0.0.1"
