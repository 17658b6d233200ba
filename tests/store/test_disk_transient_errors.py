"""A transient error never deletes flushed entries, marks them damaged or stops later work."""

import contextlib
import errno
import os
import shutil
import threading

import numpy as np
import pytest

import kvferry
from kvferry import errors
from kvferry.settings import KIB
from kvferry.store import retry
from kvferry.store.disk import failures, reading
from kvferry.store.disk.catalog import Catalog
from kvferry.store.disk.folder import BLOCK_BYTES, DATA, Folder
from kvferry.store.disk.writer import Writer
from kvferry.store.lower import pieces, promotion
from kvferry.store.lower.backlog import Backlog
from kvferry.store.lower.index import Index
from kvferry.store.memory_tier import MemoryTier
from tests.support.disk import names, put, running, tier, value, values
from tests.support.syscalls import SyscallInjector, make_os_error
from tests.support.waiting import eventually

OLD_KEYS = names(6, "old")
TRANSIENT_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EIO)


@pytest.fixture(autouse=True)
def skip_retry_delays(monkeypatch):
    monkeypatch.setattr(retry, "RETRY_DELAYS_S", (0, 0, 0))


@pytest.fixture
def injector(monkeypatch):
    return SyscallInjector(monkeypatch)


@pytest.fixture
def filled_disk(disk):
    with running(disk) as store:
        put(store, OLD_KEYS)
    return disk


def fail_once(monkeypatch, owner, name, error_type=MemoryError):
    """Make the next call of `owner.name` raise. Returns an event that is set once it has."""
    original = getattr(owner, name)
    has_failed = threading.Event()

    def call(*args, **options):
        if has_failed.is_set():
            return original(*args, **options)
        has_failed.set()
        raise error_type

    monkeypatch.setattr(owner, name, call)
    return has_failed


def succeeds(operation, *args):
    try:
        operation(*args)
    except errors.DiskError:
        return False
    return True


def run_workload(disk, injector):
    """Reach every system call, and check that each call either raises or has its effect."""
    new_keys = ["flushed", "small", "direct"]
    new_values = [value("flushed"), value("small"), value("direct", 300 * KIB)]
    with contextlib.ExitStack() as stack:
        try:
            store = stack.enter_context(running(disk))
        except (errors.DiskError, errors.SettingsError):
            injector.recover()
            store = stack.enter_context(running(disk))
        other = stack.enter_context(kvferry.connect(store.address, namespace="other"))
        store.get(OLD_KEYS)
        flushed = {}
        for key, row in zip(new_keys, new_values, strict=True):
            store.put([key], [row])
            if succeeds(store.flush):
                flushed[key] = row
        succeeds(store.delete, OLD_KEYS[:1])
        put(other, ["cleared"])
        succeeds(other.flush)
        succeeds(other.clear)

        injector.recover()
        assert store.get(OLD_KEYS) == [None, *values(OLD_KEYS[1:])]
        assert tier(store)["damaged_entries"] == 0
        put(store, ["later"])
        store.flush()
    with running(disk) as store, kvferry.connect(store.address, namespace="other") as other:
        assert store.get([*OLD_KEYS, "later"]) == [None, *values([*OLD_KEYS[1:], "later"])]
        assert store.get(flushed) == list(flushed.values())
        assert other.get(["cleared"]) == [None]


@pytest.mark.slow
@pytest.mark.parametrize("times", [1, 4], ids=["once", "at every retry"])
def test_failure_at_each_call_site_loses_no_flushed_entry(filled_disk, injector, times):
    template = shutil.copytree(filled_disk, filled_disk.with_name("template"))
    injector.call_sites.clear()
    run_workload(filled_disk, injector)
    # The store has nothing left to lose when it closes its directory.
    call_sites = [site for site in injector.call_sites if not site[1].startswith("close:")]
    assert {"read_blocks", "pread", "pwrite", "fsync", "unlink"} <= {site[0] for site in call_sites}
    for index, call_site in enumerate(call_sites):
        error_number = TRANSIENT_ERRNOS[(index + times) % len(TRANSIENT_ERRNOS)]
        shutil.rmtree(filled_disk)
        shutil.copytree(template, filled_disk)
        injector.fail(make_os_error(error_number), call_site.__eq__, times)
        print(call_site, errno.errorcode[error_number])
        run_workload(filled_disk, injector)
    assert injector.failure_count >= len(call_sites)


