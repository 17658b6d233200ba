"""Crashes, damaged files, and a disk that is full, failing, slow or stuck."""

import contextlib
import errno
import itertools
import os
import random
import resource
import shutil
import threading
import time

import pytest

import kvferry
from benchmarks.drill.footprint import bytes_in
from kvferry import errors
from kvferry.bench.serving import serve
from kvferry.settings import KIB, MIB
from kvferry.store.disk import reading
from kvferry.store.disk.folder import DATA, INDEX, Folder
from kvferry.store.lower import pieces
from tests.support.disk import names, put, running, stuck, tier, value, values
from tests.support.waiting import eventually


@contextlib.contextmanager
def served(disk, address, size="64MiB"):
    flags = "--listen", address, "--memory", "2MiB", "--disk", str(disk), "--disk-size", size
    with serve(*flags) as server, kvferry.connect(address) as store:
        yield server.process, store


def failing(*_, **__):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_kill_9_loses_nothing_flushed_and_brings_back_nothing_deleted(disk, address, kills):
    chance, steps = random.Random(kills), itertools.count()
    flushed, deleted, sizes = set(), set(), {}
    for _ in range(kills + 1):
        with served(disk, address, "4GiB") as (process, store):
            for key, found in zip(sizes, store.get(sizes), strict=True):
                allowed = [value(key, sizes[key])] * (key not in deleted)
                assert found in allowed + [None] * (key not in flushed)
            killer, unflushed = threading.Timer(chance.uniform(0.02, 0.2), process.kill), set()
            killer.start()
            with contextlib.suppress(errors.PeerError):
                while True:
                    keys, size = names(8, f"{next(steps)}-"), chance.choice([10, 5000, 70_000])
                    sizes |= dict.fromkeys(keys, size)
                    assert all(put(store, keys, size))
                    unflushed.update(keys)
                    if chance.random() < 0.3:
                        doomed = {keys[0], *chance.sample(list(sizes), 3)}
                        flushed -= doomed
                        unflushed -= doomed
                        store.delete(doomed)
                        deleted |= doomed
                    if chance.random() < 0.3:
                        store.flush()
                        flushed |= unflushed
            killer.join()
    assert flushed
    assert deleted


@pytest.mark.slow
def test_the_size_holds_at_any_moment_of_a_kill(disk, address):
    chance, steps = random.Random(0), itertools.count()
    for _ in range(5):
        with served(disk, address, "3MiB") as (process, store):
            threading.Timer(chance.uniform(0.05, 0.2), process.kill).start()
            with contextlib.suppress(errors.PeerError):
                while True:
                    put(store, names(8, f"{next(steps)}-"), chance.choice([100, 100_000]))
        assert MIB < bytes_in(disk) <= 3 * MIB


def test_sigterm_flushes_and_a_flush_tells_of_a_restart(disk, address):
    keys = names(24)
    with contextlib.ExitStack() as stack:
        with served(disk, address) as (process, _):
            client = stack.enter_context(kvferry.connect(address))
            put(client, keys, 64 * KIB)
            process.terminate()
            assert process.wait() == 0
        with served(disk, address):
            assert client.get(keys) == values(keys, 64 * KIB)
            with pytest.raises(errors.DiskError, match="restarted"):
                client.flush()
            client.flush()


def flip(path, chance):
    data = bytearray(path.read_bytes() or b"\0")
    data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
    path.write_bytes(data)


