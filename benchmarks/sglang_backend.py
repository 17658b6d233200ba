"""The SGLang backend beside kvferry's own client, on the same pages of a real host pool.

scripts/setup vllm
PYTHONPATH=.venv-vllm/sglang .venv-vllm/bin/python -m benchmarks.sglang_backend
"""

import contextlib
import os
import statistics
import tempfile
import time

import torch

import kvferry
from benchmarks.sglang_pools import backend_for, device_pool, host_pool, slots_of
from kvferry.bench.serving import serve
from kvferry.kv.plan import Stream
from kvferry.memory.pages import as_pages
from kvferry.memory.rows import stream_rows
from kvferry.settings import MIB, format_size

BATCH_PAGES, BATCH_BYTES, ROUNDS = 128, 256 * MIB, 21  # SGLang moves at most 128 pages a call


def measure(address, layout, page_tokens):
    """Llama 3 8B's pages, scattered through the pool. Gives GB/s for each way and direction."""
    device = device_pool(page_tokens, heads=8, dim=128, layers=32)
    page_bytes = page_tokens * 2 * 32 * 8 * 128 * 2
    count = min(BATCH_PAGES, BATCH_BYTES // page_bytes)
    pool = host_pool(device, layout, 2 * count)
    pages = torch.randperm(2 * count)[:count]
    slots, memory = slots_of(pages, pool), pool.kv_buffer.view(torch.int16)
    if layout == "layer_first":
        by_page = memory.view(2, 32, 2 * count, -1).permute(2, 1, 0, 3)
    else:
        by_page = memory.view(2, 2 * count, -1).permute(1, 0, 2)
    expected = by_page.random_()[pages]
    # The client is given its rows ready made. The backend has to find them on every call.
    described = as_pages(by_page)
    rows = stream_rows(described, pages.numpy(), Stream(described.layout.shard, 0, count, 1))
    seconds = {}
    with (
        kvferry.connect(address, namespace="sglang") as client,
        contextlib.closing(backend_for(pool, {"store": address})) as backend,
    ):
        ways = {
            "client": (client.put, client.get, rows),
            "backend": (backend.batch_set_v1, backend.batch_get_v1, slots),
        }
        for _ in range(ROUNDS):
            for way, (put, get, where) in ways.items():
                keys = [os.urandom(32).hex() for _ in range(count)]
                for direction, move in ("put", put), ("get", get):
                    began = time.perf_counter()
                    flags = move(keys, where)
                    seconds.setdefault((way, direction), []).append(time.perf_counter() - began)
                    assert all(flags)
                    assert torch.equal(by_page[pages], expected)
                    if direction == "put":
                        memory.zero_()
                client.clear()
    rates = {case: count * page_bytes / statistics.median(each) for case, each in seconds.items()}
    return page_bytes, {case: rate / 1e9 for case, rate in rates.items()}


def main():
    torch.set_num_threads(1)  # idle threads spin
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix://{folder}/store.sock"
        with serve("--listen", address, "--memory", "512MiB"):
            for layout in "page_first", "page_first_direct", "layer_first":
                for page_tokens in 1, 16, 64:
                    page_bytes, rates = measure(address, layout, page_tokens)
                    cells = [
                        f"{way} {rates['backend', way]:.1f} of {rates['client', way]:.1f} GB/s, "
                        f"{rates['backend', way] / rates['client', way]:.0%}"
                        for way in ("put", "get")
                    ]
                    print(layout, format_size(page_bytes), *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
