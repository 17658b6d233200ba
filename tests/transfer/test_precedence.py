import contextlib

import numpy as np
import pytest

from kvferry.errors import TransferCancelledError
from kvferry.memory.precedence import hand_offs
from kvferry.transfer import borrowing
from tests.support.agents import Gate, agent_pair
from tests.support.waiting import eventually


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_an_offer_has_precedence_only_while_it_is_read(monkeypatch, is_cancelled):
    with agent_pair("cma") as (owner, reader):
        offer = owner.offer(owner.register(np.ones(4)), [0])
        assert hand_offs.under_way == 0
        gate = Gate().before(monkeypatch, borrowing, "read")
        transfer = reader.pull(offer.ticket, reader.register(np.zeros(4)), [0])
        gate.await_arrival()
        assert hand_offs.under_way == 1
        if is_cancelled:
            transfer.cancel()
        gate.open()
        with contextlib.suppress(TransferCancelledError):
            transfer.wait()
        eventually(lambda: hand_offs.under_way == 0)