DAMAGES = {
    "flip": flip,
    "truncate": lambda path, chance: os.truncate(path, chance.randint(0, path.stat().st_size)),
    "extend": lambda path, chance: path.write_bytes(path.read_bytes() + chance.randbytes(99)),
    "garble": lambda path, chance: path.write_bytes(chance.randbytes(path.stat().st_size)),
    "swap": lambda path, _: path.write_bytes(max(path.parent.glob(f"*{path.suffix}")).read_bytes()),
    "remove": lambda path, _: path.unlink(),
    "folder": lambda path, _: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", [f"*.{DATA}", f"*.{INDEX}", "kvferry-format-1"])
def test_damage_means_misses_and_undoes_no_delete(disk, pattern, damage):
    keys, chance = names(40), random.Random(damage)
    with running(disk, disk_size="4MiB") as store:
        put(store, keys)
        store.flush()
        store.delete(keys[::4])
    original = shutil.copytree(disk, disk.with_name("original"))
    for is_running in (False, True):
        shutil.rmtree(disk)
        shutil.copytree(original, disk)
        if not is_running:
            DAMAGES[damage](min(disk.glob(pattern)), chance)
        with running(disk, disk_size="4MiB") as store:
            if is_running:
                DAMAGES[damage](min(disk.glob(pattern)), chance)
            found = store.get(keys)
            assert all(each in (None, value(key)) for key, each in zip(keys, found, strict=True))
            assert not any(found[::4])
            assert all(found[13::4]), "the other segments are whole"
            assert store.contains(keys) == list(map(bool, found))
            put(store, keys)
            assert store.get(keys) == values(keys)


@pytest.mark.parametrize("kind", [DATA, INDEX])
def test_a_delete_wins_against_a_write_in_progress(disk, kind):
    with running(disk) as store:
        with stuck(Folder, "write", lambda *args: args[2] == kind) as arrived:
            put(store, ["kept", "doomed"])
            arrived.wait()
            put(store, ["queued"])
            deleter = threading.Thread(target=store.delete, args=(["doomed", "queued"],))
            deleter.start()
            eventually(lambda: store.contains(["doomed"]) == [False])
        deleter.join()
    with running(disk) as store:
        assert store.get(["kept", "doomed", "queued"]) == [value("kept"), None, None]


@pytest.mark.parametrize("remove", [lambda store: store.delete(["a"]), lambda store: store.clear()])
def test_a_delete_wins_against_a_prefetch(disk, remove):
    with running(disk) as store:
        put(store, ["a", "b"])
    with running(disk) as store:
        with stuck(pieces, "hash_staged") as arrived:
            store.contains(["a", "b"], refresh=True)
            arrived.wait()
            remove(store)
        eventually(lambda: tier(store, "memory")["pinned_bytes"] == 0)
        assert store.get(["a"]) == [None]


def test_a_full_disk_fails_the_flush_once_and_heals(disk, address):
    keys = names(10)
    with served(disk, address) as (process, store):
        put(store, ["before"])
        store.flush()
        _, most = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (8 * KIB, most))
        assert all(put(store, keys))
        with pytest.raises(errors.DiskError, match="10 entries could not be written"):
            store.flush()
        assert store.get(keys) == values(keys)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (most, most))
        put(store, keys)
        store.flush()
        process.kill()
    with running(disk) as store:
        assert store.get(["before", *keys]) == values(["before", *keys])


def test_a_failed_fsync_fails_the_flush(disk, monkeypatch):
    with running(disk) as store, monkeypatch.context() as patch:
        patch.setattr(os, "fsync", failing)
        put(store, ["a"])
        with pytest.raises(errors.DiskError, match="Input/output error"):
            store.flush()
        assert store.get(["a"]) == [value("a")]


def test_a_delete_that_cannot_reach_the_disk_says_so_and_is_retried(disk, monkeypatch):
    with running(disk) as store:
        put(store, ["a", "b"])
        store.flush()
        with monkeypatch.context() as patch:
            patch.setattr(Folder, "erase", failing)
            patch.setattr(Folder, "remove", failing)
            with pytest.raises(errors.DiskError, match="could return after a restart"):
                store.delete(["a"])
            assert store.get(["a"]) == [None]
    with running(disk) as store:
        assert store.get(["a"]) == [None]


def test_stuck_writes_leave_memory_serving(disk):
    with running(disk, memory="1MiB", timeout_s=0.1) as store, stuck(Folder, "write"):
        for batch, count in enumerate([15, 7, 7, 7, 7]):
            keys = names(count, f"{batch}-")
            assert all(put(store, keys, 64 * KIB))
            assert store.get(keys) == values(keys, 64 * KIB)
        assert tier(store, "memory")["pinned_bytes"] <= MIB // 2
        with pytest.raises(errors.DiskError, match="stuck"):
            store.flush()
    with running(disk) as store:
        assert store.get(names(15, "0-")) == [None] * 15, "its memory was reused during the write"


def test_stuck_reads_are_misses_and_leave_memory_serving(disk):
    cold, warm = names(7, "cold"), names(15, "warm")
    with running(disk) as store:
        put(store, cold, 64 * KIB)
    with running(disk, memory="1MiB", timeout_s=0.4) as store:
        with stuck(reading, "read_blocks"):
            assert store.get(cold) == [None] * len(cold)
            assert all(put(store, warm, 64 * KIB))
        eventually(lambda: store.get(cold) == values(cold, 64 * KIB))
        assert store.get(warm) == values(warm, 64 * KIB)


def test_a_long_flush_does_not_time_out(disk, monkeypatch):
    write = Folder.write
    monkeypatch.setattr(Folder, "write", lambda *args: (time.sleep(0.05), write(*args)))
    with running(disk) as store, kvferry.connect(store.address, timeout_s=0.5) as hasty:
        for key in names(12):
            put(hasty, [key])
        hasty.flush()
        assert tier(store)["entries"] == 12
