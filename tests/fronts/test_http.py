import contextlib
import gc
import http.client
import socket

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import kvferry
from kvferry import errors
from kvferry.fronts import http as front
from kvferry.settings import load_settings
from kvferry.store.server import StoreServer
from kvferry.transfer.address import parse_host_port
from kvferry.transfer.listener import private_address
from tests.support.disk import SIZE, names, put
from tests.support.waiting import at_most, eventually, resources

ODD_NAME = 'a"} 1\nforged{x="\\'


@contextlib.contextmanager
def serving(**settings):
    settings = load_settings({"memory": "1MiB", "http": "127.0.0.1:0"} | settings)
    with (
        StoreServer([private_address()], settings) as server,
        contextlib.closing(front.Front(server)) as opened,
    ):
        yield server, opened.address


def ask(address, path, method="GET"):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=10)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def metrics(address):
    families = text_string_to_metric_families(ask(address, "/metrics")[1])
    return {
        (sample.name, *(sample.labels[name] for name in sorted(sample.labels))): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_count_the_keys_of_gets():
    with (
        serving(quotas={ODD_NAME: "8KiB"}) as (server, address),
        kvferry.connect(server.addresses[0]) as store,
    ):
        put(store, names(2))
        store.contains(names(9))
        store.get(names(5))
        calls = "kvferry_store_call_seconds_count", "shm", "get", "memory"
        eventually(lambda: metrics(address).get(calls) == 1)
        found = metrics(address)
    assert (found["kvferry_store_hits_total",], found["kvferry_store_misses_total",]) == (2, 3)
    assert found["kvferry_store_call_bytes_total", "shm", "get", "memory"] == 2 * SIZE
    assert found["kvferry_store_quota_budget_bytes", ODD_NAME] == 8192
    assert found["kvferry_prompt_tokens_total", "computed", "evicted"] == 0


def test_series_do_not_grow_with_namespaces_or_keys():
    with serving() as (server, address):
        series = []
        for number in range(5):
            with kvferry.connect(server.addresses[0], namespace=str(number)) as store:
                put(store, names(3, str(number)))
            series.append(set(metrics(address)))
    assert series[0] == series[-1]


def test_probes_follow_the_store(monkeypatch):
    with serving(timeout_s=0.2) as (server, address):

        def probes():
            return [ask(address, path)[0] for path in ("/healthz", "/readyz")]

        assert probes() == [200, 200]
        with server.memory._lock:
            assert probes() == [200, 503]
        assert probes() == [200, 200]
        monkeypatch.setattr("kvferry.store.server.MAX_CONNECTIONS", 0)
        assert probes() == [200, 503]
        server._server.close()
        assert probes() == [503, 503]


def test_bad_and_idle_clients_cost_little_and_log_nothing(caplog, capfd):
    # No idle connection times out here, so only the limit on their number can close one.
    with serving(timeout_s=60) as (_, address), contextlib.ExitStack() as stack:
        target, count = parse_host_port(address, "http"), psutil.Process().num_fds
        assert ask(address, "/metrics", "POST")[0] == 501
        assert ask(address, "/elsewhere")[0] == 404
        assert ask(address, "/readyz?verbose", "HEAD") == (200, "")
        endless = b"GET /nothing HTTP/1.1\r\n" + b"a: %s\r\n" % (b"b" * 1000) * 80
        # Bytes past the limit stay unread, and would make the server's close reset the connection.
        endless = endless[: front.MAX_REQUEST_BYTES]
        for junk, status in (b"\0\xff junk\r\n\r\n", b"400"), (endless, b"404"):
            with socket.create_connection(target, 15) as sock:
                sock.sendall(junk)
                assert status in sock.recv(1000)
        before, idle = count(), 3 * front.MAX_CONNECTIONS
        for _ in range(idle):
            stack.enter_context(socket.create_connection(target))
        assert ask(address, "/healthz")[0] == 200
        eventually(lambda: count() - before - idle <= front.MAX_CONNECTIONS + 2)
    assert not caplog.records
    assert not capfd.readouterr().err


def test_a_bad_or_taken_address_is_named_and_closing_frees_everything():
    with serving():
        pass
    gc.collect()
    baseline = resources()
    with pytest.raises(errors.SettingsError, match="HOST:PORT"), serving(http="9400"):
        pass
    with (
        serving() as first,
        pytest.raises(errors.AddressInUseError),
        serving(http=first[1]),
    ):
        pass
    del first
    gc.collect()
    eventually(lambda: at_most(baseline))
