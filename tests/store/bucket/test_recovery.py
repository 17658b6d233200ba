"""After a transient failure, flushed data is still stored and the work resumes unaided."""

import itertools
import logging
import threading
import time

import pytest
from obstore.store import S3Store

from kvferry import errors
from kvferry.store.bucket import follower, uploader
from kvferry.store.bucket.catalog import Catalog
from kvferry.store.bucket.client import Bucket
from kvferry.store.bucket.layout import PACKS, REMOVALS, ROOT
from kvferry.store.bucket.shelf import Shelf
from kvferry.store.bucket.uploader import Uploader
from tests.support.disk import names, put, tier, value, values
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

SLOW_DOWN = {"status": 503, "code": "SlowDown"}
PanicException = type("PanicException", (BaseException,), {})


@pytest.fixture
def fail_once(monkeypatch, caplog):
    """Replace the first matching call of a method by raising or returning `outcome`.

    The returned event is set once that has happened.
    """
    # The `bucket` fixture rejects logged crashes, which are deliberate here.
    for module in "rounds", "uploader":
        caplog.set_level(logging.CRITICAL, f"kvferry.store.bucket.{module}")
    caplog.set_level(logging.WARNING)

    def patch(owner, name, outcome, matches=lambda *_: True):
        original = getattr(owner, name)
        match_counter = itertools.count()
        has_failed = threading.Event()

        def replacement(*args, **options):
            if not matches(*args) or next(match_counter):
                return original(*args, **options)
            has_failed.set()
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome

        monkeypatch.setattr(owner, name, replacement)
        return has_failed

    return patch


def match_directory(directory):
    return lambda _, path, *__: path.startswith(directory)


def build_pack_request(bucket, method):
    return f"{method} /{bucket.address.removeprefix('s3://')}/{ROOT}/{PACKS}/".encode()


def test_a_throttled_read_keeps_the_upload_queue(bucket, gate, monkeypatch):
    monkeypatch.setattr(uploader, "LINGER_S", 1000)
    keys = names(20)
    with bucket.store() as store:
        put(store, ["old"])
    with bucket.store() as store:
        put(store, keys[:10])
        with gate.refusing(build_pack_request(bucket, "GET"), **SLOW_DOWN):
            assert store.get(["old"]) == [None]
            put(store, keys[10:])
        store.flush()
        assert bucket.fresh_get([*keys, "old"]) == values([*keys, "old"])


@pytest.mark.parametrize("fault", ["throttled", "disconnected"])
def test_failed_uploads_are_retried(bucket, gate, caplog, fault):
    with bucket.store() as store:
        with gate.refusing(b"PUT", **SLOW_DOWN) if fault == "throttled" else gate.cut():
            put(store, ["kept"])
            eventually(lambda: "Retrying uploads" in caplog.text)
        eventually(lambda: tier(store, "bucket")["backlog_bytes"] == 0)
        store.flush()
        assert bucket.fresh_get(["kept"]) == [value("kept")]


@pytest.mark.parametrize("outlasts_retries", [False, True])
def test_a_repeated_flush_succeeds_only_if_the_entries_are_stored(
    bucket, gate, monkeypatch, outlasts_retries
):
    monkeypatch.setattr(uploader, "RETRY_TIMEOUT_FACTOR", 10 if outlasts_retries else 1000)
    with bucket.store(timeout_s=0.6) as store:
        with gate.refusing(b"PUT", **SLOW_DOWN):
            put(store, ["key"])
            with pytest.raises(errors.FlushIncompleteError, match="are stuck"):
                store.flush()
            if outlasts_retries:
                eventually(lambda: tier(store, "memory")["pinned_bytes"] == 0)
        eventually(lambda: tier(store, "bucket")["backlog_bytes"] == 0)
        if outlasts_retries:
            with pytest.raises(errors.DiskError, match=r"1 entries .* 503 SlowDown"):
                store.flush()
        store.flush()
        assert bucket.fresh_get(["key"]) == [None if outlasts_retries else value("key")]


