"""The time of one call on a single small block, through each interface."""

import itertools
import statistics
import tempfile
import time

import numpy as np

import kvferry
from kvferry.bench.cases import CASES
from kvferry.bench.harness import median_seconds
from kvferry.bench.serving import serve
from kvferry.bench.worker import Worker

BLOCK_BYTES = 4096
REPEATS, ROUNDS = 500, 3
PAUSE_S = 0.002  # by then the other side is asleep


class Owner:
    def __init__(self, options):
        self.agent = kvferry.Agent(**options.get("settings", {}))
        shape = 1, BLOCK_BYTES
        pages = self.agent.allocate(shape) if options.get("allocate") else np.empty(shape, "u1")
        pages[:] = 1
        self.region = self.agent.register(pages)

    def offers(self, count):
        return [self.agent.offer(self.region, [0]).ticket for _ in range(count)]


def both_ways(action):
    pauses = lambda: None, lambda: time.sleep(PAUSE_S)
    return [median_seconds(action, REPEATS, before_each=pause) for pause in pauses]


def pulls(options):
    settings, target = options.get("settings", {}), np.zeros((1, BLOCK_BYTES), np.uint8)
    with Worker(f"{__spec__.name}:Owner", options) as owner, kvferry.Agent(**settings) as agent:
        region, tickets = agent.register(target), iter(owner.offers(2 * REPEATS + 4))
        times = both_ways(lambda: agent.pull(next(tickets), region, [0]).wait())
    assert target.all()
    return {"pull": times}


def store_calls(address):
    row, into = np.ones((1, BLOCK_BYTES), np.uint8), np.zeros((1, BLOCK_BYTES), np.uint8)
    keys = map(str, itertools.count())
    with (
        serve("--listen", address, "--memory", "256MiB") as server,
        kvferry.connect(server.addresses[0]) as store,
    ):
        time.sleep(1)  # a new store is still faulting in its memory
        times = {
            "put": both_ways(lambda: store.put([next(keys)], row)),
            "get": both_ways(lambda: store.get(["0"], into=into)),
            "contains": both_ways(lambda: store.contains(["0"])),
        }
    assert into.all()
    return times


def print_rows(label, measure, argument):
    runs = [measure(argument) for _ in range(ROUNDS)]
    for call in runs[0]:
        medians = map(statistics.median, zip(*(run[call] for run in runs), strict=True))
        print(f"| `{call}` {label} | {' | '.join(f'{each * 1e6:,.0f}' for each in medians)} |")


def main():
    print("| Call, µs | Back to back | After a pause |\n|---|---:|---:|")
    for link in ("shm", "cma", "tcp"):
        print_rows(f"by `{link}`", pulls, CASES[link].options)
    with tempfile.TemporaryDirectory() as folder:
        print_rows("on one host", store_calls, f"unix://{folder}/store.sock")
    print_rows("over TCP", store_calls, "tcp://127.0.0.1:0")


if __name__ == "__main__":
    main()
