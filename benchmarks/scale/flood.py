"""A hand-off's latency when all is quiet, and while both engines save as fast as they can."""

import contextlib
import random
import tempfile
import time

import numpy as np

from benchmarks.scale.engine import TOKEN_BYTES, Engine
from kvferry.bench.serving import serve
from kvferry.bench.worker import Worker, factory_name
from kvferry.settings import format_size

# The link, the prompt's tokens, and the hand-offs in each round.
CASES = [("shm", 256, 200), ("shm", 2048, 200), ("shm", 16_384, 70), ("tcp", 2048, 200)]
_MEAN_GAP_S = 0.005


@contextlib.contextmanager
def _engines(link, tokens):
    settings = {"links": link, "listen": "tcp://127.0.0.1:0" if link == "tcp" else None}
    with (
        tempfile.TemporaryDirectory() as folder,
        serve("--listen", f"unix://{folder}/store.sock", "--memory", "1GiB") as server,
        Worker(factory_name(Engine), server.addresses[0], tokens, 0, settings) as prefill,
        Worker(factory_name(Engine), server.addresses[0], tokens, 1, settings) as decode,
    ):
        prefill.fill()
        yield prefill, decode


def _hand_off(prefill, decode, count, dice):
    seconds = []
    decode.wipe()
    for _ in range(count):
        time.sleep(dice.uniform(0, 2 * _MEAN_GAP_S))
        ticket, lending_s = prefill.lend()
        seconds.append(lending_s + decode.pull(ticket))
    decode.check()
    return seconds


def measure(link, tokens, count, rounds):
    """Quiet and flooded rounds alternate, so that both meet the same noise."""
    quiet, flooded, dice, flooded_s, saved_bytes = [], [], random.Random(0), 0.0, 0
    with _engines(link, tokens) as engines:
        for is_on in True, False:  # a warm-up
            [engine.flood(is_on) for engine in engines]
            _hand_off(*engines, count // 4, dice)
        for _ in range(rounds):
            quiet += _hand_off(*engines, count, dice)
            saved_bytes -= sum(engine.flood(True) for engine in engines)
            began = time.perf_counter()
            flooded += _hand_off(*engines, count, dice)
            saved_bytes += sum(engine.flood(False) for engine in engines)
            flooded_s += time.perf_counter() - began
    return *(np.percentile(each, [50, 99]) for each in (quiet, flooded)), saved_bytes / flooded_s


def show(rounds):
    print("| Hand-off | Quiet p50, p99 | Flooded p50, p99 | Ratio of p99 | Saved meanwhile |")
    print("|---|---:|---:|---:|---:|")
    for link, tokens, count in CASES:
        quiet, flooded, rate = measure(link, tokens, count, rounds)
        cells = [f"{format_size(tokens * TOKEN_BYTES)} over {link}"]
        cells += [f"{1e3 * p50:.1f}, {1e3 * p99:.1f} ms" for p50, p99 in (quiet, flooded)]
        cells += [f"{flooded[1] / quiet[1]:.1f}", f"{rate / 1e9:.1f} GB/s"]
        print(f"| {' | '.join(cells)} |", flush=True)
