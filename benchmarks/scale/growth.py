"""Each task at its full size and at a tenth, in new processes, with every byte checked.

Memory is the growth of the peak resident size, summed over both sides, beyond the bytes moved.
"""

import contextlib
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import kvferry
from benchmarks.scale.engine import TOKEN_BYTES, Engine
from kvferry.bench.harness import WrongBytesError, batches, private_memory
from kvferry.bench.serving import serve
from kvferry.bench.worker import Worker, factory_name
from kvferry.settings import GIB, KIB, MIB

_BLOCK_WORDS = 32 * KIB // 8
_CALLS_A_CLIENT = 10


def _status(pid):
    lines = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {words[0][:-1]: int(words[1]) * KIB for words in lines if words[-1] == "kB"}


class Meter:
    """Shared memory is left out: it is the payload, and is counted in each process that maps it."""

    def __init__(self, *processes):
        self._pids, self._times = [process.pid for process in processes], {}
        for pid in self._pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")
        self._before = self._peak()

    def _peak(self):
        return sum(each["VmHWM"] - each["RssShmem"] for each in map(_status, self._pids))

    def time(self, label, action, *arguments):
        began = time.perf_counter()
        action(*arguments)
        self._times.setdefault(label, []).append(time.perf_counter() - began)

    def results(self):
        grown = self._peak() - self._before
        return {label: (statistics.median(each), grown) for label, each in self._times.items()}


@contextlib.contextmanager
def _store(nbytes):
    with (
        tempfile.TemporaryDirectory() as folder,
        serve("--listen", f"unix://{folder}/store.sock", "--memory", str(nbytes)) as server,
        kvferry.connect(server.addresses[0]) as store,
    ):
        while _status(server.process.pid)["RssShmem"] < nbytes:  # it takes its budget at the start
            time.sleep(0.05)
        yield server.process, store


def _rows(numbers, words):
    return (np.asarray(numbers, np.int64)[:, np.newaxis] << 20) + np.arange(words)


class Client:
    def __init__(self, address, count):
        self._store = kvferry.connect(address)
        self._keys = [f"{index:064x}" for index in range(count)]
        self._rows, self._into = _rows(range(count), 32), np.ones((count, 32), np.int64)

    def put(self):
        for part in batches(len(self._keys)):
            self._store.put(self._keys[part], self._rows[part])

    def get(self):
        for part in batches(len(self._keys)):
            self._store.get(self._keys[part], into=self._into[part])

    def check(self):
        for part in batches(len(self._keys)):
            if not np.array_equal(self._rows[part], self._into[part]):
                raise WrongBytesError("An entry is missing or wrong.")
        self._into.fill(1)


