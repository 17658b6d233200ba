"""A bucket that is misnamed, damaged, cut off, frozen, slow or refusing."""

import contextlib
import http.server
import json
import random
import sys
import threading
import time
import traceback

import pytest

import kvferry
from benchmarks.processes import HOST, free_port
from benchmarks.s3 import READER, SECRET, WRITER
from kvferry import errors
from kvferry.bench.serving import serve
from kvferry.settings import KIB, MIB
from kvferry.store.bucket import catalog, uploader
from kvferry.store.bucket.layout import REMOVALS, ROOT
from tests.support.disk import names, put, tier, value, values
from tests.support.fronts import Resp, serving
from tests.support.waiting import eventually, freeze

pytestmark = pytest.mark.slow


def is_reachable(store):
    return not tier(store, "bucket")["unreachable"]


@pytest.mark.parametrize(
    ("variables", "address", "message"),
    [
        ({}, "s3://absent/x", "NoSuchBucket. Create the bucket"),
        ({}, f"s3://{WRITER}:{SECRET}@cache/x", "s3://BUCKET/PREFIX"),
        ({}, "gs://cache", "s3://BUCKET/PREFIX"),
        ({}, "s3://cache/../x", "s3://BUCKET/PREFIX"),
        ({"AWS_SECRET_ACCESS_KEY": f"{SECRET}!"}, None, "403 SignatureDoesNotMatch. Check AWS_ACC"),
        ({"AWS_ACCESS_KEY_ID": READER}, None, "403 AccessDenied.*write and delete"),
        ({"AWS_ACCESS_KEY_ID": f"{WRITER}\nx"}, None, "AWS_ACCESS_KEY_ID holds a space"),
        ({"AWS_ENDPOINT_URL_S3": f"{HOST}:9"}, None, "like https://HOST"),
        ({"AWS_ENDPOINT_URL_S3": f"http://{HOST}:99999"}, None, "like https://HOST"),
        ({"AWS_ENDPOINT_URL_S3": f"http://{HOST}:{free_port()}"}, None, "reached.*AWS_ENDPOINT"),
    ],
)
def test_a_bad_start_names_the_remedy_and_no_secret(
    bucket, folder, monkeypatch, variables, address, message
):
    settings = {"object_store": address or bucket.address, "timeout_s": 1}
    with monkeypatch.context() as patch:
        for variable, text in variables.items():
            patch.setenv(variable, text)
        with pytest.raises(errors.SettingsError, match=message) as got:
            bucket.store(folder / "disk", **settings).__enter__()
    said = "".join(traceback.format_exception(got.value))
    assert SECRET not in said
    assert WRITER not in said
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET}\n")
    with bucket.store(folder / "disk") as store:  # the folder was let go
        assert SECRET not in json.dumps(store.status())


def test_without_obstore_the_error_names_the_extra(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(errors.SettingsError, match="extra `cluster`"):
        bucket.fresh_get([])


def test_a_web_server_is_not_taken_for_a_bucket(bucket):
    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404, explain=self.headers["Authorization"])

    with http.server.HTTPServer((HOST, 0), Page) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        bucket.reach_by(server.server_port)
        with pytest.raises(errors.SettingsError, match=r"404\. Check AWS_ENDPOINT_URL") as got:
            bucket.fresh_get([])
    assert WRITER not in str(got.value)


def flip(data, chance):
    data = bytearray(data)
    data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    return bytes(data)


