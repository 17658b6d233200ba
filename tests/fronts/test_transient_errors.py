"""One failed system call or thread start costs a front at most one connection."""

import contextlib
import errno
import http.client
import socket
import threading

import pytest

from kvferry.fronts import acceptor
from kvferry.fronts.opening import open_fronts
from kvferry.settings import load_settings
from kvferry.store.server import StoreServer
from kvferry.transfer.address import parse_host_port
from kvferry.transfer.listener import private_address
from tests.support.fronts import ANY_PORT, Lm, Resp

THREAD_ERROR = RuntimeError("can't start new thread")


def get_http_status(address):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=20)) as connection:
        connection.request("GET", "/readyz")
        return connection.getresponse().status


def is_serving(front_name, address):
    if front_name == "http":
        return get_http_status(address) == 200
    with {"lm": Lm, "resp": Resp}[front_name](address) as client:
        client.put("key", b"value")
        return client.get("key") == b"value"


def start_store(front_name):
    settings = load_settings({"memory": "1MiB", front_name: ANY_PORT})
    return StoreServer([private_address()], settings)


def fail_once(monkeypatch, owner, method_name, error, when=lambda *_: True):
    """Return an event that is set when the method raises `error`."""
    original = getattr(owner, method_name)
    has_failed = threading.Event()

    def replacement(*args):
        if not has_failed.is_set() and when(*args):
            has_failed.set()
            raise error
        return original(*args)

    monkeypatch.setattr(owner, method_name, replacement)
    return has_failed


@pytest.mark.parametrize("front_name", ["http", "lm", "resp"])
@pytest.mark.parametrize(
    ("owner", "method_name", "error"),
    [
        (socket.socket, "accept", OSError(errno.EMFILE, "Too many open files")),
        (socket.socket, "accept", MemoryError()),
        (threading.Thread, "start", THREAD_ERROR),
    ],
)
def test_front_serves_and_closes_after_accept_error(
    monkeypatch, front_name, owner, method_name, error
):
    monkeypatch.setattr(acceptor, "_ACCEPT_RETRY_S", 0)
    with start_store(front_name) as store, open_fronts(store) as addresses:
        address = addresses[front_name]

        def is_accept_thread(*_):
            return threading.current_thread().name == f"kvferry-{front_name}"

        has_failed = fail_once(monkeypatch, owner, method_name, error, is_accept_thread)
        with socket.create_connection(parse_host_port(address, front_name)):
            assert has_failed.wait(20)
        assert is_serving(front_name, address)


def test_http_answers_503_when_status_thread_cannot_start(monkeypatch):
    def is_status_thread(thread):
        return thread.name.startswith("kvferry-http-ask")

    with start_store("http") as store, open_fronts(store) as addresses:
        fail_once(monkeypatch, threading.Thread, "start", THREAD_ERROR, is_status_thread)
        assert [get_http_status(addresses["http"]) for _ in range(2)] == [503, 200]


@pytest.mark.parametrize("front_name", ["http", "lm"])
def test_failed_start_frees_port(monkeypatch, front_name):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = f"127.0.0.1:{placeholder.getsockname()[1]}"
    settings = load_settings({"memory": "1MiB", front_name: address})
    with StoreServer([private_address()], settings) as store:
        fail_once(monkeypatch, threading.Thread, "start", THREAD_ERROR)
        # The traceback keeps the failed front alive, so only an explicit close frees its port.
        with pytest.raises(RuntimeError, match="can't start") as failure, open_fronts(store):
            pass
        with open_fronts(store):
            assert is_serving(front_name, address), failure
