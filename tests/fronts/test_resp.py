import os
import subprocess

import pytest
import redis

from kvferry.fronts.resp import front
from kvferry.settings import GIB, KIB, MIB
from tests.support.fronts import Resp, resp_request, serving
from tests.support.waiting import eventually

PASSWORD = "sésame ouvre-toi"


@pytest.fixture
def guarded():
    with serving(resp_password=PASSWORD) as running:
        yield running


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize("username", [None, "default"])
def test_redis_py(guarded, protocol, username):
    options = {"protocol": protocol, "username": username, "client_name": "engine"}
    with guarded.redis(password=PASSWORD, **options) as client:
        key, value = b"\r\n\0" * 100, os.urandom(100 * KIB)
        assert client.ping()
        assert client.echo("é") == "é".encode()
        assert client.get(key) is None
        assert client.set(key, value) is True
        assert client.set("", "") is True
        assert (client.get(key), client.get("")) == (value, b"")
        assert client.exists(key, "absent", key) == 2
        assert client.delete(key, "absent", key) == 1
        pipeline = client.pipeline(transaction=False)
        for number in range(100):
            pipeline.set(number % 7, number).get(number % 7)
        assert pipeline.execute()[1::2] == [b"%d" % number for number in range(100)]


@pytest.mark.slow
def test_redis_cli(guarded):
    def run(*words, text=None, password=PASSWORD):
        host, port = guarded.resp.split(":")
        command = ["redis-cli", "-h", host, "-p", port, *words]
        environment = os.environ | ({"REDISCLI_AUTH": password} if password else {})
        done = subprocess.run(command, input=text, capture_output=True, env=environment, timeout=20)
        return (done.stdout + done.stderr).decode().strip()

    assert run("get", "k", password=None).startswith("NOAUTH")
    assert "WRONGPASS" in run("get", "k", password="wrong")
    assert run("-x", "set", "k", text=b"two\nlines") == "OK"
    assert run("get", "k") == run("-3", "get", "k") == "two\nlines"
    script = f'auth "{PASSWORD}"\nping\nexists k\ndel k\nexists k\n'.encode()
    assert run(text=script, password=None).split() == ["OK", "PONG", "1", "1", "0"]
    assert "errors: 0, replies: 50" in run("--pipe", text=resp_request(b"SET", b"k", b"v") * 50)


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize(
    "login", [{}, {"password": "wrong"}, {"username": "other", "password": PASSWORD}]
)
def test_nothing_is_done_without_the_password(guarded, protocol, login):
    with guarded.redis(password=PASSWORD) as owner:
        owner.set("k", "secret")
        with guarded.redis(protocol=protocol, **login) as client:
            for words in (("GET", "k"), ("SET", "k", bytes(MIB)), ("DEL", "k"), ("EXISTS", "k")):
                with pytest.raises(redis.AuthenticationError):
                    client.execute_command(*words)
        assert owner.get("k") == b"secret"


def test_a_failed_login_admits_to_nothing(guarded):
    with Resp(guarded.resp) as client:
        assert client.ask(b"AUTH", b"").startswith(b"-WRONGPASS")
        assert client.ask(b"HELLO", b"2", b"AUTH", b"default", b"x").startswith(b"-WRONGPASS")
        assert client.ask(b"HELLO", b"2", b"SETNAME", b"x").startswith(b"-NOAUTH")
        assert client.ask(b"SET", b"k", b"v").startswith(b"-NOAUTH")
    assert guarded.memory("entries") == 0


@pytest.mark.slow
def test_strangers_are_few_and_brief(monkeypatch):
    monkeypatch.setattr(front, "MAX_STRANGERS", 1)
    with serving(resp_password="p", timeout_s=0.5) as fronts, Resp(fronts.resp) as member:
        assert member.ask(b"AUTH", b"p") == b"+OK\r\n"
        assert member.get("k") is None
        with Resp(fronts.resp) as first:
            assert first.ask(b"PING").startswith(b"-NOAUTH")
            with Resp(fronts.resp) as second:
                assert b"max number of clients" in second.rest()
            assert first.rest() == b""
        assert member.get("k") is None


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ([b"FLUSHALL"], b"-ERR unknown command 'FLUSHALL'. Use GET, SET"),
        ([b"\r\n+OK\r\n", bytes(MIB)], b"-ERR unknown command '\\r\\n+OK\\r\\n'"),
        ([b"get"], b"-ERR wrong number of arguments for 'get'"),
        ([b"SET", b"k", bytes(MIB), b"EX", b"5"], b"-ERR SET takes no options"),
        ([b"SELECT", b"1"], b"-ERR There is only database 0"),
        ([b"HELLO", b"4"], b"-NOPROTO"),
        ([b"HELLO", b"3", b"AUTH", b"default"], b"-ERR HELLO takes"),
        ([b"AUTH", b"p"], b"-ERR This store has no password"),
    ],
)
def test_a_refused_command_does_nothing_and_the_connection_goes_on(fronts, words, error):
    with Resp(fronts.resp) as client:
        assert client.ask(*words).startswith(error)
        assert client.get("k") is None


@pytest.mark.parametrize(
    "data",
    [
        b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$%d\r\n" % (GIB + 1),
        b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$-1\r\n",
        b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$1\r\nlonger\r\n",
        b"*2\r\n$3\r\nGET\r\n$65537\r\n",
        b"*16385\r\n",
        b"*1\r\n*1\r\n",
        b"*" + b"1" * 100,
        b"POST / HTTP/1.1\r\n\r\n" + resp_request(b"SET", b"k", b"v"),
    ],
)
def test_a_malformed_request_ends_its_connection_at_once(data):
    with serving(timeout_s=600) as fronts, Resp(fronts.resp) as client:
        client.send(data)
        assert client.rest().startswith(b"-ERR Protocol error")
        assert fronts.memory("used_bytes") == 0


def test_a_value_too_large_for_the_store_is_refused_before_it_is_sent(fronts):
    with Resp(fronts.resp) as client:
        client.send(b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$%d\r\n" % GIB)
        assert client.file.readline().startswith(b"-OOM A value of 1,073,741,824 bytes")
    with fronts.redis() as client:
        client.set("k", "old")
        with pytest.raises(redis.OutOfMemoryError, match="Raise the store's --memory"):
            client.set("k", bytes(16 * MIB))
    with Resp(fronts.resp) as client:
        assert client.get("k") == b"old"
    eventually(lambda: fronts.memory("used_bytes") == 64)


def test_a_bare_ping_and_quit(fronts):
    with Resp(fronts.resp) as client:
        client.send(b"PING\r\n" + resp_request(b"QUIT"))
        assert client.rest() == b"+PONG\r\n+OK\r\n"


def test_a_chunks_record_never_outlasts_its_payload():
    with serving(memory="1MiB") as fronts, Resp(fronts.resp) as client:
        for number in range(40):
            client.put(f"{number}kv_bytes", bytes(100 * KIB))
            client.put(f"{number}metadata", bytes(28))
        found = [number for number in range(40) if client.exists(f"{number}metadata")]
        assert 0 < len(found) <= 10
        assert all(client.get(f"{number}kv_bytes") for number in found)