@pytest.mark.parametrize(
    ("owner", "name", "matches"),
    [
        (Bucket, "write", match_directory(PACKS)),
        (Bucket, "write", match_directory(REMOVALS)),
        (Bucket, "sizes", match_directory(PACKS)),
        (Bucket, "sizes", match_directory(REMOVALS)),
        (Bucket, "remove", lambda *_: True),
        (Shelf, "add", lambda _, stored, __: stored.path.startswith(PACKS)),
        (Catalog, "expire", lambda *_: True),
        (Uploader, "_review_spares", lambda *_: True),
    ],
)
def test_one_exception_in_background_work_loses_nothing(bucket, fail_once, owner, name, matches):
    with bucket.store() as store:
        put(store, ["deleted"])
        store.flush()
        has_failed = fail_once(owner, name, MemoryError(), matches)
        assert store.delete(["deleted"]) == [True]
        assert bucket.sizes(REMOVALS), "delete returned before its removal was written"
        put(store, ["kept"])
        store.flush()
        eventually(lambda: len(bucket.sizes()) == 1 and tier(store, "bucket")["entries"] == 1)
        assert has_failed.is_set()
        assert bucket.fresh_get(["deleted", "kept"]) == [None, value("kept")]


def test_a_panic_in_obstore_does_not_end_the_polls(bucket, fail_once):
    with bucket.store() as reader:
        has_failed = fail_once(S3Store, "list", PanicException())
        eventually(has_failed.is_set)
        with bucket.store() as writer:
            put(writer, ["key"])
        eventually(lambda: reader.get(["key"]) == [value("key")])


@pytest.mark.parametrize("starter", ["kvferry-bucket-pack", "kvferry-bucket-poll"])
def test_one_failed_thread_start_loses_nothing(bucket, fail_once, starter):
    with bucket.store() as writer, bucket.store() as reader:
        has_failed = fail_once(
            threading.Thread,
            "start",
            RuntimeError("can't start new thread"),
            lambda _: threading.current_thread().name == starter,
        )
        put(writer, ["key"])
        writer.flush()
        eventually(lambda: reader.get(["key"]) == [value("key")])
        assert has_failed.is_set()


@pytest.mark.parametrize("name", ["poll", "sweep", "tidy", "collect", "pack"])
def test_a_failed_start_leaves_no_thread(bucket, fail_once, name):
    earlier_threads = set(threading.enumerate())
    error = RuntimeError("can't start new thread")
    fail_once(threading.Thread, "start", error, lambda thread: thread.name.endswith(f"-{name}"))
    with pytest.raises(RuntimeError, match="start new thread"):
        bucket.fresh_get([])
    eventually(
        lambda: (
            not any(
                "bucket" in thread.name for thread in {*threading.enumerate()} - earlier_threads
            )
        )
    )


@pytest.mark.parametrize("request_name", ["read a pack", "list packs", "read a removal"])
def test_one_false_not_found_deletes_nothing(bucket, fail_once, monkeypatch, request_name):
    with bucket.store() as store:
        put(store, ["kept", "deleted"])
        store.flush()
        store.delete(["deleted"])
    stored_objects = bucket.sizes() | bucket.sizes(REMOVALS)
    monkeypatch.setattr(follower, "SWEEP_S", 0.05)
    monkeypatch.setattr(follower, "_SWEEP_SHARE", 1)
    if request_name == "read a removal":
        has_failed = fail_once(Bucket, "read", None, match_directory(REMOVALS))
    with bucket.store() as store:
        if request_name == "read a pack":
            has_failed = fail_once(Bucket, "read", None, match_directory(PACKS))
            store.get(["kept"])
        elif request_name == "list packs":
            has_failed = fail_once(Bucket, "sizes", {}, lambda _, *args: args == (PACKS, None))
        eventually(has_failed.is_set)
        # A sweep sets the clock as it ends, by which time it has applied its listing.
        has_swept = fail_once(Bucket, "written_s", time.time())
        eventually(has_swept.is_set)
        eventually(lambda: store.get(["kept", "deleted"]) == [value("kept"), None])
    assert bucket.sizes() | bucket.sizes(REMOVALS) == stored_objects
