"""A block is never reused while a transfer still touches it, and no foreign byte is left behind."""

import numpy as np
import pytest

from kvferry.errors import LeaseEndedError, TransferCancelledError
from kvferry.transfer import borrowing
from kvferry.transfer.links import tcp
from kvferry.transfer.links.nixl.reading import ReadingPort
from kvferry.transfer.peer import Peer
from kvferry.transfer.protocol import Claim, Finish
from tests.support.agents import ALL_LINKS, Gate, marked

OURS, NEXT_REQUEST, UNTOUCHED = 1, 2, 3
POOL = 8, 1 << 20  # more than socket buffers hold, so that a send can be caught halfway

STEPS = {
    "before the claim": lambda patch: Gate().before_sending(patch, Claim),
    "before the copy": lambda patch: Gate().before(patch, borrowing, "read"),
    "during the send": lambda patch: Gate().before(patch, tcp, "receive"),
    "during the read": lambda patch: Gate().before(patch, ReadingPort, "read"),
    "before the confirmation": lambda patch: Gate().before_sending(patch, Finish),
}
ONLY_ON = {"during the send": ["tcp", "tls"], "during the read": ["nixl", "nixl-lasting"]}
CASES = [
    marked(link, step)
    for link in ALL_LINKS
    for step in STEPS
    if link != "tcp-unix" and link in ONLY_ON.get(step, [link])
]


def start(agents, gate, ttl_s=60):
    owner, reader = agents
    source, target = owner.allocate(POOL), np.full(POOL, UNTOUCHED, np.uint8)
    source[:] = OURS
    offer = owner.offer(owner.register(source), range(7), ttl_s=ttl_s)
    transfer = reader.pull(offer.ticket, reader.register(target), range(7))
    endings = []
    offer.add_done_callback(endings.append)
    transfer.add_done_callback(endings.append)
    gate.await_arrival()
    return source, target, offer, transfer, endings


@pytest.mark.parametrize("ending", ["revoked", "expired", "released"])
@pytest.mark.parametrize(("link", "step"), CASES)
def test_the_owner_reuses_its_blocks(agents, monkeypatch, step, ending):
    monkeypatch.setattr(Peer, "hold", lambda *_: None)  # a frozen reader sends no renewals
    gate = STEPS[step](monkeypatch)
    source, target, offer, transfer, endings = start(
        agents, gate, 0.4 if ending == "expired" else 60
    )
    if ending == "revoked":
        offer.cancel()
    elif ending == "released":
        agents[1].release(offer.ticket)
    assert offer.wait(10) == ending
    source[:] = NEXT_REQUEST
    gate.open()
    with pytest.raises(LeaseEndedError, match=ending):
        transfer.wait(10)
    assert not (target == NEXT_REQUEST).any()
    assert (target[7] == UNTOUCHED).all()
    for agent in agents:
        agent.close()
    assert sorted(endings, key=id) == sorted([offer, transfer], key=id)


@pytest.mark.parametrize(("link", "step"), CASES)
def test_the_reader_reuses_its_blocks(agents, monkeypatch, step):
    gate = STEPS[step](monkeypatch)
    _, target, offer, transfer, endings = start(agents, gate)
    transfer.cancel()
    assert not transfer.done()  # its thread could still write
    gate.open()
    with pytest.raises(TransferCancelledError):
        transfer.wait(10)
    target[:] = NEXT_REQUEST
    agents[1].release(offer.ticket)
    assert offer.wait(10) == "released"
    for agent in agents:
        agent.close()
    assert (target == NEXT_REQUEST).all()
    assert sorted(endings, key=id) == sorted([offer, transfer], key=id)


@pytest.mark.parametrize("link", ["tcp"])
def test_an_offer_is_not_done_while_its_owner_is_still_sending(agents, monkeypatch):
    gate = Gate().before(monkeypatch, tcp, "send")
    _, _, offer, transfer, _ = start(agents, gate)
    offer.cancel()
    with pytest.raises(TimeoutError):
        offer.wait(0.1)
    gate.open()
    assert offer.wait(10) == "revoked"
    with pytest.raises(LeaseEndedError):
        transfer.wait(10)