def test_flush_without_descriptors_raises_and_keeps_entries(filled_disk, injector):
    with running(filled_disk) as store:
        injector.fail(make_os_error(errno.EMFILE), lambda site: site[0] == "open")
        for _ in range(2):
            with pytest.raises(errors.DiskError, match=r"Cannot sync .*ulimit -n"):
                store.flush()
        injector.recover()
        store.flush()
        assert store.get(OLD_KEYS) == values(OLD_KEYS)


def test_single_write_failure_is_retried(disk, injector):
    with running(disk) as store:
        injector.fail(make_os_error(errno.ENOSPC), lambda site: site[0] == "pwrite", times=1)
        put(store, ["a"])
        store.flush()
        assert (injector.failure_count, tier(store)["entries"]) == (1, 1)


def test_failed_fsync_drops_only_unsynced_entries(disk, injector):
    with running(disk) as store:
        put(store, ["flushed"])
        store.flush()
        injector.fail(make_os_error(errno.EIO), lambda site: site[0] == "fsync", times=1)
        put(store, ["unsynced"])
        with pytest.raises(errors.DiskError, match="1 entries could not be written"):
            store.flush()
    with running(disk) as store:
        assert store.get(["flushed", "unsynced"]) == [value("flushed"), None]


def test_unreadable_index_refuses_start_and_names_file(filled_disk, injector):
    injector.fail(make_os_error(errno.EIO), lambda site: site[0] == "pread")
    expected = r"kvferry-format-1\.\w+\.\w+\.\*: Input/output error"
    with pytest.raises(errors.DiskError, match=expected), running(filled_disk):
        pass
    injector.recover()
    with running(filled_disk) as store:
        assert store.get(OLD_KEYS) == values(OLD_KEYS)


def test_short_index_read_loads_every_record(filled_disk, injector):
    injector.pread = lambda fd, nbytes, offset: os.pread(fd, min(nbytes, 100), offset)
    with running(filled_disk) as store:
        assert store.get(OLD_KEYS) == values(OLD_KEYS)


def test_read_kernel_returns_errno(filled_disk):
    window = np.zeros(1, pieces.PIECE)
    window["length"] = BLOCK_BYTES
    staging = reading.new_staging()
    with next(filled_disk.glob(f"*.{DATA}")).open("ab") as write_only:
        assert reading.read_blocks(window, write_only.fileno(), staging.address) == errno.EBADF


def test_failure_is_permanent_only_after_timeout_on_working_device():
    io_error = make_os_error(errno.EIO)
    expired = failures.FailureTracker(timeout_s=-1)
    assert not expired.record_failure("bad", io_error)
    assert not expired.record_failure("bad", io_error), "the whole device may be unavailable"
    expired.record_success("good")
    assert not expired.record_failure("bad", make_os_error(errno.EMFILE))
    assert not expired.record_failure("bad", io_error), "it may be a second outage"
    expired.record_success("good")
    assert expired.record_failure("bad", io_error)

    recent = failures.FailureTracker(timeout_s=3600)
    for _ in range(4):
        assert not recent.record_failure("bad", io_error)
        recent.record_success("good")


