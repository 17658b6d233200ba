"""A cluster's lookups, the loss of a node under load, and placement on 1,000 nodes."""

import argparse
import itertools
import os
import statistics
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

import kvferry
from benchmarks.remote_stores import start_cluster
from kvferry.bench.harness import median_seconds
from kvferry.cluster.messages import Card
from kvferry.cluster.placement import Placement
from kvferry.settings import GIB, KIB, MIB
from kvferry.store.messages import pack_keys


def random_keys(count):
    return np.frombuffer(os.urandom(32 * count), "V32").tolist()


def lookups():
    keys, times = random_keys(512), defaultdict(list)
    with ExitStack() as stack:
        one, (node,) = start_cluster(stack, 1, 64 * MIB)
        addresses = {
            "one store, by its own address": node.addresses[0],
            "a cluster of one node": one,
            "three nodes": start_cluster(stack, 3, 64 * MIB)[0],
            "three nodes, two replicas": start_cluster(stack, 3, 64 * MIB, 2)[0],
        }
        stores = {
            name: stack.enter_context(kvferry.connect(address, first_tier="off"))
            for name, address in addresses.items()
        }
        for _, (name, store) in itertools.product(range(15), stores.items()):
            store.put(keys, np.zeros((512, 64), np.uint8))
            times[name].append(median_seconds(lambda store=store: store.contains(keys), 300))
            assert all(store.contains(keys))
    for name, seconds in times.items():
        print(f"512 lookups, {name}: {statistics.median(seconds) * 1e6:.0f} µs")


def kill():
    def batch(name):
        keys = [f"{name} {index}" for index in range(16)]
        return keys, np.add.outer(np.array([*map(hash, keys)]), np.arange(64 * KIB // 8))

    def check(name):
        keys, rows = batch(name)
        found = np.array(store.get(keys, into=(into := np.zeros_like(rows))))
        return np.array([(~found).sum(), (into != rows)[found].any(axis=1).sum()])

    def work(thread):
        faults, longest_s = np.zeros(2, int), 0.0
        for number in range(150):
            name, began = f"{thread} {number}", time.perf_counter()
            assert all(store.put(*batch(name)))
            store.flush()
            flushed.append(name)
            faults += check(flushed[number])
            longest_s = max(longest_s, (time.perf_counter() - began) * halfway.is_set())
            if len(flushed) >= 300:
                halfway.set()
        return faults, longest_s

    flushed, halfway = [], threading.Event()
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        address, nodes = start_cluster(stack, 3, 700 * MIB, 2)
        store = stack.enter_context(kvferry.connect(address, first_tier="off"))
        running = threads.map(work, range(4))
        halfway.wait(60)
        nodes[0].process.kill()
        faults, longest = zip(*running, strict=True)
        missed, wrong = sum(faults) + sum(map(check, flushed))
    print(
        f"{16 * len(flushed):,} entries flushed, {missed} missed, {wrong} wrong; "
        f"from the kill on, the longest put, flush and get took {max(longest) * 1e3:.0f} ms"
    )


def placement():
    many, few = pack_keys(0, random_keys(1_000_000)), pack_keys(0, random_keys(512))
    for count, sizes, replicas in (
        (1000, [1], 1),
        (1000, [1, 2, 4], 1),
        (1000, [1, 2, 4], 2),
        (10_000, [1, 2, 4], 2),
    ):
        capacities = np.resize(sizes, count) * GIB
        cards = [Card(os.urandom(16), size, replicas) for size in capacities.tolist()]
        ring = Placement(cards, replicas)

        def plan(ring=ring):
            return ring.split(few, ring.place(few).owners)[0]

        line = f"{count:,} nodes of sizes {sizes}, {replicas} replicas: 512 keys are placed in "
        line += f"{median_seconds(plan, 50) * 1e3:.2f} ms, on {len(plan())} nodes"
        if count == 1000:
            owners, fewer = ring.place(many).owners, Placement(cards[:-1], replicas)
            shares = np.bincount(owners.ravel()) / owners.size / (capacities / capacities.sum())
            moved = (fewer.place(many).owners != owners).any(axis=1)
            line += f"; shares {shares.min():.2f}x to {shares.max():.2f}x; losing a node moves "
            line += f"{(moved & (owners != count - 1).all(axis=1)).sum()} keys that it did not have"
        print(line)


if __name__ == "__main__":
    works = {work.__name__: work for work in (lookups, kill, placement)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", help=f"any of {', '.join(works)}; default: all")
    for name in parser.parse_args().works or works:
        works[name]()
