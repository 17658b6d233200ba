"""The disk tier beside the bare device and, if it is installed, LMCache's file backend."""

import argparse
import asyncio
import importlib.util
import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil

import kvferry
from benchmarks.conditions import print_row
from kvferry.bench.serving import serve
from kvferry.memory.arena import allocate
from kvferry.settings import GIB, KIB, MIB, format_size

TOTAL_BYTES = GIB
ENTRY_SIZES = (64 * KIB, MIB, 8 * MIB)
DEVICE_READ_BYTES = 8 * MIB
DEVICE_THREADS = 4


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def evict_from_page_cache(folder):
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def served(folder, memory_bytes):
    flags = ["--listen", f"unix://@kvferry-bench-{os.getpid()}", "--memory", str(memory_bytes)]
    with (
        serve(*flags, "--disk", str(folder), "--disk-size", "8GiB") as server,
        kvferry.connect(server.addresses[0]) as store,
    ):
        yield store


def idle_server(store):
    """Waits for the server's process, which takes its pages in the background as it starts."""
    process = psutil.Process(store.status()["pid"])
    while process.cpu_percent(0.2) > 5:
        pass
    return process


# Each contender stores `source`, and yields a function that times one cold read into `target`.


@contextmanager
def device(folder, source, target, threads, flags):
    """Reads of one file, with no checksum and no further copy."""
    path, parts = folder / "plain", target.reshape(-1, DEVICE_READ_BYTES)
    source.tofile(path)
    fd = os.open(path, os.O_RDONLY | flags)

    def read(index):
        os.preadv(fd, [parts[index]], index * DEVICE_READ_BYTES)

    with ThreadPoolExecutor(threads) as pool:
        yield lambda: seconds(lambda: list(pool.map(read, range(len(parts)))))
    os.close(fd)


@contextmanager
def ours(folder, source, target, memory_bytes):
    """A new server for each read, so that its memory is empty."""
    keys = [f"key{index}" for index in range(len(source))]
    with served(folder, 2 * TOTAL_BYTES) as store:
        assert all(store.put(keys, source))
        store.flush()

    def read():
        with served(folder, memory_bytes) as store:
            store.get(["absent"])  # maps the arena
            idle_server(store)
            return seconds(lambda: store.get(keys, into=target))

    yield read


@contextmanager
def lmcache(folder, source, target, direct):
    """`LocalDiskBackend` in this process. Like ours, its time includes the copy to `target`."""
    import torch
    from lmcache.utils import CacheEngineKey
    from lmcache.v1.config import LMCacheEngineConfig
    from lmcache.v1.memory_allocators.tensor_memory_allocator import TensorMemoryAllocator
    from lmcache.v1.memory_management import MemoryFormat
    from lmcache.v1.storage_backend.local_cpu_backend import LocalCPUBackend
    from lmcache.v1.storage_backend.local_disk_backend import LocalDiskBackend

    config = LMCacheEngineConfig.from_defaults(
        local_disk=str(folder), max_local_disk_size=8, extra_config={"use_odirect": direct}
    )
    allocator = TensorMemoryAllocator(allocate(TOTAL_BYTES + 64 * MIB, torch.uint8))
    memory = LocalCPUBackend(config, dst_device="cpu", memory_allocator=allocator)
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    backend = LocalDiskBackend(config, loop, memory, dst_device="cpu")
    keys = [CacheEngineKey("model", 1, 0, index, torch.uint8) for index in range(len(source))]
    shape, written = torch.Size([2, 1, 16, source.shape[1] // 32]), threading.Semaphore(0)
    for key, row in zip(keys, source, strict=True):
        chunk = memory.allocate(shape, torch.uint8, MemoryFormat.KV_2LTD)
        chunk.tensor.view(-1).numpy()[:] = row
        backend.submit_put_task(key, chunk, lambda _: written.release())
        written.acquire()
        chunk.ref_count_down()
    rows = torch.from_numpy(target).view(-1, *shape).unbind()

    def read():
        began = time.perf_counter()
        chunks = backend.batched_get_blocking(keys)
        for row, chunk in zip(rows, chunks, strict=True):
            row.copy_(chunk.tensor)
        elapsed = time.perf_counter() - began
        for chunk in chunks:
            chunk.ref_count_down()
        return elapsed

    yield read
    backend.close()


def cold_reads(parent, rounds, sizes):
    contenders = {
        "kvferry": (ours, TOTAL_BYTES + 256 * MIB),
        "kvferry, 256 MiB": (ours, 256 * MIB),
        "Device, buffered": (device, 1, 0),
        "Device, direct": (device, 1, os.O_DIRECT),
        f"Device, {DEVICE_THREADS} direct": (device, DEVICE_THREADS, os.O_DIRECT),
    }
    if all(map(importlib.util.find_spec, ["lmcache", "lmcache.v1.storage_backend"])):  # up to 0.5.6
        contenders |= {"LMCache": (lmcache, False), "LMCache, direct": (lmcache, True)}
    source = np.frombuffer(np.random.default_rng(0).bytes(TOTAL_BYTES), np.uint8)
    target = allocate(TOTAL_BYTES, np.uint8)
    print_row("Entry", *contenders)
    print_row("---", *["---:"] * len(contenders))
    for size in sizes:
        with ExitStack() as stack:
            root, reads = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent))), []
            for kind, *options in contenders.values():
                folder = Path(tempfile.mkdtemp(dir=root))
                rows = source.reshape(-1, size), target.reshape(-1, size)
                reads.append((folder, stack.enter_context(kind(folder, *rows, *options)), []))
            for _ in range(rounds):
                for folder, read, rates in reads:
                    target[:] = 0
                    evict_from_page_cache(folder)
                    rates.append(TOTAL_BYTES / read() / 1e9)
                    assert np.array_equal(source.view(np.int64), target.view(np.int64))
            print_row(format_size(size), *(f"{statistics.median(each[2]):.2f}" for each in reads))


def start(parent, rounds, _):
    """From launching the server to its first answer, empty and with a million entries."""
    count, batch = 1_000_000, 50_000
    keys = [index.to_bytes(32) for index in range(count)]
    rows = np.frombuffer(np.random.default_rng(0).bytes(256 * count), np.uint8).reshape(count, -1)
    print_row("Entries", "Ready after", "Resident, besides the budget")
    print_row("---:", "---:", "---:")
    with tempfile.TemporaryDirectory(dir=parent) as name:
        for stored in (0, count):
            with served(Path(name), 64 * MIB) as store:
                for first in range(0, stored, batch):
                    assert all(store.put(keys[first : first + batch], rows[first : first + batch]))
                store.flush()
            times = []
            for _ in range(rounds):
                evict_from_page_cache(Path(name))
                began = time.perf_counter()
                with served(Path(name), 64 * MIB) as store:
                    times.append(time.perf_counter() - began)
                    resident = idle_server(store).memory_info().rss - 64 * MIB
                    target = np.zeros_like(rows[:stored])
                    assert not stored or all(store.get(keys, into=target))
                    assert np.array_equal(target, rows[:stored])
            print_row(f"{stored:,}", f"{statistics.median(times):.2f} s", format_size(resident))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["read", "start"])
    parser.add_argument("--folder", default=".", help="somewhere on the disk to time")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", type=int, action="append", help="of an entry, in bytes")
    arguments = parser.parse_args()
    table = {"read": cold_reads, "start": start}[arguments.table]
    table(arguments.folder, arguments.rounds, arguments.size or ENTRY_SIZES)
