"""How long commands take to start, and the first request of a new process against later ones."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import numpy as np

import kvferry
from benchmarks.vllm_servers import MODEL, milliseconds, print_table
from kvferry.bench.harness import payload, private_memory
from kvferry.bench.serving import serve
from kvferry.bench.worker import Worker
from kvferry.settings import KIB

STARTS, REQUESTS = 3, 6
ENTRIES, ENTRY_BYTES = 64, 256 * KIB
SEEN_TOKENS, NEW_TOKENS = 512, 16


def seconds_of(function, *args, **options):
    start = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - start


class Client:
    def __init__(self, address):
        self.store = kvferry.connect(address)

    def time(self):
        rows = payload(ENTRIES * ENTRY_BYTES).reshape(ENTRIES, -1)
        into, times = private_memory(rows.nbytes).reshape(rows.shape), []
        for request in range(REQUESTS):
            keys = [f"{request} {number}" for number in range(ENTRIES)]
            into.fill(0)
            times.append(
                (seconds_of(self.store.put, keys, rows), seconds_of(self.store.get, keys, into))
            )
            if not np.array_equal(rows, into):
                raise RuntimeError("The entries did not come back.")
        return times


class Model:
    def __init__(self, address):
        from kvferry.demo.models import load_model
        from kvferry.engines.transformers import PrefixCache

        self.cache = PrefixCache(load_model(MODEL), address)

    def generate(self, seed, tokens):
        """The call's time, and kvferry's lookup and load within it."""
        import torch

        seen, new = (np.random.default_rng(n).integers(3, 40_000, SEEN_TOKENS) for n in (0, seed))
        prompt = torch.tensor(np.append(seen, new)[None, :tokens])
        options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 1}
        seconds = seconds_of(self.cache.generate, prompt, **options)
        (record,) = self.cache.last.records
        if seed and self.cache.last.reused_tokens != SEEN_TOKENS:
            raise RuntimeError("The prefix was not reused.")
        return seconds, record.lookup_s + record.load_s


@contextmanager
def new_store():
    with (
        tempfile.TemporaryDirectory() as folder,
        serve("--listen", f"unix://{folder}/store.sock", "--memory", "256MiB") as server,
    ):
        yield server.addresses[0]


def rows_of(names, times):
    """`times` is by start, request and name."""
    for name, table in zip(names, np.moveaxis(times, 2, 0), strict=True):
        yield name, milliseconds(np.median(table[:, 0])), milliseconds(np.median(table[:, 1:]))


def commands(address):
    for arguments in ["-c", "import kvferry"], ["-m", "kvferry", "status", address]:
        command = [sys.executable, *arguments]
        times = [seconds_of(subprocess.check_output, command) for _ in range(11)]
        yield " ".join(arguments[1:3]), milliseconds(statistics.median(times))


def main():
    of_store, of_model = [], []
    for _ in range(STARTS):
        with new_store() as address, Worker("benchmarks.starts:Client", address) as client:
            of_store.append(client.time())
    with new_store() as address:
        print_table("A whole process", ("Command", "Median"), commands(address))
        with Worker("benchmarks.starts:Model", address) as model:
            model.generate(0, SEEN_TOKENS)
        for start in range(STARTS):
            with Worker("benchmarks.starts:Model", address) as model:
                seeds = range(1 + start * REQUESTS, 1 + (start + 1) * REQUESTS)
                of_model.append([model.generate(seed, SEEN_TOKENS + NEW_TOKENS) for seed in seeds])
    rows = [
        *rows_of(["A put of 16 MiB", "Its get"], of_store),
        *rows_of(["PrefixCache, 512 tokens of 528 stored", "Its lookup and load"], of_model),
    ]
    print_table("In a new process", ("Request", "First", "Later"), rows)


if __name__ == "__main__":
    main()
