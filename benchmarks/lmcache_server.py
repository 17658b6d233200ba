"""LMCache's clients against their usual servers and ours, in turns. Prints Markdown tables.

"No store" is a server that keeps nothing: it shows about what the client and the kernel allow.
"""

import argparse
import itertools
import socket
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack

import numpy as np
import psutil
import redis

from benchmarks.processes import HOST, free_port, running
from kvferry.fronts.lmcache import lm
from kvferry.settings import KIB, MIB, format_size, parse_size

SIZES = 64 * KIB, MIB, 8 * MIB
TOTAL_BYTES = 256 * MIB
WORKS = "put", "overwrite", "get"
PYTHON = sys.executable, "-m"
OURS = *PYTHON, "kvferry", "serve", "--listen", f"tcp://{HOST}:0", "--memory", "1GiB"
SERVERS = {
    "lm": {
        "kvferry": lambda port: [*OURS, "--lm", f"{HOST}:{port}"],
        "LMCache": lambda port: [*PYTHON, "lmcache.v1.server", HOST, port, "cpu"],
        "No store": lambda port: [*PYTHON, __spec__.name, "--serve-nothing", port],
    },
    "resp": {
        "kvferry": lambda port: [*OURS, "--resp", f"{HOST}:{port}"],
        "Redis": lambda port: ["redis-server", "--save", "", "--bind", HOST, "--port", port],
    },
}


def serve_nothing(port):
    """Every chunk lands in one buffer, and every get is answered from it."""
    buffer, record, nbytes = memoryview(bytearray(max(SIZES))), b"", 0
    with socket.create_server((HOST, port)) as listener:
        while True:
            with listener.accept()[0] as client:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while header := client.recv(lm.REQUEST.size, socket.MSG_WAITALL):
                    command, head, dims, _ = lm.REQUEST.unpack(header)
                    if command == lm.PUT:
                        record, nbytes = head + dims, int.from_bytes(head[:4], "little")
                        client.recv_into(buffer, nbytes, socket.MSG_WAITALL)
                    else:
                        payload = buffer[: nbytes if command == lm.GET else 0]
                        client.sendmsg([lm.REPLY.pack(200, record), payload])


def cpu_seconds(process):
    """To the nanosecond, from the process's own clock."""
    return time.clock_gettime(~process.pid << 3 | 2)


def one_turn(engine, connector, chunks, keys, process, verifies):
    """For each work, its seconds on the clock and on the server's CPU."""
    from benchmarks.lmcache_clients import bytes_of

    got = []

    async def put():
        if connector.support_batched_put():
            await connector.batched_put(keys, chunks)
            return
        for key, chunk in zip(keys, chunks, strict=True):
            await connector.put(key, chunk)
        assert await connector.exists(keys[-1])  # a put has no reply

    async def get():
        if connector.support_batched_get():
            got.extend(await connector.batched_get(keys))
        else:
            got.extend([await connector.get(key) for key in keys])

    times = {}
    for work, action in zip(WORKS, (put, put, get), strict=True):
        cpu, start = cpu_seconds(process), time.perf_counter()
        engine.run(action())
        times[work] = time.perf_counter() - start, cpu_seconds(process) - cpu
    for chunk, copy in zip(chunks, got, strict=True):
        assert not verifies or np.array_equal(bytes_of(chunk), bytes_of(copy))
        bytes_of(copy)[:] = 0
        copy.ref_count_down()
    return times


def measure(scheme, size, rounds, nodelay):
    """The servers start afresh for each size, since LMCache's never evicts."""
    from benchmarks.lmcache_clients import Engine, key_of

    engine, numbers, runs = Engine(size, 0.6), itertools.count(), defaultdict(list)
    chunks = [engine.chunk(seed) for seed in range(TOTAL_BYTES // size)]
    with ExitStack() as stack:
        stack.callback(engine.close)
        clients = {}
        for name, command in SERVERS[scheme].items():
            port, others = free_port(), psutil.Process().children()
            stack.enter_context(running(command(port), port))
            (process,) = set(psutil.Process().children()) - set(others)
            connector = stack.enter_context(engine.connected(f"{scheme}://{HOST}:{port}"))
            if nodelay and scheme == "lm":
                connector.client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            clients[name] = connector, process
        for number in range(1 + rounds):
            for name, (connector, process) in clients.items():
                if name == "Redis":  # its LRU can evict a new key, and a miss hangs this client
                    redis.Redis(HOST, connector.port).flushall()
                keys = [key_of(next(numbers)) for _ in chunks]
                times = one_turn(engine, connector, chunks, keys, process, name != "No store")
                for work in WORKS if number else ():  # the first round warms up
                    runs[name, work].append(times[work])
    return {task: list(map(statistics.median, zip(*runs[task], strict=True))) for task in runs}


def print_table(scheme, arguments):
    """After each other server comes how many times faster we are."""
    ours, *others = names = list(SERVERS[scheme])
    print(f"\n| {scheme}://, GB/s | {' | '.join(names)} | Cores used by {ours}, {others[0]} |")
    print(f"|---|{'---:|' * (len(names) + 1)}")
    for size in arguments.sizes:
        medians = measure(scheme, size, arguments.rounds, arguments.nodelay)
        for work in WORKS:
            times = [medians[name, work] for name in names]
            own, *rates = [TOTAL_BYTES / seconds / 1e9 for seconds, _ in times]
            cells = [f"{own:.2f}", *(f"{rate:.2f} ({own / rate:.2f}x)" for rate in rates)]
            cores = ", ".join(f"{cpu / seconds:.1f}" for seconds, cpu in times[:2])
            print(f"| {work} {format_size(size)} | {' | '.join(cells)} | {cores} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemes", nargs="*", help="lm or resp; default: both")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--sizes", type=parse_size, nargs="+", default=SIZES)
    parser.add_argument("--nodelay", action="store_true", help="not stock: for the lm:// client")
    parser.add_argument("--serve-nothing", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve_nothing:
        serve_nothing(arguments.serve_nothing)
    for scheme in arguments.schemes or SERVERS:
        print_table(scheme, arguments)


if __name__ == "__main__":
    main()
