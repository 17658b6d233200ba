"""Times Llama-8B-shaped pages on a GPU, beside the plain copies that bound them. No network.

`--device cpu` only checks that the benchmark itself works.
"""

import argparse
import contextlib
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import kvferry
from kvferry.bench.harness import median_seconds
from kvferry.bench.serving import serve
from kvferry.bench.worker import Worker
from kvferry.kv.plan import Stream
from kvferry.memory.rows import stream_rows

LAYERS, HEADS, BLOCK_TOKENS, HEAD_SIZE = 32, 8, 16, 128
REPEATS, MATRIX_SECONDS = 7, 2.0


class Pool:
    """As vLLM lays it out. Every other block is used, in a random order."""

    def __init__(self, device, tokens, seed):
        self.device, count = device, tokens // BLOCK_TOKENS
        shape = 2 * count, HEADS, BLOCK_TOKENS, 2 * HEAD_SIZE
        self.layers = [torch.zeros(shape, dtype=torch.int16, device=device) for _ in range(LAYERS)]
        self.blocks = 2 * np.random.default_rng(seed).permutation(count)
        self.index = torch.from_numpy(self.blocks).to(device)
        self.pages = kvferry.paged_kv(self.layers, "block head token dim")
        self.tokens = count * BLOCK_TOKENS
        self.nbytes = self.tokens * self.pages.layout.token_bytes
        self.agent = kvferry.Agent()
        self.region = self.agent.register(self.pages, lasting=True)

    def _values(self, number):
        like = self.layers[0][: len(self.blocks)]
        generator = torch.Generator(self.device).manual_seed(number)
        return torch.empty_like(like).random_(generator=generator)

    def fill(self):
        for number, layer in enumerate(self.layers):
            layer[self.index] = self._values(number)

    def wipe(self):
        for layer in self.layers:
            layer.zero_()

    def check(self):
        for number, layer in enumerate(self.layers):
            assert torch.equal(layer[self.index], self._values(number))
            assert not layer[1::2].any()

    def rows(self):
        stream = Stream(self.pages.layout.shard, 0, self.tokens, BLOCK_TOKENS)
        return stream_rows(self.pages, self.blocks, stream)

    def offer(self):
        return self.agent.offer(self.region, self.blocks, readers=1 << 20, ttl_s=600).ticket

    def settle(self):
        if self.device != "cpu":
            torch.cuda.current_stream().synchronize()

    def rate(self, action, before_each=lambda: None):
        """GB/s, until the work has ended on the device."""
        seconds = median_seconds(
            lambda: (action(), self.settle()),
            REPEATS,
            before_each=lambda: (before_each(), self.settle()),
        )
        return self.nbytes / seconds / 1e9


def plain_rates(pool):
    """To the host and from it: as one contiguous pinned copy, and by indexing each layer."""
    shape = LAYERS, len(pool.blocks), *pool.layers[0].shape[1:]
    host = torch.zeros(shape, dtype=torch.int16, pin_memory=pool.device != "cpu")
    dense, other = (torch.zeros_like(host, device=pool.device) for _ in range(2))

    def gather():
        for layer, target in zip(pool.layers, host, strict=True):
            target.copy_(layer[pool.index], non_blocking=True)

    def scatter():
        for layer, source in zip(pool.layers, host, strict=True):
            layer[pool.index] = source.to(pool.device, non_blocking=True)

    indexing = pool.rate(gather), pool.rate(scatter)
    out = pool.rate(lambda: host.copy_(dense, non_blocking=True))
    back = pool.rate(lambda: dense.copy_(host, non_blocking=True))
    return (out, back), indexing, pool.rate(lambda: other.copy_(dense))


def products_a_second(pool, meanwhile=None):
    size = 256 if pool.device == "cpu" else 8192
    matrix, stop = torch.randn(size, size, device=pool.device).bfloat16(), threading.Event()

    def repeat():
        while meanwhile and not stop.is_set():
            meanwhile()

    repeating = ThreadPoolExecutor(1).submit(repeat)
    # Not the default stream, for which each of the other thread's calls would wait.
    with torch.cuda.stream(torch.cuda.Stream() if pool.device != "cpu" else None):
        began, count = time.perf_counter(), 0
        while time.perf_counter() - began < MATRIX_SECONDS:
            for _ in range(20):
                matrix @ matrix
            pool.settle()
            count += 20
    rate = count / (time.perf_counter() - began)
    stop.set()
    repeating.result()
    return rate


def store_rows(pool, store, contiguous, indexing):
    from kvferry.memory.gpu import lanes

    keys = [str(number) for number in range(len(pool.blocks))]
    works = {
        "to the store": (lambda: store.put(keys, pool.rows()), store.clear),
        "from the store": (lambda: store.get(keys, into=pool.rows()), pool.wipe),
    }
    while store.put(keys, pool.rows()) and "still being pinned" in store.link_reason:
        time.sleep(0.1)
    assert not store.link_reason, store.link_reason
    for way, least_bytes in ("DMA", 0), ("Triton", 1 << 62):
        lanes.MIN_DMA_PIECE_BYTES = least_bytes
        for (name, (work, before)), limit, peer in zip(
            works.items(), contiguous, indexing, strict=True
        ):
            rate = pool.rate(work, before)
            quiet = products_a_second(pool)
            busy = products_a_second(
                pool, work if before == pool.wipe else lambda work=work: (store.clear(), work())
            )
            yield (
                f"| {name}, by {way} | {rate:.1f} | {limit:.1f} ({rate / limit:.0%}) "
                f"| {peer:.1f} ({rate / peer:.2f}x) | {1 - busy / quiet:.1%} |"
            )
        pool.check()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 32768])
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    print(torch.cuda.get_device_name() if arguments.device == "cuda" else "No GPU")
    for tokens in arguments.tokens:
        with contextlib.ExitStack() as stack:
            pool = Pool(arguments.device, tokens, 0)
            stack.enter_context(pool.agent)
            pool.fill()
            contiguous, indexing, on_device = plain_rates(pool)
            print(f"\n| {tokens:,} tokens | GB/s | Contiguous | Indexing | Matrix work slowed |")
            print("|---|---:|---:|---:|---:|")
            address = f"unix://{stack.enter_context(tempfile.TemporaryDirectory())}/store.sock"
            stack.enter_context(serve("--listen", address, "--memory", str(2 * pool.nbytes)))
            store = stack.enter_context(kvferry.connect(address))
            print(*store_rows(pool, store, contiguous, indexing), sep="\n")
            owner = stack.enter_context(Worker("benchmarks.gpu:Pool", arguments.device, tokens, 1))
            owner.fill()
            ticket, links = owner.offer(), set()

            def pull(pool=pool, ticket=ticket, links=links):
                links.add(pool.agent.pull(ticket, pool.region, pool.blocks).wait().link)

            rate = pool.rate(pull, pool.wipe)
            pool.check()
            print(
                f"| from another process, by {', '.join(links)} | {rate:.1f} "
                f"| {on_device:.1f} ({rate / on_device:.0%}) | | |"
            )


if __name__ == "__main__":
    main()