DAMAGES = {
    "flip": flip,
    "flip a record": lambda data, chance: flip(data[:100], chance) + data[100:],
    "truncate": lambda data, chance: data[: chance.randrange(len(data) // 2)],
    "empty": lambda *_: b"",
    "garble": lambda data, chance: chance.randbytes(len(data)),
    "remove": lambda *_: None,
}


def spoil(bucket, path, damage):
    data = DAMAGES[damage](bucket.read(path), random.Random(damage))
    bucket.objects.delete(path) if data is None else bucket.objects.put(path, data)


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_pack_is_a_miss_and_can_be_put_again(bucket, damage):
    keys = names(20)
    with bucket.store() as store:
        for part in keys[:10], keys[10:]:
            put(store, part)
            store.flush()
    with bucket.store() as before:
        spoil(bucket, min(bucket.sizes()), damage)
        with bucket.store() as after:
            for store in before, after:
                found = store.get(keys)
                assert all(got in (None, value(key)) for key, got in zip(keys, found, strict=True))
                assert all(found[10:])
                assert store.contains(keys) == list(map(bool, found))
                assert is_reachable(store)
            assert None in found
            put(after, keys)
    assert bucket.fresh_get(keys) == values(keys)


@pytest.mark.parametrize("damage", ["flip", "truncate", "empty", "garble"])
def test_a_damaged_removal_brings_nothing_back(bucket, damage):
    with bucket.store() as store:
        put(store, ["a", "b"])
        store.flush()
        store.delete(["a"])
        put(store, ["later"])
    spoil(bucket, *bucket.sizes(REMOVALS), damage)
    for _ in range(2):
        assert bucket.fresh_get(["a", "later"]) == [None, value("later")]


@pytest.mark.parametrize("fault", ["cut", "frozen", "refusing"])
def test_a_lost_bucket_costs_one_wait_and_comes_back(bucket, gate, s3, caplog, fault):
    cold = names(4, "cold")
    with bucket.store() as store:
        put(store, [*cold, "doomed"])
    with bucket.store(memory="1MiB", timeout_s=0.6) as store, contextlib.ExitStack() as healing:
        if fault == "frozen":
            healing.callback(freeze(s3.process).resume)
        else:
            healing.enter_context(getattr(gate, fault)())
        assert store.get(cold) == [None] * len(cold)
        eventually(lambda: "only misses for now" in caplog.text)
        assert store.contains(cold) == [False] * len(cold), "so no get waits again"
        assert not is_reachable(store)
        for batch in range(5):
            assert all(put(store, keys := names(12, f"{batch}-"), 64 * KIB))
            assert store.get(keys) == values(keys, 64 * KIB)
        eventually(lambda: tier(store, "memory")["pinned_bytes"] == 0)
        with pytest.raises(errors.DiskError, match="60 entries could not be written"):
            store.flush()
        store.put(cold[:1], [b"anew"])
        with pytest.raises(errors.DiskError, match="keeps trying"):
            store.delete(["doomed"])
        healing.close()
        eventually(lambda: store.get(cold[1:]) == values(cold[1:]))
        assert store.get(["doomed", cold[0]]) == [None, b"anew"]
        store.put(["next"], [b""])
        store.flush()
    assert bucket.fresh_get(["doomed", cold[0], "next"]) == [None, value(cold[0]), b""]
    assert WRITER not in caplog.text


def test_one_refused_pack_costs_only_its_own_entries(bucket, gate):
    with bucket.store() as store:
        for key in "archived", "fine":
            put(store, [key])
            store.flush()
    path = f"/{bucket.address.removeprefix('s3://')}/{ROOT}/{min(bucket.sizes())}"
    with bucket.store() as running:
        with gate.refusing(f"GET {path}".encode()):
            assert running.get(["archived"]) == [None]
            eventually(lambda: running.get(["fine"]) == [value("fine")])
            assert bucket.fresh_get(["archived", "fine"]) == [None, value("fine")]
        eventually(lambda: running.get(["archived"]) == [value("archived")])


def test_a_put_that_is_only_queued_does_not_cost_a_flushed_pack(bucket, monkeypatch):
    monkeypatch.setattr(uploader, "LINGER_S", 1000)
    with bucket.deaf_store() as late:
        with bucket.store() as first:
            put(first, ["a"])
        flushed = bucket.sizes()
        put(late, ["a"])
        late.delete(["something else"])  # which lists the bucket, and then tidies it
        late.flush()
    assert bucket.sizes() == flushed


def test_a_front_keeps_writing_through_a_long_outage(bucket, gate, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_UNTOLD_KEYS", 100)
    with (
        serving(object_store=bucket.address) as fronts,
        Resp(fronts.resp) as client,
        gate.refusing(b"PUT"),
    ):
        for key in names(30):
            assert client.ask(b"SET", key.encode(), b"x") == b"+OK\r\n"
        assert all(client.get(key) == b"x" for key in names(30))


def test_a_full_bucket_still_serves_and_a_clear_makes_room(bucket, gate):
    with bucket.store() as store:
        put(store, ["old"])
    with bucket.store(timeout_s=1) as store:
        with gate.refusing(b"PUT"):
            assert put(store, ["new"]) == [True]
            with pytest.raises(errors.DiskError, match=r"1 entries .* 403 QuotaExceeded"):
                store.flush()
            assert store.get(["old", "new"]) == values(["old", "new"])
            with pytest.raises(errors.DiskError, match="QuotaExceeded"):
                store.clear()
            eventually(lambda: not bucket.sizes())
        put(store, ["new"])
        store.flush()
    assert bucket.fresh_get(["old", "new"]) == [None, value("new")]


def test_slow_uploads_are_dropped_and_never_carry_other_bytes(bucket, gate):
    keys = names(120)
    with bucket.store(memory="1MiB", timeout_s=0.6) as store:
        with gate.holding(b"PUT"):
            for start in range(0, len(keys), 4):
                assert all(put(store, keys[start : start + 4], 64 * KIB))
            assert tier(store, "bucket")["backlog_bytes"] <= MIB // 2
        with pytest.raises(errors.DiskError, match="too slow"):
            store.flush()
    found = bucket.fresh_get(keys)
    assert any(found)
    assert all(got in (None, value(key, 64 * KIB)) for key, got in zip(keys, found, strict=True))


def test_slow_reads_are_misses_until_one_is_quick_again(bucket, gate):
    with bucket.store() as store:
        put(store, ["a"])
    with bucket.store(timeout_s=0.4) as store:
        with gate.holding(b"range:"):
            assert store.get(["a"]) == [None]
            for _ in range(10):  # although listing works
                time.sleep(0.08)
                assert store.contains(["a"]) == [False]
        eventually(lambda: store.get(["a"]) == [value("a")])


def test_too_many_untold_deletes_become_a_clear(bucket, gate, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_UNTOLD_KEYS", 100)
    with bucket.store() as store:
        put(store, names(200))
        store.flush()
        with gate.refusing(b"PUT"), pytest.raises(errors.DiskError):
            store.delete(names(150))
        put(store, ["later"])
    assert bucket.fresh_get([*names(150), "later"]) == [None] * 150 + [value("later")]


def test_kill_9_loses_nothing_flushed_and_brings_back_nothing_deleted(bucket, address):
    flags = "--listen", address, "--memory", "8MiB", "--object-store", bucket.address
    with serve(*flags) as server, kvferry.connect(address) as store:
        put(store, keys := names(40))
        store.flush()
        store.delete(keys[::2])
        put(store, unflushed := names(40, "unflushed"), 64 * KIB)
        server.process.kill()
    assert bucket.fresh_get(keys) == [value(k) if at % 2 else None for at, k in enumerate(keys)]
    found = zip(unflushed, bucket.fresh_get(unflushed), strict=True)
    assert all(got in (None, value(key, 64 * KIB)) for key, got in found)


@pytest.mark.parametrize("size", [10, 2 * MIB], ids=["small", "large"])
def test_a_front_never_serves_an_overwritten_value(bucket, size):
    settings = {"object_store": bucket.address}
    versions = [value(str(number), size) for number in range(5)]
    with (
        serving(**settings) as one,
        serving(**settings) as other,
        Resp(one.resp) as first,
        Resp(other.resp) as second,
    ):
        # Some writes come before their store has heard of the one before.
        for version, writer in zip(versions, [first, second, second, first, first], strict=True):
            writer.put("k", version)
            assert writer.get("k") == version
        one.server.tiers.flush(b"", lambda: None)
        eventually(lambda: second.get("k") == versions[-1])
    with serving(**settings) as fresh, Resp(fresh.resp) as client:
        assert client.get("k") == versions[-1]
        assert client.ask(b"DEL", b"k") == b":1\r\n"
    with serving(**settings) as fresh, Resp(fresh.resp) as client:
        assert client.get("k") is None


def test_a_front_takes_no_new_value_while_the_bucket_would_keep_the_old(bucket, gate):
    with serving(object_store=bucket.address) as fronts, Resp(fronts.resp) as client:
        client.put("k", b"old")
        fronts.server.tiers.flush(b"", lambda: None)
        with gate.refusing(b"PUT"):
            for _ in range(2):
                assert client.ask(b"SET", b"k", b"new") != b"+OK\r\n"
                assert client.get("k") is None
            assert client.ask(b"SET", b"other", b"new") == b"+OK\r\n"
        eventually(lambda: client.ask(b"SET", b"k", b"new") == b"+OK\r\n")
        assert client.get("k") == b"new"
