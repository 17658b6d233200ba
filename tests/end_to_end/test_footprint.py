"""Memory and descriptors stay where they should. Nothing here is timed."""

from pathlib import Path

import numpy as np
import pytest

import kvferry
from kvferry.bench.serving import serve
from kvferry.settings import MIB
from tests.support.agents import agent_pair, random_pages
from tests.support.remote import spawn
from tests.support.waiting import resources

pytestmark = pytest.mark.slow


def kernel_count(name, pid="self"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(name))


def test_the_server_stays_within_its_budget_and_overhead(address, monkeypatch, folder):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(folder))  # the worst case: it compiles its kernels
    budget, entries = 128 * MIB, 1_000_000
    with (
        serve("--listen", address, "--memory", "128MiB", "--http", "127.0.0.1:0") as server,
        kvferry.connect(address) as store,
    ):
        assert kernel_count("VmRSS", server.process.pid) < budget + 200 * MIB
        for start in range(0, entries, 10_000):
            keys = [f"{index:0120}" for index in range(start, start + 10_000)]
            store.put(keys, np.ones((10_000, 100), np.uint8))
        assert store.status()["tiers"]["memory"]["entries"] == entries
        random = np.random.default_rng(0)
        for step in range(300):
            assert store.put([f"mixed {step}"], [bytes(int(2 ** random.uniform(0, 25)))]) == [True]
        assert store.status()["tiers"]["memory"]["used_bytes"] <= budget
        assert kernel_count("VmHWM", server.process.pid) < budget + 200 * MIB + 300 * entries


class PeakMeter:
    def growth(self, action):
        Path("/proc/self/clear_refs").write_text("5")
        before = kernel_count("VmHWM")
        action()
        return kernel_count("VmHWM") - before

    def pull(self, link):
        with agent_pair(link) as (owner, reader):
            offered = owner.register(random_pages(owner, (4096, 32768)))
            wanted = reader.register(np.ones((4096, 32768), np.uint8))
            blocks = np.random.default_rng(0).permutation(4096)

            def move():
                reader.pull(owner.offer(offered, blocks).ticket, wanted, range(4096)).wait()

            move()  # maps the source
            return self.growth(move)

    def put_and_get(self):
        keys, rows = list(map(str, range(4096))), np.ones((4096, 32768), np.uint8)
        with kvferry.connect(memory="128MiB") as store:

            def move():
                store.clear()
                assert all(store.put(keys, rows))
                assert all(store.get(keys, into=rows))

            move()
            return self.growth(move)

    def control(self):
        return self.growth(lambda: np.ones(128 * MIB, np.uint8))


def test_no_staging_copy_is_made():
    with spawn(PeakMeter) as meter:
        assert meter.control() > 100 * MIB
        for growth in (*map(meter.pull, ("shm", "cma", "tcp")), meter.put_and_get()):
            assert growth < 8 * MIB


def test_descriptors_stay_flat_over_50_000_transfers():
    with agent_pair("tcp") as (owner, reader):
        offered, wanted = owner.register(np.ones(1)), reader.register(np.zeros(1))
        counts = []
        for _ in range(5):
            for _ in range(10_000):
                reader.pull(owner.offer(offered, [0]).ticket, wanted, [0]).wait()
            counts.append(resources()[0])
    assert max(counts) - min(counts) <= 2
