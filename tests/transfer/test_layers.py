"""An offer is pulled while its later layers are still being written."""

import numpy as np
import pytest

import kvferry
from kvferry.errors import BlockError, LeaseEndedError, TransferCancelledError
from kvferry.kv import Shard
from tests.support.agents import LINK_SETTINGS, agent_pair, marked
from tests.support.waiting import eventually

UNWRITTEN, NEXT_REQUEST = 99, 77


@pytest.fixture(params=[marked(link) for link in LINK_SETTINGS])
def link(request):
    return request.param


def begin(agents, ttl_s=60, **options):
    owner, reader = agents
    source, target = owner.allocate((4, 3, 64)), np.zeros((4, 3, 64), np.uint8)
    source[:] = UNWRITTEN
    offered, wanted = (
        agent.register(kvferry.paged_kv(dict(zip([2, 3, 5, 8], side, strict=True)), "block dim"))
        for agent, side in ((owner, source), (reader, target))
    )
    offer = owner.offer(offered, [2, 0], ready_layers=0, ttl_s=ttl_s)
    return source, target, offer, reader.pull(offer.ticket, wanted, [0, 1], **options)


def test_each_layer_arrives_once_it_is_ready_and_not_before(agents):
    source, target, offer, transfer = begin(agents)
    for count in 1, 3:
        source[:count] = np.arange(1, count + 1)[:, None, None]
        offer.ready(count)
        eventually(lambda count=count: (target[:count, :2] == source[:count, :2]).all())
        assert (transfer.done(), target[count:].any()) == (False, False)
    source[3] = 4
    offer.ready()
    assert (transfer.wait(10).nbytes, offer.wait(10)) == (4 * 2 * 64, "pulled")
    assert target[:, :, 0].tolist() == [[n, n, 0] for n in range(1, 5)]


def test_a_reader_of_early_layers_does_not_wait_for_the_others(local_agents):
    source, target, offer, transfer = begin(local_agents, shard=Shard((3,), 0, 1))
    source[:2] = 1
    offer.ready(2)
    transfer.wait(10)
    assert target[:, 0, 0].tolist() == [0, 1, 0, 0]


def test_an_owner_that_gives_up_leaves_no_foreign_byte(agents):
    source, target, offer, transfer = begin(agents)
    offer.ready(1)
    eventually(lambda: target[0, :2].all())
    offer.cancel()
    assert offer.wait(10) == "revoked"
    source[:] = NEXT_REQUEST
    offer.ready()
    with pytest.raises(LeaseEndedError, match="revoked"):
        transfer.wait(10)
    assert NEXT_REQUEST not in target


def test_a_slow_layer_is_no_timeout_but_one_that_never_comes_ends_the_lease():
    with agent_pair("shm", timeout_s=0.2) as agents:
        _, _, offer, transfer = begin(agents, ttl_s=0.5)
        with pytest.raises(LeaseEndedError, match="expired"):
            transfer.wait(10)
        assert offer.wait(10) == "expired"


def test_a_waiting_pull_can_be_cancelled(local_agents):
    _, target, offer, transfer = begin(local_agents)
    offer.ready(1)
    eventually(target.any)
    transfer.cancel()
    with pytest.raises(TransferCancelledError):
        transfer.wait(10)


@pytest.mark.parametrize("layers", [-1, 1, 5])
def test_the_count_only_rises_and_stays_within_the_region(local_agents, layers):
    offer = begin(local_agents)[2]
    offer.ready(2)
    with pytest.raises(BlockError, match="Give 2 to 4"):
        offer.ready(layers)
