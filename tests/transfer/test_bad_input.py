import numpy as np
import pytest
import torch

import kvferry
from kvferry import errors
from kvferry.kv.blocks import MAX_BLOCKS
from kvferry.transfer import leases
from tests.support.agents import LOOPBACK, random_pages


@pytest.fixture
def offer(local_agents):
    owner = local_agents[0]
    return owner.offer(owner.register(random_pages(owner, (4, 8))), [1, 2])


@pytest.mark.parametrize(
    ("shape", "dtype", "blocks", "options", "error", "text"),
    [
        ((4, 9), "u1", [0, 1], {}, errors.LayoutError, r"uint8\[8\].*uint8\[9\]"),
        ((4, 2, 4), "u1", [0, 1], {}, errors.LayoutError, "shape"),
        ((4, 8), "i1", [0, 1], {}, errors.LayoutError, "int8"),
        ((4, 8), "u1", [0], {}, errors.BlockError, "fills 2 target blocks, but 1"),
        ((4, 8), "u1", [0, 1, 2], {}, errors.BlockError, "fills 2 target blocks, but 3"),
        ((4, 8), "u1", [0, 4], {}, errors.BlockError, "has 4, but only 0 to 3"),
        ((4, 8), "u1", [0, -1], {}, errors.BlockError, "has -1"),
        ((4, 8), "u1", [3, 3], {}, errors.BlockError, "3 twice"),
        ((4, 8), "u1", [0, 1.0], {}, errors.BlockError, "block numbers"),
        ((4, 8), "u1", [0, 1 << 70], {}, errors.BlockError, "block numbers"),
        ((4, 8), "u1", [True, False], {}, errors.BlockError, "block numbers"),
        ((4, 8), "u1", np.eye(2, dtype=int), {}, errors.BlockError, "flat"),
        ((4, 8), "u1", range(MAX_BLOCKS + 1), {}, errors.LimitError, "Split"),
        ((4, 8), "u1", [0], {"select": [2]}, errors.BlockError, "select has 2"),
        ((4, 8), "u1", [0, 1], {"skip_tokens": 3}, errors.BlockError, "skip_tokens"),
        ((4, 8), "u1", [0, 1], {"subject": b"other"}, errors.TicketError, "another subject"),
    ],
)
def test_a_bad_pull_writes_nothing_and_spares_the_offer(
    local_agents, offer, shape, dtype, blocks, options, error, text
):
    reader, target = local_agents[1], np.zeros(shape, dtype)
    with pytest.raises(error, match=text):
        reader.pull(offer.ticket, reader.register(target), blocks, **options).wait()
    assert not target.any()
    reader.pull(offer.ticket, reader.register(np.zeros((2, 8), "u1")), [0, 1]).wait()


@pytest.mark.parametrize(
    "target",
    [
        np.frombuffer(bytes(16), np.uint8).reshape(2, 8),
        torch.zeros(8, dtype=torch.uint8).expand(2, 8),
        np.lib.stride_tricks.as_strided(np.zeros(9, np.uint8), (2, 8), (1, 1)),
    ],
)
def test_read_only_and_overlapping_targets(local_agents, offer, target):
    reader = local_agents[1]
    with pytest.raises(errors.ReadOnlyError):
        reader.pull(offer.ticket, reader.register(target), [0, 1])


@pytest.mark.parametrize(
    "memory",
    [
        [1, 2],
        np.array(1),
        np.array([None]),
        torch.zeros(2, device="meta"),
        torch.eye(2).to_sparse(),
    ],
)
def test_what_cannot_be_registered(local_agents, memory):
    with pytest.raises(errors.LayoutError):
        local_agents[0].register(memory)


def test_bad_tickets(local_agents, offer):
    reader, ticket = local_agents[1], offer.ticket
    region = reader.register(np.zeros((2, 8), np.uint8))
    for bad in [
        "",
        "hello",
        None,
        b"x",
        "kvf1.é",
        ticket[:-9],
        ticket + ".x",
        "kvf1." + "A" * 9999,
    ]:
        with pytest.raises(errors.TicketError):
            reader.pull(bad, region, [0, 1])
    reader.pull(f" {ticket}\r\n", region, [0, 1]).wait()


@pytest.mark.parametrize(
    "options", [{"ttl_s": 0}, {"ttl_s": float("nan")}, {"readers": 0}, {"tokens": 5}]
)
def test_bad_offers(local_agents, options):
    owner = local_agents[0]
    with pytest.raises((errors.SettingsError, errors.BlockError)):
        owner.offer(owner.register(np.zeros(4)), [0], **options)


def test_the_lease_table_has_a_limit(local_agents, offer, monkeypatch):
    monkeypatch.setattr(leases, "MAX_LEASES", 1)
    owner = local_agents[0]
    with owner.register(np.zeros(4)) as region:
        with pytest.raises(errors.LimitError):
            owner.offer(region, [0])
        offer.cancel()
        assert not owner.offer(region, [0]).done()


def test_a_pull_into_the_blocks_that_it_reads_is_refused(local_agents):
    agent, pages = local_agents[0], random_pages(local_agents[0], (4, 8))
    region = agent.register(pages)
    ticket = agent.offer(region, [0, 1]).ticket
    with pytest.raises(errors.BlockError, match="that it reads"):
        agent.pull(ticket, region, [1, 2])
    agent.pull(ticket, region, [2, 3]).wait(float("inf"))
    assert np.array_equal(pages[:2], pages[2:])


def test_closed_and_foreign_regions(local_agents):
    owner, reader = local_agents
    region = owner.register(np.zeros(4))
    with pytest.raises(errors.ClosedError, match="another agent"):
        reader.offer(region, [0])
    region.close()
    with pytest.raises(errors.ClosedError):
        owner.offer(region, [0])
    owner.close()
    with pytest.raises(errors.ClosedError):
        owner.register(np.zeros(4))


def test_a_taken_address_is_left_to_its_holder(address, folder):
    (folder / "notes").write_text("mine")
    with kvferry.Agent(listen=[address, LOOPBACK]) as holder:
        for taken in (*holder.addresses, f"unix://{folder}/notes"):
            with pytest.raises(errors.AddressInUseError, match="is taken"):
                kvferry.Agent(listen=taken)
        assert (folder / "test.sock").is_socket()
    assert [path.name for path in folder.iterdir()] == ["notes"]
    assert (folder / "notes").read_text() == "mine"


def test_only_target_blocks_that_are_skipped_whole_may_repeat(local_agents):
    def register(agent, pages):
        return agent.register(kvferry.paged_kv({0: pages}, "block head token dim"))

    owner, reader = local_agents
    source, target = random_pages(owner, (4, 1, 4, 8)), np.zeros((3, 1, 4, 8), np.uint8)
    ticket, region = owner.offer(register(owner, source), range(4)).ticket, register(reader, target)
    for blocks, skip_tokens in (([0, 0, 1, 2], 3), ([0, 1, 1, 2], 7), ([0, 0, 1, 1], 8)):
        with pytest.raises(errors.BlockError, match="twice"):
            reader.pull(ticket, region, blocks, skip_tokens=skip_tokens)
    reader.pull(ticket, region, [0, 0, 1, 2], skip_tokens=8).wait()
    assert not target[0].any()
    assert np.array_equal(target[1:], source[2:])
