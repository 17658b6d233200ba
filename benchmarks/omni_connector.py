"""Put-to-get latency between two processes, beside vLLM-Omni's shared-memory connector.

scripts/setup vllm
VLLM_TARGET_DEVICE=cpu PYTHONPATH=.venv-vllm/omni .venv-vllm/bin/python -m benchmarks.omni_connector
"""

import multiprocessing
import os
import statistics
import time
from multiprocessing import resource_tracker

import torch
from vllm_omni.distributed.omni_connectors.factory import OmniConnectorFactory
from vllm_omni.distributed.omni_connectors.utils.config import ConnectorSpec

from kvferry.engines.omni import NAME, register
from kvferry.settings import KIB, MIB, format_size

NAMES = "SharedMemoryConnector", NAME
CASES = (4 * KIB, 0), (4 * MIB, 0), (4 * KIB, 1000), (4 * KIB, 10_000)  # bytes, unread chunks
ROUNDS, CHUNKS = 6, 50  # the first round warms up


def connectors(stage, run):
    extra = {"stage_id": stage, "namespace": run}
    return {
        name: OmniConnectorFactory.create_connector(ConnectorSpec(name, extra)) for name in NAMES
    }


def receive(pipe, run):
    """Polls without sleeping, or with `polls` off reads once it is told that the put is done."""
    ends = connectors(1, run)
    while order := pipe.recv():
        name, key, polls, value = order
        pipe.send(None)
        if not polls:
            pipe.recv()
        began = time.perf_counter()
        while not (found := ends[name].get("0", "1", key)):
            pass
        ended = time.perf_counter()
        assert found[0]["meta"] == {"finished": False, "chunk": value}
        assert bool((found[0]["hidden"] == value).all())
        pipe.send((began, ended))


def latency(pipe, connector, name, key, nbytes, polls, value):
    chunk = {
        "hidden": torch.full((nbytes // 2048, 1024), value, dtype=torch.bfloat16),
        "meta": {"finished": False, "chunk": value},
    }
    pipe.send((name, key, polls, value))
    pipe.recv()
    began = time.perf_counter()
    assert connector.put("0", "1", key, chunk)[0]
    put_s = time.perf_counter() - began
    if not polls:
        pipe.send(None)
    get_began, ended = pipe.recv()
    return ended - began if polls else put_s + ended - get_began


def main():
    torch.set_num_threads(1)
    register()
    resource_tracker.ensure_running()  # one for all stages, as in a pipeline
    run, (pipe, theirs) = os.urandom(4).hex(), multiprocessing.Pipe()
    receiver = multiprocessing.get_context("fork").Process(target=receive, args=(theirs, run))
    receiver.start()
    theirs.close()
    ends = connectors(0, run)
    try:
        for nbytes, unread in CASES:
            for name in NAMES:
                for number in range(unread):
                    assert ends[name].put("0", "1", f"{run}-unread_0_{number}", bytes(KIB))[0]
            for polls in True, False:
                samples = {name: [] for name in NAMES}
                for _ in range(ROUNDS):
                    for name in NAMES:
                        for n in range(CHUNKS):
                            case = ends[name], name, f"{run}_0_{n}", nbytes, polls, n
                            samples[name].append(latency(pipe, *case) * 1e6)
                peer, ours = (statistics.median(samples[name][CHUNKS:]) for name in NAMES)
                way = "polled" if polls else "put + get"
                print(
                    f"{format_size(nbytes)}, {unread:,} unread, {way}: "
                    f"{ours:,.0f} µs against {peer:,.0f} µs, {ours / peer:.0%}",
                    flush=True,
                )
    finally:
        for connector in ends.values():
            connector.close()
        pipe.send(None)
        receiver.join()


if __name__ == "__main__":
    main()
