"""The contract that every link keeps."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kvferry
from kvferry.errors import LinkError
from kvferry.transfer import pool, routing, striping
from kvferry.transfer.links import tcp
from kvferry.transfer.peer import SESSIONS_PER_PEER
from kvferry.transfer.protocol import MAX_LANES
from tests.support.agents import (
    LINK_SETTINGS,
    LOOPBACK,
    agent_pair,
    random_bytes,
    random_pages,
    reader_for,
)
from tests.support.remote import RemoteAgent, spawn
from tests.support.waiting import resources


def move(agents, source, blocks, target, targets, **options):
    owner, reader = agents
    offer = owner.offer(owner.register(source), blocks)
    transfer = reader.pull(offer.ticket, reader.register(target), targets, **options).wait()
    assert offer.wait(10) == "pulled"
    return transfer


@pytest.mark.parametrize(
    ("count", "size"), [(0, 8), (1, 1), (3000, 7), (1500, 4097), (3, 3_000_001)]
)
def test_scattered_blocks_arrive_and_nothing_else_is_written(agents, count, size):
    source = random_pages(agents[0], (count + 2, size))
    target = np.zeros((2 * count + 1, size), np.uint8)
    random = np.random.default_rng(0)
    blocks, targets = (
        random.integers(0, len(source), count),
        random.permutation(len(target))[:count],
    )
    expected = target.copy()
    expected[targets] = source[blocks]
    transfer = move(agents, source, blocks, target, targets)
    assert np.array_equal(target, expected)
    assert (transfer.link, transfer.nbytes) == (*agents[1].settings.links, count * size)


@pytest.mark.slow
@pytest.mark.parametrize("link", LINK_SETTINGS)
def test_between_processes(link):
    shape = 8, 1 << 20
    target = np.zeros(shape, np.uint8)
    with spawn(RemoteAgent, LINK_SETTINGS[link], shape) as owner, reader_for(link) as reader:
        reader.pull(owner.offer([7, 3, 5]), reader.register(target), [0, 1, 2]).wait()
        assert owner.outcome() == "pulled"
    assert np.array_equal(target[:3], random_bytes(shape)[[7, 3, 5]])


VIEWS = {
    "plain": lambda array: array[:4, :3, :5],
    "stepped": lambda array: array[::2, 1:7:2, 2:7],
    "reversed": lambda array: array[7:3:-1, 2::-1, 4::-1],
    "transposed": lambda array: array.T[:4, :3, :5],
}


@pytest.mark.parametrize("source_view", VIEWS)
@pytest.mark.parametrize("target_view", ["stepped", "reversed", "transposed"])
def test_views(agents, source_view, target_view):
    source = VIEWS[source_view](random_pages(agents[0], (8, 8, 32)).view(np.int32))
    target, expected = np.zeros((2, 8, 8, 8), np.int32)
    VIEWS[target_view](expected)[[2, 0]] = source[[3, 1]]
    move(agents, source, [3, 1], VIEWS[target_view](target), [2, 0])
    assert np.array_equal(target, expected)


@pytest.mark.parametrize(
    "name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "bool", "complex128"]
)
def test_torch_dtypes_keep_every_bit(agents, name):
    source = agents[0].allocate((4, 6, 16), getattr(torch, name))
    bits = source.view(torch.uint8)
    bits.copy_(torch.from_numpy(random_bytes(bits.shape)))
    target = torch.zeros(6, 2, 16, dtype=source.dtype).transpose(0, 1)
    move(agents, source, [3, 1], target, [0, 1])
    assert torch.equal(target.view(torch.uint8), bits[[3, 1]])


@pytest.mark.parametrize("dtype", ["f4", ">i2", "M8[ns]", [("a", "u1"), ("b", "f8")]])
def test_numpy_dtypes(agents, dtype):
    source = random_pages(agents[0], (3, 72)).view(dtype)
    target = np.zeros_like(source)
    move(agents, source, range(3), target, range(3))
    assert target.tobytes() == source.tobytes()


def test_numpy_to_a_torch_parameter(local_agents):
    source, target = local_agents[0].allocate((2, 3), "f4"), torch.nn.Parameter(torch.zeros(2, 3))
    source[:] = 1.5
    move(local_agents, source, [0, 1], target, [0, 1])
    assert (target == 1.5).all()


def test_select_takes_positions_of_the_offer(agents):
    source, target = random_pages(agents[0], (10, 64)), np.zeros((2, 64), np.uint8)
    assert move(agents, source, [7, 3, 9], target, [0, 1], select=[2, 0]).nbytes == 128
    assert np.array_equal(target, source[[9, 7]])


def test_many_threads_share_a_fixed_pool(agents):
    owner, reader = agents
    source, target = random_pages(owner, (1000, 512)), np.zeros((1000, 512), np.uint8)
    offered, wanted = owner.register(source), reader.register(target)
    descriptors = resources()[0]

    def pull(block):
        return reader.pull(owner.offer(offered, [block]).ticket, wanted, [block]).wait()

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(pull, range(1000)))
    assert np.array_equal(target, source)
    assert resources()[0] - descriptors <= 2 * (SESSIONS_PER_PEER * MAX_LANES + 1)


def test_striped_pulls_keep_their_connections(monkeypatch):
    lanes = itertools.count()
    dials, dial, send = [], pool.dial, tcp.send
    monkeypatch.setattr(pool, "dial", lambda *args: dials.append(args) or dial(*args))
    monkeypatch.setattr(striping, "threads_for", lambda _: 2)

    def slow_to_leave(*arguments):
        send(*arguments)
        time.sleep(0.05 * (next(lanes) % 2))

    monkeypatch.setattr(tcp, "send", slow_to_leave)
    with agent_pair("tcp") as agents:
        for _ in range(5):
            move(agents, random_bytes((1, 64)), [0], np.zeros((1, 64), np.uint8), [0])
    assert len(dials) <= 3


@pytest.mark.parametrize(
    ("settings", "allocates", "link", "reason"),
    [
        ({}, True, "shm", ""),
        ({"listen": LOOPBACK}, True, "shm", ""),
        ({}, False, "cma", "shm: the peer's memory is not from Agent.allocate"),
        ({"links": ["shm", "tcp"]}, False, "tcp", "cma: not among the peer's links"),
    ],
)
def test_the_best_link_is_chosen_and_explained(settings, allocates, link, reason):
    with kvferry.Agent(**settings) as owner, kvferry.Agent() as reader:
        source = owner.allocate((1, 8)) if allocates else random_bytes((1, 8))
        transfer = move((owner, reader), source, [0], np.zeros((1, 8), np.uint8), [0])
    assert transfer.link == link
    assert transfer.link_reason.endswith(reason)
    assert bool(transfer.link_reason) == bool(reason)


def test_where_the_kernel_forbids_cma_the_socket_serves(monkeypatch):
    def forbidden(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(routing.cma, "read", forbidden)
    source, target = random_bytes((2, 8)), np.zeros((2, 8), np.uint8)
    with kvferry.Agent() as owner, kvferry.Agent() as reader:
        transfer = move((owner, reader), source, [0, 1], target, [0, 1])
    assert transfer.link == "tcp"
    assert "Operation not permitted" in transfer.link_reason
    assert np.array_equal(source, target)


def test_no_common_link_is_explained():
    with kvferry.Agent(links="shm") as owner, kvferry.Agent(links="tcp") as reader:
        with pytest.raises(LinkError, match="tcp: not among the peer's links"):
            move((owner, reader), owner.allocate((1, 8)), [0], np.zeros((1, 8), np.uint8), [0])
        assert owner.name != reader.name
