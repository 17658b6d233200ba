"""tests/transfer/test_links.py shows that packing loses nothing."""

import ctypes

import numpy as np
import pytest
import torch
import zstandard

import kvferry
from kvferry.errors import ProtocolError
from kvferry.memory.rows import as_rows
from kvferry.settings import MIB, load_settings
from kvferry.store.server import StoreServer
from kvferry.transfer.address import parse_address
from kvferry.transfer.links import packing
from kvferry.transfer.links.packing import Pace
from tests.support.agents import LOOPBACK
from tests.support.relay import Relay


def share_packed(pace, plain_rate, packed_rate, transfers=160):
    choices = []
    for _ in range(transfers):
        choices.append(packed := pace.should_pack(MIB))
        pace.note(packed, MIB, MIB / (packed_rate if packed else plain_rate))
    return np.mean(choices[transfers // 2 :])


def test_it_is_used_only_while_it_measures_faster():
    assert share_packed(Pace(), 3e9, 5e9) == 0
    pace = Pace()
    assert share_packed(pace, 1e8, 1.4e8) == 15 / 16
    assert not pace.should_pack(MIB - 1)
    assert share_packed(pace, 1e8, 1e8) == 1 / 16
    assert share_packed(pace, 1e8, 1.4e8) == 15 / 16
    assert share_packed(pace, 3e9, 6e8) == 0


@pytest.mark.slow
def test_over_a_slow_link_fewer_bytes_travel_both_ways():
    rows = torch.randn(2, MIB // 2, generator=torch.Generator().manual_seed(0)).bfloat16()
    with (
        StoreServer([parse_address(LOOPBACK)], load_settings({"memory": "16MiB"})) as server,
        Relay(server.addresses[0], 20e6) as relay,
        kvferry.connect(relay.address) as store,
    ):
        sizes = []
        for name in "ab":
            keys, target = [f"{name}0", f"{name}1"], torch.zeros_like(rows)
            relay.seen.clear()
            store.put(keys, rows), store.get(keys, into=target)
            assert torch.equal(rows, target)
            sizes.append(len(relay.seen) / (2 * rows.nbytes))
    assert sizes[1] < 0.75 < 1 < sizes[0]
    assert store.link_reason.endswith("compressed, as the link is slow")


@pytest.mark.parametrize(
    "frame", [b"", b"junk", zstandard.compress(bytes(99)), zstandard.compress(bytes(100 * MIB))]
)
def test_a_bad_chunk_is_refused_before_it_takes_memory(frame):
    stream, target = bytearray(len(frame).to_bytes(4, "little") + frame), np.ones((1, 100), "u1")

    def receive_bytes(spans):
        ((address, nbytes),) = spans.tolist()
        ctypes.memmove(address, bytes(stream[:nbytes]), nbytes)
        del stream[:nbytes]

    with pytest.raises(ProtocolError, match="bad compressed chunk"):
        packing.receive(as_rows(target, 1).spans, receive_bytes)
    assert target.all()
