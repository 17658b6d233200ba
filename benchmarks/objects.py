"""The bucket tier beside plain obstore, on SeaweedFS on this host. Prints GB/s."""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import kvferry
from benchmarks.conditions import print_row
from benchmarks.disk import ENTRY_SIZES, idle_server, seconds
from benchmarks.s3 import BUCKET, S3
from kvferry.bench.serving import serve
from kvferry.memory.arena import allocate
from kvferry.settings import MIB, format_size

TOTAL_BYTES, CALL_BYTES, LARGE_BYTES = 128 * MIB, 32 * MIB, 16 * MIB
THREADS = (2, 8, 32)


@contextlib.contextmanager
def served(prefix, memory_bytes):
    flags = ["--listen", f"unix://@kvferry-bench-{os.getpid()}", "--memory", str(memory_bytes)]
    with (
        serve(*flags, "--object-store", f"s3://{BUCKET}/{prefix}") as server,
        kvferry.connect(server.addresses[0]) as store,
    ):
        yield store


# Each contender stores `source`, reads it back into `target`, and returns the two times.


def ours(s3, source, target):
    """The read is by a new server, whose memory is empty."""
    keys, prefix = [f"key{index}" for index in range(len(source))], uuid.uuid4().hex
    step = CALL_BYTES // source.shape[1]

    def write():
        for first in range(0, len(keys), step):
            assert all(store.put(keys[first : first + step], source[first : first + step]))
        store.flush()

    times = []
    for work in write, lambda: store.get(keys, into=target):
        with served(prefix, 4 * TOTAL_BYTES) as store:
            store.get(["absent"])  # maps the arena
            idle_server(store)
            times.append(seconds(work))
    return times


def plain(s3, source, target, threads):
    """An object for each row, with no checksum."""
    client = s3.client(uuid.uuid4().hex)

    def write(index):
        client.put(str(index), source[index].data, use_multipart=False)

    def read(index):
        target[index] = np.frombuffer(client.get(str(index)).bytes(), np.uint8)

    with ThreadPoolExecutor(threads) as pool:
        return [
            seconds(lambda work=work: list(pool.map(work, range(len(source)))))
            for work in (write, read)
        ]


def speed(s3, rounds, sizes):
    source = np.frombuffer(np.random.default_rng(0).bytes(TOTAL_BYTES), np.uint8)
    target = allocate(TOTAL_BYTES, np.uint8)

    def rates(contender, size, *options):
        target[:] = 0
        os.sync()
        times = contender(s3, source.reshape(-1, size), target.reshape(-1, size), *options)
        assert np.array_equal(source.view(np.int64), target.view(np.int64))
        return TOTAL_BYTES / np.array(times) / 1e9

    def best(size):
        return np.max([rates(plain, size, threads) for threads in THREADS], axis=0)

    print_row("Work", "kvferry", "obstore, an object an entry", "obstore, 16 MiB objects")
    print_row("---", *["---:"] * 3)
    limit = np.median([best(LARGE_BYTES) for _ in range(rounds)], axis=0)
    for size in sizes:
        runs = [(rates(ours, size), best(size), limit) for _ in range(rounds)]
        for work, row in zip(("put and flush", "cold get"), np.median(runs, 0).T, strict=True):
            print_row(f"{work} {format_size(size)}", *(f"{rate:.2f}" for rate in row))


def start(s3, rounds, _):
    """From launching the server to its first answer. A pack has as many entries as at 64 KiB."""
    count, per_pack = 1_000_000, 256
    keys = [index.to_bytes(32) for index in range(count)]
    rows = np.frombuffer(np.random.default_rng(0).bytes(64 * count), np.uint8).reshape(count, -1)
    print_row("Entries", "Packs", "Ready after", "Resident, besides the budget")
    print_row(*["---:"] * 4)
    before = 0
    for stored in (0, count // 10, count):
        with served("start", 64 * MIB) as store:
            for first in range(before, stored, per_pack):
                part = slice(first, min(stored, first + per_pack))
                assert all(store.put(keys[part], rows[part]))
                store.flush()
        times, before = [], stored
        for _ in range(rounds):
            began = time.perf_counter()
            with served("start", 64 * MIB) as store:
                times.append(time.perf_counter() - began)
                resident = idle_server(store).memory_info().rss - 64 * MIB
                packs = store.status()["tiers"]["bucket"]["objects"]
                if stored and len(times) == rounds:
                    assert all(store.get(keys[:stored], into=(got := np.zeros_like(rows[:stored]))))
                    assert np.array_equal(got, rows[:stored])
        ready = f"{statistics.median(times):.2f} s"
        print_row(f"{stored:,}", f"{packs:,}", ready, format_size(resident))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["speed", "start"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", type=int, action="append", help="of an entry, in bytes")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, contextlib.closing(S3(Path(name))) as server:
        for variable in [each for each in os.environ if each.startswith("AWS_")]:
            del os.environ[variable]
        os.environ.update(server.variables())
        table = {"speed": speed, "start": start}[arguments.table]
        table(server, arguments.rounds, arguments.size or ENTRY_SIZES)