def test_entry_on_bad_sector_can_be_put_again(filled_disk, injector, monkeypatch):
    monkeypatch.setattr(
        "kvferry.store.disk.tier.FailureTracker", lambda _: failures.FailureTracker(timeout_s=-1)
    )
    bad_key, *good_keys = OLD_KEYS
    with running(filled_disk) as store:
        for is_kept, good_key in zip((True, True, False), good_keys, strict=False):
            injector.fail(make_os_error(errno.EIO), lambda site: site[0] == "read_blocks", times=1)
            assert store.get([bad_key]) == [None]
            assert store.contains([bad_key]) == [is_kept]
            assert store.get([good_key]) == [value(good_key)]
        put(store, [bad_key])
        assert store.get([bad_key]) == [value(bad_key)]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (reading, "read_blocks"),
        (pieces, "copy_staged"),
        (pieces, "checksums_of"),
        (Index, "still_holds"),
        (promotion, "publish_only"),
    ],
)
def test_exception_in_reader_fails_one_get(filled_disk, monkeypatch, owner, name):
    with running(filled_disk) as store:
        fail_once(monkeypatch, owner, name)
        assert store.get(OLD_KEYS) == [None] * len(OLD_KEYS)
        assert store.get(OLD_KEYS) == values(OLD_KEYS)
        assert tier(store)["damaged_entries"] == 0
        eventually(lambda: tier(store, "memory")["pinned_bytes"] == 0)


def test_exception_before_read_releases_pins(filled_disk, monkeypatch):
    with running(filled_disk) as store:
        fail_once(monkeypatch, pieces, "cut")
        with contextlib.suppress(errors.PeerError):
            store.get(OLD_KEYS)
        assert store.get(OLD_KEYS) == values(OLD_KEYS)
        eventually(lambda: tier(store, "memory")["pinned_bytes"] == 0)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Writer, "_next_step"),
        (Catalog, "take_used_segments"),
        (Catalog, "touch"),
        (pieces, "hash_staged"),
        (Folder, "erase"),
        (Folder, "sync"),
    ],
)
def test_exception_in_writer_does_not_stop_it(filled_disk, monkeypatch, owner, name):
    original = getattr(owner, name)
    raised = []

    def fail_once_in_writer(*args):
        if raised or threading.current_thread().name != "kvferry-disk-write":
            return original(*args)
        raised.append(name)
        raise RuntimeError

    with running(filled_disk) as store:
        monkeypatch.setattr(owner, name, fail_once_in_writer)
        put(store, ["new"])
        succeeds(store.flush)
        store.delete(OLD_KEYS[:1])
        put(store, ["new"])
        store.flush()
    assert raised
    with running(filled_disk) as store:
        assert store.get([*OLD_KEYS, "new"]) == [None, *values([*OLD_KEYS[1:], "new"])]


def test_exception_while_queueing_releases_pins(disk, monkeypatch):
    with running(disk) as store:
        fail_once(monkeypatch, Backlog, "add")
        with pytest.raises(errors.PeerError):
            put(store, ["a"])
        put(store, ["a"])
        store.flush()
        assert tier(store)["entries"] == 1
        eventually(lambda: tier(store, "memory")["pinned_bytes"] == 0)


def test_exception_in_reaper_does_not_stop_it(monkeypatch):
    has_failed = fail_once(monkeypatch, MemoryTier, "expire")
    with running(None, disk_size=None, ttl_s=0.01) as store:
        assert has_failed.wait(60)
        put(store, ["a"])
        eventually(lambda: tier(store, "memory")["used_bytes"] == 0)


@pytest.mark.parametrize("name", ["kvferry-disk-read", "kvferry-disk-write", "kvferry-expiry"])
def test_failed_thread_start_is_retried_or_releases_directory(filled_disk, monkeypatch, name):
    original_start = threading.Thread.start
    threads_before = set(threading.enumerate())
    failures_left = len(retry.RETRY_DELAYS_S) + 2

    def start(thread):
        nonlocal failures_left
        if thread.name == name and failures_left:
            failures_left -= 1
            raise RuntimeError("can't start new thread")
        original_start(thread)

    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(errors.LimitError, match=name), running(filled_disk, ttl_s=3600):
        pass
    eventually(lambda: set(threading.enumerate()) <= threads_before)
    with running(filled_disk, ttl_s=3600) as store:
        assert store.get(OLD_KEYS) == values(OLD_KEYS)
    assert not failures_left
