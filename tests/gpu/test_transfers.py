"""CUDA tensors through the public calls. It uses the machine's GPU, or else a simulated one."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kvferry
from kvferry.bench.serving import serve
from kvferry.errors import (
    DeviceError,
    LayoutError,
    LeaseEndedError,
    PeerError,
    TransferCancelledError,
)
from kvferry.memory import staging
from kvferry.memory.gpu import device, ipc, lanes, pinning
from kvferry.settings import KIB, MIB
from kvferry.transfer.links.nixl.link import rdma_devices
from kvferry.transfer.protocol import Finish
from tests.support.agents import LOOPBACK, Gate, random_bytes
from tests.support.gpus import any_gpu, needs_cuda
from tests.support.interrupts import fail_once
from tests.support.remote import spawn
from tests.support.waiting import eventually, freeze

pytestmark = pytest.mark.slow


def on_gpu(gpu, values):
    values = torch.as_tensor(values)
    tensor = gpu.zeros(values.shape, values.dtype)
    gpu.write(tensor, values)
    return tensor


def move(owner, source, reader, target, blocks=None):
    blocks = range(len(source)) if blocks is None else blocks
    offer = owner.offer(owner.register(source), blocks)
    return reader.pull(offer.ticket, reader.register(target), range(len(blocks))).wait()


class GpuOwner:
    def __init__(self, settings):
        self.agent, self.gpu = kvferry.Agent(**settings), any_gpu()

    def offer(self, blocks):
        """Three layers of two heads. Their values are written only after the offer returns."""
        self.gpu.keep_busy(0.3)
        layers = [self.gpu.zeros((8, 2, 2, 16, 64), torch.bfloat16) for _ in range(3)]
        for number, layer in enumerate(layers):
            for block in range(8):
                self.gpu.write(layer[block], 10 * number + block + 1)
        pages = kvferry.paged_kv([each.unbind(1) for each in layers], "block head token dim")
        return self.agent.offer(self.agent.register(pages), blocks).ticket


@pytest.mark.parametrize("settings", [{}, {"links": "tcp", "listen": LOOPBACK}])
def test_between_processes_and_layouts(gpu, settings):
    target = gpu.zeros((3, 2, 2, 32, 2, 64), torch.bfloat16)
    pages = kvferry.paged_kv([each.unbind() for each in target], "block token head dim")
    with spawn(GpuOwner, settings) as owner, kvferry.Agent() as reader:
        transfer = reader.pull(owner.offer([5, 1, 2, 7]), reader.register(pages), [1, 0]).wait()
    assert transfer.link == settings.get("links", "cuda-ipc")
    by_token = torch.tensor([[3, 8], [6, 2]]).repeat_interleave(16, dim=1)
    expected = 10 * torch.arange(3).view(3, 1, 1, 1, 1, 1) + by_token.view(1, 1, 2, 32, 1, 1)
    assert torch.equal(gpu.read(target), expected.bfloat16().expand(target.shape))


@pytest.mark.parametrize("links", ["shm", "tcp"])
@pytest.mark.parametrize("size", [3, 272, 4 * KIB, 100 * KIB + 16, 5 * MIB + 1])
def test_the_store(gpu, links, size):
    values, keys = random_bytes((6, size)), list("abc")
    source, target = on_gpu(gpu, values), gpu.zeros((4, size))
    with kvferry.connect(memory="32MiB", links=links) as store:
        assert store.put(keys, source[::2]) == [True] * 3
        assert store.get(keys) == [row.tobytes() for row in values[::2]]  # not just a round trip
        hits = store.get(["c", "absent", "a", "b"], into=list(target))
        assert (hits, store.link) == ([True, False, True, True], links)
    assert np.array_equal(gpu.read(target), values[[4, 0, 0, 2]] * np.array(hits)[:, None])


@pytest.mark.parametrize("link", ["shm", "cma", "tcp"])
def test_from_the_host_to_the_gpu_and_back(gpu, link):
    with kvferry.Agent() as engine, kvferry.Agent(links=[link, "tcp"]) as host:
        source, back = host.allocate((40, 300 * KIB)), np.zeros((40, 300 * KIB), np.uint8)
        source[:], there = random_bytes(source.shape), gpu.zeros(source.shape)
        assert move(host, source, engine, there).link == link
        transfer = move(engine, there, host, back)
    assert (transfer.link, np.array_equal(back, source)) == ("tcp", True)


@pytest.mark.parametrize("links", ["cuda-ipc", "tcp"])
def test_copies_are_ordered_after_the_engines_stream(gpu, links):
    source, target = gpu.zeros((4, KIB)), gpu.zeros((4, KIB))
    with kvferry.Agent(links=links) as owner, kvferry.Agent() as reader:
        offered, wanted = owner.register(source), reader.register(target)
        gpu.keep_busy(0.1), gpu.write(source, 7)
        offer = owner.offer(offered, range(4))
        gpu.keep_busy(0.2), gpu.write(target, 1)  # the blocks' previous use
        reader.pull(offer.ticket, wanted, range(4)).wait()
    assert (gpu.read(target) == 7).all()


def test_the_store_waits_for_the_engines_stream(gpu):
    rows = gpu.zeros((1, KIB))
    with kvferry.connect(memory="1MiB") as store:
        store.put(["warm"], rows)
        gpu.keep_busy(0.1), gpu.write(rows, 7)
        store.put(["key"], rows)
        gpu.keep_busy(0.1), gpu.write(rows, 1)
        store.get(["key"], into=rows)
    assert (gpu.read(rows) == 7).all()


def test_a_copy_does_not_wait_for_later_work_nor_a_cancellation_for_earlier(gpu):
    source, target = on_gpu(gpu, random_bytes((4, MIB))), gpu.zeros((4, MIB))
    with kvferry.Agent() as owner, kvferry.Agent() as reader:
        offered, wanted = owner.register(source), reader.register(target)
        tickets = [owner.offer(offered, range(4)).ticket for _ in range(2)]
        before = reader.pull(tickets[0], wanted, range(4))
        gpu.keep_busy(2)
        busy = wanted.site.gpu.work_so_far()
        after = reader.pull(tickets[1], wanted, range(4))
        before.wait(), after.cancel()
        with pytest.raises(TransferCancelledError):
            after.wait()
        assert not busy.done()
    assert torch.equal(gpu.read(target), gpu.read(source))


def test_more_transfers_than_buffers_both_ways_and_each_far_larger_than_one(gpu, monkeypatch):
    _ = staging.sending.arena, staging.receiving.arena  # at their usual size
    monkeypatch.setattr(staging, "HALF_BYTES", 64 * KIB)
    values = random_bytes((24, 2 * MIB))
    source, target = on_gpu(gpu, values), gpu.zeros(values.shape)
    agents = [kvferry.Agent(links="tcp") for _ in range(6)]

    def pull(row):
        part = slice(row, row + 1)
        move(agents[row % 6], source[part], agents[(row // 6 + row + 1) % 6], target[part])

    with ThreadPoolExecutor(24) as threads:
        list(threads.map(pull, range(24)))
    for agent in agents:
        agent.close()
    assert np.array_equal(gpu.read(target), values)


def test_a_read_that_outlives_its_lease_is_wiped(gpu, monkeypatch):
    source, target = on_gpu(gpu, random_bytes((2, MIB))), on_gpu(gpu, random_bytes((3, MIB), 1))
    gate = Gate().before_sending(monkeypatch, Finish)
    with kvferry.Agent() as owner, kvferry.Agent() as reader:
        offer = owner.offer(owner.register(source), [0, 1])
        transfer = reader.pull(offer.ticket, reader.register(target), [2, 0])
        gate.await_arrival(), offer.cancel(), gate.open()
        with pytest.raises(LeaseEndedError):
            transfer.wait(10)
    assert gpu.read(target).count_nonzero(dim=1).tolist() == [0, MIB, 0]


def test_a_large_store_is_staged_until_it_is_pinned(gpu):
    values = random_bytes((3, 30 * MIB))  # the third lies across two pinned ranges
    source, target = on_gpu(gpu, values), gpu.zeros(values.shape)
    with kvferry.connect(memory=2 * pinning.STEP_BYTES) as store:
        store.put(list("abc"), source)
        assert store.link_reason == "shm is staged, as it is still being pinned"
        eventually(lambda: store.get(["a"], into=target[:1]) and not store.link_reason)
        store.get(list("abc"), into=target)
    assert np.array_equal(gpu.read(target), values)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two NVIDIA GPUs")
def test_to_another_gpu():
    target = torch.zeros(3, 2, 1, 2, 16, 64, dtype=torch.bfloat16, device="cuda:1")
    pages = kvferry.paged_kv([each.unbind() for each in target], "block head token dim")
    with spawn(GpuOwner, {}) as owner, kvferry.Agent() as reader:
        reader.pull(owner.offer([5]), reader.register(pages), [0]).wait()
    assert target.unique().tolist() == [6, 16, 26]


@needs_cuda
@pytest.mark.skipif(not rdma_devices(), reason="needs an RDMA adapter")
def test_rdma_between_gpus():
    settings = {"links": "nixl", "token": "secret"}
    source = torch.from_numpy(random_bytes((4, MIB))).cuda()
    with kvferry.Agent(**settings) as owner, kvferry.Agent(**settings) as reader:
        target = torch.zeros_like(source)
        offer = owner.offer(owner.register(source, lasting=True), range(4))
        reader.pull(offer.ticket, reader.register(target, lasting=True), range(4)).wait()
    assert torch.equal(source, target)


def test_tensors_on_two_devices_are_refused(gpu):
    with pytest.raises(LayoutError, match="several devices"):
        kvferry.paged_kv([(gpu.zeros((2, 4)), torch.zeros(2, 4, dtype=torch.uint8))], "block dim")


@pytest.mark.parametrize(
    ("axes", "shape", "refusals", "call"),
    [
        ("block head token dim", (64, 8, 16, 128), {}, "cuMemcpyBatchAsync"),
        ("block head token dim", (64, 8, 16, 128), {"cuMemcpyBatchAsync": "absent"}, "launch"),
        ("block head token dim", (64, 8, 16, 128), {"cuMemcpyBatchAsync": 801}, "launch"),
        ("block token head dim", (64, 16, 8, 128), {}, "launch"),
    ],
)
def test_a_plan_over_all_layers_is_one_launch(simulated, monkeypatch, axes, shape, refusals, call):
    monkeypatch.setattr(device.gpu_at(0)._context, "refuses_batches", False)
    simulated.refusals |= refusals
    layers = [[simulated.zeros(shape, torch.float16) for _ in "kv"] for _ in range(8)]
    with kvferry.Agent() as host, kvferry.Agent() as engine:
        source = host.allocate((8, 2, 8, 8, 16, 128), torch.float16).normal_()
        pages = kvferry.paged_kv([each.unbind() for each in source], "block head token dim")
        target = engine.register(kvferry.paged_kv(layers, axes))
        offer = host.offer(host.register(pages), range(8))
        copies, calls = simulated.copies, simulated.calls[call]
        engine.pull(offer.ticket, target, range(0, 64, 8)).wait()
    assert (simulated.copies - copies, simulated.calls[call] - calls) == (1, 1)
    arrived = simulated.read(layers[5][1])[::8]
    assert torch.equal(arrived if shape[1] == 8 else arrived.transpose(1, 2), source[5, 1])


def test_a_long_plan_takes_several_tables(simulated, monkeypatch):
    monkeypatch.setattr(lanes, "_TABLE_ROWS", 100)
    values = random_bytes((2000, 64))
    target = simulated.zeros((1000, 64))
    with kvferry.Agent() as owner, kvferry.Agent() as reader:
        move(owner, on_gpu(simulated, values), reader, target, range(0, 2000, 2))
    assert np.array_equal(simulated.read(target), values[::2])


def test_a_store_stays_pinned_through_a_stall_and_is_unpinned_with_its_client(simulated, address):
    rows = simulated.zeros((1, 8))
    with kvferry.Agent() as agent:
        agent.register(rows)  # which pins the staging pools
    gc.collect()
    before = set(simulated.pinned)
    with (
        serve("--listen", address, "--memory", "8MiB") as server,
        kvferry.connect(address, timeout_s=0.2) as store,
    ):
        store.put(["key"], rows)
        pins, frozen = simulated.calls["cuMemHostRegister_v2"], freeze(server.process)
        with pytest.raises(PeerError):
            store.get(["key"], into=rows)
        time.sleep(2.6)  # two heartbeats
        frozen.resume()
        assert store.get(["key"], into=rows) == [True]
        assert simulated.calls["cuMemHostRegister_v2"] == pins
    eventually(lambda: set(simulated.pinned) <= before)


def test_a_lane_that_can_make_no_event_still_waits_for_its_work(simulated):
    target, done = simulated.zeros((1, 8)), []

    def enqueue_work(lane):
        simulated._enqueue(lane._stream, lambda: (time.sleep(0.1), done.append(target)))
        simulated.refusals["cuEventCreate"] = 2

    with pytest.raises(DeviceError):
        device.gpu_at(0).run_on_lane(enqueue_work)
    assert done


def test_an_interrupted_lane_still_waits_for_its_work(simulated, monkeypatch):
    done = []

    def enqueue_work(lane):
        simulated._enqueue(lane._stream, lambda: (time.sleep(0.1), done.append(True)))
        fail_once(monkeypatch, lane, "event", KeyboardInterrupt())

    with pytest.raises(KeyboardInterrupt):
        device.gpu_at(0).run_on_lane(enqueue_work)
    assert done


def test_a_store_that_cannot_be_pinned_is_staged(simulated):
    values = random_bytes((2, 5 * MIB))
    source, target = on_gpu(simulated, values), simulated.zeros(values.shape)
    with kvferry.Agent() as agent, kvferry.connect(memory="16MiB") as store:
        agent.register(source)
        simulated.refusals["cuMemHostRegister_v2"] = 2
        store.put(["a", "b"], source), store.get(["a", "b"], into=target)
        assert store.link_reason.startswith("shm is staged, as it cannot be pinned")
        simulated.refusals.clear()
        store.get(["a", "b"], into=target)
        assert not store.link_reason
    assert np.array_equal(simulated.read(target), values)


@pytest.mark.parametrize(
    ("call", "reason"),
    [("cuIpcGetMemHandle", "CUDA cannot share"), ("cuIpcOpenMemHandle_v2", "cannot be mapped")],
)
def test_without_ipc_the_socket_serves(simulated, call, reason):
    simulated.refusals[call] = 1
    values, target = random_bytes((2, KIB)), simulated.zeros((2, KIB))
    with kvferry.Agent() as owner, kvferry.Agent() as reader:
        offered, wanted = owner.register(on_gpu(simulated, values)), reader.register(target)
        for _ in range(2):
            asked = simulated.calls[call]
            transfer = reader.pull(owner.offer(offered, [0, 1]).ticket, wanted, [0, 1]).wait()
        assert simulated.calls[call] == asked  # it is not tried again
    assert (transfer.link, transfer.fell_back) == ("tcp", True)
    assert reason in transfer.link_reason
    assert np.array_equal(simulated.read(target), values)


def test_a_process_does_not_open_its_own_handle(simulated, monkeypatch):
    monkeypatch.setattr(ipc, "open_allocation", simulated.open_own)
    simulated.refusals["cuIpcOpenMemHandle_v2"] = 201
    source, target = on_gpu(simulated, random_bytes((2, 8))), simulated.zeros((2, 8))
    with kvferry.Agent() as owner, kvferry.Agent() as reader:
        assert move(owner, source, reader, target).link == "cuda-ipc"
    assert torch.equal(simulated.read(target), simulated.read(source))


def test_a_freed_allocation_is_closed_by_its_readers(simulated):
    with kvferry.Agent() as owner, kvferry.Agent() as reader:
        region = owner.register(simulated.zeros((2, 8)))
        target = reader.register(simulated.zeros((2, 8)))
        reader.pull(owner.offer(region, [0]).ticket, target, [0]).wait()
        calls = simulated.calls
        assert calls["cuIpcCloseMemHandle"] < calls["cuIpcOpenMemHandle_v2"]
        closed = calls["cuIpcCloseMemHandle"]
        region.close()
        eventually(lambda: calls["cuIpcCloseMemHandle"] > closed)


def test_a_gpus_error_fails_the_transfer_and_is_never_taken_for_bytes(simulated):
    source, target = simulated.zeros((1, 8)), np.zeros((1, 8), np.uint8)
    with kvferry.Agent() as owner, kvferry.Agent() as reader, kvferry.connect() as store:
        offer = owner.offer(owner.register(source), [0])
        simulated.refusals["cuMemcpyHtoDAsync_v2"] = 700
        with pytest.raises(PeerError):
            reader.pull(offer.ticket, reader.register(target), [0]).wait()
        with pytest.raises(DeviceError, match="CUDA error 700"):
            store.put(["key"], source)
        assert (store.contains(["key"]), target.any()) == ([False], False)