def entries(count, rounds):
    with (
        _store(count * 256 // MIB * MIB + 2 * MIB) as (server, store),
        Worker(factory_name(Client), store.address, count) as client,
    ):
        meter = Meter(server, client.process)
        for _ in range(rounds):
            store.clear()
            meter.time("Put {:,} entries of 256 bytes", client.put)
            meter.time("Get them", client.get)
            client.check()
        return meter.results()


def _be_client(address, number, barrier, rounds):
    rows = _rows(range(number * 4, number * 4 + 4), 2 * KIB)
    with kvferry.connect(address) as store:
        for turn in range(rounds + 1):
            barrier.wait()
            for call in range(_CALLS_A_CLIENT):
                keys, into = [f"{number} {turn} {call} {at}" for at in range(4)], rows * 0
                store.put(keys, rows)
                store.get(keys, into=into)
                if not np.array_equal(rows, into):
                    barrier.abort()
            barrier.wait()
        barrier.wait()  # so that no exit is timed


def clients(count, rounds):
    """Each is a process. Only the server's memory counts."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload([__name__, "kvferry.cluster.connect"])
    barrier = forks.Barrier(count + 1, timeout=120)
    with _store(GIB) as (server, store):
        meter = Meter(server)
        for number in range(count):
            arguments = store.address, number, barrier, rounds
            forks.Process(target=_be_client, args=arguments, daemon=True).start()
        label = f"{{:,}} clients at once each put and get 64 KiB, {_CALLS_A_CLIENT} times"

        def turn():
            barrier.wait()
            barrier.wait()

        turn()
        for _ in range(rounds):
            meter.time(label, turn)
        results = meter.results()
        barrier.wait()
        for process in forks.active_children():
            process.join()
        return results


def prompt(tokens, rounds):
    with (
        _store(tokens * TOKEN_BYTES // MIB * MIB + 16 * MIB) as (server, store),
        Worker(factory_name(Engine), store.address, tokens, 0, {}) as prefill,
        Worker(factory_name(Engine), store.address, tokens, 1, {}) as decode,
    ):
        prefill.fill()
        meter = Meter(server, prefill.process, decode.process)
        steps = {"Hash, look up and load them": decode.load}
        steps["Hand them off"] = lambda: decode.pull(prefill.lend()[0])
        for _ in range(rounds):
            store.clear()
            meter.time("Hash and save {:,} tokens of 8 KiB", prefill.save)
            for label, step in steps.items():
                decode.wipe()
                meter.time(label, step)
                decode.check()
        return meter.results()


class End:
    def __init__(self, mebibytes, is_owner):
        self._agents = {
            link: kvferry.Agent(links=link, listen="tcp://127.0.0.1:0")
            for link in ("shm", "cma", "tcp")
        }
        allocate = self._agents["shm"].allocate if is_owner else private_memory
        self._memory = allocate(mebibytes * MIB).view(np.int64).reshape(-1, _BLOCK_WORDS)
        self._blocks = np.random.default_rng(int(is_owner)).permutation(len(self._memory))
        self._regions = {link: each.register(self._memory) for link, each in self._agents.items()}
        for position, block in enumerate(self._blocks if is_owner else ()):
            self._memory[block] = _rows([position], _BLOCK_WORDS)

    def offer(self, link):
        return self._agents[link].offer(self._regions[link], self._blocks).ticket

    def pull(self, link, ticket):
        self._agents[link].pull(ticket, self._regions[link], self._blocks).wait()

    def check_and_wipe(self):
        words = np.arange(_BLOCK_WORDS)
        for position, block in enumerate(self._blocks):
            if (self._memory[block] != words + (position << 20)).any():
                raise WrongBytesError(f"Block {position} is wrong.")
            self._memory[block] = 0


def transfer(mebibytes, rounds):
    results = {}
    with (
        Worker(factory_name(End), mebibytes, True) as owner,
        Worker(factory_name(End), mebibytes, False) as reader,
    ):

        def move(link):
            reader.pull(link, owner.offer(link))

        for link in "shm", "cma", "tcp":
            meter = Meter(owner.process, reader.process)
            for _ in range(rounds):
                meter.time(f"Pull {{:,}} MiB in blocks of 32 KiB over {link}", move, link)
                reader.check_and_wipe()
            results |= meter.results()
    return results


TASKS = {
    "entries": (entries, 1_000_000),
    "clients": (clients, 256),
    "prompt": (prompt, 128_000),
    "transfer": (transfer, 8192),
}


def show(names, rounds):
    print("| Work | Time | At a tenth | Ratio | Memory | At a tenth |\n|---|" + "---:|" * 5)
    for task, size in map(TASKS.get, names):
        tenth, full = task(round(size / 10), rounds), task(size, rounds)
        for label, (seconds, nbytes) in full.items():
            small_s, small_bytes = tenth[label]
            cells = [label.format(size), f"{1e3 * seconds:,.0f} ms", f"{1e3 * small_s:,.0f} ms"]
            cells += [f"{seconds / small_s:.1f}"]
            cells += [f"{each / MIB:,.1f} MiB" for each in (nbytes, small_bytes)]
            print(f"| {' | '.join(cells)} |", flush=True)
